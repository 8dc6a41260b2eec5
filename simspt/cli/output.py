"""Printing results. Names come from users' files, so they are never markup or escape codes."""

from __future__ import annotations

import json
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from simspt.support import progress
from simspt.support.text import printable, shorten
from simspt.views.advice import advised

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import Console

    from simspt.analysis.results import Result


AnyResult = TypeVar("AnyResult", bound="Result")
WORKING = "Working"  # The stage that lasts from a command's start until it has its result.
_NARROWEST_TEXT, _LABEL_WIDTH = 12, 13
_WIDEST_PADDING = 80  # One huge name must not push aside the figures of every row.
_GUTTER = "  "
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=[mun]?s\b|[kKMGT]?i?B\b)")
_NO_BREAK = "\N{NO-BREAK SPACE}"


def emit(
    result: AnyResult,
    show: Callable[[AnyResult], None],
    *,
    as_json: bool,
    csv: Path | None = None,
    main_table: Callable[[AnyResult], pd.DataFrame] | None = None,
    plot: Path | None = None,
) -> None:
    """Print `result` as JSON or through `show`, after writing its main table to `csv`."""
    if csv and main_table:
        from simspt.support.outputs import write_csv

        write_csv(main_table(result), csv)
    if listener := progress.listener.get():
        listener.finish(WORKING)
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        show(result)
    sys.stdout.flush()
    for warning in result.warnings:
        tell(f"warning: {advised(warning)}")
    if plot:  # Last, so that a failure here loses no result.
        with progress.stage("Drawing"):
            result.plot(plot)


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str | None = None, indent: int = 0) -> None:
    """A sentence on standard output, whole in a pipe. In a terminal, later lines get `indent`."""
    out = console()
    line = printable(text)
    out.print(_wrapped(line, indent) if sys.stdout.isatty() else line, style=style, soft_wrap=True)


def say_command(command: str) -> None:
    """Never wrapped, so that it can be pasted."""
    print(f"  {printable(command)}")


def facts(rows: Iterable[tuple[str, object]]) -> None:
    for label, value in rows:
        say(f"{label:<{_LABEL_WIDTH}}{value}", indent=_LABEL_WIDTH)


def tell(text: str, *, wrap: bool = True) -> None:
    """A warning, note or error on standard error."""
    lines = [printable(line) for line in text.split("\n")]
    if wrap and sys.stderr.isatty():
        lines = [_wrapped(line, len(line) - len(line.lstrip()) + 2) for line in lines]
    print("\n".join(lines), file=sys.stderr)


def _wrapped(line: str, indent: int) -> str:
    """Names, paths and options stay whole, and a number stays with its unit."""
    return textwrap.fill(
        _BEFORE_UNIT.sub(_NO_BREAK, line),
        console().width,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    ).replace(_NO_BREAK, " ")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> None:
    """Print columns aligned `<` or `>`. Those marked `<` shrink to fit a terminal; `=` never do."""
    from rich.cells import cell_len

    out = console()
    cells = [[printable(str(cell)) for cell in row] for row in (headers, *rows)]
    if sys.stdout.isatty():
        _shrink(cells, align, out.width)
    widths = [min(width, max(out.width, _WIDEST_PADDING)) for width in _widths(cells)]
    for row in cells:
        padding = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        line = _GUTTER.join(
            pad + cell if side == ">" else cell + pad
            for cell, pad, side in zip(row, padding, align, strict=True)
        )
        out.print(line.rstrip(), style="bold" if row is cells[0] else None, soft_wrap=True)


def _widths(cells: list[list[str]]) -> list[int]:
    from rich.cells import cell_len

    return [max(map(cell_len, column)) for column in zip(*cells, strict=True)]


def _shrink(cells: list[list[str]], align: str, room: int) -> None:
    """Narrow the widest columns of text, and shorten what no longer fits them."""
    from rich.cells import cell_len

    widths = _widths(cells)
    texts = [column for column, side in enumerate(align) if side == "<"]
    excess = sum(widths) + len(_GUTTER) * (len(widths) - 1) - room
    for _ in range(excess if texts else 0):
        widest = max(texts, key=widths.__getitem__)
        if widths[widest] > _NARROWEST_TEXT:
            widths[widest] -= 1
    for row, column in product(cells, texts):
        name, length = row[column], widths[column]
        while cell_len(row[column]) > widths[column]:  # Some characters take two cells.
            row[column], length = shorten(name, length), length - 1

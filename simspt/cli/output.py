"""Printing results. Names come from users' files, so they are never markup or escape codes."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from simspt.text import printable, shorten

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import Console

    from simspt.results import Result

AnyResult = TypeVar("AnyResult", bound="Result")
_NARROWEST_TEXT = 12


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
        from simspt.spreadsheet import write_csv

        write_csv(main_table(result), csv)
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        show(result)
    sys.stdout.flush()
    for warning in result.warnings:
        tell(f"warning: {warning}")
    if plot:  # Last, so that a failure here loses no result.
        result.plot(plot)


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str | None = None) -> None:
    """A sentence on standard output, wrapped for a terminal and whole in a pipe."""
    out = console()
    out.print(printable(text), style=style, soft_wrap=not out.is_terminal)


def tell(text: str) -> None:
    """A warning, note or error on standard error."""
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> None:
    """Print columns aligned `<` or `>`. The widest text column shrinks to fit a terminal."""
    from rich.cells import cell_len

    out = console()
    cells = [list(headers), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    excess = sum(widths) + 2 * (len(widths) - 1) - out.width
    if out.is_terminal and excess > 0 and "<" in align:
        widest = max((i for i, side in enumerate(align) if side == "<"), key=widths.__getitem__)
        widths[widest] = max(widths[widest] - excess, _NARROWEST_TEXT)
        for row in cells:
            row[widest] = shorten(row[widest], widths[widest])
    for row in cells:
        padding = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        line = "  ".join(
            cell + pad if side == "<" else pad + cell
            for cell, pad, side in zip(row, padding, align, strict=True)
        )
        out.print(line.rstrip(), style="bold" if row is cells[0] else None, soft_wrap=True)

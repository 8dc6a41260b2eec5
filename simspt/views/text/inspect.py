"""The text of `inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from simspt.support.text import counted, listed, shorten
from simspt.views.text import say, say_rest, table

if TYPE_CHECKING:
    from simspt.analysis.inspect import Inspection

_NAME_WIDTH = 72


def show_inspection(result: Inspection, top: int) -> None:
    files = listed([Path(path).name for path in (result.binary, *result.libraries)])
    calls = result.synchronisations
    sizes = counted(result.functions, "function"), counted(result.loops, "loop")
    say(f"Read {files}: {listed([*sizes, counted(len(calls), 'synchronisation call')])}.")
    say()
    shown = result.factors.head(top or len(result.factors))
    say("Likely factors, the likeliest first:" if len(shown) else "It has no such sites.")
    for place, row in enumerate(shown.itertuples(), 1):
        name = shorten(row.name, _NAME_WIDTH)
        say(f"{place:>3}. {name} ({row.kind} {row.id}, score {row.score:.2g})", "bold", indent=5)
        say(f"     {row.reason}", indent=5)
    say_rest(len(result.factors) - len(shown))
    if len(calls):
        say()
        say("Synchronisation calls, the most frequent first:")
        rows = list(calls.head(top or len(calls)).itertuples())
        table(("Id", "Name", "Loop depth"), [(r.id, r.name, r.loop_depth) for r in rows], "=<>")
        say_rest(len(calls) - len(rows))
    say()
    say("This order is a guess from the code alone. simspt screen measures it from a recording.")

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from simspt.cli import options
from simspt.cli.output import emit, say
from simspt.cli.what_if import Keywords, takes_what_if
from simspt.support.text import counted
from simspt.support.units import format_seconds

if TYPE_CHECKING:
    from simspt.analysis.convert import Conversion


@takes_what_if
def command(
    run: options.Run,
    output: Annotated[
        Path,
        Argument(metavar="OUT", help="A .sspt, .goal, .csv, .parquet or .json (Perfetto) file."),
    ],
    to: Annotated[
        str | None,
        Option(
            "--to",
            metavar="FORMAT",
            help="sspt, goal, csv, parquet or perfetto (default: by suffix).",
        ),
    ] = None,
    table: Annotated[
        str | None,
        Option(
            "--table", metavar="NAME", help="operations (default), messages, collectives or sites."
        ),
    ] = None,
    window: Annotated[
        str | None,
        Option(
            "--window",
            metavar="PART",
            help="mpi, all or START:END (default: all; mpi with a what-if).",
        ),
    ] = None,
    as_json: options.Json = False,
    *,
    shared: Keywords,
) -> None:
    """Write a run in another format.

    With a what-if, it writes the predicted run.

    Example: simspt convert melt.sspt slow.json --set latency=x10
    """
    from simspt.analysis.convert import convert

    result = convert(run, output, to=to, table=table, window=window, **shared)
    emit(result, show, as_json=as_json)


def show(result: Conversion) -> None:
    operations = counted(round(result.operations), "operation")
    size = f"{operations} on {counted(result.ranks, 'rank')}"
    what = "the run" if result.predicted_s is None else "the predicted run"
    part = f"the {result.table} of " if result.table else ""
    say(f"Wrote {part}{what} ({size}) to {result.output}.")
    if result.predicted_s is not None:
        say(f"It takes {format_seconds(result.predicted_s)}.")
    if result.format == "perfetto":
        say("Open it at ui.perfetto.dev, and select a call to see its messages as arrows.")

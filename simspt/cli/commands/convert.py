from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from simspt.cli import options
from simspt.cli.output import emit, say
from simspt.text import counted
from simspt.units import format_seconds

if TYPE_CHECKING:
    from simspt.analysis.conversion import Conversion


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
    delay: options.Delay = None,
    speedup: options.Speedup = None,
    set_: options.Set = None,
    machine: options.Machine = None,
    source_machine: options.SourceMachine = None,
    loggops: options.Loggops = None,
    window: Annotated[
        str | None,
        Option(
            "--window",
            metavar="PART",
            help="mpi, all or START:END (default: all; mpi with a what-if).",
        ),
    ] = None,
    order: options.Order = "auto",
    engine: options.Engine = "auto",
    noise: options.Noise = None,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Write a run in another format; with a what-if, write the predicted run.

    Example: simspt convert melt.sspt slow.json --set latency=x10
    """
    from simspt.analysis.conversion import convert

    result = convert(
        run,
        output,
        options.what_if(delay, speedup, set_, machine),
        to=to,
        table=table,
        source_machine=source_machine,
        loggops=loggops,
        window=window,
        order=order,
        engine=engine,
        noise=noise,
        samples=samples,
        seed=seed,
        jobs=jobs,
        scheduler=scheduler,
    )
    emit(result, show, as_json=as_json)


def show(result: Conversion) -> None:
    size = f"{counted(result.operations, 'operation')} on {counted(result.ranks, 'rank')}"
    what = "the run" if result.predicted_s is None else "the predicted run"
    part = f"the {result.table} of " if result.table else ""
    say(f"Wrote {part}{what} ({size}) to {result.output}.")
    if result.predicted_s is not None:
        say(f"It takes {format_seconds(result.predicted_s)}.")
    if result.format == "perfetto":
        say("Open it at ui.perfetto.dev, and select a call to see its messages as arrows.")

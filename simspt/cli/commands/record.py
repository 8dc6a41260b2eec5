from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from simspt.cli import options
from simspt.cli.output import emit

_STANDARD_ERROR = 2


def command(
    program: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND...", help="What to run, with its launcher.")
    ] = None,
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT.sspt", help="Where to keep the run.")
    ] = Path("run.sspt"),
    repeat: Annotated[
        int, Option(metavar="N", help="Keep N recordings, which gives predictions a spread.")
    ] = 1,
    param: Annotated[
        list[str] | None, Option(metavar="NAME=NUMBER", help="A problem size, for simspt scale.")
    ] = None,
    clock: Annotated[
        str, Option(metavar="wall|cpu", help="cpu suits more ranks than cores.")
    ] = "wall",
    sampling: Annotated[bool, Option(help="Sample functions inside computation.")] = True,
    mpicc: Annotated[
        str | None, Option(metavar="PATH", help="The compiler of the program's MPI.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a program, unmodified, and keep the run as an execution graph.

    Example: simspt record -o melt.sspt -- mpirun -np 2 lmp -in in.melt
    """
    from simspt.analysis.recording import record
    from simspt.cli.commands.info import show

    summary = record(
        program or [],
        output,
        repeat=repeat,
        param=options.assignments("--param", param, "n=4096"),
        clock=clock,
        sampling=sampling,
        mpicc=mpicc,
        stdout=_STANDARD_ERROR if as_json else None,
    )
    emit(summary, show, as_json=as_json)

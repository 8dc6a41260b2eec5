from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from simspt.cli import options
from simspt.cli.output import emit, facts, say
from simspt.support.errors import InputError
from simspt.support.text import counted

if TYPE_CHECKING:
    from simspt.analysis.record import Preparation, SavedRun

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
        str, Option(metavar="wall|cpu", help="Use cpu for more ranks than cores.")
    ] = "wall",
    sampling: Annotated[bool, Option(help="Sample functions inside computation.")] = True,
    mpicc: Annotated[
        str | None, Option(metavar="PATH", help="The compiler of the program's MPI.")
    ] = None,
    local_folder: Annotated[
        Path | None, Option(metavar="DIR", help="For hosts that share no files: where each writes.")
    ] = None,
    prepare: Annotated[
        Path | None, Option(metavar="DIR", help="Run nothing; print exports for a batch script.")
    ] = None,
    merge: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Make the run from the records in DIR.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a program, unmodified, and keep its execution graph.

    Example: simspt record -o melt.sspt -- mpirun -np 2 lmp -in in.melt
    """
    from simspt.analysis import record as recording
    from simspt.cli.commands.info import show

    parameters = options.assignments("--param", param, "n=4096")
    if prepare:
        if merge or local_folder or repeat != 1:
            raise InputError("--prepare runs nothing: leave out --merge, --local-folder, --repeat.")
        prepared = recording.prepare(
            prepare, program or [], param=parameters, clock=clock, sampling=sampling, mpicc=mpicc
        )
        emit(prepared, _show_exports, as_json=as_json)
        return
    summary = recording.record(
        program or [],
        output,
        repeat=repeat,
        param=parameters,
        clock=clock,
        sampling=sampling,
        mpicc=mpicc,
        local_folder=local_folder,
        merge=merge or (),
        stdout=_STANDARD_ERROR if as_json else None,
    )
    if not as_json:
        say()
        facts([("Saved", _saved(run, len(summary.runs))) for run in summary.runs])
    emit(summary, show, as_json=as_json)


def _saved(run: SavedRun, runs: int) -> str:
    return f"{run.file} ({run.program}, {counted(run.ranks, 'rank')})" if runs > 1 else run.file


def _show_exports(prepared: Preparation) -> None:
    for name, value in prepared.environment.items():
        print(f"export {name}={shlex.quote(value)}")

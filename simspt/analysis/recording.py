"""`record`: run a command under the probe, and keep the run."""

import math
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from simspt.capture.launching import launch
from simspt.capture.merging import merge as merge_folders
from simspt.capture.session import Probe, leave_provenance, read_provenance
from simspt.errors import InputError, ProgramError
from simspt.files import PathLike, check_writable
from simspt.graph.graph import Graph
from simspt.progress import announce, stage

if TYPE_CHECKING:
    from simspt.analysis.summary import Summary


def record(
    command: Sequence[PathLike] | str,
    output: PathLike,
    *,
    repeat: int = 1,
    param: Mapping[str, float | str] | None = None,
    clock: str = "wall",
    sampling: bool = True,
    mpicc: str | None = None,
    stdout: int | None = None,
) -> "Summary":
    """Record `command` into the file `output`, and describe the run as `info` does.

    `stdout` is a file descriptor for the program's own output. If the program fails, what was
    recorded is saved, and a `ProgramError` says where; an existing `output` stays as it was.
    """
    words = _words(command)
    parameters = _numbers(param or {})
    if repeat < 1:
        raise InputError(f"--repeat is {repeat}. It must be at least 1.")
    check_writable(output)
    probe = Probe.build(words, mpicc, clock, sampling)
    runs: list[Graph] = []
    for turn in range(repeat):
        if repeat > 1:
            announce(f"Recording {turn + 1} of {repeat}")
        folder = _new_folder(Path(output))
        leave_provenance(folder, words, parameters)
        try:
            status = launch(words, [probe.core], probe.variables(folder), stdout)
        except InputError:
            shutil.rmtree(folder)
            raise
        if status:
            raise _failure(words, status, runs or _salvage(folder), Path(output), folder)
        try:
            runs.append(_merged([folder]))
        except InputError:
            shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)
    return _saved(runs, output)


def _saved(runs: list[Graph], output: PathLike) -> "Summary":
    from simspt.analysis.summary import info

    run = replace(runs[0], repeats=tuple(runs[1:])) if len(runs) > 1 else runs[0]
    run.save(output)
    return info(run)


def _words(command: Sequence[PathLike] | str) -> list[str]:
    words = shlex.split(command) if isinstance(command, str) else [*map(os.fspath, command)]
    if not words:
        raise InputError("Give a command, as in: simspt record -o run.sspt -- mpirun -np 4 ./app")
    if not shutil.which(words[0]):
        hint = f" Did you mean ./{words[0]}?" if shutil.which(f"./{words[0]}") else ""
        problem = "it is not executable" if Path(words[0]).exists() else "there is no such program"
        raise InputError(
            f"Cannot run {words[0]}: {'it is not on PATH' if hint else problem}.{hint}"
        )
    return words


def _numbers(parameters: Mapping[str, float | str]) -> dict[str, float]:
    numbers = {}
    for name, given in parameters.items():
        if not name.isidentifier() or name == "ranks":
            raise InputError(f"--param {name}: use one word other than ranks, as in n=4096.")
        try:
            number = float(given)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"--param {name}={given}: give a plain number, as in {name}=4096.")
        numbers[name] = int(number) if number.is_integer() else number
    return numbers


def _new_folder(output: Path) -> Path:
    """Beside the output, which other hosts are likelier to see than a temporary folder."""
    beside = output.resolve().parent if output.is_file() or not output.exists() else Path.cwd()
    return Path(tempfile.mkdtemp(".parts", f"{output.name[:100]}.", beside))


def _merged(folders: Sequence[Path]) -> Graph:
    with stage("Merging the records"):
        return merge_folders(folders, read_provenance(folders))


def _salvage(folder: Path) -> list[Graph]:
    try:
        return [_merged([folder])]
    except InputError:
        return []


def _failure(
    words: list[str], status: int, runs: list[Graph], output: Path, folder: Path
) -> ProgramError:
    message = f"{words[0]} ended with status {status}."
    if runs:
        died = runs[0].notes.provenance.get("partial")
        target = output if died and not output.exists() else output.with_suffix(".partial.sspt")
        _saved(runs, target)
        message += f" What was recorded until then is in {target}."
    else:
        message += " Nothing was recorded."
    shutil.rmtree(folder)
    return ProgramError(message, status)

"""`record`: run a command under the probe, and keep the run."""

import errno
import math
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from simspt.capture import merging
from simspt.capture.launching import input_rewinder
from simspt.capture.processes import NothingRecordedError
from simspt.capture.provenance import leave_provenance
from simspt.capture.session import Probe
from simspt.errors import InputError, ProgramError
from simspt.files import PathLike, check_writable
from simspt.graph.graph import Graph
from simspt.progress import announce, stage
from simspt.results import Result

if TYPE_CHECKING:
    from simspt.analysis.summary import Summary

Command = Sequence[PathLike] | str
Parameters = Mapping[str, float | str]

_UNLIKE = 1.5  # Between repeats' counts of messages and collectives.


def record(
    command: Command = (),
    output: PathLike = "run.sspt",
    *,
    repeat: int = 1,
    param: Parameters | None = None,
    clock: str = "wall",
    sampling: bool = True,
    mpicc: str | None = None,
    local_folder: PathLike | None = None,
    merge: Sequence[PathLike] | PathLike = (),
    env: Mapping[str, str] | None = None,
    stdout: int | None = None,
) -> "Summary":
    """Record `command` into the file `output`, and describe the run as `info` does.

    `env` adds to the program's environment, and `stdout` is a file descriptor for its output.
    If it fails, what was recorded is saved and a `ProgramError` says where; an existing `output`
    stays as it was. With `merge`, nothing is run: the records in those folders are the run.
    """
    target, parameters = Path(output), _numbers(param or {})
    check_writable(target)
    if merge:
        if command or repeat != 1 or local_folder or clock != "wall" or mpicc or not sampling:
            raise InputError("--merge runs nothing, so it takes only -o and --param.")
        return _saved([_from_folders(merge, parameters)], target)
    if repeat < 1:
        raise InputError(f"--repeat is {repeat}. It must be at least 1.")
    words = _words(command)
    probe = Probe.build(words, mpicc, clock, sampling)
    runs: list[Graph] = []
    folders: list[Path] = []
    rewind = input_rewinder()
    for turn in range(repeat):
        rewind()
        if repeat > 1:
            announce(f"Recording {turn + 1} of {repeat}")
        folders.append(folder := _new_folder(target))
        try:
            leave_provenance(folder, words, parameters)
            local = Path(local_folder) if local_folder else None
            status = probe.run(words, folder, env or {}, stdout, local)
        except BaseException:
            _remove([folder])
            raise
        if status:
            raise _failure(words[0], status, runs or _salvaged(folder), target, folders)
        runs.append(_gathered(folder))
    return _saved(runs, target, folders)


@dataclass(frozen=True, eq=False, kw_only=True)
class Preparation(Result):
    folder: str
    environment: dict[str, str]


def prepare(
    folder: PathLike,
    command: Command = (),
    *,
    param: Parameters | None = None,
    clock: str = "wall",
    sampling: bool = True,
    mpicc: str | None = None,
) -> Preparation:
    """Put the probe into `folder`, for a batch script to record with. `command` is not run."""
    home, parameters = Path(folder), _numbers(param or {})
    words = _words(command) if command else []
    if home.exists() and (not home.is_dir() or any(home.iterdir())):
        raise InputError(f"{folder} is in use. Name a new or empty folder.")
    probe = Probe.build(words, mpicc, clock, sampling)
    home.mkdir(parents=True, exist_ok=True)
    environment = probe.install(home)
    leave_provenance(home, words, parameters)
    return Preparation(folder=str(home), environment=environment)


def _words(command: Command) -> list[str]:
    try:
        words = shlex.split(command) if isinstance(command, str) else [*map(str, command)]
    except ValueError as error:
        raise InputError(f"Cannot split {command!r} into words: {error}.") from error
    if not words:
        raise InputError("Give a command, as in: simspt record -o run.sspt -- mpirun -np 4 ./app")
    if shutil.which(words[0]):
        return words
    if shutil.which(f"./{words[0]}"):
        raise InputError(f"Cannot run {words[0]}: it is not on PATH. Did you mean ./{words[0]}?")
    problem = "it is not executable" if Path(words[0]).exists() else "there is no such program"
    raise InputError(f"Cannot run {words[0]}: {problem}.")


def _numbers(parameters: Parameters) -> dict[str, float]:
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


def _remove(folders: Sequence[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _merged(folders: Sequence[Path]) -> Graph:
    with stage("Merging the records"):
        return merging.merge(folders)


def _gathered(folder: Path) -> Graph:
    """The folder stays if it holds something that could yet become a run."""
    try:
        return _merged([folder])
    except NothingRecordedError:
        _remove([folder])
        raise
    except InputError as error:
        raise InputError(f"{error} The records are in {folder}.") from error


def _salvaged(folder: Path) -> list[Graph]:
    try:
        return [_merged([folder])]
    except InputError:
        return []


def _from_folders(given: Sequence[PathLike] | PathLike, parameters: Mapping[str, float]) -> Graph:
    folders = [*map(Path, [given] if isinstance(given, str | os.PathLike) else given)]
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"--merge {folder}: there is no such folder.")
    if not any(any(folder.rglob("*.records")) for folder in folders):
        raise InputError(f"{folders[0]} holds no records. Run the job with --prepare's variables.")
    run = _merged(folders)
    known = run.notes.provenance
    provenance = {**known, "parameters": {**known.get("parameters", {}), **parameters}}
    return replace(run, notes=replace(run.notes, provenance=provenance))


def _repeated(runs: list[Graph]) -> Graph:
    notes, messages = runs[0].notes, [len(run.sends) + len(run.members) for run in runs]
    if max(messages) > _UNLIKE * min(messages):
        doubt = (
            "The recordings differ widely in how much they communicate, so their spread is more "
            "than noise. Did each get the same input? A pipe reaches only the first."
        )
        notes = replace(notes, warnings=(*notes.warnings, doubt))
    return replace(runs[0], notes=notes, repeats=tuple(runs[1:]))


def _saved(runs: list[Graph], output: Path, folders: Sequence[Path] = ()) -> "Summary":
    """The folders go only once the run is safe, unless they are what fills the disk."""
    from simspt.analysis.summary import info

    run = _repeated(runs) if len(runs) > 1 else runs[0]
    try:
        run.save(output)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not folders:
            raise
        _remove(folders)
        run.save(output)
    _remove(folders)
    return info(run)


def _failure(
    program: str, status: int, runs: list[Graph], output: Path, folders: Sequence[Path]
) -> ProgramError:
    if not runs:
        _remove(folders)
        return ProgramError(f"{program} ended with status {status}. Nothing was recorded.", status)
    died = runs[0].notes.provenance.get("partial")
    target = output if died and not output.exists() else output.with_suffix(".partial.sspt")
    _saved(runs, target, folders)
    kept = "The partial run is" if died else "What was recorded is"
    return ProgramError(f"{program} ended with status {status}. {kept} in {target}.", status)

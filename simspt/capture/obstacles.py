"""Why the probe cannot follow a command, as far as its words and its programs' files tell."""

import mmap
import os
import re
import shutil
import stat
import sys
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from simspt.capture import elf
from simspt.capture.building import linked_mpis
from simspt.capture.launching import sbatch_waits
from simspt.support.errors import InputError

DYNAMIC_LINKER = re.compile(r"ld(64)?(-[\w.-]+)?\.so[.\d]*")

_LAUNCHED = "launched.log"  # Written by probe/launches.c.
_IDENTITY = 20  # The bytes of an ELF header up to the end of the processor's number.
_WRAPPER = re.compile(
    r"(mpirun|mpiexec|orterun|prterun)(\.\w+)?|srun|aprun|jsrun|env|nice|nohup|numactl|taskset"
    rf"|time|timeout|stdbuf|{DYNAMIC_LINKER.pattern}"
)
_STARTS_PROGRAMS = (b"execve\0", b"/bin/sh\0", b"os/exec")
_INSIDE_AN_MPI = (b"ompi_mpi_init", b"MPIR_CVAR_BCAST_")  # Texts that outlast stripping.


class _Launch(NamedTuple):
    role: str  # A "rank" of a job, a "batch" job's sbatch that does not wait, or another "program".
    job: str
    program: str


def refuse_unrecordable(command: Sequence[str]) -> None:
    """Only where it is plain which word is the program: an option's value may name one too."""
    programs = [*_programs(command).values()]
    is_plain = len(programs) == 1 or (programs and programs[0] == shutil.which(command[0]))
    if is_plain and (cause := obstacle(Path(programs[0]), surely=True)):
        raise InputError(cause)


def only_submits(command: Sequence[str]) -> bool:
    """Whether it is an sbatch that returns before its job has run."""
    program, *options = command[min(_programs(command), default=0) :]
    return Path(program).name == "sbatch" and not sbatch_waits(options)


def _programs(command: Sequence[str]) -> dict[int, str]:
    """By position, the words that name a program other than a wrapper."""
    return {
        index: path
        for index, word in enumerate(command)
        if not _WRAPPER.fullmatch(Path(word).name) and (path := shutil.which(word))
    }


def note_launch(folder: Path, program: str) -> None:
    """For the one program that the probe does not see being started."""
    (folder / _LAUNCHED).write_bytes(os.fsencode(f"program\t\t{program}\n"))


def has_submitted(folders: Iterable[Path]) -> bool:
    """Whether a script ran sbatch without waiting, so that records may yet arrive."""
    return any(launch.role == "batch" for launch in _launches(folders))


def has_launched(folders: Iterable[Path]) -> bool:
    """Whether the command started ranks or a batch job, and so is not itself what was meant."""
    return any(launch.role != "program" for launch in _launches(folders))


def obstacles_met(folders: Iterable[Path]) -> list[str]:
    """Why the probe may have missed programs that were launched while it recorded."""
    return [cause for path in _files(_launches(folders)) if (cause := obstacle(path))]


def missed_jobs(folders: Iterable[Path], recorded: Container[str]) -> list[str]:
    """Why jobs were missed. What the ranks of `recorded` ones ran besides was only a helper."""
    ranks = {launch for launch in _launches(folders) if launch.role == "rank"}
    strangers = _files(launch for launch in ranks if launch.job not in recorded)
    suspects = [path for path in _files(ranks) if path in strangers or _is_of_own_mpi(path)]
    return [cause for path in suspects if (cause := obstacle(path, surely=True))]


def _launches(folders: Iterable[Path]) -> set[_Launch]:
    logs = (path for folder in folders for path in folder.rglob(_LAUNCHED))
    lines = (line for log in logs for line in os.fsdecode(log.read_bytes()).split("\n"))
    return {_Launch(*line.split("\t", 2)) for line in lines if line.count("\t") >= 2}


def _files(launches: Iterable[_Launch]) -> list[Path]:
    found = map(shutil.which, {launch.program for launch in launches})
    return sorted({Path(path) for path in found if path})


def _is_of_own_mpi(program: Path) -> bool:
    try:
        return _has_mpi_inside(program)
    except (OSError, ValueError):  # The latter: an empty file.
        return False


def obstacle(program: Path, *, surely: bool = False) -> str | None:
    """With `surely`, a program is let pass if it may start others, which the probe can follow."""
    try:
        cause = _cause(program, surely)
    except OSError:
        return None
    return cause and f"{program} {cause}"


def _cause(program: Path, surely: bool) -> str | None:
    own, other = _identity(Path(sys.executable)), _identity(program)
    if other[:4] != own[:4]:
        return None
    if _changes_identity(program):
        return (
            "is set-user-ID, set-group-ID or has file capabilities, so the system preloads nothing "
            "into it. Record a plain copy of it."
        )
    if _has_mpi_inside(program):
        return "has its MPI linked in statically, out of the probe's sight. Link it dynamically."
    if surely and _holds(program, _STARTS_PROGRAMS):
        return None
    if other[4] != own[4]:
        return "is a 32-bit program, which cannot be recorded. Build it for 64 bits."
    if other[18:] != own[18:]:
        return "is built for another kind of processor. Run simspt on a host of that kind."
    if not elf.interpreter(program) and not elf.is_library(program):
        return "is statically linked, so the probe cannot be loaded into it. Link it dynamically."
    if b"ld-musl" in elf.interpreter(program):
        return "is linked to musl, and the probe needs glibc. Build it with glibc."
    if not surely and elf.imports(program, ["dlmopen"]):
        return "loads libraries with dlmopen, which hides them from the probe. Use dlopen."
    return None


def _identity(program: Path) -> bytes:
    with program.open("rb") as file:
        return file.read(_IDENTITY)


def _changes_identity(program: Path) -> bool:
    status = program.stat()
    if os.statvfs(program).f_flag & os.ST_NOSUID:
        return False
    return bool(
        (status.st_mode & stat.S_ISUID and status.st_uid != os.getuid())
        or (status.st_mode & stat.S_ISGID and status.st_gid != os.getgid())
        or (os.getuid() and "security.capability" in os.listxattr(program))
    )


def _holds(program: Path, texts: Iterable[bytes]) -> bool:
    with program.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return any(content.find(text) >= 0 for text in texts)


def _has_mpi_inside(program: Path) -> bool:
    is_launcher = _WRAPPER.fullmatch(program.name)
    return not is_launcher and _holds(program, _INSIDE_AN_MPI) and not linked_mpis([str(program)])

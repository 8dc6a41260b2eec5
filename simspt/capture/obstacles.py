"""Why the probe cannot follow a program, as far as the program's file tells."""

import mmap
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from simspt.capture import elf
from simspt.capture.mpi import libraries_of, linked_mpis
from simspt.support.errors import InputError

_LAUNCHED = "launched.log"  # Written by probe/launches.c.
_IDENTITY = 20  # The bytes of an ELF header up to the end of the processor's number.
_WRAPPER = re.compile(
    r"(mpirun|mpiexec|orterun|prterun)(\.\w+)?|srun|aprun|jsrun|env|nice|nohup|numactl|taskset"
    r"|time|timeout|stdbuf"
)
_STARTS_PROGRAMS = (b"execve\0", b"/bin/sh\0", b"os/exec")
_INSIDE_AN_MPI = (b"ompi_mpi_init", b"MPIR_CVAR_BCAST_")  # Texts that outlast stripping.
_INITS = {"MPI_Init", "MPI_Init_thread", "PMPI_Init", "PMPI_Init_thread", "mpi_init_", "dlopen"}

SESSIONS = "starts MPI only through sessions, which cannot be recorded. Have it call MPI_Init too."


def refuse_unrecordable(command: Sequence[str]) -> None:
    """Only where it is plain which word is the program: an option's value may name one too."""
    found = (shutil.which(word) for word in command if not _WRAPPER.fullmatch(Path(word).name))
    programs = [path for path in found if path]
    is_plain = len(programs) == 1 or (programs and programs[0] == shutil.which(command[0]))
    if is_plain and (cause := obstacle(Path(programs[0]), surely=True)):
        raise InputError(cause)


def note_launch(folder: Path, program: str) -> None:
    """For the one program that the probe does not see being started."""
    (folder / _LAUNCHED).write_bytes(os.fsencode(f"program\t{program}\n"))


def obstacles_met(folders: Iterable[Path], *, only_ranks: bool = False) -> list[str]:
    """Why the probe missed programs that were launched while it recorded into `folders`."""
    programs: dict[str, None] = {}
    for path in (path for folder in folders for path in folder.rglob(_LAUNCHED)):
        for line in os.fsdecode(path.read_bytes()).split("\n"):
            role, _, program = line.partition("\t")
            if role == "rank" or not only_ranks:
                programs[program] = None
    found = dict.fromkeys(filter(None, map(shutil.which, programs)))
    causes = (obstacle(Path(path), surely=only_ranks) for path in found)
    return [cause for cause in causes if cause]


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
    if not elf.interpreter(program):
        return "is statically linked, so the probe cannot be loaded into it. Link it dynamically."
    if b"ld-musl" in elf.interpreter(program):
        return "is linked to musl, and the probe needs glibc. Build it with glibc."
    if not surely and elf.imports(program, ["dlmopen"]):
        return "loads libraries with dlmopen, which hides them from the probe. Use dlopen."
    return SESSIONS if _has_only_sessions(program) else None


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


def _has_only_sessions(program: Path) -> bool:
    if not elf.imports(program, ["MPI_Session_init"]):
        return False
    mpis = linked_mpis([str(program)])
    of_mpi = {name for path in mpis.values() for name in (path.name, *libraries_of(path))}
    users = [path for name, path in libraries_of(program).items() if name not in of_mpi]
    return not any(elf.imports(path, _INITS) for path in (program, *users))

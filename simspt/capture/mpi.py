"""Finding the MPIs that a command may run on, and building an adapter for each.

A script can hide both the launcher and the program, so the last word is the probe's: it loads
the adapter that fits the library which the process really has.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from simspt.capture import elf
from simspt.capture.building import BuildError, adapter_sources, build_library
from simspt.errors import InputError

_LAUNCHER = re.compile(r"(?:mpirun|mpiexec|orterun|prterun)(\..+)?")
_MPI_LIBRARY = re.compile(r"libmpi(?:ch|_cray|_gnu\w*|_ibm|_abi)?(?:-\w+)?\.so[.\d]*")
_LINKED = re.compile(r"^\s*(\S+) => (/.*) \(0x", re.MULTILINE)


def find_mpi_compilers(command: Sequence[str] = ()) -> list[Path]:
    """Each distinct mpicc, the likeliest to fit `command` first."""
    candidates = [os.environ.get("MPICC", "")]
    candidates += [str(path.parents[1] / "bin/mpicc") for path in linked_mpis(command).values()]
    for program in _programs(command):
        for launcher in (program, program.resolve()):
            if named := _LAUNCHER.fullmatch(launcher.name):
                flavour = (named[1] or "").replace(".hydra", ".mpich")
                candidates.append(str(launcher.with_name(f"mpicc{flavour}")))
    candidates += ["mpicc", str(Path(sys.prefix, "bin/mpicc")), "mpicc.openmpi", "mpicc.mpich"]
    found = [Path(path).absolute() for path in map(shutil.which, candidates) if path]
    return list(_distinct(found))


def _distinct(paths: list[Path]) -> Iterator[Path]:
    seen = set()
    for path in paths:
        if path.resolve() not in seen:
            seen.add(path.resolve())
            yield path


def linked_mpis(command: Sequence[str]) -> dict[str, Path]:
    """The MPI libraries that the programs in `command` are linked to, by the name they ask for."""
    found = {}
    for program in _programs(command):
        if elf.needed_libraries(program) and shutil.which("ldd"):
            listing = subprocess.run(["ldd", program], capture_output=True, errors="replace").stdout
            for name, path in _LINKED.findall(listing):
                if _MPI_LIBRARY.fullmatch(name):
                    found[name] = Path(path)
    return found


def build_adapters(command: Sequence[str], mpicc: str | None = None) -> dict[str, Path]:
    """An adapter for each MPI that `command` may use, by the name of its library."""
    if mpicc and not shutil.which(mpicc):
        raise InputError(f"--mpicc {mpicc}: there is no such program.")
    compilers = [Path(shutil.which(mpicc) or mpicc)] if mpicc else find_mpi_compilers(command)
    linked = linked_mpis(command)
    adapters: dict[str, Path] = {}
    failures = []
    for compiler in compilers:
        try:
            adapter = build_library(adapter_sources(), compiler)
        except BuildError as error:
            failures.append(f" {error}")
            continue
        for library in filter(_MPI_LIBRARY.fullmatch, elf.needed_libraries(adapter)):
            adapters.setdefault(library, adapter)
        if linked and linked.keys() <= adapters.keys():
            break
    if misfits := sorted(linked.keys() - adapters.keys()):
        what = f"{mpicc} does not fit" if mpicc else "no mpicc found here fits"
        raise InputError(
            f"The program runs on {linked[misfits[0]]}, which {what}. "
            f"Name that MPI's compiler with --mpicc.{''.join(failures[:1])}"
        )
    if mpicc and failures:
        raise BuildError(failures[0].strip())
    return adapters


def _programs(command: Sequence[str]) -> list[Path]:
    """The words of `command`, and of `sh -c` text in it, that name an executable file."""
    words = [part for word in command for part in (word, *_split(word))]
    found = (shutil.which(word) for word in dict.fromkeys(words) if "\0" not in word)
    return [Path(path).absolute() for path in found if path]


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()

"""Compiling simspt's C code on first use, and keeping the result."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from simspt.support.cache import cache_folder, caching, is_cached
from simspt.support.errors import SimsptError
from simspt.support.progress import stage

PROBE_FOLDER = Path(__file__).parents[1] / "probe"

_LIBRARY_FLAGS = ("-fPIC", "-shared", "-fvisibility=hidden", "-Wl,--as-needed", "-ldl", "-pthread")


class BuildError(SimsptError):
    """There is no compiler, or it failed."""


def core_sources() -> list[Path]:
    """The part of the probe that is preloaded. It needs no MPI."""
    return sorted(PROBE_FOLDER.glob("*.c"))


def adapter_sources() -> list[Path]:
    return sorted(PROBE_FOLDER.glob("mpi/*.c"))


def build_library(
    sources: Sequence[Path], compiler: Path | None = None, flags: Sequence[str] = ()
) -> Path:
    """A shared library, built with `compiler` or else the system's. It may include probe.h.

    SIMSPT_CFLAGS adds flags, such as a sanitizer's.
    """
    extra = shlex.split(os.environ.get("SIMSPT_CFLAGS", ""))
    return _build(sources, compiler, [f"-I{PROBE_FOLDER}", *_LIBRARY_FLAGS, *flags, *extra], ".so")


def build_program(
    sources: Sequence[Path], compiler: Path | None = None, flags: Sequence[str] = ()
) -> Path:
    return _build(sources, compiler, flags, "")


def c_compiler() -> list[str]:
    """$CC, or the first of the usual names."""
    for words in (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]):
        if words and (found := shutil.which(words[0])):
            return [found, *words[1:]]
    raise BuildError("There is no C compiler. Install gcc, or name one in CC.")


def _build(
    sources: Sequence[Path], compiler: Path | None, flags: Sequence[str], suffix: str
) -> Path:
    command = [*([str(compiler)] if compiler else c_compiler()), "-O2", "-std=gnu11"]
    folder = cache_folder("builds", _fingerprint([*command, *flags], sources))
    product = folder / (f"libsimspt{suffix}" if suffix else sources[0].stem)
    if is_cached(product):
        return product
    with stage(f"Compiling with {Path(command[0]).name}"), caching(product) as scratch:
        _run([*command, *map(str, sources), *flags, "-o", str(scratch)])
    return product


def _run(command: list[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"Cannot run {command[0]}: {error.strerror}.") from error
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if line.strip("- ")]
        reason = next((line for line in lines if "error" in line), " ".join(lines[:2]))
        raise BuildError(f"{command[0]} could not compile simspt's C code: {reason}")


def _fingerprint(command: list[str], sources: Sequence[Path]) -> str:
    """Changes with the code, the MPI behind a compiler's name, and the kind of host."""
    compiler = Path(command[0]).resolve()
    facts = [*command, str(compiler), platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")]
    facts += map(str, sources)  # Debug information holds their paths.
    facts.append(str(compiler.stat().st_mtime_ns if compiler.exists() else 0))
    digest = hashlib.sha256(repr(facts).encode())
    folders = sorted({source.parent for source in sources})
    headers = [path for folder in (*folders, PROBE_FOLDER) for path in sorted(folder.glob("*.h"))]
    for path in (*sources, *headers):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]

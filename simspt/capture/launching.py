"""Running a user's command with a library preloaded into each of its processes."""

import hashlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import IO

from simspt.capture import slurm_exports
from simspt.support.cache import cache_folder, caching, is_cached
from simspt.support.errors import InputError

_OPEN_MPI_LIST = "OMPI_MCA_mca_base_env_list"
_OPEN_MPI_4_FILES = "OMPI_MCA_mca_base_envar_file_prefix"
_OPEN_MPI_5_PATTERNS = "PMIX_MCA_pmdl_ompi_include_envars"
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def preloading(
    preload: Sequence[Path], env: Mapping[str, str], folder: Path | None = None
) -> dict[str, str]:
    """The variables that put `preload` and `env` into every rank, on any host.

    They refer to small files, which are written in `folder` or else in the cache.
    """
    if not preload:
        return dict(env)
    for library in preload:
        if set(str(library)) & set(" :"):
            raise InputError(
                f"{library} cannot be preloaded, as its path has a space or a colon. "
                "Set SIMSPT_CACHE to another folder."
            )
    present = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    # A sanitizer's runtime must come first.
    first = [name for name in present if "san.so" in name]
    libraries = [*first, *map(str, preload), *(name for name in present if name not in first)]
    variables = {**env, "LD_PRELOAD": ":".join(libraries)}
    settings = {name: value for name, value in env.items() if name != "LD_PRELOAD"}
    prolog = _kept(slurm_exports.task_prolog(settings), "prolog-{}.sh", folder, 0o755)
    carriers = slurm_exports.carriers(preload, settings, prolog)
    return variables | _forwarding(sorted(variables), folder) | carriers


def _forwarding(names: list[str], folder: Path | None) -> dict[str, str]:
    """MPICH passes the whole environment to other hosts, but Open MPI must be told."""
    if listed := os.environ.get(_OPEN_MPI_LIST):
        return {_OPEN_MPI_LIST: ";".join([listed, *names])}
    # Open MPI 4 refuses that list together with a user's -x, but takes a file of more -x.
    file = _kept("".join(f"-x {name}\n" for name in names), "forward-{}.conf", folder, 0o644)
    files = [*os.environ.get(_OPEN_MPI_4_FILES, "").split(","), str(file)]
    patterns = [os.environ.get(_OPEN_MPI_5_PATTERNS, "OMPI_*,OPAL_*"), *names]
    return {
        _OPEN_MPI_4_FILES: ",".join(dict.fromkeys(filter(None, files))),
        _OPEN_MPI_5_PATTERNS: ",".join(patterns),
    }


def _kept(text: str, name: str, folder: Path | None, mode: int) -> Path:
    """A file that holds `text`. A digest of it goes into `name`, so launches can share it."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    file = (folder or cache_folder("launches")) / name.format(digest)
    if not is_cached(file):
        with caching(file) as scratch:
            scratch.write_text(text)
            scratch.chmod(mode)
    return file


def launch(
    command: Sequence[str],
    preload: Sequence[Path] = (),
    env: Mapping[str, str] | None = None,
    output: int | IO[bytes] | None = None,
    errors: int | IO[bytes] | None = None,
) -> int:
    """Run `command` to its end. Returns its exit status, or 128 plus the signal that ended it.

    Signals that would end simspt go to the command instead, so that its files can be gathered.
    """
    added = preloading(preload, env or {})
    words, variables = slurm_exports.with_exports(command, {**os.environ, **added}, sorted(added))
    try:
        child = subprocess.Popen(
            words, env=variables, stdout=output, stderr=errors, close_fds=False
        )
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from error
    with _passing_signals(child) as received:
        status = child.wait()
    return 128 - status if status < 0 else status or (128 + received[0] if received else 0)


def input_rewinder() -> Callable[[], object]:
    """With `< FILE`, every run must read the file from where the first did."""
    with suppress(OSError):
        start = os.lseek(0, 0, os.SEEK_CUR)
        return lambda: os.lseek(0, start, os.SEEK_SET)
    return lambda: None


@contextmanager
def _passing_signals(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, _frame: FrameType | None) -> None:
        # A terminal has already sent Ctrl-C to the child, and a second one makes mpirun rash.
        if received or number != signal.SIGINT or not _in_foreground():
            child.send_signal(number)
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    heeded = [n for n in _ENDING_SIGNALS if is_main and signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    for descriptor in range(3):
        try:
            return os.tcgetpgrp(descriptor) == os.getpgrp()
        except OSError:
            continue
    return False

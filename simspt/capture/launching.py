"""Running a user's command with a library preloaded into each of its processes, on any host.

Whatever Slurm's --export says, and wherever it is said, Slurm passes on the variables named
SLURM_*. So ours travel under such names too, and a task prolog gives them their own names back.
A batch script has no prolog, so sbatch's list of exports is made longer instead. No variable that
the user held back is passed on.
"""

import hashlib
import os
import re
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import IO

from simspt.support.cache import cache_folder, caching, is_cached
from simspt.support.errors import InputError
from simspt.support.files import PathLike
from simspt.support.masking import masked_line

CARRIER = "SLURM_SIMSPT_"

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OPEN_MPI_LIST = "OMPI_MCA_mca_base_env_list"
_OPEN_MPI_4_FILES = "OMPI_MCA_mca_base_envar_file_prefix"
_OPEN_MPI_5_PATTERNS = "PMIX_MCA_pmdl_ompi_include_envars"
_PROLOG, _USERS_PROLOG = "SLURM_TASK_PROLOG", f"{CARRIER}TASK_PROLOG"
_LISTS = ("SBATCH_EXPORT", "SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV")
_DIRECTIVE = re.compile(r"""^#SBATCH\s(?:[^#\n]*\s)?--export[=\s]\s*["']?([^\s"'#]+)""", re.M)
_WAIT = re.compile(r"--wait|-[HkOQsv]*W[HkOQsvW]*")  # Also among other flags.
_LONGEST_HEADER = 1 << 16

# Slurm sets each `export NAME=VALUE` that this prints. It has no PATH, so it uses only built-ins.
_SCRIPT = """\
#!/bin/sh
case $SLURM_SIMSPT_TASK_PROLOG in
*/*) "$SLURM_SIMSPT_TASK_PROLOG" || exit ;;
?*) "./$SLURM_SIMSPT_TASK_PROLOG" || exit ;;
esac
# If the environment came without LD_PRELOAD, the user took it out.
[ "$SIMSPT_SAMPLE_NS" ] && [ -z "$LD_PRELOAD" ] && exit
ours=$SLURM_SIMSPT_LD_PRELOAD
case $LD_PRELOAD in
*"$ours"*) ;;
*san.so*) printf 'export LD_PRELOAD=%s\\n' "$LD_PRELOAD:$ours" ;;
*) printf 'export LD_PRELOAD=%s\\n' "$ours${LD_PRELOAD:+:$LD_PRELOAD}" ;;
esac
"""
_RESTORE = """[ "${{{0}+set}}" ] || printf 'export {0}=%s\\n' "$SLURM_SIMSPT_{0}"\n"""


def split_command(command: Sequence[PathLike] | str) -> list[str]:
    try:
        return shlex.split(command) if isinstance(command, str) else [*map(str, command)]
    except ValueError as error:
        raise InputError(
            f"Cannot split {masked_line(str(command))!r} into words: {error}."
        ) from error


def launch(
    command: Sequence[str],
    preload: Sequence[Path] = (),
    env: Mapping[str, str] | None = None,
    output: int | IO[bytes] | None = None,
) -> int:
    """Run `command` to its end. Returns its exit status, or 128 plus the signal that ended it.

    Signals that would end simspt go to the command instead, so that its files can be gathered.
    """
    added = preloading(preload, env or {})
    words, variables = with_exports(command, {**os.environ, **added}, sorted(added))
    child: subprocess.Popen[bytes] | None = None
    received: list[int] = []

    def relay(number: int, _frame: FrameType | None) -> None:
        # A terminal has already sent Ctrl-C to the child, and a second one makes mpirun rash.
        if child and (received or number != signal.SIGINT or not _in_foreground()):
            child.send_signal(number)
        received.append(number)

    # It listens from before the child starts, so that no signal can leave an orphan.
    with _handling_signals(relay):
        try:
            child = subprocess.Popen(words, env=variables, stdout=output, close_fds=False)
        except OSError as error:
            raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from error
        if received:
            child.send_signal(received[0])
        status = child.wait()
    return 128 - status if status < 0 else status or (128 + received[0] if received else 0)


def input_rewinder() -> Callable[[], object]:
    """With `< FILE`, every run must read the file from where the first did."""
    with suppress(OSError):
        start = os.lseek(0, 0, os.SEEK_CUR)
        return lambda: os.lseek(0, start, os.SEEK_SET)
    return lambda: None


@contextmanager
def _handling_signals(relay: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    heeded = [n for n in _ENDING_SIGNALS if is_main and signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, relay) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    for descriptor in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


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
    return variables | _forwarding(sorted(variables), folder) | _carriers(preload, env, folder)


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


def _carriers(
    preload: Sequence[Path], env: Mapping[str, str], folder: Path | None
) -> dict[str, str]:
    """The variables that make srun run our task prolog, and those that it reads."""
    names = sorted(n for n in env if n.isascii() and n.isidentifier() and n != "LD_PRELOAD")
    prolog = _kept(_SCRIPT + "".join(map(_RESTORE.format, names)), "prolog-{}.sh", folder, 0o755)
    return {
        **{CARRIER + name: env[name] for name in names},
        f"{CARRIER}LD_PRELOAD": ":".join(map(str, preload)),
        # Where an outer simspt has set the prolog, it has also saved the user's.
        _USERS_PROLOG: os.environ.get(_USERS_PROLOG, os.environ.get(_PROLOG, "")),
        _PROLOG: str(prolog),
        f"{CARRIER}PROLOG": str(prolog),  # For probe/launcher_options.c, if srun is given another.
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


def with_exports(
    command: Sequence[str], environment: Mapping[str, str], names: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """`command` and its `environment`, with `names` added to each list of exports in them."""
    words, variables = list(command), dict(environment)
    if not names:
        return words, variables
    start = next((i for i, word in enumerate(words) if Path(word).name == "sbatch"), len(words))
    for index in range(start + 1, len(words)):
        option, _, listed = words[index].partition("=")
        if option == "--export" and listed:
            words[index] = f"--export={_longer(listed, names)}"
        elif words[index - 1] == "--export":
            words[index] = _longer(words[index], names)
        elif header := _script_header(words[index]):
            if directives := _DIRECTIVE.findall(header):
                variables.setdefault("SBATCH_EXPORT", directives[-1])
            break  # The other words are the script's own.
    return words, variables | {n: _longer(variables[n], names) for n in _LISTS if variables.get(n)}


def _longer(listed: str, names: Sequence[str]) -> str:
    if listed.upper() == "ALL":
        return listed
    return ",".join(names if listed.upper() in ("NONE", "NIL") else [listed, *names])


def sbatch_waits(options: Sequence[str]) -> bool:
    """Whether sbatch, with these words after it, returns only once its job has ended."""
    for word in options:
        if _WAIT.fullmatch(word):
            return True
        if header := _script_header(word):
            directives = re.findall(r"^#SBATCH(\s[^#\n]*)", header, re.MULTILINE)
            if any(map(_WAIT.fullmatch, "".join(directives).split())):
                return True
            break  # The other words are the script's own.
    return "SBATCH_WAIT" in os.environ


def _script_header(word: str) -> str:
    """The comments that a batch script begins with, after which sbatch reads no directive."""
    with suppress(OSError):
        if Path(word).is_file():
            with Path(word).open(errors="replace") as file:
                header = re.match(r"#!.*\n(?:[ \t]*(?:#.*)?\n)*", file.read(_LONGEST_HEADER))
            return header[0] if header else ""
    return ""

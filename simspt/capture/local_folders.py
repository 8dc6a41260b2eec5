"""Hosts that share no file system: the user's own launcher carries the probe out and the records
back, so nothing else need be installed or reachable. Hosts need sh, tar, gzip and base64."""

import base64
import io
import re
import subprocess
import tarfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from simspt.capture.mpi import linked_mpis
from simspt.support.errors import InputError, SimsptError
from simspt.support.progress import stage

_LONGEST_ARGUMENT = 120_000  # Open MPI joins all arguments into one, and Linux takes 128 KiB.
_PYTHON = re.compile(r"python[\d.]*")

# Each runs once for every rank. Making a folder is atomic, so it picks one rank on each host.
_UNPACK = """cd / && mkdir -p "$0" && cd "$0" || exit
mkdir "sent.$1" 2>/dev/null || exit 0
printf %s "$2" >>archive || exit
[ "$1" != last ] || { mktemp host.XXXXXXXXXX >/dev/null && base64 -d archive | tar xzf -; }"""
_LIST = 'cd "$0" && echo " simspt:$(ls -d host.*)"'
_PACK = """cd "$0" && [ -e "$1" ] && mkdir fetched 2>/dev/null || exit 0
find . -name '*.log' -o -name '*.records' | tar czf - -T - | base64 | sed 's/^/ simspt:/'"""
_REMOVE = 'rm -rf -- "$0" 2>/dev/null; :'
_ANSWER = re.compile(r" simspt:(\S+)")


class LocalFolders:
    """A new folder of the same name on every host of a job."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._launcher, self._folder = _launcher_of(command), folder

    def send(self, files: Sequence[Path]) -> None:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz") as tar:
            for path in files:
                tar.add(path, path.name)
        text = base64.b64encode(archive.getvalue()).decode()
        for at in range(0, len(text), _LONGEST_ARGUMENT):
            piece = "last" if at + _LONGEST_ARGUMENT >= len(text) else str(at)
            self._on_hosts(_UNPACK, piece, text[at : at + _LONGEST_ARGUMENT])

    def whereabouts(self) -> str:
        return (
            f"The records are in {self._folder} on each host. "
            "Copy them here, and give the copies to simspt record --merge."
        )

    def fetch(self, destination: Path) -> None:
        """One host at a time, as a launcher may mix the output of several within a line."""
        try:
            hosts = sorted(set(self._on_hosts(_LIST)))
            with stage("Fetching the records", len(hosts)) as advance:
                for host in hosts:
                    _unpack("".join(self._on_hosts(_PACK, host)), destination)
                    advance(1)
        except (SimsptError, OSError, tarfile.TarError, ValueError, zlib.error, EOFError) as error:
            reason = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise SimsptError(
                f"The records did not arrive whole: {reason}. {self.whereabouts()}"
            ) from error

    def remove(self) -> None:
        """What cannot be removed is left, as it must not cost the run."""
        with suppress(SimsptError):
            self._on_hosts(_REMOVE)

    def _on_hosts(self, script: str, *arguments: str) -> list[str]:
        done = subprocess.run(
            [*self._launcher, "sh", "-c", script, str(self._folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode:
            reason = next((line for line in done.stderr.splitlines() if line.strip("- ")), "")
            raise SimsptError(f"Cannot use {self._folder} on every host. {reason}".strip())
        return _ANSWER.findall(done.stdout)


def _unpack(text: str, destination: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(text))) as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                (destination / Path(member.name).name).write_bytes(content.read())


def _launcher_of(command: Sequence[str]) -> list[str]:
    """The words before the program."""
    for index, word in enumerate(command):
        is_program = _PYTHON.fullmatch(Path(word).name) or linked_mpis([word])
        if index and is_program and ":" not in command and " " not in word:
            return list(command[:index])
    raise InputError(
        "--local-folder needs a launcher followed by one MPI program or python. "
        "For a script, use --prepare and --merge."
    )

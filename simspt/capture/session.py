"""Running a command under the probe, so that its records end up in one folder."""

import secrets
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from simspt.capture.building import build_library, core_sources
from simspt.capture.launching import launch, preloading
from simspt.capture.local_folders import LocalFolders
from simspt.capture.mpi import fit_mpi
from simspt.capture.obstacles import note_launch, refuse_unrecordable
from simspt.capture.processes import read_processes
from simspt.support.errors import InputError, suggestion
from simspt.support.progress import if_interrupted

CLOCKS = ("wall", "cpu")

# A sample costs up to 25 us in a virtual machine. The period is not a round number, so that it
# does not keep step with a program's own rhythm.
_SAMPLE_PERIOD_NS = 1_531_000
_PATIENCE_S = 3.0


@dataclass(frozen=True)
class Probe:
    core: Path
    adapters: Mapping[str, Path]
    clock: str = "wall"
    sampling: bool = True

    @classmethod
    def build(
        cls,
        command: Sequence[str],
        mpicc: str | None = None,
        clock: str = "wall",
        sampling: bool = True,
    ) -> Self:
        if clock not in CLOCKS:
            raise InputError(f"There is no clock {clock!r}. {suggestion(clock, CLOCKS)}")
        refuse_unrecordable(command)
        fit = fit_mpi(command, mpicc)
        return cls(build_library(core_sources(), flags=fit.flags), fit.adapters, clock, sampling)

    def variables(self, folder: Path) -> dict[str, str]:
        """What the preloaded core reads."""
        return {
            # Open MPI 4 does not pass a value with `=` in it to other hosts.
            "SIMSPT_FOLDER": str(folder.absolute()).replace("%", "%25").replace("=", "%3D"),
            "SIMSPT_ADAPTERS": ":".join(f"{name}:{path}" for name, path in self.adapters.items()),
            "SIMSPT_CLOCK": self.clock,
            "SIMSPT_SAMPLE_NS": str(_SAMPLE_PERIOD_NS if self.sampling else 0),
        }

    def install(self, folder: Path) -> dict[str, str]:
        """Copy the probe into `folder`. Returns the whole environment for recording there."""
        folder = folder.absolute()
        adapters = {name: folder / f"adapter-{name}" for name in self.adapters}
        copy = replace(self, core=folder / self.core.name, adapters=adapters)
        environment = preloading([copy.core], copy.variables(folder), folder)
        shutil.copy(self.core, copy.core)
        for name, path in adapters.items():
            shutil.copy(self.adapters[name], path)
        return environment

    def run(
        self,
        command: Sequence[str],
        folder: Path,
        env: Mapping[str, str],
        stdout: int | None = None,
        local_folder: Path | None = None,
    ) -> int:
        """Returns the exit status. With `local_folder`, each host writes there first."""
        note_launch(folder, command[0])
        if local_folder is None:
            status = launch(command, [self.core], {**env, **self.variables(folder)}, stdout)
            if status:
                _await_stragglers(folder)
            return status
        local = local_folder.absolute() / f"simspt-{secrets.token_hex(4)}"
        hosts = LocalFolders(command, local)
        local.mkdir(parents=True)
        try:
            environment = self.install(local)
            hosts.send(sorted(local.iterdir()))
        except BaseException:
            shutil.rmtree(local, ignore_errors=True)
            raise
        with if_interrupted(hosts.whereabouts):
            status = launch(command, env={**env, **environment}, output=stdout)
            hosts.fetch(folder)
        hosts.remove()
        shutil.rmtree(local, ignore_errors=True)
        return status


def _await_stragglers(folder: Path) -> None:
    """Ranks outlive a launcher that was killed, and go on writing for a moment."""
    here = [p.pid for p in read_processes([folder]) if p.host == socket.gethostname()]
    deadline = time.monotonic() + _PATIENCE_S
    while any(Path(f"/proc/{pid}/exe").exists() for pid in here) and time.monotonic() < deadline:
        time.sleep(0.05)

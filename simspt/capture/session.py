"""One recording: the folder that its processes write to, and the variables that tell them so."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from simspt import __version__
from simspt.capture.building import build_library, core_sources
from simspt.capture.mpi import build_adapters
from simspt.errors import InputError, suggestion

CLOCKS = ("wall", "cpu")

# Not a round number, so that it does not keep step with a program's own rhythm.
_SAMPLE_PERIOD_NS = 997_000
_PROVENANCE = "simspt.json"


@dataclass(frozen=True)
class Probe:
    core: Path
    adapters: Mapping[str, Path]
    clock: str = "wall"
    sampling: bool = True

    @classmethod
    def build(
        cls, command: Sequence[str], mpicc: str | None, clock: str, sampling: bool
    ) -> "Probe":
        if clock not in CLOCKS:
            raise InputError(f"There is no clock {clock!r}. {suggestion(clock, CLOCKS)}")
        adapters = build_adapters(command, mpicc)
        return cls(build_library(core_sources()), adapters, clock, sampling)

    def variables(self, folder: Path) -> dict[str, str]:
        return {
            "SIMSPT_FOLDER": str(folder.absolute()),
            "SIMSPT_ADAPTERS": ":".join(f"{name}={path}" for name, path in self.adapters.items()),
            "SIMSPT_CLOCK": self.clock,
            "SIMSPT_SAMPLE_NS": str(_SAMPLE_PERIOD_NS if self.sampling else 0),
        }


def leave_provenance(folder: Path, command: Sequence[str], parameters: Mapping[str, float]) -> None:
    """Beside the records, so that they can be merged even if this process is killed."""
    facts: dict[str, Any] = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "simspt": __version__,
        "parameters": dict(parameters),
    }
    if command:
        facts["command"] = list(command)
    (folder / _PROVENANCE).write_text(json.dumps(facts))


def read_provenance(folders: Sequence[Path]) -> dict[str, Any]:
    for path in (folder / _PROVENANCE for folder in folders):
        try:
            return dict(json.loads(path.read_text()))
        except FileNotFoundError:
            continue
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged. Delete it to merge without it.") from error
    return {}

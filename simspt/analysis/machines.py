"""`machines`: the presets, or one machine with the text of its file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from simspt.analysis.results import Result
from simspt.machine.file import as_toml, preset_files
from simspt.machine.machine import preset, resolve_machine
from simspt.support.files import PathLike
from simspt.support.units import NS_PER_S

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, kw_only=True)
class MachineList(Result):
    machines: pd.DataFrame
    toml: str | None = None


def machines(name: PathLike | None = None) -> MachineList:
    """The presets, or one machine with its file's text. `latency_s` includes the overheads."""
    import pandas as pd

    listed = [resolve_machine(name)] if name else list(map(preset, preset_files()))
    rows = [
        {
            "name": machine.name,
            "latency_s": machine.empty_message_ns / NS_PER_S,
            "bandwidth_bytes_per_s": machine.bandwidth_bytes_per_s,
            "links": machine.links,
            "nominal": machine.nominal,
            "description": machine.description,
            "source": machine.source,
        }
        for machine in listed
    ]
    return MachineList(machines=pd.DataFrame(rows), toml=as_toml(listed[0]) if name else None)

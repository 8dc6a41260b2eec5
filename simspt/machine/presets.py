"""The machines that ship with simspt, and finding a machine by name or path."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from simspt.analysis.results import Result
from simspt.machine.file import as_toml, read_machine
from simspt.machine.machine import Machine
from simspt.machine.settings import is_parameter, with_settings
from simspt.support.errors import InputError, suggestion
from simspt.support.files import PathLike, models_folder
from simspt.support.units import NS_PER_S

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["is_parameter", "machines", "preset", "resolve_machine", "with_settings"]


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


def resolve_machine(machine: Machine | PathLike) -> Machine:
    """A machine as it is, the preset of that name, or else the machine in that file."""
    if isinstance(machine, Machine):
        return machine
    text = os.fspath(machine)
    is_name = isinstance(machine, str) and os.sep not in text and not text.endswith(".toml")
    if is_name and (text.lower() in preset_files() or not Path(text).exists()):
        return preset(text)
    return read_machine(text)


@cache
def preset(name: str) -> Machine:
    files = preset_files()
    if name.lower() not in files:
        raise InputError(f"No machine is called {name!r}. {suggestion(name, files)}")
    return read_machine(files[name.lower()])


@cache
def preset_files() -> dict[str, Path]:
    paths = (models_folder() / "machines").glob("*.toml")
    return dict(sorted((path.stem, path) for path in paths))

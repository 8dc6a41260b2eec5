"""A what-if as the user words it, and as the engine takes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from simspt.errors import InputError
from simspt.files import PathLike

if TYPE_CHECKING:
    from simspt.machine.machine import Machine

_EXAMPLES = {
    "speedup": '{"solve": "20%"}',
    "delay": '{"solve": "200us"}',
    "set": '{"latency": "x10"}',
}


@dataclass(frozen=True)
class Scenario:
    """Changes to a program and its machine, with values as on the command line."""

    speedup: Mapping[str, str] = field(default_factory=dict)
    delay: Mapping[str, str] = field(default_factory=dict)
    machine: Machine | PathLike | None = None
    set: Mapping[str, str | float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, example in _EXAMPLES.items():
            given = getattr(self, name) or {}
            if not isinstance(given, Mapping):
                raise InputError(f"{name} takes a mapping, as in {name}={example}.")
            object.__setattr__(self, name, MappingProxyType(dict(given)))

    def __bool__(self) -> bool:
        return bool(self.speedup or self.delay or self.set or self.machine is not None)

    def __or__(self, other: Scenario) -> Scenario:
        """Both what-ifs; where they name the same thing, `other` holds."""
        return Scenario(
            {**self.speedup, **other.speedup},
            {**self.delay, **other.delay},
            self.machine if other.machine is None else other.machine,
            {**self.set, **other.set},
        )


class Target(NamedTuple):
    """A site, perhaps on some ranks or at one visit only."""

    site: int
    ranks: tuple[int, ...] | None = None
    visit: int | None = None
    # Sites that one SITE option matched may overlap; their common time is sped up once.
    option: str | None = None


@dataclass(frozen=True)
class Change:
    """A scenario whose names and units have been resolved against one run."""

    speedups: tuple[tuple[Target, float], ...] = ()  # The share that is removed.
    delays: tuple[tuple[Target, float], ...] = ()
    machine: Machine | None = None  # None: the machine that was recorded on.

    def __add__(self, other: Change) -> Change:
        machine = self.machine if other.machine is None else other.machine
        return Change(self.speedups + other.speedups, self.delays + other.delays, machine)

    def __bool__(self) -> bool:
        return bool(self.speedups or self.delays or self.machine is not None)

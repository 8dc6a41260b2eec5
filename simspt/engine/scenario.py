"""A what-if as the user words it and as the engine takes it, and the sites that it names."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import NamedTuple

from simspt.graph.graph import Graph
from simspt.graph.sites import Site
from simspt.machine.machine import Machine
from simspt.support.errors import InputError
from simspt.support.files import PathLike

_EXAMPLES = {
    "speedup": '{"solve": "20%"}',
    "delay": '{"solve": "200us"}',
    "set": '{"latency": "x10"}',
}
_LIMITED = re.compile(r"(.+)@(\d+(?:-\d+)?(?:, ?\d+(?:-\d+)?)*)(?::(\d+))?", re.ASCII | re.DOTALL)
_NEAR_NAMES = 5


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

    def __or__(self, other: "Scenario") -> "Scenario":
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

    def __add__(self, other: "Change") -> "Change":
        machine = self.machine if other.machine is None else other.machine
        return Change(self.speedups + other.speedups, self.delays + other.delays, machine)

    def __bool__(self) -> bool:
        return bool(self.speedups or self.delays or self.machine is not None)


def select(graph: Graph, text: str) -> list[Target]:
    """The sites that an id, a name or a glob stands for, with any `@ranks:visit` after it."""
    pattern, ranks, visit = text, None, None
    limited = _LIMITED.fullmatch(text)
    if limited and not _named(graph.sites, text):
        pattern, ranks = limited[1], _ranks(limited[2], graph.ranks, text)
        visit = int(limited[3]) if limited[3] else None
    found = _named(graph.sites, pattern) or [
        index for index, site in enumerate(graph.sites) if fnmatchcase(site.name, pattern)
    ]
    if not found:
        raise InputError(f"No site matches {pattern}. {_advice(graph.sites, pattern)}")
    return [Target(site, ranks, visit, text if len(found) > 1 else None) for site in found]


def _named(sites: tuple[Site, ...], name: str) -> list[int]:
    by_id = [index for index, site in enumerate(sites) if site.id == name]
    return by_id or [index for index, site in enumerate(sites) if site.name == name]


def _ranks(text: str, rank_count: int, option: str) -> tuple[int, ...]:
    ranks: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition("-")
        low, high = int(first), int(last or first)
        if low > high:
            raise InputError(f"{option}: the ranks {part} run backwards. Write {high}-{low}.")
        if high >= rank_count:
            raise InputError(f"{option}: there is no rank {high}; the last is {rank_count - 1}.")
        ranks.update(range(low, high + 1))
    return tuple(sorted(ranks))


def _advice(sites: tuple[Site, ...], pattern: str) -> str:
    names = list(dict.fromkeys(site.name for site in sites))
    if "@" in pattern and any(fnmatchcase(name, pattern.rpartition("@")[0]) for name in names):
        return "Write ranks as in SITE@0,4-7 and a visit as in SITE@3:17."
    word = pattern.strip("*").lower()
    near = [name for name in names if word in name.lower()]
    near = near or difflib.get_close_matches(pattern.strip("*"), names, _NEAR_NAMES, cutoff=0.3)
    listing = "For all of them, see simspt sites."
    near = near or names
    return f"Near names: {', '.join(near[:_NEAR_NAMES])}. {listing}" if near else "It has none."

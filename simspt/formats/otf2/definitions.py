"""What an archive's references stand for: threads and their ranks, regions, communicators."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simspt.formats.otf2.library import UNDEFINED, LibraryError, RawDefinitions
from simspt.graph.tables import Threads
from simspt.support.arrays import NONE, Array, lookup
from simspt.support.text import demangled

_CPU_THREAD, _GPU, _METRIC = 1, 2, 3
_COMM_LOCATIONS, _COMM_GROUP, _COMM_SELF = 4, 5, 6
_MPI = 4
_GLOBAL_MEMBERS = 1


@dataclass(frozen=True)
class Location:
    id: int
    declared_events: int
    kind: str = "thread"


@dataclass(frozen=True)
class RegionDefinition:
    name: str
    role: int
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Communicator:
    members: Array  # Ranks of the whole run. Empty where each rank is alone in it.
    remote: Array | None = None  # The second group of an intercommunicator.
    names_world_ranks: bool = False

    def world_rank(self, peer: Array, own: Array) -> Array:
        """Who is meant by `peer` when the rank `own` says it; NONE if nobody."""
        if self.names_world_ranks:
            return peer
        if not len(self.members):
            return np.where(peer == 0, own, NONE)
        if self.remote is None:
            return _member(self.members, peer)
        is_local = np.isin(own, self.members)
        return np.where(is_local, _member(self.remote, peer), _member(self.members, peer))

    def rank_inside(self, own: Array) -> Array:
        if not len(self.members):
            return np.zeros(len(own), np.int64)
        return find(self.members, own)


def _member(members: Array, index: Array) -> Array:
    return lookup(members, np.where(index < len(members), index, NONE))


def find(keys: Array, wanted: Array) -> Array:
    """Where each of `wanted` is among `keys`, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    order = np.argsort(keys)
    row = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[row] == wanted, row, NONE)


@dataclass(frozen=True)
class Definitions:
    raw: RawDefinitions
    creator: str

    @property
    def ticks_per_second(self) -> int:
        if not self.raw["ClockProperties"] or not self.raw["ClockProperties"][-1][0]:
            raise LibraryError("It defines no clock")
        return int(self.raw["ClockProperties"][-1][0])

    @cached_property
    def regions(self) -> dict[int, RegionDefinition]:
        text = {ref: (raw or b"").decode(errors="replace") for ref, raw in self.raw["String"]}
        readable = demangled(text.get(name, "") for _, name, *_ in self.raw["Region"])
        return {
            ref: RegionDefinition(
                readable[text.get(name, "")] or f"region {ref}",
                role,
                text.get(file) or None,
                line if 0 < line < UNDEFINED else None,
            )
            for ref, name, _, _, role, _, _, file, line in self.raw["Region"]
        }

    @cached_property
    def from_eztrace(self) -> bool:
        """It does not sign its archives."""
        return any(region.name == "EZTrace finalize" for region in self.regions.values())

    @cached_property
    def locations(self) -> list[Location]:
        """The CPU threads in the graph's order, then all others."""
        kinds = {_GPU: "GPU stream", _METRIC: "metric location"}
        return [Location(ref, events) for *_, ref, events in self._threads] + [
            Location(ref, events, kinds.get(kind, "unknown location"))
            for ref, _, kind, events, _ in self.raw["Location"]
            if kind != _CPU_THREAD
        ]

    @cached_property
    def threads(self) -> Threads:
        host = {ref: parent for ref, _, _, parent in self.raw["LocationGroup"]}
        hosts = [host.get(process, UNDEFINED) for _, _, process, _, _ in self._threads]
        node = np.unique(hosts, return_inverse=True)[1]
        known = np.array(hosts) != UNDEFINED
        # EZTrace hangs all processes on one node, which it names after the program.
        node = np.where(known & (not self.from_eztrace), node, NONE)
        return Threads(np.array([rank for rank, *_ in self._threads]), node)

    @cached_property
    def communicators(self) -> dict[int, Communicator]:
        groups = {
            ref: (self._ranks(members), bool(flags & _GLOBAL_MEMBERS))
            for ref, _, kind, paradigm, flags, members in self.raw["Group"]
            if paradigm == _MPI and kind in (_COMM_GROUP, _COMM_SELF)
        }
        found = {
            ref: Communicator(groups[group][0], names_world_ranks=groups[group][1])
            for ref, _, group in self.raw["Comm"]
            if group in groups
        }
        for ref, _, one, other in self.raw["InterComm"]:
            if one in groups and other in groups:
                found[ref] = Communicator(groups[one][0], groups[other][0], groups[one][1])
        return found

    def _ranks(self, members: Array) -> Array:
        if ((members < 0) | (members > self.threads.rank[-1])).any():
            raise LibraryError("A communicator holds a rank that does not exist")
        return members

    @cached_property
    def _threads(self) -> list[tuple[int, bool, int, int, int]]:
        """Rank, whether it is a further thread, process, location and events of each, in order."""
        threads = {
            ref: (process, events)
            for ref, _, kind, events, process in self.raw["Location"]
            if kind == _CPU_THREAD
        }
        worlds = (
            members.view(np.uint64).tolist()
            for _, _, kind, paradigm, _, members in self.raw["Group"]
            if (kind, paradigm) == (_COMM_LOCATIONS, _MPI)
        )
        world: list[int] = next(worlds, [])
        if not threads or any(ref not in threads for ref in world):
            raise LibraryError("It defines no thread for some rank")
        # A tracer may put all ranks in one process. The first has the further threads, then.
        rank_of_main = {ref: rank for rank, ref in enumerate(world)}
        rank_of = {threads[ref][0]: rank_of_main[ref] for ref in reversed(world)}
        others = sorted({process for process, _ in threads.values()} - rank_of.keys())
        rank_of |= {process: len(world) + place for place, process in enumerate(others)}
        return sorted(
            (rank_of_main.get(ref, rank_of[process]), ref not in rank_of_main, process, ref, events)
            for ref, (process, events) in threads.items()
        )

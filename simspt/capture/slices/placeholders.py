"""Stand-ins for a slice's sites and call paths. A name depends on all the others in the run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simspt.capture.call_paths import PathBuilder
from simspt.capture.naming import CodeFiles, Namer
from simspt.capture.records import Process
from simspt.capture.trace import Trace
from simspt.graph.profile_tables import CallPaths
from simspt.graph.sites import SiteKind, SiteTable
from simspt.support.arrays import NONE, Array, group_ids


class Caller(NamedTuple):
    """One of the return addresses that a site stands for."""

    kind: SiteKind
    rank: int
    address: int
    call: str


class DeferringNamer(Namer):
    def __init__(self, processes: Sequence[Process], sites: SiteTable, read: CodeFiles) -> None:
        super().__init__(processes, sites, read)
        self.deferred: dict[int, Caller] = {}  # By site.

    def callers(
        self, kind: SiteKind, rank: Array, caller: Array, call: Sequence[str], name: Array
    ) -> Array:
        group, first = group_ids(rank, caller, name)
        rank, caller, name = rank[first], caller[first], name[first]
        file, offset = self._locate(rank, caller)
        place, example = group_ids(file, offset, name, np.where(file == NONE, rank, 0))
        sites = []
        for row in example.tolist():
            stands_for = Caller(kind, int(rank[row]), int(caller[row]), call[name[row]])
            sites.append(self.sites.add(kind, str(stands_for), call=stands_for.call))
            self.deferred[sites[-1]] = stands_for
        return np.array(sites, np.int32)[place][group]


class DeferringPaths(PathBuilder):
    """Each row of its table stands for a row of `samples`, and after those, of `calls`."""

    def __init__(self, namer: DeferringNamer) -> None:
        super().__init__(namer)
        self.any_function = self.sites.add("function", "[that of its path]")
        self.like_sample: dict[int, tuple[int, ...]] = {}  # By site: a rank, an address and a path.

    def of_distinct(
        self, written: object, samples: Array, count: Array, calls: Array
    ) -> tuple[Array, Array, Array]:
        self.samples, self.count, self.calls = samples, count, calls
        rows = np.arange(len(count) + calls.shape[1])
        return np.full(len(count), self.any_function), rows[: len(count)], rows[len(count) :]

    def of_samples(self, trace: Trace) -> tuple[Array, Array]:
        keys = trace.op_rank[trace.sample_op], trace.samples["address"], trace.samples["path"]
        with self._namer.read.lock:
            codes, which = self._namer.function_codes(*keys[:2])
        sites = [self.sites.add("function", f"[like {c.module} {c.function}]") for c in codes]
        site = np.array(sites, np.int64)[which]
        for row in group_ids(site)[1].tolist():
            self.like_sample[int(site[row])] = tuple(int(key[row]) for key in keys)
        return site, np.full(len(site), NONE)

    def table(self) -> CallPaths:
        return CallPaths(site=np.full(len(self.count) + self.calls.shape[1], self.any_function))

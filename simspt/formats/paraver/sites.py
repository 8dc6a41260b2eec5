"""Sites from what Extrae knows of the code: callers, sampled functions and locks."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from simspt.formats.paraver.calls import ParaverCalls, find_moments, in_order
from simspt.formats.paraver.records import Events
from simspt.formats.paraver.vocabulary import CHANNEL_OF, MPI_TYPES, Labels, Type
from simspt.graph.profile_tables import Samples
from simspt.graph.sites import SiteTable
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup


@dataclass(frozen=True)
class _CallSite:
    function: str | None
    call: str
    file: str | None = None
    line: int | None = None
    module: str | None = None

    @property
    def name(self) -> str:
        return f"{self.function}:{self.call}" if self.function else self.call


def name_ops(
    calls: ParaverCalls, events: Events, labels: Labels, acquires: Array, sites: SiteTable
) -> tuple[Array, Array]:
    """The site of each operation and of each context. Calls take their caller where it is known."""
    ops = calls.ops
    is_mpi = np.isin(calls.channel, [CHANNEL_OF[kind] for kind in MPI_TYPES])
    is_mpi &= ops.kind > OpKind.ENTER
    caller, line = (calls.detail(events, kind, is_mpi) for kind in (Type.CALLER, Type.CALLER_LINE))
    caller[acquires] = NONE
    group, first = group_ids(ops.site, caller, line)

    def place(op: int) -> _CallSite:
        site = calls.sites[ops.site[op]]
        function = labels.function(Type.CALLER, caller[op]) if caller[op] > 0 else None
        where = labels.place(Type.CALLER_LINE, line[op])
        return _CallSite(function or site.function, site.call or site.name, *where)

    region_site = np.full(len(calls.sites), NONE, np.int32)
    for index, known in enumerate(calls.sites):
        if known.kind == "region":
            region_site[index] = sites.add("region", known.name, function=known.name)
    site = lookup(region_site, ops.site[first])
    is_call = (ops.site[first] != NONE) & (site == NONE)
    places = {number: place(first[number]) for number in np.flatnonzero(is_call)}
    namesakes = Counter(found.name for found in set(places.values()))
    for number, found in places.items():
        clashes = namesakes[found.name] > 1 and found.line
        site[number] = sites.add(
            "lock" if caller[first[number]] == NONE else "call",
            f"{found.name}:{found.line}" if clashes else found.name,
            key=f"{found.name}:{found.line}" if found.line else None,
            **vars(found),
        )
    return site[group], region_site[calls.contexts.site]


def find_samples(
    calls: ParaverCalls, events: Events, labels: Labels, sites: SiteTable
) -> tuple[Samples, float]:
    """The samples that fall into computation, and the time between them."""
    taken = events.take(np.flatnonzero(events.of(Type.SAMPLE) & (events.value != 0)))
    taken = taken.take(in_order(taken.thread, taken.time))
    if not len(taken):
        return Samples.empty(), 0.0
    gaps = np.diff(taken.time)[np.diff(taken.thread) == 0]
    op = find_moments(calls.ops.thread, calls.ops.end, taken.thread, taken.time, after=True)
    computing = (op != NONE) & (taken.time <= calls.ops.start[op])
    op, value = op[computing], taken.value[computing]
    values, function = np.unique(value, return_inverse=True)
    names = [labels.function(Type.SAMPLE, v) or f"unresolved function {v}" for v in values.tolist()]
    site = np.array([sites.add("function", name, function=name) for name in names], int)[function]
    group, first = group_ids(op, site)
    samples = Samples(op[first], site[first], np.bincount(group))
    return samples, float(np.median(gaps)) if len(gaps) else 0.0

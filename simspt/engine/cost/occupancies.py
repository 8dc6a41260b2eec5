"""Each site's demand for memory, from runs that had more and fewer threads at work on a node.

If k threads ran some code at once and it took s times as long as alone, each asked for s/k of the
node's bandwidth. That needs no figure for the bandwidth itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from simspt.engine.anchor.cores import without_waits_for_cores
from simspt.engine.anchor.memory import Neighbours, memory_facts, occupancy, weighted_quantile
from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.memory import MemoryModel
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Samples
from simspt.graph.window import trim
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array
from simspt.support.errors import InputError

Scaling = Literal["weak", "strong"] | None

_NOISE = 1.07  # Runs differ by this much anyway, and so do the clocks of busy and idle processors.
_OTHER_WORK = 1.3  # A site that is further outside what memory can explain did other work.
_NOTABLE, _MOST_SITES = 0.005, 40  # Of the computation.
_FEWEST_SAMPLES = 50
_PARTS_OF_A_SAMPLE = 64


class _SiteStretch(NamedTuple):
    site: str  # Its id.
    stretch: float
    noise: float
    time: float


class _Occupied:
    """One run, and the time of its sites as a mean over its recordings."""

    def __init__(self, run: Graph) -> None:
        graphs = [without_waits_for_cores(trim(each, "mpi")) for each in run.recordings]
        self.graph, every = graphs[0], [Bursts(graph) for graph in graphs]
        self.occupancy, self.bursts = occupancy(self.graph, Machine()), every[0]
        self.index = {site.id: row for row, site in enumerate(self.graph.sites)}
        self.figures: dict[str, Array] = {}  # Its time, its visits and its samples.
        for bursts in every:
            graph, work = bursts.graph, bursts.graph.ops.work
            time = bursts.by_site(work, "region", innermost=True) + bursts.by_site(work, "function")
            time += bursts.by_site(work * (graph.ops.context == NONE), "call")
            samples = np.bincount(graph.samples.site, graph.samples.independent, len(time))
            rows = np.column_stack([time / len(every), bursts.site_visits / len(every), samples])
            for row in np.flatnonzero(time).tolist():
                site = graph.sites[row].id
                self.figures[site] = self.figures.get(site, 0) + rows[row]

    def share_of(self, site: str) -> Array:
        """By operation."""
        ops, row = self.graph.ops, self.index[site]
        if self.bursts.kinds[row] == "function":
            return self.bursts.share_of(row)
        if self.bursts.kinds[row] == "call":
            return np.asarray(self.bursts.share_of(row) * (ops.context == NONE))
        return np.isin(ops.context, np.flatnonzero(self.graph.contexts.site == row)).astype(float)

    def crowds(self, sites: Sequence[str], stretched: Sequence[str]) -> Iterator[float]:
        """How many threads ran each site, or any of the `stretched`, while one ran it."""
        work = self.graph.ops.work
        op = np.flatnonzero(work > 0)
        neighbours = Neighbours(self.graph, Machine(), op, 0.0 * op, np.ones(len(op)))
        streams = np.zeros(len(op))
        for site in stretched:
            streams = np.maximum(streams, self.share_of(site)[op])
        for site in sites:
            share = self.share_of(site)[op]
            # Like bursts go through their functions together.
            crowd = neighbours.total((np.maximum(streams, share) > _NOTABLE).astype(float))
            yield float(np.average(crowd, weights=share * work[op] + 1e-9))


def with_demands(runs: Sequence[Graph], scaling: Scaling = None) -> list[Graph]:
    """Each of `runs`, which are of one program, with the demands that they show together."""
    lone, full = _furthest_apart([_Occupied(run) for run in runs])
    compared = _compared(lone, full, scaling)
    if sum(each.time for each in compared) < full.graph.ops.work.sum() / 4:
        raise InputError(
            "The runs have too little computation in common to show what it asks of the memory. "
            "Record one program on one input, with more and with fewer ranks on a node."
        )
    sites = [each.site for each in compared]
    stretched = [each.site for each in compared if each.stretch > each.noise]
    demands = []
    crowds = lone.crowds(sites, stretched), full.crowds(sites, stretched)
    for each, few, many in zip(compared, *crowds, strict=True):
        if not 1 / _OTHER_WORK < each.stretch < _OTHER_WORK * many / few or many < _NOISE * few:
            continue
        if each.site not in stretched:
            demands.append([each.site, 0.0, 1 / many])
        elif each.stretch * each.noise < many / few:
            demands.append([each.site, each.stretch / many, each.stretch / many])
        else:  # The memory may have been full in both runs.
            demands.append([each.site, min(each.stretch / many, 1 / few), 1.0])
    if not demands:
        raise InputError(
            "The runs show no demand for memory: no code that both have did the same work, and ran "
            "on more threads at once in the fuller one. Record both with the same ranks and input."
        )
    return [_noting(run, demands=demands) for run in runs]


def as_if_alone(runs: Sequence[Graph], scaling: Scaling) -> tuple[list[Graph], dict[str, Any]]:
    """For laws of growth, which must not take a fuller node for more work.

    Returns the runs without their waiting for memory, or none if they do not show it, and the
    provenance of a run that is made from them. Under strong scaling, work that is not divided looks
    just like a full memory, so there only runs with equal ranks are compared.
    """
    kinds = [(run.ranks, occupancy(run, Machine())) for run in runs]
    has_twins = len(set(kinds)) > len(dict(kinds))
    if len({each for _, each in kinds}) > 1 and (has_twins or scaling == "weak"):
        with suppress(InputError):  # They show nothing.
            shown = with_demands(runs, scaling)
            facts = memory_facts(shown[0])
            if any(least for _, least, _ in facts["demands"]):
                facts = {**facts, "occupancy": 1.0, "unstretched": True}
                return [_unstretched(run) for run in shown], {"memory": facts}
    (_, most), largest = max(zip(kinds, runs, strict=True), key=itemgetter(0))
    return [], {"memory": {**memory_facts(largest), "occupancy": most}} if most else {}


def _unstretched(run: Graph) -> Graph:
    graph = without_waits_for_cores(run)
    bursts = Bursts(graph)
    speed = MemoryModel(graph, lambda: bursts, Machine(), None).recorded_speed()
    return replace(
        graph,
        ops=replace(graph.ops, work=graph.ops.work * speed),
        cpu_times=replace(graph.cpu_times, runnable=np.array(0.0), sampling=np.array(0.0)),
        samples=_resampled(bursts, speed),
    )


def _resampled(bursts: Bursts, speed: Array) -> Samples:
    """What a burst loses comes off those of its functions that stream."""
    graph, samples = bursts.graph, bursts.graph.samples
    ids = {site for site, least, _ in memory_facts(graph)["demands"] if least}
    sites = [
        row for row, site in enumerate(graph.sites) if site.id in ids and bursts.is_sampled[row]
    ]
    if not sites:
        return samples
    kept = 1 - (1 - speed) / bursts.share_of(*sites).clip(1e-9)
    kept = np.where(np.isin(samples.site, sites), kept[samples.op], 1)
    count = np.rint(samples.count * _PARTS_OF_A_SAMPLE * kept).clip(1, 2**31 - 1)
    return replace(samples, count=count, taken=samples.independent)


def _noting(run: Graph, **facts: Any) -> Graph:
    provenance = {**run.notes.provenance, "memory": {**memory_facts(run), **facts}}
    repeats = tuple(_noting(each, **facts) for each in run.repeats)
    return replace(run, notes=replace(run.notes, provenance=provenance), repeats=repeats)


def _furthest_apart(runs: Sequence[_Occupied]) -> tuple[_Occupied, _Occupied]:
    """Runs with equal ranks come first, as they surely did the same work."""
    if not all(run.occupancy for run in runs):
        raise InputError("Only measured runs show a demand for memory, and one of these is not.")
    pairs = [pair for pair in permutations(runs, 2) if pair[0].occupancy < pair[1].occupancy]
    if not pairs:
        raise InputError(
            f"Each run had {runs[0].occupancy:g} at work on a node at once, so they show no demand "
            "for memory. Record one with more ranks on a node, or with fewer."
        )
    return max(
        pairs, key=lambda p: (p[0].graph.ranks == p[1].graph.ranks, p[1].occupancy / p[0].occupancy)
    )


def _compared(lone: _Occupied, full: _Occupied, scaling: Scaling) -> list[_SiteStretch]:
    """Functions come first, where they tell apart what regions and calls cannot."""
    least = _NOTABLE * full.graph.ops.work.sum()
    sites = [s for s in full.index if s in lone.index and s in lone.figures and s in full.figures]
    sites = sorted(
        (s for s in sites if full.figures[s][0] > least), key=lambda s: -full.figures[s][0]
    )
    if not (sites := sites[:_MOST_SITES]):
        return []
    (before, visited, seen), (time, visits, samples) = (
        np.array([run.figures[site] for site in sites]).T for run in (lone, full)
    )
    more_ranks, is_counted = full.graph.ranks / lone.graph.ranks, (visited > 0) & (visits > 0)
    more = visits / np.where(is_counted, visited, 1)
    usual = (
        weighted_quantile(more[is_counted], time[is_counted], 0.5)
        if is_counted.any()
        else more_ranks
    )
    stretch = time / before / np.where(is_counted, more, usual)
    if scaling is None:
        weak, most = weighted_quantile(stretch, time, 0.5), full.occupancy / lone.occupancy
        misses = [max(1 / each, each / most, _NOISE) for each in (weak, weak * more_ranks)]
        scaling = "weak" if misses[0] <= misses[1] else "strong"
    if scaling == "strong":  # The same work in all, whether in shorter visits or in fewer.
        stretch = stretch * (more_ranks if usual > more_ranks**0.5 or more_ranks < 1 else 1)
    found = []
    for row, site in enumerate(sites):
        noise = _NOISE
        if is_function := full.bursts.is_sampled[full.index[site]]:
            share = full.share_of(site)
            own = np.average(share, weights=share * full.graph.ops.work + 1e-9)
            has_hosts = (
                more_ranks == 1
                or full.graph.ops.work @ (share * (full.graph.ops.context != NONE)) > time[row] / 2
            )
            if min(seen[row], samples[row]) < _FEWEST_SAMPLES or (own > 0.9 and has_hosts):
                continue
            noise += float(np.sqrt((1 - own) * (1 / seen[row] + 1 / samples[row])))
        found.append((not is_function, _SiteStretch(site, float(stretch[row]), noise, time[row])))
    return [each for _, each in sorted(found, key=lambda pair: pair[0])]

"""Which work of an OpenMP team is shared out statically, so that another size would change it.

A stage lasts from one of a team's barriers to the next, and a part is one thread's share of it.
"""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind, OpKind
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, ranges, starts_run

_IDLE = 0.05  # Of the longest part.
_EVEN = 0.75  # Likewise.


class SharedWork(NamedTuple):
    """By operation in an outermost region."""

    op: Array
    size: Array  # Of its team.
    divisible: Array  # The share of its work that more threads would divide.
    inherited: Array  # For each unit of its work, what it takes over from a thread that goes.


def has_teams(graph: Graph) -> bool:
    return bool(_regions(graph).any())


def rescaled_pools(graph: Graph) -> Array:
    """By pool: whether its chunks are cut to fit the team, and so count as shared work."""
    return lookup(sites_that(Trait.FITS_TEAM, graph.sites), graph.pools.site, False)


def shared_work(graph: Graph, judge: Judge) -> SharedWork:
    stages = TeamStages(graph)
    op, part, stage = stages.op, stages.part, stages.stage
    work = graph.ops.work[op] * stages.is_own

    def by_part(chosen: Array) -> Array:
        return np.bincount(part, work * chosen, len(stage))

    marked, unmarked, single = stages.marked, stages.unmarked, stages.open_single
    free = by_part(marked | unmarked)
    longest, second = _two_longest(stage, free)
    # GCC does not show where `single nowait` ends. What the others did meanwhile, that thread did.
    after_single = np.minimum((longest - free) / by_part(single).clip(1), 1)
    is_alone, has_mark = stages.size == 1, np.bincount(stage, by_part(marked))[stage] > 0
    has_company = is_alone | (second > _IDLE * longest) | _any(stage, by_part(single) > longest / 2)
    is_even = is_alone | (second > _EVEN * longest)
    # Nor does it show `master`, or any static loop but the first of a region.
    is_plain = ~has_mark & ~(stages.follows_mark & is_even & ~is_alone)
    excess = np.where(is_even | _any(stage, by_part(single) > 0), 0, (free - second).clip(0))

    def decided(likely: Array, time: Array) -> Array:
        is_open = (time > 0) & is_notable(graph, np.array(time.sum()))
        return judge.decide(Doubt.TEAMS, likely, is_open)

    is_shared = has_mark | stages.follows_mark | (is_even & ~is_alone)
    is_shared = has_company & decided(is_shared, free * is_plain * has_company)
    # A long part may be a few long items, which no number of threads would split. A team of one
    # does not show whether its loops are even.
    excess = np.where(is_alone, free, excess)
    splits = decided(has_mark | ~stages.leads | is_alone, excess * is_shared)
    share = is_shared * np.where(splits, 1, 1 - excess / free.clip(1))
    divisible = (marked | unmarked) * share[part] + single * after_single[part]

    merged = np.maximum(divisible, marked | stages.in_section) * stages.is_own
    load = by_part(merged)
    top, _ = _two_longest(stage, load)
    others = (np.bincount(stage, load)[stage] - top) / (stages.size - 1).clip(1)
    inherited = merged * np.where(is_alone, 1, others / top.clip(1))[part]
    return SharedWork(op, stages.size[part], divisible * stages.is_own, inherited)


def _any(stage: Array, flag: Array) -> Array:
    return np.asarray(np.bincount(stage, flag)[stage] > 0)


def _two_longest(stage: Array, time: Array) -> tuple[Array, Array]:
    """By part, the two greatest times in its stage."""
    order = np.lexsort((-time, stage))
    first = np.flatnonzero(starts_run(stage[order]))
    second = np.where(np.bincount(stage) > 1, np.append(time[order], 0)[first + 1], 0)
    return time[order][first][stage], second[stage]


def _regions(graph: Graph) -> Array:
    return np.array([s.kind == "region" and s.call == "omp_parallel" for s in graph.sites], bool)


def _nesting(graph: Graph) -> Array:
    """By operation, the parallel regions around its work."""
    contexts, is_region = graph.contexts, _regions(graph)
    depth, outer = np.zeros(len(contexts), int), np.arange(len(contexts))
    while (outer != NONE).any():
        depth += lookup(is_region[contexts.site], outer, False)
        outer = lookup(contexts.parent, outer)
    return lookup(depth, graph.ops.context, 0)


class TeamStages:
    def __init__(self, graph: Graph) -> None:
        self._graph, ops, depth = graph, graph.ops, _nesting(graph)
        enters = (ops.kind == OpKind.ENTER) & lookup(_regions(graph), ops.site, False)
        entry = np.flatnonzero(enters & (depth == 0) & (np.roll(depth, -1) == 1))
        member = np.searchsorted(entry, np.arange(len(ops))) - 1
        inside = (depth > 0) & (lookup(ops.thread[entry], member) == ops.thread)
        self.op = op = np.flatnonzero(inside & (_last(depth == 0) == lookup(entry, member)))
        member, self._is_outermost = member[op], depth[op] == 1

        # A worker's entry follows the call that its leader's fork woke.
        fork, edges = np.arange(len(ops)), graph.edges
        edges = edges.take(among(len(ops), entry - 1)[edges.source])
        fork[edges.target] = edges.source
        team, _ = group_ids(fork[entry - 1])
        size = np.bincount(team)[team]

        members = graph.members.take(graph.members.kind == CollectiveKind.THREAD_BARRIER)
        has_met = np.where(size[member] > 1, among(len(ops), members.post)[op], ops.visits[op] > 0)
        meets = self._calls(Trait.MEETS_TEAM) & has_met
        begins = starts_run(member) | np.roll(meets, 1)
        self.part, first = np.cumsum(begins) - 1, np.flatnonzero(begins)
        turn = np.arange(len(first)) - _last(starts_run(member[first]))
        self.stage, _ = group_ids(team[member[first]], turn)
        self.size, self.leads = size[member[first]], (fork[entry - 1] == entry - 1)[member[first]]
        self._read_marks(member, first)
        self.is_own = ~self._is_locked() & ~self._is_dealt()

    def _calls(self, trait: Trait) -> Array:
        site = self._graph.ops.site[self.op]
        return np.asarray(
            lookup(sites_that(trait, self._graph.sites), site, False) & self._is_outermost
        )

    def _read_marks(self, member: Array, first: Array) -> None:
        shares, alone = self._calls(Trait.SHARES_WORK), self._calls(Trait.WORKS_ALONE)
        sections, ends = self._calls(Trait.RUNS_SECTIONS), self._calls(Trait.ENDS_WORK)
        is_mark = shares | alone | sections | ends | self._calls(Trait.TAKES_TURN)
        mark = np.append(NONE, _last(is_mark))[:-1]
        mark[mark < first[self.part]] = NONE
        # To ask for the team's size there may be part of the `single`, or a loop after it.
        ends |= shares & lookup(alone, mark, False)
        shares &= ~ends
        self.marked, self.in_section = (lookup(kind, mark, False) for kind in (shares, sections))
        self.unmarked = lookup(ends, mark, True)
        is_latest = mark == _last(is_mark)[np.append(first[1:], len(mark))[self.part] - 1]
        self.open_single = lookup(alone, mark, False) & is_latest
        self.follows_mark = lookup(member, _last(shares)[first]) == member[first]

    def _is_locked(self) -> Array:
        holds = self._graph.holds
        held = ranges(holds.acquire + 1, holds.release - holds.acquire)
        return np.asarray(among(len(self._graph.ops), held)[self.op])

    def _is_dealt(self) -> Array:
        graph = self._graph
        return lookup(~rescaled_pools(graph)[graph.jobs.pool], graph.ops.job[self.op], False)


def _last(flag: Array) -> Array:
    """For each row, the last one so far that is flagged, or NONE."""
    return np.asarray(np.maximum.accumulate(np.where(flag, np.arange(len(flag)), NONE)))

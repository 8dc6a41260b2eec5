"""A long run's period, and a site's time by rank and iteration, from sweeps over its parts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from simspt.analysis.explain.folded.episodes import PartEpisode
from simspt.analysis.explain.iterations import LaneSteps, Period, TimedSamples, period_in
from simspt.analysis.explain.keyed_sums import KeyedSums
from simspt.graph.profile_tables import CallPaths
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, lookup, starts_run

_TYPICAL_STEPS = 400_000
_SPAN = 1 << 40  # More steps than any part has.


class LongPeriod:
    """It gathers the busiest processor's steps, part by part."""

    def __init__(self, lane: int, keep: Callable[[LaneSteps], Callable[[], LaneSteps]]) -> None:
        self.lane, self._keep = lane, keep
        self._pieces: list[Callable[[], LaneSteps]] = []
        self._firsts = [0]
        self._codes: dict[int, int] = {}  # Small numbers for them.

    def add(self, run: PartEpisode, work: Array) -> None:
        """`work` goes by step, and is as recorded."""
        steps, first = run.steps, self._firsts[-1]
        own = np.arange(steps.first[self.lane], steps.first[self.lane + 1])
        own = own[run.own[own] & ~steps.is_idle[own]]
        codes, of_group = np.unique(run.code_of_groups, return_inverse=True)
        small = np.array(
            [self._codes.setdefault(each, len(self._codes)) for each in codes.tolist()]
        )
        code = small.astype(np.int32)[of_group][run.ledger.group[steps.op[own]]]
        place = first + np.arange(len(own))
        self._pieces.append(self._keep(LaneSteps(place, code, work[own], steps.end[own])))
        self._firsts.append(first + len(own))

    def find(
        self, samples: Iterable[TimedSamples], paths: CallPaths
    ) -> tuple[Period, LaneSteps] | None:
        """The pattern is that of the middle of the run. The ends have their codes in full."""
        low = max(self._firsts[-1] - _TYPICAL_STEPS, 0) // 2
        high, firsts = low + _TYPICAL_STEPS, self._firsts
        typical = LaneSteps.joined(
            read().take(slice(max(low - first, 0), high - first))
            for read, first, end in zip(self._pieces, firsts, firsts[1:], strict=False)
            if end >= low and first < high
        )
        found = period_in(typical, lambda: (read() for read in self._pieces), samples, paths)
        if found is None:
            return None
        return found[0], found[1]._replace(code=np.array([*self._codes])[found[1].code])


class IterationCounter:
    """Processors count their own iterations where they can, or else use the busiest one's clock.

    One can if it runs the code that ends them as often as the busiest does, or else if it visits
    some site equally often in each. `iterations.py` has the same rules for one graph.
    """

    def __init__(self, parts: Callable[[], Iterable[PartEpisode]], lane: int, ends: LaneSteps):
        self._parts, self._ends, self._code = parts, ends, ends.code[0]
        counts, sites, turns, passed = np.zeros(0, int), list[KeyedSums](), list[Array](), 0
        for number, run in enumerate(parts()):
            steps, (step, in_code, site) = run.steps, self._visits(run)
            counts = counts if len(counts) else np.zeros(len(steps.rank), int)
            own = in_code[steps.lane[step] == lane]
            is_end = lookup(
                ends.place, np.searchsorted(ends.place[:-1], place := passed + np.flatnonzero(own))
            )
            turns.append(counts[lane] + np.flatnonzero(is_end == place))
            passed += len(own)
            counts += np.bincount(steps.lane[step[in_code]], minlength=len(counts))
            step, site = step[site != NONE], site[site != NONE]
            keys = {"lane": steps.lane[step], "site": site}
            sites.append(KeyedSums.of(keys, {"count": None}, {"last": number * _SPAN + step}))
            sites = [reduce(KeyedSums.then, sites)]
        self._turns, self._is_alike = np.concatenate(turns), counts == counts[lane]
        (lanes, site), (count,), (last,) = (each.values() for each in sites[0])
        rows = np.flatnonzero((count % len(ends.place) == 0) & ~self._is_alike[lanes])
        rows = rows[np.lexsort((last[rows], lanes[rows]))]
        rows = rows[np.roll(starts_run(lanes[rows]), -1)]
        self._site, self._stride = np.full(len(counts), NONE), np.ones(len(counts), int)
        self._site[lanes[rows]], self._stride[lanes[rows]] = (
            site[rows],
            count[rows] // len(ends.place),
        )

    def times(self, sites: Sequence[Sequence[int]]) -> Iterator[KeyedSums]:
        """By rank and iteration, for the watched sites: `work0`, `calls0`, `work1` and so on.

        Each has the cells that were done by the end of a part, and no cell comes twice.
        """
        visited, left = np.zeros(len(self._site), int), None
        for run in self._parts():
            steps, (step, in_code, site) = run.steps, self._visits(run)
            lane = steps.lane[step]
            counted = np.where(
                self._is_alike[lane], in_code, (site == self._site[lane]) & (site != NONE)
            )
            before = np.cumsum(np.bincount(step[counted] + 1, minlength=len(steps.op) + 1))
            turn = before[:-1] + (visited - before[steps.first[:-1]])[steps.lane]
            visited += np.diff(before[steps.first])
            step = np.flatnonzero(run.own)
            middle = (steps.begin[step] + steps.called[step]) / 2
            iteration = self._iteration(steps.lane[step], turn[step], middle)
            inside = iteration < len(self._ends.place)
            step, sums = step[inside], dict[str, Array | None]()
            group = lookup(run.ledger.group, steps.op[step])
            for column, named in enumerate(sites):
                share = lookup(run.kinds.watched[:, column], group, 0.0)
                calls = lookup(np.isin(run.ledger.labels.site, named), group, False)
                sums[f"work{column}"] = (steps.called - steps.begin)[step] * share
                sums[f"calls{column}"] = (steps.end - steps.called)[step] * calls
            found = KeyedSums.of(
                {"rank": steps.rank[steps.lane[step]], "iteration": iteration[inside]}, sums
            )
            found = left.then(found) if left else found
            reached = self._iteration(np.arange(len(visited)), visited, run.lane_ends)
            is_done = found.keys["iteration"] < _least(steps.rank, reached)[found.keys["rank"]]
            done, left = found.take(is_done), found.take(~is_done)
            yield done
        if left:
            yield left

    def _iteration(self, lane: Array, turn: Array, time: Array) -> Array:
        iteration, alike = turn // self._stride[lane], self._is_alike[lane]
        iteration[alike] = np.searchsorted(self._turns, turn[alike])
        by_clock = ~alike & (self._site[lane] == NONE)
        iteration[by_clock] = np.searchsorted(self._ends.end, time[by_clock])
        return np.asarray(iteration)

    def _visits(self, run: PartEpisode) -> tuple[Array, Array, Array]:
        """Its busy steps; whether each runs the ending code; and its site, if one can end there."""
        step = np.flatnonzero(run.own & ~run.steps.is_idle)
        op, group = run.steps.op[step], run.ledger.group
        site = np.where(run.traits.kind == OpKind.ENTER, NONE, run.ledger.labels.site[group])
        return step, (run.code_of_groups[group] == self._code)[op], site[op]


def _least(rank: Array, values: Array) -> Array:
    return np.asarray(np.minimum.reduceat(values, np.flatnonzero(starts_run(rank))))

"""The work of each site on the new grid.

What the first or the last rank does beyond the others is serial work, and has a law of its own. So
has what the ranks do in turn.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Samples
from simspt.growth.components import Components, WorkPieces
from simspt.growth.copying import Copier
from simspt.growth.grid import Grid
from simspt.growth.laws import Outlook
from simspt.growth.remainders import Division
from simspt.growth.series import GridSeries, change
from simspt.support.arrays import Array, group_ids, ratio

_STANDS_OUT = 1.05  # A rank's time over that of the busiest other, beyond their own spread.
_TAKES_PART = 0.05  # Of the time of the busiest rank.
_NOTABLE = 0.002  # Of all work. A remainder in less is not looked for.
_ONE_BURST, _A_DETOUR_NS = 0.5, 2e5  # What chance does to a single measured burst.
_FINER = 64  # Counts of samples are whole, so they are multiplied by this before any law.


class _RankTimes(NamedTuple):
    """By component. `surplus` and its error have a row for the first rank and one for the last."""

    usual: Array
    error: Array  # Relative.
    surplus: Array
    surplus_error: Array
    total: Array


class WorkFactors(NamedTuple):
    """Rows for the likely factor, the low and the high, by recorded operation."""

    shared: Array
    in_turn: Array  # To be added on only one of the ranks that play it.
    samples: Samples  # The recorded ones, in their new proportions.
    divided: list[tuple[Array, Array]]  # Parts of `shared`, each with its rows of shares by rank.

    def of_copies(self, row: int, copier: Copier, has_turn: Array | bool) -> Array:
        """By new operation."""
        factor = self.shared[row, copier.origin] + has_turn * self.in_turn[row, copier.origin]
        for part, shares in self.divided:
            factor += part[row, copier.origin] * (shares[row, copier.rank] - 1)
        return np.asarray(factor.clip(0))


class WorkLaws:
    def __init__(self, runs: Sequence[Graph], apart: Array, *, is_measured: bool) -> None:
        self._is_measured, self._runs = is_measured, runs
        self._graph, self._components = runs[-1], Components(runs, apart)
        self._divisions: Mapping[int, Division] = {}
        self._learn([self._components.pieces(run) for run in runs])
        self._in_turns = self._components.are_taken_in_turns(runs[-1], self._pieces)

    def _learn(self, pieces: Sequence[WorkPieces]) -> None:
        self._of_runs, self._pieces = pieces, pieces[-1]
        # Each field gets a last axis, of the runs.
        each = map(self._times, self._runs, pieces)
        self._times_of = _RankTimes(*(np.stack(rows, axis=-1) for rows in zip(*each, strict=True)))

    def with_remainders(self, grids: Sequence[Grid]) -> list[Self]:
        """The ways to read a fixed problem whose ranks have unequal work, the likely one first."""
        by_rank = [*map(self._components.by_rank, self._runs, self._of_runs)]
        totals, found = by_rank[-1].sum(axis=1), {}
        for row in np.flatnonzero((totals > _NOTABLE * totals.sum()) & ~self._in_turns).tolist():
            times = [each[row] for each in by_rank]
            if division := Division.of(times, grids, is_measured=self._is_measured):
                found[row] = division
        if not found:
            return [self]
        likely = {row: division for row, division in found.items() if division.is_likely}
        if len(likely) == len(found) and grids[0].ranks < grids[-1].ranks:
            return [self._evened(found)]
        ways = {len(each): each for each in (likely, found, {})}
        return [self._evened(each) for each in ways.values()]

    def _evened(self, divisions: Mapping[int, Division]) -> Self:
        """The laws of what a rank with an even share would do."""
        even, evened = copy.copy(self), []
        for number, (run, pieces) in enumerate(zip(self._runs, self._of_runs, strict=True)):
            time = pieces.time.copy()
            for row, division in divisions.items():
                own = pieces.component == row
                time[own] /= division.recorded(number)[run.op_rank[pieces.op[own]]]
            evened.append(pieces._replace(time=time))
        even._divisions = divisions
        even._learn(evened)
        return even

    def _times(self, run: Graph, pieces: WorkPieces) -> _RankTimes:
        components = self._components
        times = components.by_rank(run, pieces)
        inner = times[:, 1:-1] if run.ranks > 3 else times[:, -1:]
        usual, most = inner.mean(axis=1), inner.max(axis=1)
        for row in np.flatnonzero(~components.is_function & (most > 0)):
            second = np.sort(inner[row])[-2:][0]
            usual[row] = np.median(inner[row][inner[row] >= _TAKES_PART * second])
        samples = components.telling(run)
        taken = np.bincount(components.of_function(samples.site), samples.independent, len(times))
        error = np.where(components.is_function, taken.clip(1) ** -0.5, 0)
        ends, reach = (
            times[:, [0, -1]].T,
            most + (most - usual) + 4 * error * run.ranks**0.5 * usual,
        )
        surplus = np.where(ends > _STANDS_OUT * reach, ends - usual, 0)
        visits = components.by_rank(run, pieces._replace(time=np.ones(len(pieces.op)))).clip(1)
        surplus_error = ratio(np.broadcast_to(most - usual, ends.shape), surplus)
        if self._is_measured:
            error = np.hypot(error, _ONE_BURST / visits.sum(axis=1) ** 0.5)
            surplus_error += _ONE_BURST / visits[:, [0, -1]].T ** 0.5 + _A_DETOUR_NS / surplus.clip(
                1
            )
        return _RankTimes(usual, error, surplus, surplus_error, times.sum(axis=1))

    def fitted(self, series: GridSeries, plays: Array, *turns: Array) -> WorkFactors:
        """The laws give totals, which `plays` of each recorded operation must make up.

        `turns` are the terms of the loops that grow.
        """
        pieces, times, volume = self._pieces, self._times_of, series.volume
        looped = [volume * term / parts for term in turns for parts in (1, series.ranks)]
        shared = series.laws(volume, series.surface, *looped)
        serial = series.laws(series.constant, *turns)
        usual, surplus = np.ones((len(times.usual), 3)), np.ones((2, len(times.usual), 3))
        for row in np.unique(pieces.component):
            laws, amounts = (serial, times.total) if self._in_turns[row] else (shared, times.usual)
            usual[row] = laws.forecast(amounts[row], times.error[row])
        for end, row in np.argwhere(times.surplus[..., -1]):
            surplus[end, row] = serial.forecast(
                times.surplus[end, row], times.surplus_error[end, row]
            )
        side, _ = group_ids(pieces.component, self._end)
        stretch = ratio(*(np.bincount(side, pieces.time * each) for each in (1, plays[pieces.op])))
        factors = self._mixed(usual[pieces.component], surplus[self._end, pieces.component])
        return self._factors(factors * stretch[side, None], series.grids[-1])

    def assumed(self, series: GridSeries, in_fan: Array, dilution: Array) -> WorkFactors:
        """From one run. Its bounds let loops follow the surface, and let set-up stay or be serial.

        `in_fan` and `dilution` are by operation: an all-to-all's steps share a rank's work.
        """
        pieces, graph, volume = self._pieces, self._graph, change(series.volume)
        kind, _ = group_ids(graph.ops.thread, graph.ops.site, graph.ops.context)
        is_once = (np.bincount(kind)[kind] == 1)[pieces.op, None]
        divided, serial = (
            Outlook.between(volume, 1.0),
            Outlook.between(1.0, volume * change(series.ranks)),
        )
        usual = np.where(is_once, divided, Outlook.between(volume, volume ** (2 / 3)))
        usual[self._in_turns[pieces.component]] = Outlook.between(1.0, volume, serial.high)
        times = self._times_of.total  # By component, and then by repeat.
        usual *= ratio(times.mean(axis=1), times[:, -1])[pieces.component, None]
        surplus = np.where(in_fan[pieces.op, None], divided, serial)
        factors = self._mixed(usual, surplus) * dilution[pieces.op, None]
        return self._factors(factors, series.grids[-1])

    @property
    def last_stands_out(self) -> bool:
        """Whether the last rank has serial work that matters, which no other should repeat."""
        times = self._times_of
        return bool(times.surplus[1, :, -1].sum() > _TAKES_PART * times.usual[:, -1].sum())

    @property
    def _end(self) -> Array:
        """By piece: 0 on the first rank, 1 on the last, and otherwise -1."""
        return _end_of(self._graph, self._pieces.op)

    def _mixed(self, usual: Array, surplus: Array) -> Array:
        component, times = self._pieces.component, self._times_of
        beyond = np.where(self._end < 0, 0, times.surplus[self._end, component, -1])
        serial = beyond / (beyond + times.usual[component, -1]).clip(1e-300)
        serial[self._in_turns[component]] = 0
        return np.asarray(usual + serial[:, None] * (surplus - usual))

    def _factors(self, of_pieces: Array, grid: Grid) -> WorkFactors:
        graph, (op, component, time) = self._graph, self._pieces
        work, in_turn = graph.ops.work, self._in_turns[component]
        shared, single, *parts = (
            np.array([np.bincount(op, time * each * rows, len(work)) for each in of_pieces.T])
            for rows in (~in_turn, in_turn, *(component == row for row in self._divisions))
        )
        shared, single = ratio(shared, work), single / work.clip(1e-300)
        divided = [
            (part / work.clip(1e-300), division.shares(grid))
            for part, division in zip(parts, self._divisions.values(), strict=True)
        ]
        samples = self._samples(of_pieces[:, 0], (shared + single)[0])
        return WorkFactors(shared, single, samples, divided)

    def _samples(self, of_pieces: Array, of_ops: Array) -> Samples:
        graph, components, (_, component, time) = self._graph, self._components, self._pieces
        if not len(samples := graph.samples):
            return samples
        cell, cells = 3 * component + self._end + 1, 3 * components.count
        weight = ratio(*(np.bincount(cell, time * each, cells) for each in (of_pieces, 1)))
        weight = weight[3 * components.of_function(samples.site) + _end_of(graph, samples.op) + 1]
        weight = np.where(components.is_telling(graph), weight, of_ops[samples.op])
        weight *= _FINER / np.average(weight, weights=samples.count).clip(1e-300)
        counts = np.rint(samples.count * weight).clip(samples.independent, 2**30)
        return replace(samples, count=counts, taken=samples.independent)


def _end_of(graph: Graph, op: Array) -> Array:
    rank = graph.op_rank[op]
    return np.select([rank == 0, rank == graph.ranks - 1], [0, 1], -1)

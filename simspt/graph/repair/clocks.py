"""Repairing a trace whose ranks kept different time. docs/methods.md gives the method."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from simspt.graph.calls import SYMMETRIC
from simspt.graph.draft import any_in, last_entries, noting, without_collectives
from simspt.graph.graph import Graph
from simspt.graph.repair.causality import Meetings, binds, postponed, precedences
from simspt.graph.repair.clock_fit import (
    Bounds,
    fit_loosely,
    fit_offsets,
    fit_rates,
    rates_of_exits,
)
from simspt.graph.tables import CollectiveKind, OpKind
from simspt.support.arrays import NONE, Array
from simspt.support.text import counted, percent
from simspt.support.units import format_time

# No network or scheduler makes one rank leave every collective later by so much, so evenly.
_STEADY_LAG_NS = 10e6
_STEADY_WITHIN = 0.2
_MOST_ROUNDS = 6
_FEWEST_EXITS = 6


def repair_clocks(graph: Graph) -> Graph:
    """`graph` with times that put no effect before its cause, and notes on what that took.

    Its messages must be matched. If its clocks already agree, it keeps its times.
    """
    if not graph.timed:
        return graph
    order = _Order(graph)
    start, end = graph.ops.start, graph.ops.end
    faults = order.faults(start, end)
    if not faults and not _lags_steadily(order.exits(end)):
        return _without_open_barriers(graph)
    # Whole nanoseconds make all sums below exact.
    start, end, repairs = _aligned(order, np.rint(start), np.rint(end))
    if faults:
        repairs = [f"{text} {counted(faults, 'call')} had returned too early." for text in repairs]
    warnings = []
    if remaining := order.faults(start, end):
        start, later = postponed(graph, start, end)
        moved, span, end = float((later - end).max()), np.ptp(later), later
        repairs.append(
            f"Put off {counted(remaining, 'call')} that still returned before the call "
            f"awaited, by up to {format_time(moved)}."
        )
        if moved > 0.01 * span:
            warnings.append(
                f"No offset or drift explains this trace's times: calls were moved by "
                f"{percent(moved, span)} of the run. Records may be missing; predictions are rough."
            )
    return _without_open_barriers(
        noting(_retimed(graph, start, end), repairs=repairs, warnings=warnings)
    )


def clocks_are_tied(graph: Graph) -> bool:
    """Whether some collective holds all ranks' clocks close together."""
    return graph.ranks == 1 or len(_Order(graph).exits(graph.ops.end)) > 0


class _Order:
    """The evidence on clocks that a graph holds."""

    def __init__(self, graph: Graph) -> None:
        self.rank, self.ranks = graph.op_rank, graph.ranks
        self._direct, self._meetings = precedences(graph), Meetings.of(graph)
        members = graph.members
        startup = np.isin(graph.ops.kind[members.post], (OpKind.INIT, OpKind.FINALIZE))
        usable = (binds(graph) | startup) & np.isin(members.kind, SYMMETRIC)
        usable &= members.post == members.done
        whole = np.bincount(members.collective, usable)[members.collective] == graph.ranks
        leavers = members.done[whole & usable].reshape(-1, graph.ranks)
        self._leavers = np.sort(leavers, axis=1)  # Operations are in the order of ranks.

    def pairs(self, start: Array, end: Array) -> Array:
        """Two rows of operations: those in the second return after those in the first start."""
        return np.hstack([self._direct, self._meetings.tightest(start, end)])

    def faults(self, start: Array, end: Array) -> int:
        before, after = self.pairs(start, end)
        return len(np.unique(after[end[after] < start[before]]))

    def exits(self, end: Array) -> Array:
        """When each rank (column) left each collective (row) that all ranks leave together."""
        return np.asarray(end[self._leavers])

    def guess(self, end: Array) -> Array:
        """The offsets that would have the ranks leave those collectives at the same time."""
        exits = self.exits(end)
        if not len(exits):
            return np.full(self.ranks, np.nan)
        return np.asarray(np.floor(np.median(exits[:, :1] - exits, axis=0)))


def _lags_steadily(exits: Array) -> bool:
    """Whether a clock is off even though long waits hide it from causality."""
    if len(exits) < 2:
        return False
    low, middle, high = np.quantile(exits - exits[:, :1], (0.1, 0.5, 0.9), axis=0)
    return bool(
        ((abs(middle) > _STEADY_LAG_NS) & (high - low < _STEADY_WITHIN * abs(middle))).any()
    )


def _aligned(order: _Order, start: Array, end: Array) -> tuple[Array, Array, list[str]]:
    """Try offsets alone, then with rates, and lastly settle for the offsets that fit best."""
    origin, rate = start.min(), np.zeros(order.ranks)

    def paced(time: Array) -> Array:
        return np.asarray(np.rint(time + rate[order.rank] * (time - origin)))

    offset, bounds = _offsets(order, start, end, fit_offsets)
    if offset is None and len(exits := order.exits(end)) >= _FEWEST_EXITS:
        rate += rates_of_exits(exits)
        offset, bounds = _offsets(order, paced(start), paced(end), fit_offsets)
    if offset is None:
        rate += fit_rates(bounds, order.ranks)
        offset, _ = _offsets(order, paced(start), paced(end), fit_loosely)
        assert offset is not None
    repairs = []
    if moved := int(np.count_nonzero(abs(offset) + abs(rate))):
        drift = f" and drift of up to {abs(rate).max() * 1e6:.3g} ppm" if rate.any() else ""
        repairs.append(
            f"Corrected the clocks of {counted(moved, 'rank')} "
            f"for offsets of up to {format_time(abs(offset).max())}{drift}."
        )
    return paced(start) + offset[order.rank], paced(end) + offset[order.rank], repairs


def _offsets(
    order: _Order, start: Array, end: Array, fit: Callable[[Bounds, Array], Array | None]
) -> tuple[Array | None, Bounds]:
    """The offsets that `fit` finds, and the bounds that decided them.

    A collective of n ranks sets n * n bounds. Only those that are tightest under the latest
    offsets are taken, until the offsets meet them all.
    """
    guess = order.guess(end)
    shift, pairs = np.nan_to_num(guess)[order.rank], np.zeros((2, 0), np.int64)
    for _ in range(_MOST_ROUNDS):
        found = order.pairs(start + shift, end + shift)
        pairs = np.hstack([pairs, found[:, order.rank[found[0]] != order.rank[found[1]]]])
        before, after = pairs
        slack = end[after] - start[before]
        bounds = Bounds(order.rank[before], order.rank[after], slack, end[after])
        offset = fit(bounds, guess) if len(before) else np.nan_to_num(guess)
        if offset is None or (offset[order.rank] == shift).all():
            break
        shift = offset[order.rank]
        if not order.faults(start + shift, end + shift):
            break
    return offset, bounds


def _retimed(graph: Graph, start: Array, end: Array) -> Graph:
    ops = graph.ops
    stretch = (start - np.roll(end, 1)) - (ops.start - graph.work_start)
    work = np.maximum(ops.work + np.where(graph.opens_thread, 0, stretch), 0)
    notes = replace(graph.notes, span_ns=graph.span_ns)
    return replace(graph, ops=replace(ops, work=work, start=start, end=end), notes=notes)


def _without_open_barriers(graph: Graph) -> Graph:
    """Calls such as MPI_Finalize count as barriers only where the times show that they were."""
    members, ops = graph.members, graph.ops
    early = (members.done != NONE) & (ops.end[members.done] < last_entries(members, ops))
    early &= members.kind == CollectiveKind.BARRIER
    if not (opened := len(np.unique(members.collective[early]))):
        return graph
    sites = np.unique(ops.site[members.post[any_in(members.collective, early)]])
    calls = {graph.sites[site].call for site in sites if site != NONE}
    repair = (
        f"Kept the recorded times of {counted(opened, 'collective')} that ranks left before "
        f"others entered ({', '.join(sorted(filter(None, calls)))})."
    )
    return noting(replace(graph, members=without_collectives(members, early)), repairs=[repair])

"""A Python thread that works on whichever result or timer comes first. The work moves with it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.readings import is_notable
from simspt.engine.anchor.results import (
    AT_ONCE_NS,
    LOOP_POLLS,
    Results,
    calls_named,
    find_results,
    may_collect,
    without_edges,
    without_relays,
)
from simspt.graph.graph import Graph
from simspt.graph.pools import Takes, with_pools
from simspt.graph.tables import PoolKind, Pools
from simspt.support.arrays import NONE, Array, among, group_ids, lookup

_HANDLER_NS = 1e6  # A library takes less for each result.
_HAND_OUT_TO_ANY = ("Semaphore.release", "Queue.get_nowait", "asyncio.wait")  # Those of asyncio.


class _Round(NamedTuple):
    takes: Array  # The calls that begin each handler, and the one that ends the last.
    idle: Array  # Edges that would hold up one handler for another's result.
    in_doubt: bool = False
    is_likely: bool = True


def with_result_handlers(graph: Graph) -> Graph:
    """`graph` with a pool of one for each stretch in which several results or timers are due."""
    has_timers = graph.timed and graph.edges.is_deadline.any()
    if not (has_timers or (may_collect(graph) and graph.ops.under_gil.any())):
        return graph
    graph = without_relays(graph)
    results = [*find_results(graph)] if may_collect(graph) else []
    plain = (each for each in results if not each.in_event_loop and not each.is_polled)
    found = [one for each in plain for one in _of_a_collector(graph, each)]
    found += _of_event_loops(graph, [each for each in results if each.in_event_loop])
    rounds, claimed = [], graph.ops.job != NONE
    for each in found:
        if (
            each.takes[-1] > each.takes[-2]
            and not claimed[each.takes[0] : each.takes[-1] + 1].any()
        ):
            claimed[each.takes[0] : each.takes[-1] + 1] = True
            rounds.append(each)
    if not rounds:
        return graph
    takes, idle, in_doubt, is_likely = zip(*rounds, strict=True)
    site = graph.ops.site[[each[0] for each in takes]]
    pools = Pools(np.array(PoolKind.EVENTS), site, np.array(in_doubt), np.array(is_likely))
    pool = np.repeat(np.arange(len(takes)), [*map(len, takes)])
    graph = without_edges(graph, np.concatenate(idle))
    # A lock around the call that takes a result only guards the channel.
    cuts, holds = np.sort(np.concatenate(takes)), graph.holds
    within = np.searchsorted(cuts, holds.acquire, "right") == np.searchsorted(cuts, holds.release)
    holds = holds.take(within | ~claimed[holds.release] | (graph.ops.job[holds.release] != NONE))
    graph = replace(graph, holds=replace(holds, lock=group_ids(holds.lock)[0]))
    return with_pools(graph, pools, Takes(pool, np.concatenate(takes)))


def _rounds(
    graph: Graph, began: Array, noticed: Array, goes_on: Array | None = None
) -> Iterator[Array]:
    """The rows in the order of `noticed`, parted wherever nothing more was under way.

    Not after one whose own task `goes_on` to the next.
    """
    order = np.argsort(noticed, kind="stable")
    earliest = np.minimum.accumulate(began[order][::-1])[::-1]
    is_last = np.append(earliest[1:] >= graph.ops.end[noticed[order[:-1]]], True)
    ends = np.flatnonzero(is_last if goes_on is None else is_last & ~goes_on[order]) + 1
    parts = zip(np.split(order, ends), np.split(is_last, ends), strict=True)
    return (rows for rows, is_alone in parts if not is_alone.all())


def _go_on(graph: Graph, noticed: Array, starts: Array) -> Array:
    """A task that is woken runs in the loop's next iteration. One that gathers it runs later."""
    polls = np.cumsum(graph.ops.visits * calls_named(graph, *LOOP_POLLS))
    following = lookup(np.append(starts, NONE), np.searchsorted(starts, noticed, "right"))
    return np.asarray((following != NONE) & (polls[following] - polls[noticed] == 1))


def _has_work(graph: Graph, takes: Array) -> bool:
    work = graph.ops.work[takes[0] + 1 : takes[-1] + 1].sum()
    return bool(work > _HANDLER_NS * (len(takes) - 1) and is_notable(graph, work))


def _of_a_collector(graph: Graph, results: Results) -> Iterator[_Round]:
    """One that also hands out more keeps its turns in order."""
    target = results.target
    noticed = results.first_rows(
        results.takes_any & ~calls_named(graph, "Semaphore.acquire")[target]
    )
    opened = results.first_rows(calls_named(graph, "Future.result", "Future.exception")[target])
    units = np.flatnonzero(noticed != NONE)
    for own in (
        units[each] for each in _rounds(graph, results.began[units], target[noticed[units]])
    ):
        is_between = opened[own].min() < noticed[own].max() or not np.ptp(target[noticed[own]])
        rows = np.sort((opened if is_between and (opened[own] != NONE).all() else noticed)[own])
        takes = _with_end(graph, target[rows])
        hands_out = (takes[0] < results.submits) & (results.submits < takes[-2])
        if hands_out.any() or not np.diff(takes).all() or not _has_work(graph, takes):
            continue
        if results.came_in_turn(graph, np.sort(noticed[own])):
            its_take = lookup(target, results.first_rows(among(len(target), rows)))[results.unit]
            is_idle = np.isin(results.unit, own) & results.is_final & (target <= takes[-1])
            yield _Round(takes, results.edge[is_idle & (target != its_take)])


def _of_event_loops(graph: Graph, results: list[Results]) -> Iterator[_Round]:
    """A handler that hands out more may go on with its own chain, or refill a slot."""
    ops, edges = graph.ops, graph.edges
    timers = edges.take(edges.is_deadline & (edges.lag == 0) & (ops.job[edges.target] == NONE))
    for thread in {*ops.thread[timers.target].tolist(), *(each.thread for each in results)}:
        own = [each for each in results if each.thread == thread]
        ticks = timers.take(ops.thread[timers.target] == thread)
        first = [each.target[each.first_rows(each.is_final)] for each in own]
        noticed = np.concatenate([ticks.target, *first])
        began = np.concatenate([ops.start[ticks.source], *(each.began for each in own)])
        submits = np.concatenate([ticks.source[:0], *(each.submits for each in own)])
        is_stated = calls_named(graph, *_HAND_OUT_TO_ANY) & (ops.thread == thread)
        for rows in _rounds(
            graph, began, noticed, _go_on(graph, noticed, np.union1d(submits, ticks.source))
        ):
            takes = _with_end(graph, np.unique(noticed[rows]))
            refills, sets = (
                each[(takes[0] < each) & (each < takes[-2])] for each in (submits, ticks.source)
            )
            if len(takes) < 3 or 2 * is_stated[takes[0] : takes[-1]].sum() > len(refills) > 0:
                continue
            goes_on = bool(len(refills) or len(sets))
            if goes_on or _has_work(graph, takes):
                idle = [_foreign(each, at, takes) for each, at in zip(own, first, strict=True)]
                is_likely = not (len(refills) and all(stays_full(graph, each) for each in own))
                yield _Round(takes, np.concatenate([takes[:0], *idle]), goes_on, is_likely)


def _foreign(results: Results, noticed: Array, takes: Array) -> Array:
    """The edges into other handlers than their own, such as those of a child's early output."""
    target, own = results.target, noticed[results.unit]
    handler, its = (np.searchsorted(takes, each, "right") for each in (target, own))
    is_inside = (takes[0] <= target) & (target < takes[-1]) & (handler != its)
    return np.asarray(results.edge[is_inside & (results.is_final | np.isin(target, takes))])


def stays_full(graph: Graph, results: Results) -> bool:
    """Whether each result was followed by a further job, for as long as there were any."""
    ops, target = graph.ops, np.sort(results.target[results.first_rows(results.is_final)])
    refills = results.submits[results.submits > target[0]][: len(target)]
    asleep = np.cumsum((ops.end - ops.start) * calls_named(graph, *LOOP_POLLS))
    return bool((asleep[refills] - asleep[target[: len(refills)]] < AT_ONCE_NS).all())


def states_a_window(graph: Graph, results: Results) -> bool:
    is_own = graph.ops.thread == results.thread
    refills = (results.submits > results.target[results.is_final][0]).sum()
    return bool(2 * (calls_named(graph, *_HAND_OUT_TO_ANY) & is_own).sum() > refills)


def _with_end(graph: Graph, takes: Array) -> Array:
    """The last handler goes on for as long as it runs the same code as the others."""
    ops, edges = graph.ops, graph.edges
    last = int(np.searchsorted(ops.thread, ops.thread[takes[0]], "right")) - 1
    rest = np.arange(takes[-1] + 1, last + 1)
    is_known = np.isin(ops.site[rest], ops.site[takes[0] + 1 : takes[-1]])
    is_known |= (ops.site[rest] == NONE) | calls_named(graph, "take_gil")[rest]
    is_known &= (ops.job[rest] == NONE) & ~np.isin(rest, edges.source)
    end = int(np.append(rest[~is_known], last)[0])
    return np.append(takes, end - int(ops.job[end] != NONE))

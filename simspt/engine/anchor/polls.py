"""The single polls behind a merged one, in which a computing rank serves others."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from simspt.graph.calls import Trait, sites_that
from simspt.graph.draft import renumber
from simspt.graph.graph import Graph
from simspt.support.arrays import NONE, Array, group_ids, lookup, position_in_group, ranges

_SHORTEST_TURN_NS = 10_000.0
_MOST_POLLS = 500_000
_ANSWER_NS, _SLOWEST_NS_PER_BYTE = 10_000.0, 10.0


def with_single_polls(graph: Graph) -> Graph:
    """`graph` with the merged polls of each target of one-sided calls taken apart again."""
    ops, targets = graph.ops, graph.accesses.target
    if not (graph.timed and (targets != NONE).any()):
        return graph
    merged = lookup(sites_that(Trait.POLLS, graph.sites), ops.site, False) & (ops.visits > 1)
    merged &= np.isin(graph.op_rank, targets)
    shortest = max(_SHORTEST_TURN_NS, ops.work[merged].sum() / _MOST_POLLS)
    count = np.where(merged, np.minimum(ops.visits, ops.work // shortest).clip(1), 1).astype(int)
    return _taken_apart(graph, count, _poll_ends)


def with_equal_turns(graph: Graph, count: Array) -> Graph:
    """Each operation becomes `count` equal ones, which share its samples and its times."""
    if (count == 1).all():
        return graph
    single, first = _taken_apart(graph, count, _even_ends), np.cumsum(count) - count
    samples, times = graph.samples, graph.cpu_times
    samples = samples.take(np.lexsort((samples.place, samples.op)))
    copies = np.where(count[samples.op] > 1, samples.count, 1)
    samples = samples.take(np.repeat(np.arange(len(samples)), copies))
    op, is_shared = samples.op, count[samples.op] > 1
    turn = (position_in_group(op) + 0.5) * count[op] // np.bincount(op)[op]
    samples = replace(
        samples,
        op=first[op] + turn.astype(int),
        count=np.where(is_shared, 1, samples.count),
        place=np.where(is_shared, np.nan, samples.place),
        taken=np.where(is_shared, 0, samples.taken),
    )
    copies = np.where(times.in_call, 1, count[times.op])
    op = ranges((first + count)[times.op] - copies, copies)
    times, copies = times.take(np.repeat(np.arange(len(times)), copies)), copies.repeat(copies)
    shares = {name: getattr(times, name) / copies for name in ("running", "runnable", "blocked")}
    return replace(single, samples=samples, cpu_times=replace(times, op=op, **shares))


def _even_ends(graph: Graph, split: Array, count: Array, last: Array, pieces: Array) -> Array:
    of = np.repeat(split, count[split])
    turn = (graph.ops.end - graph.work_start)[of] / count[of]
    return np.asarray(graph.ops.end[of] - (last[of] - pieces) * turn)


def _taken_apart(graph: Graph, count: Array, ends: Callable[..., Array]) -> Graph:
    if (count == 1).all():
        return graph
    ops = graph.ops
    last, whole = np.cumsum(count) - 1, np.repeat(np.arange(len(ops)), count)
    split = np.flatnonzero(count > 1)
    pieces = ranges(last[split] - count[split] + 1, count[split])
    of = whole[pieces]
    columns = {name: values[whole] for name, values in ops.columns().items()}
    end = ends(graph, split, count, last, pieces)
    began = np.where(pieces == last[of] - count[of] + 1, graph.work_start[of], np.roll(end, 1))
    share = (end - began) / (ops.end - graph.work_start)[of]
    columns["end"][pieces], columns["work"][pieces] = end, ops.work[of] * share
    columns["start"][pieces] = end - (ops.end - ops.start)[of] * share
    columns["visits"][pieces] = ops.visits[of] // count[of]
    columns["visits"][last] += ops.visits % count
    parts = {name: renumber(part, last) for name, part in graph.filled().items() if name != "ops"}
    return replace(graph, ops=type(ops)(**columns), **parts)


def _poll_ends(graph: Graph, split: Array, count: Array, last: Array, pieces: Array) -> Array:
    """Evenly spread, except that one lies just before the end of each long wait for that rank."""
    ops, rows = graph.ops, graph.accesses
    rows = rows.take((rows.target != NONE) & (rows.done != NONE))
    locks = np.flatnonzero(lookup(sites_that(Trait.LOCKS_WINDOW, graph.sites), ops.site, False))
    locked = rows.take(np.isin(rows.post - 1, locks))
    call, target = np.append(rows.done, locked.post - 1), np.append(rows.target, locked.target)
    moving = np.bincount(rows.done, rows.size, len(ops))[call] * _SLOWEST_NS_PER_BYTE
    waited = ops.end[call] - ops.start[call] > 5 * _ANSWER_NS + moving
    time, target = ops.end[call[waited]] - _ANSWER_NS, target[waited]
    by_time = split[np.lexsort((ops.end[split], graph.op_rank[split]))]
    keys = graph.op_rank[by_time] + 1j * ops.end[by_time]
    op = by_time[np.searchsorted(keys, target + 1j * time).clip(max=len(split) - 1)]
    began, before = graph.work_start, last - count
    turn = np.rint((time - began[op]) / (ops.end - began)[op] * count[op]).astype(int)
    inside = (graph.op_rank[op] == target) & (turn > 0) & (turn < count[op])
    # Adding the merged poll's number keeps its beginning apart from the end of the one before.
    place = np.concatenate(
        [(before[op] + turn + op)[inside], before[split] + split, last[split] + split]
    )
    known = np.concatenate([time[inside], began[split], ops.end[split]])
    _, first = group_ids(place)
    wanted = pieces + np.repeat(split, count[split])
    return np.asarray(np.interp(wanted, place[first], known[first]))

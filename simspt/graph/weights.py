"""A run of which only some stretches were kept, as the whole that they stand for.

A stretch lasts from the last entry into one global collective to the last entry into the next. So
the work of an operation belongs to its own stretch, and its call to that of the next operation.
Where stretches are left out in between, the next one begins with a *lead-in*: its opening
collective, with no work and no visits. The collective before that then only waits.

A stretch that states its times is an interval of time instead, or work that was put back. Its calls
belong to itself.
"""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Counters, CpuTimes
from simspt.graph.tables import CollectiveKind
from simspt.support.arrays import NONE, Array, among, lookup
from simspt.support.errors import InputError

_Usage = TypeVar("_Usage", CpuTimes, Counters)
_WEIGHED = "weighed"  # In the provenance: the times and visits are those of the whole run.


def has_weights(graph: Graph) -> bool:
    """Whether its times still have to be multiplied."""
    return bool(len(graph.stretches)) and _WEIGHED not in graph.notes.provenance


def refuse_weights(graph: Graph, work: str) -> None:
    if has_weights(graph):
        raise InputError(
            f"{work} needs every call, and this run was recorded under a budget. "
            "Record it again without --budget, and with --window if it is too long."
        )


def repetitions(graph: Graph) -> Array:
    """By operation, how often the whole run posts what it posts."""
    if not len(graph.stretches):
        return np.broadcast_to(1, len(graph.ops))
    return np.asarray(
        lookup(graph.stretches.weight, graph.ops.stretch, 1.0) * (graph.ops.visits > 0)
    )


def time_factors(graph: Graph) -> tuple[Array, Array]:
    """By operation, the multiple of its work that the whole run has, and of its call's own cost."""
    of_work = lookup(graph.stretches.weight * graph.stretches.mean, graph.ops.stretch, 1.0)
    is_stated = lookup(~np.isnan(graph.stretches.since), graph.ops.stretch, False)
    is_last = np.roll(graph.opens_thread, -1)
    of_next = of_work * ~(lead_ins(graph) | is_stated)
    return of_work, np.where(is_last | is_stated, of_work, np.roll(of_next, -1))


def lead_ins(graph: Graph) -> Array:
    return np.asarray(_meets(graph) & (graph.ops.visits == 0))


def _meets(graph: Graph) -> Array:
    """True for the blocking collectives of ranks within stretches."""
    members = graph.members
    blocks = (members.post == members.done) & (members.kind != CollectiveKind.THREAD_BARRIER)
    return np.asarray(among(len(graph.ops), members.post[blocks]) & (graph.ops.stretch != NONE))


def extents(graph: Graph) -> tuple[Array, Array]:
    """By stretch, when it begins and ends. They are in the order of time."""
    ops, count = graph.ops, len(graph.stretches)
    begins, ends = np.full((2, count), -np.inf)
    op = np.flatnonzero(_meets(graph))
    np.maximum.at(ends, ops.stretch[op], ops.start[op])
    op = np.flatnonzero(lead_ins(graph))
    np.maximum.at(begins, ops.stretch[op], ops.start[op])
    begins[0], ends[-1] = graph.work_start.min(), ops.end.max()
    stated = graph.stretches
    begins = np.fmax(np.where(np.isnan(stated.since), begins, stated.since), begins[0])
    ends = np.maximum.accumulate(
        np.fmax(np.where(np.isnan(stated.until), ends, stated.until), begins)
    )
    return np.clip(begins, np.append(begins[0], ends[:-1]), ends), ends


def weighed(graph: Graph) -> Graph:
    """With each stretch as long, and as often visited, as all that it stands for.

    Its calls no longer fit its messages' sizes, so anchoring needs the graph as it was.
    """
    if not has_weights(graph):
        return graph
    ops, (of_work, of_call) = graph.ops, time_factors(graph)
    visits = np.rint(ops.visits * repetitions(graph)).clip(max=np.iinfo(np.int32).max)
    ops = replace(ops, work=ops.work * of_work, visits=visits, in_call=ops.in_call * of_call)
    span = graph.notes.span_ns
    if graph.timed:
        begins, ends = extents(graph)
        lengths = (ends - begins) * graph.stretches.weight * graph.stretches.mean
        whole = begins[0] + np.cumsum(lengths)
        knots = np.column_stack([begins, ends]).ravel()
        moved = np.column_stack([np.append(begins[0], whole[:-1]), whole]).ravel()
        times = np.interp(np.column_stack([ops.start, ops.end]), knots, moved)
        ops, span = replace(ops, start=times[:, 0], end=times[:, 1]), None
    cpu = graph.cpu_times
    return replace(
        graph,
        ops=ops,
        cpu_times=_scaled(cpu, np.where(cpu.in_call, of_call[cpu.op], of_work[cpu.op])),
        counters=_scaled(graph.counters, of_work[graph.counters.op]),
        notes=replace(
            graph.notes, span_ns=span, provenance={**graph.notes.provenance, _WEIGHED: True}
        ),
    )


def _scaled(table: _Usage, factor: Array) -> _Usage:
    columns: dict[str, Any] = table.columns()
    return replace(table, **{k: v * factor for k, v in columns.items() if v.dtype == float})

"""What every reader needs on the way from raw columns to a graph."""

from dataclasses import replace
from typing import Any

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.tables import (
    ANY,
    NONE,
    CollectiveKind,
    Members,
    OpKind,
    Ops,
    Receives,
    Sends,
    Table,
    Threads,
)
from simspt.support.arrays import Array, group_ids, lookup, position_in_group, starts_run


def assemble(threads: Threads, ops: Ops, *, match: bool = True, **parts: Any) -> Graph:
    """A graph from operations whose threads may be interleaved; `parts` are Graph's fields.

    Work given as NaN becomes the time since the previous call. MPI_Init and MPI_Finalize become
    barriers, unless they already belong to collectives. With `match`, receives are paired with
    sends by MPI's rules.
    """
    if (np.diff(ops.thread) < 0).any():
        order = np.argsort(ops.thread, kind="stable")
        new_index = np.empty(len(ops), np.int32)
        new_index[order] = np.arange(len(ops))
        ops = ops.take(order)
        for name, part in parts.items():
            if isinstance(part, Table) and len(part):
                parts[name] = part.take(order) if name == "origins" else renumber(part, new_index)
    if np.isnan(ops.work).any():
        gap = np.where(starts_run(ops.thread), 0.0, ops.start - np.roll(ops.end, 1))
        ops = replace(ops, work=np.where(np.isnan(ops.work), np.maximum(gap, 0), ops.work))
    if match and "sends" in parts and "receives" in parts:
        send = match_messages(threads, ops, parts["sends"], parts["receives"])
        parts["receives"] = replace(parts["receives"], send=send)
    parts["members"] = _with_startup_barriers(ops, parts.get("members") or Members.empty())
    return Graph(threads, ops, **parts)


def renumber(table: Any, new_index: Array, target: str = "ops") -> Any:
    """`table` with its references into `target` sent through `new_index`."""
    names = [name for name, refers_to in table.references().items() if refers_to == target]
    return replace(table, **{name: lookup(new_index, getattr(table, name)) for name in names})


def match_messages(threads: Threads, ops: Ops, sends: Sends, receives: Receives) -> Array:
    """For each receive, the send that it took: messages of one channel never overtake."""
    rank = threads.rank[ops.thread]
    post = np.concatenate([sends.post, receives.post])
    channel, _ = group_ids(
        np.concatenate([sends.comm, receives.comm]),
        np.concatenate([rank[sends.post], receives.source]),
        np.concatenate([sends.dest, rank[receives.post]]),
        np.concatenate([sends.tag, receives.tag]),
    )
    is_receive = np.arange(len(post)) >= len(sends)
    in_posting_order = _posting_order(threads, ops, post)
    turn = np.empty(len(post), np.int64)
    turn[in_posting_order] = position_in_group((2 * channel + is_receive)[in_posting_order])
    message, first_row = group_ids(channel, turn)
    send = first_row[message[len(sends) :]]
    return np.where((send < len(sends)) & (receives.source != ANY), send, NONE)


def group_collectives(
    threads: Threads, ops: Ops, members: Members, comm: Array, comm_rank: Array
) -> Members:
    """Number and sort `members`: each rank's n-th collective on a communicator is the same one."""
    participant, _ = group_ids(comm, comm_rank)
    in_posting_order = _posting_order(threads, ops, members.post)
    turn = np.empty(len(members), np.int64)
    turn[in_posting_order] = position_in_group(participant[in_posting_order])
    collective, _ = group_ids(comm, turn)
    return replace(members, collective=collective).take(np.lexsort((comm_rank, collective)))


def _posting_order(threads: Threads, ops: Ops, post: Array) -> Array:
    """Program order, except that only the clock can order the threads of one rank."""
    if len(threads) > threads.rank[-1] + 1 and not np.isnan(ops.start[0]):
        return np.lexsort((post, ops.start[post]))
    return np.argsort(post, kind="stable")


def _with_startup_barriers(ops: Ops, members: Members) -> Members:
    for kind in (OpKind.INIT, OpKind.FINALIZE):
        calls = np.flatnonzero(ops.kind == kind)
        if len(calls) > 1 and not (ops.kind[members.post] == kind).any():
            number = members.collective.max(initial=-1) + 1
            barrier = Members(number, np.array(CollectiveKind.BARRIER), calls, calls)
            members = Members.concatenate([members, barrier])
    return members

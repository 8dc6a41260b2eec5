"""The one integrity check, so that no kernel ever meets an index that it cannot follow."""

import numpy as np

from simspt.graph.graph import TABLES, Graph
from simspt.graph.sites import SITE_KINDS
from simspt.graph.tables import ANY, NONE, CollectiveKind, EdgeKind, OpKind, SendMode
from simspt.support.arrays import Array, starts_run
from simspt.support.errors import InputError

_OPTIONAL = {
    "ops.site", "ops.context", "contexts.parent", "sends.done", "receives.done",
    "receives.probe", "receives.send", "members.done", "holds.site",
}  # fmt: skip


def validate(graph: Graph) -> None:
    if not len(graph.threads) or not len(graph.ops):
        raise InputError("The run holds no operations.")
    _check_references(graph)
    _check_layout(graph)
    _check_times(graph)
    _check_messages(graph)
    _check_collectives(graph)
    _check_holds(graph)


def _refuse(bad: Array, table: str, problem: str) -> None:
    if bad.any():
        raise InputError(f"Invalid graph: row {int(bad.argmax())} of {table} {problem}.")


def _refuse_ops(graph: Graph, bad: Array, ops: Array | None, problem: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        op = row if ops is None else int(ops[row])
        raise InputError(f"Invalid graph: {graph.describe_op(op)} {problem}.")


def _check_references(graph: Graph) -> None:
    for table, kind in TABLES.items():
        for name, target in kind.references().items():
            index = getattr(getattr(graph, table), name)
            lowest = NONE if f"{table}.{name}" in _OPTIONAL else 0
            outside = (index < lowest) | (index >= len(getattr(graph, target)))
            _refuse(outside, table, f"has a {name} that is not among the {target}")
    for table, values, known in (
        ("ops", graph.ops.kind, OpKind),
        ("sends", graph.sends.mode, SendMode),
        ("members", graph.members.kind, CollectiveKind),
        ("edges", graph.edges.kind, EdgeKind),
    ):
        _refuse(values >= len(known), table, "is of an unknown kind")
    _refuse(np.array([s.kind not in SITE_KINDS for s in graph.sites]), "sites", "has no known kind")
    if len({site.id for site in graph.sites}) != len(graph.sites):
        raise InputError("Invalid graph: two sites share an id.")


def _counts_up(values: Array) -> Array:
    step = np.diff(values, prepend=-1)
    return np.asarray((values >= 0) & ((step == 0) | (step == 1)))


def _check_layout(graph: Graph) -> None:
    _refuse(~_counts_up(graph.threads.rank), "threads", "skips a rank or is out of order")
    _refuse(np.diff(graph.ops.thread, prepend=0) < 0, "ops", "is not sorted by thread")
    parent = graph.contexts.parent
    _refuse(parent >= np.arange(len(parent)), "contexts", "comes before its parent")
    _refuse(graph.ops.visits < 0, "ops", "has a negative count of visits")
    _refuse(graph.samples.count < 1, "samples", "counts nothing")
    _refuse(graph.edges.size < 0, "edges", "has a negative size")
    if len(graph.origins) not in (0, len(graph.ops)):
        raise InputError("Invalid graph: only some operations have an origin.")
    _refuse((graph.origins.cpu < 0) | (graph.origins.nic < 0), "origins", "has a negative unit")


def _check_times(graph: Graph) -> None:
    ops = graph.ops
    bad_work = ~(np.isfinite(ops.work) & (ops.work >= 0))
    _refuse_ops(graph, bad_work, None, "has a negative or missing computation time")
    if not graph.timed:
        _refuse_ops(graph, ~np.isnan(ops.start), None, "has a timestamp where others have none")
        return
    if not graph.ordered:
        raise InputError("Invalid graph: timestamps need operations in program order.")
    _refuse_ops(graph, ~np.isfinite(ops.start + ops.end), None, "lacks a timestamp")
    _refuse_ops(graph, ops.end < ops.start, None, "ends before it starts")
    _refuse_ops(graph, ops.start < graph.work_start, None, "starts before the previous call ends")


def _check_completion(graph: Graph, post: Array, done: Array) -> None:
    thread = graph.ops.thread
    awaited = done != NONE
    elsewhere = awaited & (graph.op_rank[done] != graph.op_rank[post])
    _refuse_ops(graph, elsewhere, post, "is completed on another rank")
    early = awaited & (thread[done] == thread[post]) & (done < post)
    _refuse_ops(graph, early, post, "is completed before it is posted")


def _check_messages(graph: Graph) -> None:
    sends, receives = graph.sends, graph.receives
    nowhere = (sends.dest < 0) | (sends.dest >= graph.ranks)
    _refuse_ops(graph, nowhere, sends.post, "sends to a rank that does not exist")
    _refuse_ops(graph, sends.size < 0, sends.post, "sends a negative size")
    nobody = (receives.source < ANY) | (receives.source >= graph.ranks)
    _refuse_ops(graph, nobody, receives.post, "receives from a rank that does not exist")
    _check_completion(graph, sends.post, sends.done)
    _check_completion(graph, receives.post, receives.done)
    matched = receives.send != NONE
    send, post = receives.send[matched], receives.post[matched]
    twice = np.bincount(send, minlength=len(sends)) > 1
    _refuse_ops(graph, twice, sends.post, "is received twice")
    astray = sends.dest[send] != graph.op_rank[post]
    _refuse_ops(graph, astray, post, "takes a message meant for another rank")


def _check_collectives(graph: Graph) -> None:
    members = graph.members
    _refuse(~_counts_up(members.collective), "members", "is not sorted by collective")
    differs = starts_run(members.kind) & ~starts_run(members.collective)
    _refuse_ops(graph, differs, members.post, "meets another kind of collective on other ranks")
    _refuse_ops(graph, members.size < 0, members.post, "has a negative size")
    _check_completion(graph, members.post, members.done)


def _check_holds(graph: Graph) -> None:
    holds, thread = graph.holds, graph.ops.thread
    _refuse(holds.lock < 0, "holds", "has a negative lock")
    astray = (thread[holds.acquire] != thread[holds.release]) | (holds.release <= holds.acquire)
    _refuse_ops(graph, astray, holds.acquire, "is not released later on the same thread")

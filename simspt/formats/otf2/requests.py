"""Finding the call that completes each request."""

from dataclasses import dataclass, field, replace

import numpy as np

from simspt.formats.otf2.calls import Calls
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, OpKind
from simspt.support.arrays import Array, group_ids, lookup

_POLL, _ONE, _ALL = 1, 2, 3
_NO_WORK_NS = 20e3  # Waits with less between them act as one.
_STARTS_COLLECTIVE = "mpi_i(all|barrier|bcast|exscan|gather|neighbor|reduce|sca).*"


def next_with_key(calls: Calls, event: Array, key: Array, opens: Array) -> Array:
    """For each row that `opens`, the row that closes it: the next on its rank with its key."""
    group, _ = group_ids(calls.rank[event], key)
    order = np.lexsort((event, calls.records.time[event], group))
    this, following = order[:-1], order[1:]
    closed = opens[this] & ~opens[following] & (group[this] == group[following])
    closer = np.full(len(event), NONE)
    closer[this[closed]] = following[closed]
    return closer


@dataclass
class _Pending:
    """One thread's open requests, where the trace does not say which a wait completes."""

    done: Array
    latest: Array
    follows_a_wait: Array  # By operation.
    rows: dict[int, int] = field(default_factory=dict)  # By request.
    fresh: list[int] = field(default_factory=list)  # Posted since the last wait or test.
    waits: list[tuple[int, int]] = field(default_factory=list)  # Since the last post.
    last_wait: int = NONE

    def post(self, request: int, row: int) -> None:
        self.settle()
        if request in self.rows:  # Its variable is free again, so it was completed.
            self.latest[self.rows[request]] = self.last_wait
        self.rows[request] = row
        self.fresh.append(row)

    def settle(self) -> None:
        if not self.waits:
            return
        kinds, self.last_wait = [kind for _, kind in self.waits], self.waits[-1][0]
        if _ALL in kinds or kinds.count(_ONE) >= len(self.rows):
            if all(self.follows_a_wait[call] for call, _ in self.waits[1:]):
                self.done[self.fresh] = self.last_wait
            self.latest[list(self.rows.values())] = self.last_wait
            self.rows.clear()
        self.fresh.clear()
        self.waits.clear()


def _follows_a_wait(calls: Calls) -> Array:
    """By operation, whether it is a wait that comes straight after another."""
    ops, is_wait = calls.nested.ops, calls.named("mpi_wait(all|any)?_?")
    close = (ops.start[1:] - ops.end[:-1] < _NO_WORK_NS) & (np.diff(ops.thread) == 0)
    return np.append(False, is_wait[1:] & is_wait[:-1] & close)


def infer_completions(calls: Calls, post: Array, request: Array) -> tuple[Array, Array]:
    """For each request, the call that must have completed it, and the last one that may have.

    The last of several waits in a row stands for them all, until `spread_over_waits`.
    """
    kind = np.select(
        [
            calls.named("mpi_waitall_?"),
            calls.named("mpi_wait(any)?_?"),
            calls.named("mpi_(test(all|any|some)?|waitsome|cancel|request_free)_?"),
        ],
        [_ALL, _ONE, _POLL],
    )
    waits = np.flatnonzero(kind)
    # Non-blocking collectives leave no record of their requests, but waits are spent on them.
    hidden = np.flatnonzero(calls.named(_STARTS_COLLECTIVE))
    recorded = len(post)
    post, request = np.append(post, hidden), np.append(request, -1 - hidden)
    op = np.concatenate([post, waits])
    done, latest = np.full(len(post), NONE), np.full(len(post), NONE)
    order = np.argsort(op, kind="stable")
    pending: dict[int, _Pending] = {}
    follows = _follows_a_wait(calls)
    value = np.concatenate([request, kind[waits]])
    columns = (order, op[order], calls.nested.ops.thread[op[order]], value[order])
    for row, call, thread, what in zip(*(column.tolist() for column in columns), strict=True):
        own = pending.get(thread) or pending.setdefault(thread, _Pending(done, latest, follows))
        if row < len(post):
            own.post(what, row)
        else:
            own.waits.append((call, what))
    for own in pending.values():
        own.settle()
    return done[:recorded], latest[:recorded]


def spread_over_waits(calls: Calls, graph: Graph, blind: Array) -> Graph:
    """Of several waits in a row, give each request the first that its partner could have ended.

    Otherwise the waiting in the earlier ones would pass for their own cost.
    """
    ops, sends, receives = graph.ops, graph.sends, graph.receives
    follows, paired = _follows_a_wait(calls), receives.send != NONE

    def earliest(done: Array, partner_posts: Array) -> Array:
        done, rows = done.copy(), np.flatnonzero(done != NONE)
        while len(rows):
            rows = rows[follows[done[rows]] & (ops.end[done[rows] - 1] >= partner_posts[rows])]
            done[rows] -= 1
        return done

    sent = lookup(ops.start[sends.post], np.where(blind, receives.send, NONE), np.inf)
    awaited = np.full(len(sends), np.inf)
    awaited[receives.send[paired]] = ops.start[receives.post[paired]]
    row = np.cumsum(~follows)
    explained = np.isin(row, lookup(row, np.append(sends.done, receives.done)))
    return replace(
        graph,
        ops=replace(ops, kind=np.where(explained & np.roll(follows, -1), OpKind.MPI, ops.kind)),
        sends=replace(sends, done=earliest(sends.done, awaited)),
        receives=replace(receives, done=earliest(receives.done, sent)),
    )

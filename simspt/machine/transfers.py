"""What the messages of a recorded run show of the network that carried them."""

from functools import cached_property

import numpy as np

from simspt.arrays import Array
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, SendMode
from simspt.machine.machine import DEFAULT_EAGER_LIMIT

SMALL_BYTES = 1024
_MOST_MESSAGES = 100_000
_MOST_CALLS = 4  # That a receiver may pass through while a message is timed.
# A send that outlasts this, and ends only after its receive is posted, was waiting for it.
_LEAST_WAIT_NS = 5_000.0


class Transfers:
    """The matched, completed messages between different ranks, with their calls' times."""

    def __init__(self, graph: Graph) -> None:
        sends, receives, ops = graph.sends, graph.receives, graph.ops
        rows = np.flatnonzero((receives.send != NONE) & (receives.done != NONE))
        rows = rows[
            graph.op_rank[sends.post[receives.send[rows]]] != graph.op_rank[receives.post[rows]]
        ]
        rows = _spread_sample(rows, ops.end[receives.done[rows]])
        self.graph = graph
        self.sends, self.receives = sends.take(receives.send[rows]), receives.take(rows)
        self.size = self.sends.size.astype(float)
        self.source, self.dest = graph.op_rank[self.sends.post], self.sends.dest
        self.sent, self.posted = ops.start[self.sends.post], ops.start[self.receives.post]
        self.awaited, self.received = ops.start[self.receives.done], ops.end[self.receives.done]

    @cached_property
    def eager_limit(self) -> float:
        """The limit that best parts the sends that left early from those that waited."""
        ops, sends = self.graph.ops, self.sends
        usable = (sends.done != NONE) & (sends.mode == SendMode.STANDARD)
        left_early = usable & (ops.end[sends.done] < self.posted)
        alone = self._completions[sends.done] == 1
        early_by = self.posted - ops.start[sends.done]
        waited = usable & alone & ~left_early & (early_by > _LEAST_WAIT_NS)
        eager, rendezvous = np.sort(self.size[left_early]), np.sort(self.size[waited])
        limits = np.unique(np.concatenate([eager, rendezvous - 1, [DEFAULT_EAGER_LIMIT]]).clip(0))
        mistakes = len(eager) - np.searchsorted(eager, limits, "right")
        mistakes += np.searchsorted(rendezvous, limits, "right")
        best = limits[mistakes == mistakes.min()]
        return float(best[np.abs(best - DEFAULT_EAGER_LIMIT).argmin()])

    @cached_property
    def rendezvous(self) -> Array:
        mode = self.sends.mode
        large = (self.size > self.eager_limit) & (mode == SendMode.STANDARD)
        return np.asarray(large | (mode == SendMode.SYNCHRONOUS))

    @cached_property
    def begin(self) -> Array:
        """When each message could start on its way."""
        return np.where(self.rendezvous, np.maximum(self.sent, self.posted), self.sent)

    @cached_property
    def duration(self) -> Array:
        return np.asarray(self.received - self.begin - self.graph.notes.probe_ns)

    @cached_property
    def watched(self) -> Array:
        """True where the receiver was in MPI all along, and waited for nothing later."""
        ops, margin = self.graph.ops, 0.1 * self.duration
        previous_end = np.where(self.graph.opens_thread, -np.inf, np.roll(ops.end, 1))
        op, away = self.receives.done, np.zeros(len(self.size))
        watched, during = self.duration > 0, np.ones(len(self.size), bool)
        for _ in range(_MOST_CALLS):
            watched &= ~during | (self._last_awaited[op] <= self.begin + margin)
            away += during * (ops.start[op] - np.maximum(previous_end[op], self.begin)).clip(0)
            during &= previous_end[op] > self.begin
            op = op - during
        return np.asarray(watched & ~during & (away <= margin))

    @cached_property
    def _last_awaited(self) -> Array:
        """By operation, when the last of the transfers that it completes could begin."""
        latest = np.full(len(self.graph.ops), -np.inf)
        np.maximum.at(latest, self.receives.done, self.begin)
        holds_sender = self.rendezvous & (self.sends.done != NONE)
        np.maximum.at(latest, self.sends.done[holds_sender], self.begin[holds_sender])
        collectives = self.graph.members.done
        latest[collectives[collectives != NONE]] = np.inf
        return latest

    def overheads(self, chosen: Array) -> tuple[float, float]:
        """Typical times of calls that only send a small message, or take one that has come."""
        ops, post, done = self.graph.ops, self.sends.post, self.receives.done
        small = chosen & (self.size <= SMALL_BYTES) & ~self.rendezvous
        only_sends = small & (self._completions[post] == (self.sends.done == post))
        arrived = small & (self._completions[done] == 1) & (ops.end[post] < self.awaited)
        own = (ops.end - ops.start) / np.maximum(ops.visits, 1) - self.graph.notes.probe_ns
        send, receive = (
            max(float(np.median(own[calls])), 0.0) if len(calls) else 0.0
            for calls in (post[only_sends], done[arrived])
        )
        return send, receive

    def load(self, chosen: Array, link: Array) -> Array:
        """The bytes that crossed each chosen message's link while it did, its own included."""
        begin, size = self.begin[chosen], self.size[chosen]
        length = np.maximum(self.received[chosen] - begin, 1.0)
        time, rate = np.concatenate([begin, begin + length]), size / length
        order = np.lexsort((time, np.tile(link[chosen], 2)))
        flow = np.cumsum(np.concatenate([rate, -rate])[order])
        moved = np.zeros(len(time))
        moved[order[1:]] = np.cumsum(flow[:-1] * np.diff(time[order]))
        return np.asarray(np.maximum(moved[len(size) :] - moved[: len(size)], size))

    @cached_property
    def _completions(self) -> Array:
        graph = self.graph
        done = np.concatenate([graph.sends.done, graph.receives.done, graph.members.done])
        return np.bincount(done[done != NONE], minlength=len(graph.ops))


def _spread_sample(rows: Array, time: Array) -> Array:
    """At most so many rows, in unbroken stretches of time so that their overlaps survive."""
    if len(rows) <= _MOST_MESSAGES:
        return rows
    stretch = np.arange(len(rows)) // (_MOST_MESSAGES // 20)
    kept = np.isin(stretch, np.linspace(0, stretch[-1], 20).round())
    return np.asarray(rows[np.argsort(time, kind="stable")[kept]])

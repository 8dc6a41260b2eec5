"""What the messages of a recorded run show of the network that carried them."""

from functools import cached_property

import numpy as np

from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import SendMode
from simspt.machine.machine import DEFAULT_EAGER_LIMIT
from simspt.support.arrays import NONE, Array, distinct, group_ids, lookup, median_by, ranges

SMALL_BYTES = 1024
ENOUGH = 5  # Samples for a median that one interruption cannot move.
_MOST_AWAITED = 3000
_MANY = 20
_RARELY, _AT_ONCE = 0.25, 0.1
_FAR_SLOWER, _QUICKEST = 1.5, 8  # Than the quickest one in so many.
_NAP_NS = 40_000.0  # The kernel lets no sleep end much sooner.
_SHARED_MEMORY_EAGER_LIMITS = {"Open MPI": 4040.0, "MPICH": 8192.0}
_MOST_MESSAGES, _STRETCHES = 100_000, (20, 400)
_A_RANK = 64  # Messages in each of those stretches, if possible.
_MOST_CALLS = 4  # That a receiver may pass through while a message is timed.
# A send that ends after its receive is posted waited for it, if that came this much too late.
_LEAST_WAIT_NS = 5_000.0
_QUICK_CALL_NS = 1_500.0
_ALWAYS_EAGER = 256  # Such a send is slow only when its rank has lost its core.
_FASTEST_BYTES_PER_NS = 50  # Beyond what one rank can take in.


class Transfers:
    """The matched, completed messages between different ranks, with their calls' times."""

    def __init__(self, graph: Graph) -> None:
        sends, receives, ops = graph.sends, graph.receives, graph.ops
        rows = np.flatnonzero((receives.send != NONE) & (receives.done != NONE))
        rows = rows[
            graph.op_rank[sends.post[receives.send[rows]]] != graph.op_rank[receives.post[rows]]
        ]
        if len(rows) > _MOST_MESSAGES:
            spread = _spread_sample(rows, ops.end[receives.done[rows]], graph.ranks)
            rows = distinct(spread, seldom_awaited(graph, rows, _MOST_AWAITED))
        self.graph = graph
        self.sends, self.receives = sends.take(receives.send[rows]), receives.take(rows)
        self.size = self.sends.size.astype(float)
        self.source, self.dest = graph.op_rank[self.sends.post], self.sends.dest
        self.sent, self.posted = ops.start[self.sends.post], ops.start[self.receives.post]
        self.awaited, self.received = ops.start[self.receives.done], ops.end[self.receives.done]

    @cached_property
    def eager_limit(self) -> float:
        """The limit that best parts the sends that left early from those that waited."""
        ops, sends, usual = self.graph.ops, self.sends, _usual_eager_limit(self.graph)
        usable = (sends.done != NONE) & (sends.mode == SendMode.STANDARD)
        left = ops.end[sends.done]
        receiver_away = (ops.end[self.receives.done - 1] <= self.sent) & (left < self.awaited)
        left_early = usable & ((left < self.posted) | receiver_away)
        waited = usable & ~left_early & self._waited_for_receiver(usable)
        waited &= self.size > _ALWAYS_EAGER
        eager, rendezvous = np.sort(self.size[left_early]), np.sort(self.size[waited])
        limits = distinct(np.concatenate([eager, rendezvous - 1, [usual]]).clip(0))
        mistakes = len(eager) - np.searchsorted(eager, limits, "right")
        mistakes += np.searchsorted(rendezvous, limits, "right")
        best = limits[mistakes == mistakes.min()]
        return float(best[np.abs(best - usual).argmin()])

    def _waited_for_receiver(self, usable: Array) -> Array:
        """True where only a late call of the receiver explains why the send ended late."""
        ops, done = self.graph.ops, self.sends.done
        left = ops.end[done]
        # The call may await receives, and larger sends, as well.
        free = np.maximum(ops.start[done], self._latest(self.receives.done, self.sent)[done])
        largest = self.size >= self._latest(done, self.size)[done]
        late_by = np.where(self.awaited <= left, self.awaited, self.posted) - free
        unhindered = np.zeros(len(done))
        for rows in size_classes(self.size):
            if len(on_time := rows[usable[rows] & (late_by[rows] <= 0)]):
                unhindered[rows] = np.median((left - free)[on_time])
        return np.asarray(largest & (late_by > _LEAST_WAIT_NS + 2 * unhindered))

    def _latest(self, op: Array, value: Array) -> Array:
        """By operation, the greatest of these values; infinite if it completes a collective."""
        latest = np.full(len(self.graph.ops) + 1, -np.inf)
        np.maximum.at(latest, op, value)
        latest[self.graph.members.done] = np.inf
        return latest[:-1]

    @cached_property
    def rendezvous(self) -> Array:
        mode = self.sends.mode
        large = (self.size > self.eager_limit) & (mode == SendMode.STANDARD)
        return np.asarray(large | (mode == SendMode.SYNCHRONOUS))

    @property
    def begin(self) -> Array:
        """When each message set out."""
        return self._timing[0]

    @property
    def watched(self) -> Array:
        """True where a message's duration is the network's doing alone."""
        return self._timing[1]

    @cached_property
    def duration(self) -> Array:
        return np.asarray(self.received - self.begin - self.graph.notes.probe_ns)

    @cached_property
    def _timing(self) -> tuple[Array, Array]:
        """MPI moves most large messages only once they are awaited, however early they are posted.

        Timing from there is the second choice, and is void if the data had moved before.
        """
        possible = np.where(self.rendezvous, np.maximum(self.sent, self.posted), self.sent)
        watched = self._in_plain_view(possible)
        large = self.rendezvous & (self.size > 4 * SMALL_BYTES)
        if 2 * watched[large].sum() >= large.sum():
            return possible, watched
        sender_waits = lookup(self.graph.ops.start, self.sends.done, np.inf)
        awaited = np.maximum(self.awaited, np.where(sender_waits < self.received, sender_waits, 0))
        late = np.where(large, np.maximum(possible, awaited), possible)
        moved_then = self.received - late > np.maximum(
            self.size / _FASTEST_BYTES_PER_NS, _QUICK_CALL_NS
        )
        if moved_then[large].mean() < 0.75:
            return possible, watched
        return late, self._in_plain_view(late) & (moved_then | ~large)

    def _in_plain_view(self, begin: Array) -> Array:
        """True where the receiver was in MPI from `begin` on, and waited for nothing later."""
        graph, ops, duration = self.graph, self.graph.ops, self.received - begin
        holding = np.where(self.rendezvous, self.sends.done, NONE)
        # A send that the same call awaits may have moved only once its receiver awaited it.
        pulled = np.where(self.awaited < lookup(ops.end, holding, -np.inf), self.awaited, begin)
        last_awaited = np.maximum(
            self._latest(self.receives.done, begin),
            self._latest(holding, np.maximum(begin, pulled)),
        )
        margin = 0.1 * duration
        previous_end = np.roll(ops.end, 1)
        previous_end[graph.thread_starts] = -np.inf
        op, away = self.receives.done.astype(np.intp), np.zeros(len(begin))
        watched, during = duration > graph.notes.probe_ns, np.ones(len(begin), bool)
        for _ in range(_MOST_CALLS):
            watched &= ~during | (last_awaited[op] <= begin + margin)
            away += during * (ops.start[op] - np.maximum(previous_end[op], begin)).clip(0)
            during &= previous_end[op] > begin
            op = op - during
        watched &= ~during & (away <= margin) & ~self._naps & ~self._was_pushed(begin)
        # The messages that open and end an epoch wait behind its data.
        of_windows = sites_that(Trait.WAITS_IN_PART, graph.sites)
        watched &= ~lookup(of_windows, ops.site[self.sends.post], False)
        watched &= ~self._held_up(watched, duration)
        # Among many, the few that were awaited at all may be just those that something held up.
        return np.asarray(watched & (watched.sum() >= min(ENOUGH, len(watched) / _MANY)))

    def _was_pushed(self, begin: Array) -> Array:
        """The message came as soon as its sender awaited it, so it may have set out only then."""
        done = self.sends.done
        awaited = lookup(
            self.graph.ops.start, np.where(done == self.sends.post, NONE, done), np.inf
        )
        left = self.received - awaited
        return np.asarray((left >= 0) & (left < _AT_ONCE * (awaited - begin - _LEAST_WAIT_NS)))

    def _held_up(self, watched: Array, duration: Array) -> Array:
        """Where few of a sort are seen from start to end, a mishap may be why.

        That is so if most had been received by then, or if others were seen to be far quicker.
        """
        if watched.all() or not watched.any():
            return np.zeros(len(watched), bool)
        like, _ = group_ids(self.source, self.dest, np.frexp(self.size)[1])
        is_rare = np.bincount(like, watched) < _RARELY * np.bincount(like)
        if not (is_open := watched & is_rare[like]).any():
            return np.asarray(is_open)
        is_late = is_open & (duration > median_by(like, duration, ~watched))
        is_open &= ~is_late
        like, duration = group_ids(like[is_open])[0], duration[is_open]
        count, rising = np.bincount(like), duration[np.lexsort((duration, like))]
        quick = rising[np.cumsum(count) - count + count // _QUICKEST][like]
        is_late[is_open] = duration > _FAR_SLOWER * quick
        return np.asarray(is_late)

    @cached_property
    def _naps(self) -> Array:
        """The receiver slept between its polls, so it noticed the message late."""
        ops, times, probe = self.graph.ops, self.graph.cpu_times, self.receives.probe
        op = np.where(probe == NONE, self.receives.done, probe)
        polls = lookup(sites_that(Trait.POLLS, self.graph.sites), ops.site[op], False)
        turn = (ops.end[op] - ops.start[op]) / ops.visits[op].clip(1)
        slept = np.isin(op, times.op[times.in_call & (times.blocked > 0)])
        return np.asarray(polls & (slept | ((ops.visits[op] > 2) & (turn > _NAP_NS))))

    def overheads(self, chosen: Array) -> tuple[float, float]:
        """Typical times of calls that only send a small message, or take one that has come."""
        ops, post, done = self.graph.ops, self.sends.post, self.receives.done
        eager = chosen & ~self.rendezvous
        smallest = self.size[eager].min(initial=4 * SMALL_BYTES)
        small = eager & (self.size <= max(smallest, SMALL_BYTES))
        only_sends = small & (self._completions[post] == (self.sends.done == post))
        arrived = small & (self._completions[done] == 1) & (ops.end[post] < self.awaited)
        return self._typical_time(post[only_sends]), self._typical_time(done[arrived])

    def _typical_time(self, calls: Array) -> float:
        ops, probe_ns = self.graph.ops, self.graph.notes.probe_ns
        own = (ops.end[calls] - ops.start[calls]) / np.maximum(ops.visits[calls], 1) - probe_ns
        return max(float(np.median(own)), 0.0) if len(calls) else 0.0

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


def _usual_eager_limit(graph: Graph) -> float:
    """The default of the run's MPI, for the sizes that the run does not decide."""
    node, mpi = graph.threads.node, str(graph.notes.provenance.get("mpi"))
    if (node == node[0]).all():
        for name, limit in _SHARED_MEMORY_EAGER_LIMITS.items():
            if name in mpi:
                return limit
    return DEFAULT_EAGER_LIMIT


def size_classes(size: Array) -> list[Array]:
    """The rows in each octave of size. What fits in a cache line is all one."""
    octave = np.round(np.log2(np.maximum(size, 64)))
    return [np.flatnonzero(octave == value) for value in distinct(octave)]


def seldom_awaited(graph: Graph, rows: Array, most: int) -> Array:
    """Those `rows` of the receives that waited for a small message, if a sample would find few.

    They alone show the latency.
    """
    sends, receives, start = graph.sends, graph.receives, graph.ops.start
    send = receives.send[rows]
    waited = rows[start[receives.done[rows]] <= start[sends.post[send]]]
    waited = waited[sends.size[receives.send[waited]] <= SMALL_BYTES]
    return np.asarray(
        waited[:: len(waited) // most + 1] if _MANY * len(waited) < len(rows) else rows[:0]
    )


def _spread_sample(rows: Array, time: Array, ranks: int) -> Array:
    """At most so many rows, in unbroken stretches of time so that their overlaps survive."""
    count = int(np.clip(_MOST_MESSAGES // (_A_RANK * ranks), *_STRETCHES))
    length = _MOST_MESSAGES // count
    first = np.linspace(0, (len(rows) - 1) // length, count).round().astype(int) * length
    kept = ranges(first, np.minimum(length, len(rows) - first))
    return np.asarray(rows[np.argsort(time, kind="stable")[kept]])

"""What threads lost on their cores, beyond an even share.

The kernel balances only every few milliseconds, so threads queue on one core while another has no
work. A wait that gives way still gets some time slices. On a quiet host both are the program's
own doing, so they are charged to the bursts that bore them, and grow and shrink with those.
"""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor import demand
from simspt.engine.anchor.spinners import Spinners, running_spinners
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.kernels.searching import search_by_group
from simspt.support.arrays import NONE, Array, lookup, offsets

_AWAKE = 0.5  # A burst that sleeps for more of its time is in nobody's way.
_LEAST_PACE = 1e-3
_MOST_SHARERS = 4
_SWITCH_NS = 20_000.0  # Recording makes a switch this dear. Other programs take whole time slices.
_LONGEST_SAMPLE_NS = 100_000.0


class CoreLosses(NamedTuple):
    # By operation, as multiples of its work.
    idle: Array  # The time of other cores that had nothing to do while it was in a queue.
    spun: Array  # The time that waits which give way took from its own core.
    foreign: float  # The time that other programs may have taken, as a share of that wanted.


class _Queues(NamedTuple):
    """The beginnings and ends of bursts, by core and time, and the state of the core after each."""

    thread: Array
    time: Array
    bursts: Array
    pace: Array  # The sum of their work over their time.
    begins: Array  # By burst, its row here.
    ends: Array

    @property
    def length(self) -> Array:
        return np.asarray(np.diff(self.time, append=0) * (self.bursts > 0))

    def spread(self, amounts: Array) -> Array:
        """By burst: the mean rate of `amounts` while it ran."""
        turn = 1 / np.maximum(self.pace, _LEAST_PACE)
        each = np.array([amounts, self.length]) * turn
        before = np.cumsum(each, axis=1) - each
        amount, time = before[:, self.ends] - before[:, self.begins]
        return np.asarray(amount / np.maximum(time, 1))


def core_losses(graph: Graph, core: Array, cores: Array, spinning: Array) -> CoreLosses:
    """`cores` are by thread. `spinning` is the share of a core that each wait keeps in replay."""
    ops, awake = graph.ops, demand.of_work(graph)
    since, probes_share = _wanted_since(graph)
    op = np.flatnonzero((awake > _AWAKE) & (since < ops.start) & (ops.core != NONE))
    queues = _queues(ops.thread[op], core[op], since[op], ops.start[op], ops.work[op])
    idle, vacant, spun = _lost_time(graph, queues, running_spinners(graph, spinning), cores)

    # A period is a stretch in which some burst always wanted the core.
    period = np.cumsum(np.roll(queues.bursts == 0, 1))
    length, all_idle, all_spun = (np.bincount(period, t) for t in (queues.length, idle, spun))
    room = length - np.bincount(period[queues.begins], ops.work[op], len(length))
    # Only a burst's last core is known. Work that does not fit there was done on an idle one.
    was_idle = (1 + room / np.maximum(all_idle, 1)).clip(0, 1)[period]
    room = room - probes_share * length
    taken = np.clip(room, 0, all_spun)
    spun *= (taken / np.maximum(all_spun, 1))[period]
    useful = np.maximum(1 - taken / np.maximum(length, 1), _LEAST_PACE)[period[queues.begins]]
    losses = np.zeros((2, len(ops)))
    losses[:, op] = queues.spread(idle * was_idle), queues.spread(spun) / useful
    times = graph.cpu_times
    switches = np.count_nonzero(times.runnable + times.blocked)
    foreign = max((room - taken).sum() - _SWITCH_NS * switches, 0) + vacant @ was_idle
    return CoreLosses(losses[0], losses[1], foreign / max(length.sum(), 1))


def _wanted_since(graph: Graph) -> tuple[Array, float]:
    """When each operation's work could have begun, and the probe's usual share of that time.

    A call ends as if it had a core. What it waited for a partner's core was no wish of its own.
    A burst that loses its core inside the probe shows that only as a gap, but so does a thread
    whose calls have been moved to another.
    """
    ops, bursts = graph.ops, graph.cpu_times.take(~graph.cpu_times.in_call)
    shown = ops.work + np.bincount(bursts.op, bursts.runnable, len(ops))
    running, runnable, blocked = demand.call_times(graph)
    ready = np.roll(np.maximum(ops.end, ops.start + running + blocked), 1)
    gap = np.where(graph.opens_thread, 0, ops.start - shown - ready).clip(0)
    longest = np.roll(runnable, 1) + _MOST_SHARERS * ops.work + demand.time_slice(graph)
    is_probe = gap < np.maximum(ops.work / _MOST_SHARERS, _LONGEST_SAMPLE_NS)
    is_probe &= (shown == ops.work) & (np.roll(runnable, 1) == 0)
    share = gap @ is_probe / max((gap + ops.work) @ is_probe, 1)
    since = ops.start - shown - gap * (gap < longest)
    call, came = _first_arrivals(graph)
    np.minimum.at(since, call + 1, np.maximum(came, ops.end[call] - runnable[call]))
    return since, float(share)


def _first_arrivals(graph: Graph) -> tuple[Array, Array]:
    """Calls that take whichever message comes, and when one came, though they took another."""
    ops, receives = graph.ops, graph.receives.take(graph.receives.send != NONE)
    taker = np.where(receives.probe != NONE, receives.probe, receives.done)
    takes_first = lookup(sites_that(Trait.TAKES_FIRST, graph.sites), ops.site[taker], False)
    rows = (taker != NONE) & (receives.any_source | takes_first)
    taker, came = taker[rows], ops.start[graph.sends.post[receives.send[rows]]]
    bounds = offsets(ops.thread, len(graph.threads))
    call = search_by_group(bounds, ops.start, ops.thread[taker], came, "right") - 1
    rows = (call >= bounds[ops.thread[taker]]) & (call < taker)
    rows &= ops.site[call] == ops.site[taker]
    return call[rows], came[rows]


def _queues(thread: Array, core: Array, since: Array, until: Array, work: Array) -> _Queues:
    step, time = np.repeat([1, -1], len(core)), np.append(since, until)
    order = np.lexsort((step, time, np.tile(core, 2)))
    pace = step * np.tile(np.maximum(work / (until - since), _LEAST_PACE), 2)
    row = np.empty_like(order)
    row[order] = np.arange(len(order))
    sums = np.cumsum(step[order]), np.cumsum(pace[order])
    return _Queues(np.tile(thread, 2)[order], time[order], *sums, *np.split(row, 2))


def _lost_time(graph: Graph, queues: _Queues, spinners: Spinners, cores: Array) -> Array:
    """Each row's part of three losses of its node.

    They are the cores that could have had work, those of them on which no wait spun either, and
    the spins that had no core to themselves.
    """
    thread, time = np.append(queues.thread, spinners.thread), np.append(queues.time, spinners.time)
    order, rows = np.lexsort((time, graph.threads.node[thread])), len(queues.time)
    is_used, is_stacked = queues.bursts > 0, queues.bursts > 1
    steps = np.zeros((6, len(time)), np.int32)
    steps[:3, :rows] = np.diff([queues.bursts, is_used, is_stacked], prepend=0)
    steps[3:, rows:] = spinners.steps
    bursts, used, stacked, keeping, yielding, awake = np.cumsum(steps[:, order], axis=1)
    free = (cores[thread[order]] - keeping - used).clip(0)
    idle = np.minimum(bursts - used, [free, (free - awake).clip(0)]) / np.maximum(stacked, 1)
    spun = ((yielding - free) / np.maximum(used, 1)).clip(0, 1)
    lost = np.array([*idle, spun]) * np.diff(time[order], append=0)
    before = np.empty_like(lost)
    before[:, order] = np.cumsum(lost, axis=1) - lost
    return np.asarray(np.diff(before[:, :rows], append=0) * [is_stacked, is_stacked, is_used])

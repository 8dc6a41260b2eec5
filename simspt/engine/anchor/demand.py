"""How much of a core a thread asks for: as it works, in its calls, and while they wait."""

import numpy as np

from simspt.engine.anchor.cores import was_crowded
from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind, ThreadKind
from simspt.support.arrays import Array, Column, among, lookup, starts_run

_LONG_WAIT_NS = 50_000.0  # Even a call that sleeps is awake for some of this.
_LEAST_DEMAND = 0.05
# A spin that gives way does so this soon, and one that does not only when its time slice ends.
_AT_ONCE_NS, _SOME = 100_000.0, 0.3
_FEWEST_WAITS = 5
_TIME_SLICE_NS = 3e6
_BARE, _OF_RUNTIME, _OF_MPI = range(3)


def of_work(graph: Graph) -> Array:
    """By operation, the share of its work in which it does not sleep. A stream needs no core."""
    bursts = graph.cpu_times.take(~graph.cpu_times.in_call)
    running, blocked = (
        np.bincount(bursts.op, time, len(graph.ops)) for time in (bursts.running, bursts.blocked)
    )
    return np.asarray(
        np.divide(running, running + blocked, out=1.0 - graph.on_stream, where=blocked > 0)
    )


def of_calls(graph: Graph, own: Column) -> Array:
    """Likewise for the `own` time of its call. What the call slept was first of all its waiting."""
    calls = graph.cpu_times.take(graph.cpu_times.in_call | graph.is_file_work[graph.cpu_times.op])
    running, blocked = (
        np.bincount(calls.op, time, len(graph.ops)) for time in (calls.running, calls.blocked)
    )
    slept = (blocked > 0) & (running < own)
    return np.divide(running, own, out=1.0 - graph.on_stream, where=slept)


def spins(graph: Graph) -> Array:
    """By operation, the share of its wait for which its call would spin with a core of its own."""
    ops, receives = graph.ops, graph.receives
    awaiting = receives.done, receives.probe, graph.sends.done, graph.members.done
    can_wait = among(len(ops), *awaiting, graph.edges.target, graph.holds.acquire)
    for sleeps in (Trait.SLEEPS, Trait.OF_SYSTEM):
        can_wait &= ~lookup(sites_that(sleeps, graph.sites), ops.site, False)
    share = awake(graph) * can_wait
    return np.asarray(share * (share > _LEAST_DEMAND))


def of_waits(graph: Graph, judge: Judge) -> Array:
    """By operation, the share of a core that its call keeps while it waits.

    A library that spins may give way to others once it finds that cores are short. Only a
    recording in which they were shows whether it does.
    """
    ops, share = graph.ops, spins(graph)
    bare = sites_that(Trait.SPINS, graph.sites) | sites_that(Trait.SPINS_FOR_LOCK, graph.sites)
    is_bare = lookup(bare, ops.site, False)
    kind = np.where(is_bare, _BARE, np.where(ops.kind == OpKind.SYNC, _OF_RUNTIME, _OF_MPI))
    waits, gave_way = (
        np.bincount(kind[op[share[op] > 0]], minlength=3) for op in _preempted(graph)
    )
    is_shown = (waits >= _FEWEST_WAITS) & was_crowded(graph)
    likely = np.where(is_shown, gave_way < _SOME * waits, np.arange(3) == _BARE)
    if graph.notes.provenance.get("mpi_yields"):
        likely[_OF_MPI], is_shown[_OF_MPI] = False, True
    if graph.notes.provenance.get("spins_keep_cores"):  # A predicted run says so itself.
        likely = is_shown = np.ones(3, bool)
    is_open = ~is_shown & among(3, kind[share > 0])
    return np.asarray(share * judge.decide(Doubt.CORES, likely, is_open)[kind])


def busy_threads(graph: Graph, spinning: Array) -> Array:
    """By thread, whether it wants a core for most of its life."""
    if not graph.timed:
        return np.asarray(graph.threads.kind == ThreadKind.CPU)
    ops, count = graph.ops, len(graph.threads)
    wanted = ops.work * of_work(graph) + (ops.end - ops.start) * spinning
    life = np.bincount(ops.thread, ops.work + ops.end - ops.start, count)
    return np.asarray(np.bincount(ops.thread, wanted, count) > life.max() / 2)


def time_slice(graph: Graph) -> float:
    """How long a thread that does not give way keeps a core from the next."""
    calls = graph.cpu_times.take(graph.cpu_times.in_call & (graph.cpu_times.blocked == 0))
    long = calls.runnable[calls.runnable > _TIME_SLICE_NS / 4]
    return float(np.percentile(long, 25)) if len(long) >= _FEWEST_WAITS else _TIME_SLICE_NS


def call_times(graph: Graph) -> tuple[Array, Array, Array]:
    """By operation, for how long its call was running, runnable and blocked in the recording."""
    ops, calls = graph.ops, graph.cpu_times.take(graph.cpu_times.in_call)
    running, runnable, blocked = (
        np.bincount(calls.op, time, len(ops))
        for time in (calls.running, calls.runnable, calls.blocked)
    )
    return np.where(among(len(ops), calls.op), running, ops.end - ops.start), runnable, blocked


def awake(graph: Graph) -> Array:
    """The share of their time for which the long calls from each one's site did not sleep."""
    ops = graph.ops
    is_mpi = (ops.kind != OpKind.SYNC) & (ops.kind != OpKind.BEGIN) & ~graph.on_stream
    if not graph.timed or "cores" not in graph.notes.provenance:
        return np.asarray(is_mpi.astype(float))
    ran, _, blocked = call_times(graph)  # A wait for a core is no spin.
    is_long = ran + blocked > _LONG_WAIT_NS
    ran, whole = (np.bincount(ops.site + 1, time * is_long) for time in (ran, ran + blocked))
    share = (ran / np.maximum(whole, 1))[ops.site + 1]
    return np.asarray(np.where(whole[ops.site + 1] > 0, share, is_mpi) * ~graph.on_stream)


def _preempted(graph: Graph) -> tuple[Array, Array]:
    """The calls that first left their core while able to run, and those that did at once."""
    calls = graph.cpu_times.take(graph.cpu_times.in_call)
    first = calls.take(starts_run(calls.op) & (calls.blocked == 0) & (calls.runnable > 0))
    whole = np.sum(call_times(graph), axis=0)
    ran = whole[first.op] - first.before_end - first.runnable
    return first.op, first.op[ran < _AT_ONCE_NS]

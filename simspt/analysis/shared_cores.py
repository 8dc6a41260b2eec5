"""A predicted run's waits for cores, written as a recording would hold them."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor import demand
from simspt.engine.lower.cores import seating
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change
from simspt.engine.timeline import Timeline
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import CpuTimes
from simspt.support.arrays import Array


def as_recorded(graph: Graph, replay: Replay, change: Change, timeline: Timeline) -> Graph:
    """`graph`, which has the work of `timeline`, with its times, cores and waits for them."""
    seats = seating(replay.graph, replay.source, change.machine or replay.source)
    if not (graph.ordered and (seats or len(graph.cpu_times) or "cores" in graph.notes.provenance)):
        return timeline.stamped(graph)
    graph = timeline.stamped(_with_core_waits(graph, replay, timeline))
    provenance = {key: value for key, value in graph.notes.provenance.items() if key != "cores"}
    threads = graph.threads
    if len(timeline.lowered.time_slices):
        provenance["spins_keep_cores"] = True
    if seats:
        provenance["cores"] = seats.cores.tolist()
        threads = replace(threads, node=seats.node[threads.rank])
    return replace(graph, threads=threads, notes=replace(graph.notes, provenance=provenance))


def _with_core_waits(graph: Graph, replay: Replay, timeline: Timeline) -> Graph:
    (in_work, in_call), work = timeline.core_waits, graph.ops.work
    on_file, most = graph.is_file_work, _most_on_a_core(replay.graph)
    in_work, in_call = in_work + in_call * on_file, in_call * ~on_file
    op, running = np.arange(len(work)), work * demand.of_work(replay.graph)
    running = np.where(on_file, np.minimum(running, most), running)
    bursts = CpuTimes(op=op, running=running, runnable=in_work, blocked=work - running)
    length = np.maximum(timeline.call_end - timeline.call_start - in_call, 0) * ~on_file
    waited = np.minimum(timeline.ready - timeline.call_start, length)
    own = length - waited
    running = own * demand.of_calls(replay.graph, own) + waited * demand.awake(replay.graph)
    running = np.minimum(running, most)
    calls = CpuTimes(
        op=op,
        in_call=np.ones(len(op), bool),
        running=running,
        runnable=in_call,
        blocked=np.maximum(length - running, 0),
    )
    times = CpuTimes.concatenate([bursts, calls])
    times = times.take((times.runnable + times.blocked > 0) & ~graph.on_stream[times.op])
    times = times.take(np.argsort(times.op, kind="stable"))
    return replace(graph, ops=replace(graph.ops, work=work + in_work), cpu_times=times)


def _most_on_a_core(graph: Graph) -> Array:
    """By operation, for its read or write: waiting for slower storage takes no core."""
    ops = graph.ops
    took = np.where(graph.is_file_work, ops.work * demand.of_work(graph), ops.end - ops.start)
    return np.where(graph.moves_files, np.nan_to_num(took), np.inf)

"""From the files that the probe leaves to an execution graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simspt.capture.assembly import Assembly
from simspt.capture.building import uses_mpi_4
from simspt.capture.call_paths import PathBuilder
from simspt.capture.communicators import Handles
from simspt.capture.cores import cores_by_node
from simspt.capture.excerpts import Excerpt
from simspt.capture.jobs import Job, find_jobs
from simspt.capture.naming import Namer
from simspt.capture.records import Process, RecordFile, read_provenance, why_stopped
from simspt.capture.storage import storage_behind, with_file_work
from simspt.capture.system_time import logged_faults
from simspt.capture.threads.caveats import ThreadFigures, thread_caveats
from simspt.capture.threads.events import tidy
from simspt.capture.threads.gil import with_gil_switches
from simspt.capture.trace import Trace, fold_polls, read_trace
from simspt.capture.trees import ProcessTree
from simspt.capture.trees.families import last_program
from simspt.capture.trees.tidying import tidy_tree, without_lone_calls
from simspt.graph.draft import (
    Draft,
    any_in,
    dropping_collectives,
    last_entries,
    noting,
    renumber,
)
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, lookup, offsets, starts_run
from simspt.support.errors import InputError
from simspt.support.memory import reserve
from simspt.support.text import counted, legible
from simspt.support.units import format_time

SHORTER_RECORDING = "Merge a --window of it"
_MERGE_FIRST = "Make a run of them with simspt record --merge"
_BYTES_A_STORED_BYTE = 5


def read_parts(path: Path) -> Graph:
    """The first run beside `path`, in a folder that was never merged."""
    first, *others = find_jobs([path.parent])
    if others:
        first.warnings.append(
            f"{path.parent} holds {len(others) + 1} jobs, and this is the first. "
            "simspt record --merge makes a file of each."
        )
    reserve(memory_for(first), "Loading records that were never merged", _MERGE_FIRST)
    return merge(first, read_provenance([path.parent]))


def memory_for(job: Job) -> float:
    """The bytes that it takes to merge all of `job` at once."""
    size = sum(path.stat().st_size for process in job.processes for path in process.thread_files)
    unused = RecordFile.HEAD_BYTES * sum(len(process.thread_files) for process in job.processes)
    return _BYTES_A_STORED_BYTE * max(size - unused, 0)


def merge(
    job: Job,
    provenance: Mapping[str, Any],
    work: str = "Merging",
    excerpt: Excerpt | None = None,
) -> Graph:
    """The run of `job`. One that ended early is cut, and its provenance says `partial`."""
    if job.fault:
        raise InputError(job.fault)
    processes = job.processes
    if not (excerpt := excerpt or Excerpt.of(processes, provenance)):
        reserve(memory_for(job), f"{work} all its records at once", SHORTER_RECORDING)
    trace = tidied(excerpt.read() if excerpt else read_trace(processes))
    draft = draft_of(job, provenance, Effort.of(trace))
    namer = Namer(processes, draft.sites)
    assembly = Assembly(trace, draft, namer, PathBuilder(namer), Handles())
    add_last_notes(draft, namer, assembly.trace.names, assembly.figures, assembly.ops.end.max())
    graph = excerpt.marked(assembly.finish(), assembly.trace) if excerpt else assembly.finish()
    tree = ProcessTree(graph, assembly.trace, namer)
    if has_several_clocks(processes):
        from simspt.graph.repair.clocks import repair_clocks

        graph = repair_clocks(graph)
        graph = replace(graph, notes=replace(graph.notes, span_ns=None))
    graph = as_it_ended(assembly.traffic.settled(graph), trace, assembly.stranded)
    graph = tree.marked_in(assembly.with_pools(graph))
    graph = excerpt.cut(graph) if excerpt else graph
    if not processes[0].cpu_bursts:
        return graph
    graph, opaque_ns = without_timestamps(graph)
    return noting(graph, warnings=opaque_warning(opaque_ns))


def has_several_clocks(processes: Sequence[Process]) -> bool:
    return len({process.clock for process in processes}) > 1


def tidied(trace: Trace) -> Trace:
    trace = tidy_tree(fold_polls(without_lone_calls(tidy(trace))))
    trace = with_file_work(with_gil_switches(trace))
    _mark_lifetimes(trace)
    return trace


def _mark_lifetimes(trace: Trace) -> None:
    """Sessions start and end MPI many times over. A rank's first start and its last end count."""
    calls = trace.calls
    if "MPI_Session_init" not in trace.names:
        return
    closes = np.array([name == "MPI_Session_finalize" for name in trace.names])[calls.name]
    starts, ends = calls.kind == OpKind.INIT, closes | (calls.kind == OpKind.FINALIZE)
    uses = np.flatnonzero(starts | ends | (calls.kind == OpKind.MPI))
    uses = uses[np.lexsort((calls.start[uses], trace.op_rank[uses]))]
    is_first = starts_run(trace.op_rank[uses])
    first, last = uses[is_first], uses[np.roll(is_first, -1)]
    calls.kind[starts | ends] = OpKind.LOCAL
    calls.kind[first[starts[first]]] = OpKind.INIT
    calls.kind[last[ends[last]]] = OpKind.FINALIZE


class Effort(NamedTuple):
    """That of a run is the sum over its slices."""

    work_ns: Array  # By process.
    visits: int
    sampling_ns: float

    @classmethod
    def of(cls, trace: Trace) -> "Effort":
        work = np.bincount(trace.op_rank, trace.calls.work, len(trace.processes))
        return cls(work, int(trace.calls.visits.sum()), trace.sampling_ns)


def draft_of(job: Job, provenance: Mapping[str, Any], effort: Effort) -> Draft:
    """With what is known of the run as a whole."""
    processes, first = job.processes, job.processes[0]
    hosts = list(dict.fromkeys(process.host for process in processes))
    facts = {
        "format": "recording",
        **provenance,
        "host": ", ".join(hosts[:4]) + f" and {len(hosts) - 4} more" * (len(hosts) > 4),
        "hosts": sorted(hosts),  # By node.
        "mpi": first.mpi,
        "executable": first.modules[0].path if first.modules else None,
        "clock": "cpu" if first.cpu_bursts else "wall",
    }
    here = [process.cores for process in processes if process.host == first.host]
    facts["cores_per_rank"] = -(-len(frozenset().union(*here)) // min(len(here), job.ranks))
    if not first.cpu_bursts:  # By node, as `threads` numbers them.
        facts["cores"] = cores_by_node(processes, effort.work_ns)
    else:
        facts["running_cores"] = max(cores_by_node(processes, effort.work_ns))
    if facts.pop("launched_on", None) != first.host:  # A login node may have another processor.
        facts.pop("processor", None)
    if any(line[0] == "yields" for process in processes for line in process.other):
        facts["mpi_yields"] = True
    if len(processes) > job.ranks:
        facts["programs"] = len(processes)
    cost = np.mean([p.cost_inside_ns + p.cost_between_ns for p in processes])
    cost = cost * effort.visits + effort.sampling_ns
    facts["probe_s"] = float(cost / job.ranks / 1e9)
    draft = Draft(**facts, **logged_faults(processes))
    draft.warnings += job.warnings
    draft.warnings += _unseen_calls(first)
    draft.ignored.update(job.ignored)
    return draft


def _unseen_calls(process: Process) -> list[str]:
    users = (module.path for module in process.modules if process.unwrapped)
    user = next((path for path in users if uses_mpi_4(path)), None)
    remedy = "Name this MPI's compiler with --mpicc."
    return [f"{user} can make calls of MPI 4, which were not recorded. {remedy}"] if user else []


def add_last_notes(
    draft: Draft, namer: Namer, names: Sequence[str], figures: ThreadFigures, end: float
) -> None:
    """Those that are known only once all sites are named."""
    warnings = [*namer.warnings(), *thread_caveats(namer.processes, names, figures, end)]
    draft.provenance = legible({**draft.provenance, "modules": namer.modules()})
    draft.warnings, draft.repairs = legible(draft.warnings + warnings), legible(draft.repairs)


def _is_whole(trace: Trace) -> bool:
    if trace.processes[0].rank is None:
        return last_program(trace.processes).exited and not any(p.stopped for p in trace.processes)
    finalized = np.unique(trace.op_rank[trace.calls.kind == OpKind.FINALIZE])
    return len(finalized) == len(trace.processes)


def as_it_ended(graph: Graph, trace: Trace, stranded: Array) -> Graph:
    """For a whole run, or for its last slice."""
    return _without_idle_receives(
        graph if _is_whole(trace) else _as_partial(graph, trace, stranded)
    )


def _as_partial(whole: Graph, trace: Trace, stranded: Array) -> Graph:
    graph = _cut(whole, stranded)
    stopped = any(process.stopped for process in trace.processes)
    reason = "the probe could write no more" if stopped else "the program did not finish"
    span, dropped = format_time(graph.ops.end.max()), len(whole.ops) - len(graph.ops)
    warning = f"This run is partial, as {reason}. It covers the first {span}."
    warning += f" {why_stopped(trace.processes)}" * stopped
    repair = f"Cut the partial run at a consistent point, dropping {counted(dropped, 'operation')}."
    provenance = {**graph.notes.provenance, "partial": True}
    notes = replace(graph.notes, provenance=provenance, warnings=(warning, *graph.notes.warnings))
    return noting(replace(graph, notes=notes), repairs=[repair])


def _cut(graph: Graph, stranded: Array) -> Graph:
    """The longest beginning of each thread whose causes are all recorded.

    `stranded` are operations that completed a collective which not every rank is known to reach.
    """
    kept = _consistent(graph, stranded)
    index = np.where(kept, np.cumsum(kept) - 1, NONE)
    receives = graph.receives
    receives = receives.take(kept[receives.post] & _sent(graph, kept))
    has_receiver = np.zeros(len(graph.sends), bool)
    has_receiver[receives.send] = True
    receives = renumber(receives, np.cumsum(has_receiver) - 1, "sends")
    graph = dropping_collectives(graph, ~kept[graph.members.post])
    edges, holds, samples, accesses = graph.edges, graph.holds, graph.samples, graph.accesses
    return replace(
        graph,
        ops=graph.ops.take(kept),
        sends=renumber(graph.sends.take(has_receiver), index),
        receives=renumber(receives, index),
        members=renumber(graph.members, index),
        accesses=renumber(accesses.take(kept[accesses.post]), index),
        edges=renumber(edges.take(kept[edges.source] & kept[edges.target]), index),
        holds=renumber(holds.take(kept[holds.release]), index),
        samples=renumber(samples.take(kept[samples.op]), index),
        cpu_times=renumber(graph.cpu_times.take(kept[graph.cpu_times.op]), index),
        counters=renumber(graph.counters.take(kept[graph.counters.op]), index),
    )


def _consistent(graph: Graph, stranded: Array) -> Array:
    ops, receives, members, edges = graph.ops, graph.receives, graph.members, graph.edges
    limit = offsets(ops.thread, len(graph.threads))[1:]
    lost = np.concatenate([stranded, np.flatnonzero(ops.kind == OpKind.FINALIZE)])
    while True:
        lost = lost[lost != NONE]
        np.minimum.at(limit, ops.thread[lost], lost)
        kept = np.arange(len(ops)) < limit[ops.thread]
        unsent = ~_sent(graph, kept)
        lost = np.concatenate(
            [
                receives.done[unsent],
                receives.probe[unsent],
                members.done[any_in(members.collective, ~kept[members.post])],
                edges.target[~kept[edges.source]],
            ]
        )
        if not lookup(kept, lost, False).any():
            return np.asarray(kept)


def _sent(graph: Graph, kept: Array) -> Array:
    return lookup(kept[graph.sends.post], graph.receives.send, False)


def _without_idle_receives(graph: Graph) -> Graph:
    """A receive that no message came for, and that nobody waited for, did nothing."""
    idle = (graph.receives.send == NONE) & (graph.receives.done == NONE)
    if not idle.any():
        return graph
    ignored = {**graph.notes.ignored, "receives never completed": int(idle.sum())}
    return replace(
        graph, receives=graph.receives.take(~idle), notes=replace(graph.notes, ignored=ignored)
    )


def without_timestamps(graph: Graph) -> tuple[Graph, float]:
    """Ranks that take turns on a core stretch every call, so only the CPU times are kept.

    Also returns the time in calls that counts as computation.
    """
    ops, rank = graph.ops, graph.op_rank
    startup = np.full((2, graph.ranks), [[-np.inf], [np.inf]])
    for edge, kind in zip(startup, (OpKind.INIT, OpKind.FINALIZE), strict=True):
        edge[rank[ops.kind == kind]] = ops.start[ops.kind == kind]
    inside = (ops.start > startup[0, rank]) & (ops.start <= startup[1, rank])
    began = ops.start.copy()  # A collective call on a file first waits for its members.
    members, entered = graph.members, last_entries(graph.members, ops)
    waited = lookup(ops.end, members.done, -np.inf) >= entered
    np.maximum.at(began, members.done[waited], entered[waited])
    is_kept = (ops.kind == OpKind.UNMODELLED) | (graph.uses_storage & ~graph.moves_files)
    opaque = np.where(is_kept, ops.end - began, 0)
    on_file = graph.accesses.target == NONE
    graph = replace(graph, accesses=graph.accesses.take(inside[graph.accesses.post] | ~on_file))
    if storage := storage_behind(graph, began):
        figures = {"bytes_per_s": storage.bytes_per_s, "latency_ns": storage.latency_ns}
        provenance = {**graph.notes.provenance, "storage": figures}
        graph = replace(graph, notes=replace(graph.notes, provenance=provenance))
    work = np.where(inside, ops.work + opaque, 0)
    untimed = np.array(np.nan)
    graph = replace(
        graph,
        ops=replace(ops, work=work, start=untimed, end=untimed),
        samples=graph.samples.take(inside[graph.samples.op]),
        counters=graph.counters.take(inside[graph.counters.op]),
        notes=replace(graph.notes, span_ns=graph.span_ns, probe_ns=0.0),
    )
    return graph, float(opaque.sum())


def opaque_warning(time_ns: float) -> list[str]:
    calls = "unmodelled calls and in opening and closing files"
    text = f"With --clock cpu, {format_time(time_ns)} in {calls} counts as computation."
    return [text] * bool(time_ns)

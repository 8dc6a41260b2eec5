"""From the files that the probe leaves to an execution graph."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simspt.capture.building import uses_mpi_4
from simspt.capture.cutting import cut
from simspt.capture.jobs import Job, find_jobs
from simspt.capture.messages import Traffic, read_traffic
from simspt.capture.naming import Namer
from simspt.capture.polls import fold_polls
from simspt.capture.records import Process, read_provenance
from simspt.capture.threads.assembly import read_threading
from simspt.capture.threads.tidying import tidy
from simspt.capture.trace import Trace, read_trace
from simspt.graph.draft import assemble, group_collectives
from simspt.graph.graph import Graph, Notes
from simspt.graph.sites import SiteTable
from simspt.graph.tables import NONE, Members, OpKind, Ops, Samples, Threads
from simspt.support.arrays import Array, group_ids, starts_run
from simspt.support.errors import InputError
from simspt.support.text import counted, legible
from simspt.support.units import format_time

# A run is disturbed if it is long enough to tell, and samples cover less than this share of it.
_FEWEST_PERIODS = 200
_LEAST_SAMPLED = 0.6


def read_parts(path: Path) -> Graph:
    """The first run beside `path`, in a folder that was never merged."""
    first, *others = find_jobs([path.parent])
    if others:
        first.warnings.append(
            f"{path.parent} holds {len(others) + 1} jobs, and this is the first. "
            "simspt record --merge makes a file of each."
        )
    return merge(first, read_provenance([path.parent]))


def merge(job: Job, provenance: Mapping[str, Any]) -> Graph:
    """The run of `job`. One that ended early is cut, and its provenance says `partial`."""
    if job.fault:
        raise InputError(job.fault)
    processes = job.processes
    trace = fold_polls(tidy(read_trace(processes)))
    if len(np.unique(trace.thread_rank)) < len(processes):
        raise InputError("A process could record nothing. Is the disk full?")
    graph, stranded = _assembled(trace, _notes(trace, job, provenance))
    if len({process.clock for process in processes}) > 1 or not _is_whole(trace):
        graph = _mended(graph, trace, stranded)
    graph = _without_idle_receives(graph)
    return _without_timestamps(graph) if processes[0].cpu_bursts else graph


def _assembled(trace: Trace, notes: Notes) -> tuple[Graph, Array]:
    """The graph, and the operations that completed a collective with ranks missing."""
    traffic, namer, calls = read_traffic(trace), Namer(trace.processes, SiteTable()), trace.calls
    calls.kind[traffic.unmodelled] = OpKind.UNMODELLED
    hosts = np.unique([process.host for process in trace.processes], return_inverse=True)[1]
    threads = Threads(trace.thread_rank, hosts[trace.thread_rank])
    site, called = np.full(len(calls.kind), NONE), calls.caller != 0
    site[called] = namer.callers(
        "call", trace.op_rank[called], calls.caller[called], trace.names, calls.name[called]
    )
    ops = Ops(
        calls.thread, calls.kind, site, calls.work, calls.start, calls.end, visits=calls.visits
    )
    members, stranded = _collectives(threads, ops, traffic)
    samples = _samples(trace, namer)
    threading = read_threading(trace, namer, ops, members)
    notes = replace(
        notes,
        provenance=legible(
            {**notes.provenance, **threading.provenance, "modules": namer.modules()}
        ),
        warnings=legible((*notes.warnings, *namer.warnings(), *threading.warnings)),
        repairs=legible((*notes.repairs, *threading.repairs)),
    )
    graph = assemble(
        threads,
        threading.ops,
        sites=namer.sites.freeze(),
        contexts=threading.contexts,
        sends=traffic.sends,
        receives=traffic.receives,
        members=threading.members,
        edges=threading.edges,
        holds=threading.holds,
        samples=samples,
        notes=notes,
    )
    return graph, np.concatenate([stranded, threading.stranded])


def _collectives(threads: Threads, ops: Ops, traffic: Traffic) -> tuple[Members, Array]:
    members = group_collectives(
        threads, ops, traffic.members, traffic.member_comm, traffic.member_rank
    )
    expected = np.zeros(len(ops), np.int64)
    expected[traffic.members.post] = traffic.member_comm_size
    whole = np.bincount(members.collective)[members.collective] == expected[members.post]
    stranded, members = members.done[~whole], members.take(whole)
    return replace(members, collective=np.cumsum(starts_run(members.collective)) - 1), stranded


def _samples(trace: Trace, namer: Namer) -> Samples:
    """A sleep counts as the samples that it would have had. Rounding carries over to the next."""
    site = namer.functions(trace.op_rank[trace.sample_op], trace.samples["address"])
    group, first = group_ids(site, trace.sample_op)
    weight = np.bincount(group, trace.samples["weight"])
    periods = np.rint(np.cumsum(weight) / max(trace.processes[0].sample_period_ns, 1))
    count = np.diff(periods, prepend=0)
    samples = Samples(trace.sample_op[first], site[first], count).take(count > 0)
    return samples.take(np.argsort(samples.op, kind="stable"))


def _is_whole(trace: Trace) -> bool:
    if trace.processes[0].rank is None:
        return trace.processes[0].exited
    finalized = np.unique(trace.op_rank[trace.calls.kind == OpKind.FINALIZE])
    return len(finalized) == len(trace.processes)


def _mended(graph: Graph, trace: Trace, stranded: Array) -> Graph:
    if not _is_whole(trace):
        graph = _as_partial(graph, trace, stranded)
    if len({process.clock for process in trace.processes}) > 1:
        from simspt.graph.repair.clocks import repair_clocks

        graph = repair_clocks(graph)
        graph = replace(graph, notes=replace(graph.notes, span_ns=None))
    return graph


def _as_partial(whole: Graph, trace: Trace, stranded: Array) -> Graph:
    graph = cut(whole, stranded)
    stopped = any(process.stopped for process in trace.processes)
    reason = "the probe could write no more" if stopped else "the program did not finish"
    span, dropped = format_time(graph.span_ns or 0), len(whole.ops) - len(graph.ops)
    warning = f"This run is partial, as {reason}. It covers the first {span}."
    repair = f"Cut the partial run at a consistent point, dropping {counted(dropped, 'operation')}."
    notes = replace(
        graph.notes,
        provenance={**graph.notes.provenance, "partial": True},
        warnings=(warning, *graph.notes.warnings),
        repairs=(*graph.notes.repairs, repair),
    )
    return replace(graph, notes=notes)


def _without_idle_receives(graph: Graph) -> Graph:
    """A receive that no message came for, and that nobody waited for, did nothing."""
    idle = (graph.receives.send == NONE) & (graph.receives.done == NONE)
    if not idle.any():
        return graph
    ignored = {**graph.notes.ignored, "receives never completed": int(idle.sum())}
    return replace(
        graph, receives=graph.receives.take(~idle), notes=replace(graph.notes, ignored=ignored)
    )


def _without_timestamps(graph: Graph) -> Graph:
    """Ranks that take turns on a core stretch every call, so only the CPU times are kept."""
    ops, rank = graph.ops, graph.op_rank
    startup = np.full((2, graph.ranks), [[-np.inf], [np.inf]])
    for edge, kind in zip(startup, (OpKind.INIT, OpKind.FINALIZE), strict=True):
        edge[rank[ops.kind == kind]] = ops.start[ops.kind == kind]
    inside = (ops.start > startup[0, rank]) & (ops.start <= startup[1, rank])
    opaque = np.where(ops.kind == OpKind.UNMODELLED, ops.end - ops.start, 0)
    work = np.where(inside, ops.work + opaque, 0)
    warnings = graph.notes.warnings
    if opaque.any():
        total = format_time(opaque.sum())
        warnings += (f"With --clock cpu, {total} in unmodelled calls counts as computation.",)
    untimed = np.array(np.nan)
    return replace(
        graph,
        ops=replace(ops, work=work, start=untimed, end=untimed),
        samples=graph.samples.take(inside[graph.samples.op]),
        notes=replace(graph.notes, span_ns=graph.span_ns, warnings=warnings, probe_ns=0.0),
    )


def _notes(trace: Trace, job: Job, provenance: Mapping[str, Any]) -> Notes:
    processes, first = trace.processes, trace.processes[0]
    hosts = list(dict.fromkeys(process.host for process in processes))
    facts = {
        "format": "recording",
        **provenance,
        "host": ", ".join(hosts[:4]) + f" and {len(hosts) - 4} more" * (len(hosts) > 4),
        "mpi": first.mpi,
        "executable": first.modules[0].path if first.modules else None,
        "clock": "cpu" if first.cpu_bursts else "wall",
    }
    here = [process.cores for process in processes if process.host == first.host]
    facts["cores_per_rank"] = -(-len(frozenset().union(*here)) // len(here))
    cost = np.mean([p.cost_inside_ns + p.cost_between_ns for p in processes])
    facts["probe_s"] = float(cost * trace.calls.visits.sum() / len(processes) / 1e9)
    return Notes(
        provenance=facts,
        warnings=(
            *job.warnings,
            *(_crowding(processes) or _disturbance(trace)),
            *_unseen_calls(first),
        ),
        ignored=job.ignored,
        probe_ns=float(np.median([process.cost_inside_ns for process in processes])),
        sample_period_ns=first.sample_period_ns,
    )


def _unseen_calls(process: Process) -> list[str]:
    users = (module.path for module in process.modules if process.unwrapped)
    user = next((path for path in users if uses_mpi_4(path)), None)
    remedy = "Name this MPI's compiler with --mpicc."
    return [f"{user} can make calls of MPI 4, which were not recorded. {remedy}"] if user else []


def _crowding(processes: Sequence[Process]) -> list[str]:
    on_host: defaultdict[str, list[Process]] = defaultdict(list)
    for process in processes:
        on_host[process.host].append(process)
    for host, sharing in on_host.items():
        cores = len(frozenset().union(*(process.cores for process in sharing)))
        if 0 < cores < len(sharing) and not sharing[0].cpu_bursts:
            return [
                f"{len(sharing)} ranks shared {counted(cores, 'core')} on {host}, which stretches "
                "their computation. Unless they mostly sleep, record with --clock cpu."
            ]
    return []


def _disturbance(trace: Trace) -> list[str]:
    """Samples count running time and sleep, so what they miss is mostly waiting for a core."""
    first, work, sampled = trace.processes[0], trace.calls.work.sum(), trace.samples["weight"].sum()
    is_telling = first.rank is not None and work > _FEWEST_PERIODS * first.sample_period_ns
    if first.cpu_bursts or not is_telling or not 0 < sampled < _LEAST_SAMPLED * work:
        return []
    return [
        f"The ranks ran their own code for only {sampled / work:.0%} of what counts as "
        "computation, and else waited for a core or for the kernel. If the host was busy, shares "
        "and gains are distorted: record again on a quiet one, or with --clock cpu."
    ]

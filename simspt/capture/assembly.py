"""From a tidied trace to the tables of a graph, for a whole run or for a slice of one."""

from dataclasses import replace

import numpy as np

from simspt.capture.call_paths import PathBuilder
from simspt.capture.communicators import Handles
from simspt.capture.cores import core_of_bursts, cpu_times
from simspt.capture.counters import counters
from simspt.capture.deadlines import add_deadlines
from simspt.capture.inferred import inferred_edges
from simspt.capture.messages import add_traffic
from simspt.capture.naming import Namer
from simspt.capture.ready_flags import add_ready_flags
from simspt.capture.samples import add_samples
from simspt.capture.silent_pools import SilentPools
from simspt.capture.spin_locks import add_spin_locks
from simspt.capture.spins import add_spins
from simspt.capture.storage import file_accesses
from simspt.capture.threads import add_threading
from simspt.capture.threads.events import ThreadEvents
from simspt.capture.threads.looks import MutexLooks
from simspt.capture.threads.python_queues import PythonQueues
from simspt.capture.trace import Trace
from simspt.capture.trees.file_locks import add_file_locks
from simspt.capture.wait_loops import add_wait_loops
from simspt.graph.draft import Draft, wake_edges
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind, Ops, Threads
from simspt.support.arrays import NONE


class Assembly:
    """Adds all tables to `draft`. Its `trace` has the operations of the graph, spins included."""

    def __init__(
        self, trace: Trace, draft: Draft, namer: Namer, paths: PathBuilder, earlier: Handles
    ) -> None:
        with namer.read.lock:
            locked = add_spin_locks(trace, namer)
            self.has_spin_locks = locked is not trace
            trace, spins = add_spins(locked, namer)
            self.looks = MutexLooks(trace, namer, spins)
            trace, spins = add_wait_loops(self.looks.trace, namer, self.looks.links)
            trace, spins, needs = add_ready_flags(trace, namer, spins, self.looks.needs)
            self.silent = SilentPools(trace, namer, spins)
            trace, links, deadlines = add_deadlines(self.silent.trace, namer, self.silent.links)
        self._draft, self.trace = draft, trace
        queues = PythonQueues(ThreadEvents(trace))
        processes, calls = trace.processes, trace.calls
        hosts = np.unique([process.host for process in processes], return_inverse=True)[1]
        rank = trace.thread_rank * (processes[0].rank is not None)
        self._threads = Threads(rank, hosts[trace.thread_rank])
        site, called = np.full(len(calls.kind), NONE, np.int32), np.flatnonzero(calls.caller)
        site[called] = namer.callers(
            "call", trace.op_rank[called], calls.caller[called], trace.names, calls.name[called]
        )
        ops = Ops(
            thread=calls.thread,
            kind=calls.kind,
            site=site,
            work=calls.work,
            start=calls.start,
            end=calls.end,
            visits=calls.visits,
            core=core_of_bursts(trace),
        )
        self.traffic = add_traffic(trace, namer, self._threads, ops, draft, earlier)
        draft.add(file_accesses(trace))
        calls.kind[self.traffic.unknown] = OpKind.UNMODELLED
        ops = replace(ops, path=add_samples(trace, paths, draft), kind=calls.kind)
        draft.add(inferred_edges(ops, links, needs), wake_edges(ops, [queues.links()]), deadlines)
        draft.add(times := cpu_times(trace), counters(trace, paths, times), paths.table())
        self.ops, left_alone, openmp, self.figures = add_threading(
            trace, namer, ops, draft, deadlines
        )
        self.ops = add_file_locks(trace, namer, self.looks.without_stalls(trace, self.ops), draft)
        self.stranded = np.concatenate([self.traffic.stranded, left_alone])
        self._pools = openmp, queues, self.silent

    def with_pools(self, graph: Graph) -> Graph:
        for found in self._pools:
            graph = found.marked_in(graph)
        return graph

    def finish(self) -> Graph:
        processes = self.trace.processes
        return self._draft.finish(
            self._threads,
            self.ops,
            probe_ns=float(np.median([process.cost_inside_ns for process in processes])),
            sample_period_ns=processes[0].sample_period_ns,
        )

"""From a graph and a machine to a DAG of tasks. All knowledge of MPI ends in this package."""

from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.network import estimate_machine
from simspt.engine.anchor.readings import Judge
from simspt.engine.lower.builder import DagBuilder, LoweredRun, Lowering, Variant
from simspt.engine.lower.loggops import TraceLoggopsLowering, parse_loggops
from simspt.engine.lower.mpi import MpiLowering
from simspt.engine.lower.schedule import ScheduleLowering
from simspt.graph.graph import Graph
from simspt.graph.tables import LEEWAYS, EdgeKind, RunKind
from simspt.kernels.dag import Locks
from simspt.machine.machine import Machine
from simspt.machine.targets import completed
from simspt.support.arrays import NONE
from simspt.support.errors import InputError
from simspt.support.text import listed

# Of the graph's optional tables and columns.
_MODELLED = (
    "accesses",
    "cpu_times",
    "device_work",
    "edges.in_doubt",
    "edges.is_deadline",
    "edges.is_likely",
    "edges.lag",
    "group_transfers",
    "holds.room",
    "member_sizes",
    "members.only_waits",
    "pools",
    "workers",
    "workers.polls",
    "jobs",
    "stretches",
    "threads.kind",
    "ops.echo",
    "ops.in_call",
    "ops.job",
    "ops.stretch",
    "ops.under_gil",
    *(f"ops.{name}" for name in LEEWAYS),
)


class TaskLowering:
    """A task on thread 0 takes any free worker; each other thread is a worker with a name."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def shape(self, variant: Variant) -> Hashable:
        return variant.machine.workers

    def lower(self, variant: Variant) -> LoweredRun:
        graph, builder = self._graph, DagBuilder(self._graph.ranks)
        ops, edges, workers = graph.ops, graph.edges, variant.machine.workers
        work = builder.tasks(len(ops), ops.work)
        builder.finishing(work, graph.op_rank)
        named = ops.thread > 0
        builder.use(work[named], builder.resources(len(graph.threads)) + ops.thread[named])
        first = work.copy()
        if workers and not named.all():
            jobs = int(np.count_nonzero(~named))
            releases, first[~named] = builder.tasks(jobs), builder.tasks(jobs)
            builder.after_end(first[~named], work[~named])
            builder.after_end(work[~named], releases)
            pool = Locks(np.zeros(jobs), np.ones(jobs), np.array([min(workers, jobs)]))
            builder.add_locks(first[~named], releases, pool)
        on_start = edges.kind == EdgeKind.AFTER_START
        builder.after_start(work[edges.source[on_start]], first[edges.target[on_start]])
        builder.after_end(work[edges.source[~on_start]], first[edges.target[~on_start]])
        return builder.lowered(work=work, entry=work, call=np.full(len(ops), NONE, np.int32))


class Rules(Enum):
    MPI = auto()
    LOGGOPS = auto()
    TASKS = auto()


class Baseline(NamedTuple):
    rules: Rules
    lowering: Lowering
    machine: Machine


def _estimated(graph: Graph, _: Judge) -> Machine:
    return estimate_machine(graph)


def check_modelled(graph: Graph) -> None:
    if unknown := [part for part in graph.essentials if part not in _MODELLED]:
        raise InputError(f"This simspt cannot replay {listed(unknown)}. Upgrade simspt.")


def choose_baseline(
    graph: Graph, recorded: Graph, named: Machine | None, loggops: str | None, judge: Judge
) -> Baseline:
    """The network is estimated as `recorded`, since a wait that was work may hide a transfer."""
    check_modelled(graph)
    if graph.kind is RunKind.TASKS:
        if loggops is not None:
            raise InputError("A task graph sends no messages, so LogGOPS has nothing to time.")
        machine = named or Machine().changed(name="unlimited workers")
        return Baseline(Rules.TASKS, TaskLowering(graph), machine)
    if loggops is not None or not graph.ordered:
        machine = parse_loggops(loggops or "")
        lowering = TraceLoggopsLowering(graph) if graph.ordered else ScheduleLowering(graph)
        return Baseline(Rules.LOGGOPS, lowering, completed(named, machine) if named else machine)
    machine = judge.once(_estimated, recorded)
    machine = completed(named, machine) if named else machine
    return Baseline(Rules.MPI, MpiLowering(graph, machine, judge), machine)

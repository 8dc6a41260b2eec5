"""Which rules a run is replayed by, and the machine of its baseline."""

from enum import Enum, auto
from typing import NamedTuple

from simspt.engine.anchor.network import estimate_machine
from simspt.engine.lower.builder import Lowering
from simspt.engine.lower.loggops import TraceLoggopsLowering
from simspt.engine.lower.loggops_options import parse_loggops
from simspt.engine.lower.mpi import MpiLowering
from simspt.engine.lower.schedule import ScheduleLowering
from simspt.engine.lower.tasks import TaskLowering
from simspt.errors import InputError
from simspt.graph.graph import Graph
from simspt.machine.machine import Machine
from simspt.machine.targets import completed


class Rules(Enum):
    MPI = auto()
    LOGGOPS = auto()
    TASKS = auto()


class Baseline(NamedTuple):
    rules: Rules
    lowering: Lowering
    machine: Machine


def is_task_graph(graph: Graph) -> bool:
    return str(graph.notes.provenance.get("format")).startswith("tasks")


def choose_baseline(graph: Graph, named: Machine | None, loggops: str | None) -> Baseline:
    if is_task_graph(graph):
        if loggops is not None:
            raise InputError("A task graph sends no messages, so LogGOPS has nothing to time.")
        machine = named or Machine().changed(name="unlimited workers")
        return Baseline(Rules.TASKS, TaskLowering(graph), machine)
    if loggops is not None or not graph.ordered:
        machine = parse_loggops(loggops or "")
        lowering = TraceLoggopsLowering(graph) if graph.ordered else ScheduleLowering(graph)
        return Baseline(Rules.LOGGOPS, lowering, completed(named, machine) if named else machine)
    machine = estimate_machine(graph)
    machine = completed(named, machine) if named else machine
    return Baseline(Rules.MPI, MpiLowering(graph, machine), machine)

"""Which rules a run is replayed by, and the machine of its baseline."""

from simspt.engine.lowering.loggops_options import parse_loggops
from simspt.engine.lowering.lowered import Lowering
from simspt.engine.lowering.mpi import MpiLowering
from simspt.engine.lowering.schedule import ScheduleLowering
from simspt.engine.lowering.tasks import TaskLowering
from simspt.engine.lowering.trace_loggops import TraceLoggopsLowering
from simspt.errors import InputError
from simspt.files import PathLike
from simspt.graph.graph import Graph
from simspt.machine.estimate import estimate_machine
from simspt.machine.machine import Machine
from simspt.machine.presets import resolve_machine
from simspt.machine.targets import completed


def is_task_graph(graph: Graph) -> bool:
    return str(graph.notes.provenance.get("format")).startswith("tasks")


def choose_lowering(
    graph: Graph, source_machine: Machine | PathLike | None, loggops: str | None
) -> tuple[Machine, Lowering]:
    if source_machine is not None and loggops is not None:
        raise InputError("--source-machine and --loggops each define the baseline. Give only one.")
    named = None if source_machine is None else resolve_machine(source_machine)
    if is_task_graph(graph):
        if loggops is not None:
            raise InputError("A task graph sends no messages. Leave out --loggops.")
        return named or Machine().changed(name="unlimited workers"), TaskLowering(graph)
    if loggops is not None or not graph.ordered:
        source, cpu_per_byte = parse_loggops(loggops or "")
        lowering = TraceLoggopsLowering if graph.ordered else ScheduleLowering
        return completed(named, source) if named else source, lowering(graph, cpu_per_byte)
    source = estimate_machine(graph)
    if named:
        source = completed(named, source)
    return source, MpiLowering(graph, source)

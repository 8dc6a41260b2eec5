"""GOAL text that LogGOPSim's txt2bin accepts."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from simspt.arrays import Array, offsets
from simspt.formats.goal_schedule import Schedule, schedule_of
from simspt.formats.goal_syntax import CALC, SEND
from simspt.graph.graph import Graph
from simspt.graph.tables import ANY, EdgeKind
from simspt.machine.machine import Machine
from simspt.outputs import Output, writing
from simspt.progress import stage


def write_goal(graph: Graph, path: Path, machine: Machine) -> list[str]:
    """Returns warnings about what GOAL cannot hold."""
    schedule = schedule_of(graph, machine)
    rank = graph.op_rank[schedule.statements.op]
    edge_rank = rank[schedule.edges.target]
    order, edge_order = (
        np.argsort(schedule.statements.op, kind="stable"),
        np.argsort(edge_rank, kind="stable"),
    )
    bounds, edge_bounds = offsets(rank, graph.ranks), offsets(edge_rank, graph.ranks)
    label = np.empty(len(order), np.int64)
    label[order] = np.arange(1, len(order) + 1) - bounds[rank[order]]
    with (
        writing(path, Output.GOAL) as scratch,
        scratch.open("w", encoding="ascii", newline="\n") as file,
        stage("Writing GOAL", graph.ranks) as advance,
    ):
        file.write(f"num_ranks {graph.ranks}\n")
        for r in range(graph.ranks):
            file.write(f"\nrank {r} {{\n")
            file.writelines(_statements(schedule, order[bounds[r] : bounds[r + 1]]))
            file.writelines(
                _dependencies(schedule, edge_order[edge_bounds[r] : edge_bounds[r + 1]], label)
            )
            file.write("}\n")
            advance(1)
    return schedule.warnings


def _statements(schedule: Schedule, rows: Array) -> Iterator[str]:
    op, *fields = (values[rows] for values in schedule.statements.columns().values())
    columns = (values.tolist() for values in (*fields, schedule.cpu[op], schedule.nic[op]))
    for label, (verb, amount, peer, tag, cpu, nic) in enumerate(zip(*columns, strict=True), 1):
        units = f" cpu {cpu}" if cpu else ""
        if verb == CALC:
            yield f"l{label}: calc {amount}{units}\n"
            continue
        units += f" nic {nic}" if nic else ""
        message = f"send {amount}b to {peer}" if verb == SEND else f"recv {amount}b from {peer}"
        yield f"l{label}: {message} tag {tag if tag == ANY else tag % 2**32}{units}\n"


def _dependencies(schedule: Schedule, rows: Array, label: Array) -> Iterator[str]:
    edges = schedule.edges
    columns = (
        label[edges.target[rows]],
        edges.kind[rows] == EdgeKind.AFTER_START,
        label[edges.source[rows]],
    )
    for later, on_start, earlier in zip(*(values.tolist() for values in columns), strict=True):
        yield f"l{later} {'irequires' if on_start else 'requires'} l{earlier}\n"

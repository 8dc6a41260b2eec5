"""What the writers are given: a graph, and when each of its operations ran."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from simspt.graph.graph import Graph
from simspt.support.arrays import Array, lookup
from simspt.support.outputs import Output, write_csv, writing
from simspt.support.units import NS_PER_S


@dataclass(frozen=True)
class Times:
    """By operation, from the run's beginning. A delay lies between `work_end` and `call_start`."""

    work_start: Array
    work_end: Array
    call_start: Array
    ready: Array  # Until then, the call waits for others. Only a replay can tell.
    call_end: Array

    @classmethod
    def measured(cls, graph: Graph) -> Self:
        origin = graph.work_start.min()
        start = graph.ops.start - origin
        return cls(graph.work_start - origin, start, start, start, graph.ops.end - origin)


@dataclass(frozen=True)
class TimedGraph:
    graph: Graph
    times: Times | None = None


def write_csv_table(execution: TimedGraph, path: Path, table: str) -> None:
    write_csv(_frame(execution, table), path)


def write_parquet_table(execution: TimedGraph, path: Path, table: str) -> None:
    with writing(path, Output.PARQUET) as scratch:
        _frame(execution, table).to_parquet(scratch, index=False)


def _frame(execution: TimedGraph, table: str) -> pd.DataFrame:
    """The graph's table, with times even where the graph itself cannot hold any."""
    frame, times = execution.graph.to_pandas(table), execution.times
    if times is None or execution.graph.timed:
        return frame

    def seconds(values: Array, column: str) -> Array:
        return lookup(values, frame[column].to_numpy(), float("nan")) / NS_PER_S

    if table == "operations":
        frame["start_s"] = seconds(times.call_start, "op")
        frame["end_s"] = seconds(times.call_end, "op")
    elif table == "messages":
        frame["sent_s"] = seconds(times.call_start, "send_op")
        frame["received_s"] = seconds(times.call_end, "receive_op")
    return frame

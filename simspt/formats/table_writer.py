"""One table of an execution, as CSV or Parquet."""

from pathlib import Path

import pandas as pd

from simspt.arrays import Array, lookup
from simspt.formats.execution import Execution
from simspt.outputs import Output, writing
from simspt.spreadsheet import write_csv
from simspt.units import NS_PER_S


def write_csv_table(execution: Execution, path: Path, table: str) -> None:
    write_csv(_frame(execution, table), path)


def write_parquet_table(execution: Execution, path: Path, table: str) -> None:
    with writing(path, Output.PARQUET) as scratch:
        _frame(execution, table).to_parquet(scratch, index=False)


def _frame(execution: Execution, table: str) -> pd.DataFrame:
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

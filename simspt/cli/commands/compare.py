from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from simspt.cli import options
from simspt.cli.output import emit, say, table
from simspt.support.units import format_seconds

if TYPE_CHECKING:
    import pandas as pd

    from simspt.analysis.compare import Comparison

_ROUNDING_S = 1e-11


def command(
    runs: Annotated[list[str], Argument(metavar="RUN RUN...", help="From old to new.")],
    by: options.ChargedTo = None,
    top: options.Top = 10,
    source_machine: options.SourceMachine = None,
    loggops: options.Loggops = None,
    window: options.Window = "mpi",
    as_json: options.Json = False,
    csv: options.Csv = None,
) -> None:
    """Say what grew between runs with other inputs, ranks or code.

    Example: simspt compare before.sspt after.sspt
    """
    from simspt.analysis.compare import compare

    result = compare(runs, by=by, source_machine=source_machine, loggops=loggops, window=window)
    emit(result, lambda result: _show(result, top), as_json=as_json, csv=csv, main_table=_by_run)


def _show(result: Comparison, top: int) -> None:
    fields = ["time_s", "computation_s", "waiting_s", "communication_s"]
    table(
        ["", "Run", "Ranks", "Time", "Computing", "Waiting", "In calls"],
        [
            (number + 1, run["name"], f"{run['ranks']:,}", *map(format_seconds, run[fields]))
            for number, run in result.runs.iterrows()
        ],
        "><>>>>>",
    )
    _changes("Site, time a processor", result.sites, "time_s", top)
    _changes("Phase, mean burst", result.phases, "mean_s", top)
    say()
    say(result.conclusion)


def _changes(heading: str, frame: pd.DataFrame, field: str, top: int) -> None:
    """The rows that changed the most, either way."""
    if not len(frame):
        return
    largest = frame.loc[sorted(frame["growth_s"].abs().nlargest(top or len(frame)).index)]
    count = len(frame[field].iloc[0])
    say()
    table(
        [heading, *(f"Run {number + 1}" for number in range(count)), "Adds to run"],
        [
            (
                name,
                *(format_seconds(value) if value > 0 else "-" for value in values),
                _signed(growth),
            )
            for name, values, growth in largest[["name", field, "growth_s"]].itertuples(index=False)
        ],
        "<" + ">" * (count + 1),
    )


def _signed(seconds: float) -> str:
    if abs(seconds) < _ROUNDING_S:
        return "0"
    return f"{'+' if seconds > 0 else ''}{format_seconds(seconds)}"


def _by_run(result: Comparison) -> pd.DataFrame:
    """A row for each site and run, as a spreadsheet's cell holds no list."""
    lists = ["run", "ids", "visits", "time_s", "computation_s", "waiting_s", "communication_s"]
    rows = result.sites.assign(run=[result.runs["name"].tolist()] * len(result.sites))
    rows = rows[["name", "kind", *lists]].explode(lists).infer_objects()
    return rows.rename(columns={"ids": "id"})

"""Writing a run, as recorded or as predicted, in a format that other tools open."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from simspt.analysis.pooling import aligned, mean, mean_count, merged, typical_note
from simspt.analysis.results import Result
from simspt.engine.scenario import Scenario
from simspt.formats import Run, load
from simspt.formats.tables import Execution, Times
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE
from simspt.graph.window import trim
from simspt.machine.machine import Machine
from simspt.support.arrays import lookup
from simspt.support.errors import InputError, suggestion
from simspt.support.files import PathLike
from simspt.support.outputs import Output, check_output, guarding_inputs
from simspt.support.units import NS_PER_S

if TYPE_CHECKING:
    from simspt.analysis.ensemble import Ensemble, Options
    from simspt.engine.timeline import Timeline


_BY_SUFFIX = {
    ".sspt": "sspt",
    ".goal": "goal",
    ".csv": "csv",
    ".parquet": "parquet",
    ".json": "perfetto",
    ".json.gz": "perfetto",
}
_KINDS = {
    "sspt": Output.RUN,
    "goal": Output.GOAL,
    "csv": Output.TABLE,
    "parquet": Output.PARQUET,
    "perfetto": Output.PERFETTO,
}
_TABLES = ("operations", "messages", "collectives", "sites")
# Any of these asks for a replay. The other options only say how one is made.
_PREDICTING = ("delay", "speedup", "set", "machine", "source_machine", "loggops", "noise")


@dataclass(frozen=True, eq=False, kw_only=True)
class Conversion(Result):
    output: str
    format: str
    table: str | None  # For CSV and Parquet.
    ranks: int
    operations: float  # Like `predicted_s`, a mean over the recordings that were written.
    predicted_s: float | None  # None where the run was written as it was recorded.


@guarding_inputs()
def convert(
    run: Run,
    output: PathLike,
    what_if: Scenario | None = None,
    *,
    to: str | None = None,
    table: str | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Write `run` in the format `to`, or else the one that the suffix of `output` names.

    With a what-if, the predicted execution is written. Without one, `window` defaults to `all`.
    A `.sspt` file takes all recordings, and any other format the typical one.
    """
    path, window = Path(output), options.get("window")
    to = _format(path, to)
    table = _table(to, table)
    graph = load(run)
    check_output(path, _KINDS[to])
    asked = bool(what_if) or any(options.get(name) for name in _PREDICTING)
    if asked or (to == "perfetto" and not graph.timed):
        from simspt.analysis.ensemble import analysed

        keywords = options | {"window": window or "mpi"}
        written = analysed(partial(_predicted, keep_all=to == "sspt"), graph, what_if, keywords)
    else:
        kept = graph if to == "sspt" else aligned(graph)[0]
        kept = trim(kept, window) if window not in (None, "all") else kept
        times = Times.measured(kept) if kept.timed and to == "perfetto" else None
        caveats = merged(each.notes.warnings for each in (kept, *kept.repeats))
        written = _Outcome(Execution(kept, times), Machine(), caveats)
    warnings = written.warnings + _write(written, path, to, table)
    if to != "sspt":
        warnings += typical_note("This format holds", len(graph.recordings))
    return Conversion(
        output=str(path),
        format=to,
        table=table,
        ranks=graph.ranks,
        operations=mean_count(len(each.ops) for each in written.execution.graph.recordings),
        predicted_s=written.predicted_s,
        warnings=warnings,
    )


def _format(path: Path, asked: str | None) -> str:
    names = dict.fromkeys(_BY_SUFFIX.values())
    if asked is not None:
        if asked.lower() not in names:
            raise InputError(f"simspt cannot write {asked!r}. {suggestion(asked, names)}")
        return asked.lower()
    for suffix, name in _BY_SUFFIX.items():
        if path.name.lower().endswith(suffix):
            return name
    raise InputError(
        f"Cannot tell what to write from the name {path}. "
        "End it in .sspt, .goal, .csv, .parquet or .json (for Perfetto), or give --to."
    )


def _table(to: str, asked: str | None) -> str | None:
    if to not in ("csv", "parquet"):
        if asked:
            raise InputError("--table goes with a .csv or .parquet file only.")
        return None
    if asked and asked not in _TABLES:
        raise InputError(f"There is no table {asked!r}. {suggestion(asked, _TABLES)}")
    return asked or _TABLES[0]


@dataclass(frozen=True)
class _Outcome:
    execution: Execution
    machine: Machine
    warnings: list[str]
    predicted_s: float | None = None


def _predicted(ensemble: Ensemble, keep_all: bool) -> _Outcome:
    executions, run_times = [], []
    for replay, change in list(ensemble)[: None if keep_all else 1]:
        ensemble.note(replay := replay.typical(change))
        timeline = replay.timeline(change)
        times = Times(*(getattr(timeline, spec.name) for spec in fields(Times)))
        executions.append(Execution(_as_predicted(replay.graph, timeline), times))
        run_times.append(timeline.run_time)
    first, *others = executions
    if others:
        first = replace(first, graph=replace(first.graph, repeats=tuple(e.graph for e in others)))
    return _Outcome(first, ensemble.machines[0], [*ensemble.warnings], mean(run_times) / NS_PER_S)


def _as_predicted(graph: Graph, timeline: Timeline) -> Graph:
    """The graph that a recording of the predicted run would give. Delays become computation."""
    work = timeline.call_start - timeline.work_start
    if graph.ordered:
        ops = replace(graph.ops, work=work, start=timeline.call_start, end=timeline.call_end)
    else:
        ops = replace(graph.ops, work=np.where(graph.is_call, 0, work))
    receives, sends, send = graph.receives, graph.sends, timeline.matches
    sender = lookup(graph.op_rank[sends.post], send)
    receives = replace(
        receives,
        send=send,
        source=np.where(send != NONE, sender, receives.source),
        tag=np.where(send != NONE, lookup(sends.tag, send), receives.tag),
    )
    provenance = {**graph.notes.provenance, "predicted": True}
    notes = replace(graph.notes, provenance=provenance, span_ns=None, probe_ns=0.0)
    return replace(graph, ops=ops, receives=receives, notes=notes)


def _write(outcome: _Outcome, path: Path, to: str, table: str | None) -> list[str]:
    """Returns warnings. Writers are imported on use, as pandas and numba are slow to load."""
    execution, warnings = outcome.execution, []
    if to == "sspt":
        execution.graph.save(path)
    elif to == "goal":
        from simspt.formats.goal.writer import write_goal

        warnings = write_goal(execution.graph, path, outcome.machine)
    elif to == "perfetto":
        from simspt.formats.perfetto import write_perfetto

        write_perfetto(execution, path)
    else:
        from simspt.formats.tables import write_csv_table, write_parquet_table

        (write_csv_table if to == "csv" else write_parquet_table)(execution, path, str(table))
    holds_times = to != "goal" and (to != "sspt" or execution.graph.timed)
    if outcome.predicted_s is not None and not holds_times:
        warnings.append(
            f"{path.name} holds the changed computation times, but no timestamps and no machine. "
            "Write a .json or .csv file to see when things happen."
        )
    return warnings

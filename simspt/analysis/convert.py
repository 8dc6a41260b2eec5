"""Writing a run, as recorded or as predicted, in a format that other tools open."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from simspt.analysis.pooling import aligned, mean, mean_count, stored_caveats, typical_note
from simspt.analysis.results import Result
from simspt.engine.anchor.gpus import on_gpu
from simspt.engine.scenario import Change, Scenario, require_kind
from simspt.formats import OutputFormat, Run, find_writer, load
from simspt.formats.tables import TimedGraph, Times
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Samples
from simspt.graph.sites import SiteTable
from simspt.graph.thread_names import is_profiled
from simspt.graph.weights import refuse_weights
from simspt.graph.window import trim
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, distinct, lookup, offsets, ranges
from simspt.support.errors import Caveat, InputError, Topic, suggestion
from simspt.support.files import PathLike
from simspt.support.memory import reserve
from simspt.support.outputs import check_output, guarding_inputs
from simspt.support.units import NS_PER_S

if TYPE_CHECKING:
    from simspt.analysis.ensemble import Ensemble, Options
    from simspt.engine.replay import Replay
    from simspt.engine.timeline import Timeline


_TABLES = ("operations", "messages", "collectives", "transfers", "kernels", "sites")
# Any of these asks for a replay. The other options only say how one is made.
_PREDICTING = ("delay", "speedup", "remedy", "set", "machine", "source_machine", "loggops", "noise")
_PARTS_OF_A_BURST = 1_000_000  # The samples of a changed burst, whose counts are whole numbers.
_BYTES_A_SAMPLE = 64
_ROUNDING = 0.01  # Nanoseconds by which unchanged work may differ after a replay.
_DELAY = "[delay]"
_LACKS_TIMES = (
    "holds the changed computation times, but no timestamps and no machine. "
    "Write a .json or .csv file to see when things happen."
)
_DELAYS_ARE_WORK = Caveat(
    Topic.RESULT,
    "In this file delays are computation, so a faster CPU shortens them, and so does a speedup of "
    "the call, region or lock that holds them.",
)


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
    writer = find_writer(path, to)
    to, table = writer.name, _table(writer, table)
    graph = load(run)
    check_output(path, writer.output)
    if to == "goal":
        refuse_weights(graph, "A GOAL schedule")
    if to == "goal" and is_profiled(graph):
        raise InputError(
            "A GOAL schedule has no GPU streams, and no transfers that overlap with computation on "
            "a thread of their own. Write this trace as .sspt, .json, .csv or .parquet."
        )
    asked = bool(what_if) or any(options.get(name) for name in _PREDICTING)
    if asked or (to == "perfetto" and not graph.timed):
        from simspt.analysis.ensemble import analysed

        if to in ("sspt", "goal") and (options.get("remedy") or (what_if and what_if.remedy)):
            raise InputError(
                f"A .{to} file cannot hold a remedy. Give --remedy to the command that reads the "
                "run, or write a timeline (.json) or a table."
            )
        keywords = options | {"window": window or "mpi"}
        written = analysed(partial(_predicted, as_run=to == "sspt"), graph, what_if, keywords)
    else:
        kept = graph if to == "sspt" else aligned(graph)[0]
        kept = trim(kept, window) if window not in (None, "all") else kept
        if to == "goal":  # It gives each thread a core, and has no record of waits for one.
            from simspt.engine.anchor.cores import without_waits_for_cores

            kept = without_waits_for_cores(kept)
        times = Times.measured(kept) if kept.timed and to == "perfetto" else None
        written = _Content(TimedGraph(kept, times), Machine(), stored_caveats(kept.recordings))
    execution = written.execution
    warnings = written.warnings + writer.write(
        path, graph=execution.graph, execution=execution, machine=written.machine, table=table
    )
    holds_times = to != "goal" and (to != "sspt" or execution.graph.timed)
    if written.predicted_s is not None and not holds_times:
        warnings.append(Caveat(Topic.RESULT, f"{path.name} {_LACKS_TIMES}"))
    if to != "sspt":
        warnings += typical_note("This format holds", len(graph.recordings))
    return Conversion(
        output=str(path),
        format=to,
        table=table,
        ranks=graph.ranks,
        operations=mean_count(len(each.ops) for each in execution.graph.recordings),
        predicted_s=written.predicted_s,
        warnings=warnings,
    )


def _table(writer: OutputFormat, asked: str | None) -> str | None:
    if "table" not in writer.takes:
        if asked:
            raise InputError("--table goes with a .csv or .parquet file only.")
        return None
    if asked and asked not in _TABLES:
        raise InputError(f"There is no table {asked!r}. {suggestion(asked, _TABLES)}")
    return asked or _TABLES[0]


@dataclass(frozen=True)
class _Content:
    execution: TimedGraph
    machine: Machine
    warnings: list[str]
    predicted_s: float | None = None


def _predicted(ensemble: Ensemble, as_run: bool) -> _Content:
    """`as_run` is for a file that simspt will replay: it has all recordings, and their samples."""
    from simspt.analysis.shared_cores import as_recorded

    if as_run and len(ensemble.typical.graph.paths):  # The new samples need their paths.
        require_kind(ensemble.typical.graph, "under")
    executions, run_times = [], []
    for replay, change in list(ensemble)[: None if as_run else 1]:
        ensemble.note(replay := replay.typical(change))
        timeline = replay.timeline(change)
        times = Times(*(getattr(timeline, spec.name)[timeline.sequence] for spec in fields(Times)))
        graph = on_gpu(_as_predicted(replay.graph, timeline), change.machine or replay.source)
        if as_run and len(graph.samples):
            graph = _resampled(graph, replay, change)
        if as_run and change.delays:
            ensemble.warn(replay, [_DELAYS_ARE_WORK])
        graph = as_recorded(graph, replay, change, timeline) if as_run else timeline.stamped(graph)
        executions.append(TimedGraph(graph, times))
        run_times.append(timeline.run_time)
    first, *others = executions
    if others:
        first = replace(first, graph=replace(first.graph, repeats=tuple(e.graph for e in others)))
    return _Content(first, ensemble.machines[0], [*ensemble.warnings], mean(run_times) / NS_PER_S)


def _as_predicted(graph: Graph, timeline: Timeline) -> Graph:
    """The work and the messages of the predicted run. Delays become computation."""
    work = np.maximum(timeline.call_start - timeline.work_start - timeline.core_waits[0], 0)
    if graph.is_file_work.any():  # Replay moves a read or write into the call.
        work += graph.is_file_work * (
            timeline.call_end - timeline.call_start - timeline.core_waits[1]
        )
    ops = replace(graph.ops, work=work if graph.ordered else np.where(graph.is_call, 0, work))
    receives, sends, send = graph.receives, graph.sends, timeline.matches
    sender = lookup(graph.op_rank[sends.post], send)
    receives = replace(
        receives,
        send=send,
        source=np.where(send != NONE, sender, receives.source),
        tag=np.where(send != NONE, lookup(sends.tag, send), receives.tag),
    )
    provenance = {**graph.notes.provenance, "predicted": True}
    notes = replace(graph.notes, provenance=provenance, span_ns=None, probe_ns=0.0, machine={})
    stored: dict[str, Any] = {"sites": graph.stored_sites, "stacks": None}
    return replace(graph, ops=ops, receives=receives, notes=notes, **stored)


def _resampled(graph: Graph, replay: Replay, change: Change) -> Graph:
    """The predicted `graph` with the samples that its functions would now have.

    Each burst gets its own, as bursts that shared a profile may no longer be alike. Delays go to a
    function of their own, so that a speedup of any other leaves them as they are.
    """
    from simspt.analysis.sites import ChangedWork

    work = graph.ops.work
    if not change.speedups and np.allclose(work, replay.graph.ops.work, rtol=1e-9, atol=_ROUNDING):
        return graph
    changed = ChangedWork(replay, change)
    owner, stack, share = changed.stacks
    bounds = offsets(owner, int(changed.cost_class.max()) + 1)
    count = np.diff(bounds)[changed.cost_class] * (work > 0)
    reserve(_BYTES_A_SAMPLE * int(count.sum()), "Sampling the predicted run")
    rows, op = ranges(bounds[changed.cost_class], count), np.repeat(np.arange(len(work)), count)
    delay = changed.delay.clip(0, work)
    stacks, stack, sites = replay.graph.stacks, stack[rows], graph.sites
    site, part = replay.bursts.sampled.function[stack], share[rows] * (1 - delay[op] / work[op])
    path = np.full(len(site), NONE) if stacks is None else stacks.path[stack]
    # Work that has no samples belongs to no function, and so it stays.
    sampled = distinct(replay.bursts.shares("function").owner)
    if len(delayed := sampled[delay[sampled] > 0]):
        (table := SiteTable()).add("function", _DELAY)
        sites = tuple(dict.fromkeys(sites + table.freeze()))
        site = np.append(site, np.full(len(delayed), sites.index(table.freeze()[0])))
        path = np.append(path, np.full(len(delayed), NONE))
        op, part = np.append(op, delayed), np.append(part, delay[delayed] / work[delayed])
    samples = Samples(op=op, site=site, count=np.rint(part * _PARTS_OF_A_BURST), path=path)
    by_op = np.argsort(op, kind="stable")
    return replace(graph, sites=sites, samples=samples.take(by_op[samples.count[by_op] > 0]))

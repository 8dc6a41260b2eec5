"""The timelines and the charts by rank, from the executions that the explanation then uses."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.folded import LongExecution
from simspt.analysis.explain.iterations import find_period
from simspt.analysis.report.grids import IterationCells, RankGrid, ShiftCells
from simspt.analysis.report.recorded import RecordedFigures
from simspt.analysis.report.timeline import long_picture, timeline_picture
from simspt.engine.cost.bursts import Bursts
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change
from simspt.engine.streaming import PartTimeline, StreamedReplay
from simspt.engine.streaming.errors import WholeRunError
from simspt.engine.streaming.shelf import Shelf
from simspt.graph.tables import RunKind
from simspt.support import progress
from simspt.support.arrays import NONE, Array, group_ids, ratio
from simspt.support.units import NS_PER_S


class Drawings(NamedTuple):
    timelines: list[dict[str, Any]]  # Without and with any what-if.
    shift: RankGrid | None  # How far it moves each rank.
    recorded: RecordedFigures


def draw(replay: Replay, change: Change, by: str | None) -> tuple[Drawings, Execution]:
    """Also returns the execution under `change`."""
    changes = [Change(), change] if change else [change]
    views: list[dict[str, Any]] = []
    ends: list[Array] = []
    period, shift = None, None
    with progress.stage("Drawing the timeline", len(changes)) as advance:
        for each in changes:
            execution = Execution(replay, each, by)
            if not each and replay.graph.kind is not RunKind.TASKS:
                period = find_period(execution)
            views.append(timeline_picture(execution, period, has_delays=bool(change.delays)))
            ends.append(execution.timeline.call_end)
            advance(1)
    if change:
        cells = ShiftCells(replay.graph.ranks, ends[0].max())
        cells.add(replay.graph.op_rank, ends[0], ends[1])
        shift = cells.grid()
    return Drawings(views, shift, RecordedFigures.of(replay)), execution


def draw_in_parts(
    replay: StreamedReplay, change: Change, by: str | None, watched: Sequence[str]
) -> tuple[Drawings, LongExecution]:
    """Likewise. `watched` names the sites that get a heat map."""
    if change.delays:  # Before the baseline is replayed in vain.
        raise WholeRunError("Following a delay")
    figures, ends, shelf = (
        list[RecordedFigures](),
        list[Callable[[], Array]](),
        Shelf(in_memory=False),
    )

    def note(part: PartTimeline) -> None:
        found = RecordedFigures.of(part.replay)
        figures[:] = [figures[0].then(found) if figures else found]
        if change:
            end = part.timeline.call_end
            ends.append(shelf.keep(end) or (lambda: end))

    execution = LongExecution(replay, Change(), by, () if change else watched, note)
    views, shift = [long_picture(execution)], None
    if change:
        cells = ShiftCells(replay.graph.ranks, execution.run_time)

        def compare(part: PartTimeline) -> None:
            graph, before = part.replay.graph, ends.pop(0)()
            own = graph.ops.echo == NONE
            cells.add(graph.op_rank[own], before[own], part.timeline.call_end[own])

        del execution
        execution = LongExecution(replay, change, by, watched, compare)
        views, shift = [*views, long_picture(execution)], cells.grid()
    return Drawings(views, shift, figures[0]), execution


def iteration_grids(run: LongExecution, count: int) -> list[RankGrid]:
    """For each of the sites that it watches. It must have a period."""
    assert run.period
    grids = [IterationCells(run.graph.ranks, run.period.iterations) for _ in range(count)]
    for found in run.by_iteration():
        rank, iteration = found.keys.values()
        for column, cells in enumerate(grids):
            cells.add(rank, iteration, found.sums[f"work{column}"] / NS_PER_S)
    return [cells.grid() for cells in grids]


def burst_labels(bursts: Bursts) -> tuple[Array, ...]:
    """By operation: its rank, site and context, the call that ends it, and its lock."""
    ops = bursts.graph.ops
    call, held = np.full((2, len(ops)), NONE)
    for column, shares in (call, bursts.shares("call")), (held, bursts.shares("lock")):
        column[shares.owner] = shares.site
    return bursts.graph.op_rank, ops.site, ops.context, call, held


def on_summed_bursts(labels: Iterable[Array], on_path: Array, bursts: Bursts) -> Array:
    """The critical computation of each row of a long run's bursts. Rows that are alike share it."""
    ops = bursts.graph.ops
    kind, first = group_ids(*map(np.append, burst_labels(bursts), labels))
    time = np.bincount(kind[len(ops) :], on_path, len(first))
    kind = kind[: len(ops)]
    return np.asarray(time[kind] * ratio(ops.work, np.bincount(kind, ops.work)[kind]))

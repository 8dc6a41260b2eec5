"""The numbers behind the report's pictures, merged so that a run of any size fits a page.

A timeline is in the form that timeline.js draws. Its times are whole nanoseconds, which compress
well. A processor's time is a cycle of four states: computation, delay, waiting and communication.
A small run gives the length of each; a large one gives their shares in a grid of cells.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.lost_cycles import CATEGORIES
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind, RunKind
from simspt.support.arrays import NONE, Array, lookup, position_in_group, starts_run
from simspt.support.text import printable, shorten
from simspt.support.units import NS_PER_S

_GRID_ROWS, _GRID_COLUMNS = 128, 200
_MOST_DETAILS = 200_000  # Steps and messages.
_MOST_ROWS, _MOST_CELLS, _MOST_COLUMNS = 1024, 2**20, 2**17
_MOST_PATH_PIECES = 20_000
_NAME_WIDTH = 100


class RankGrid(NamedTuple):
    seconds: Array  # By row and column. NaN where nothing is known.
    ranks_per_row: int
    column_width: float = 1  # In iterations or seconds.


def category_grid(ranks: pd.DataFrame) -> RankGrid:
    """`explain`'s table of ranks, with a column for each category of processor time."""
    down = _group_size(len(ranks), _GRID_ROWS)
    groups = ranks.groupby(ranks["rank"] // down).sum()
    return RankGrid(groups[[f"{category}_s" for category in CATEGORIES]].to_numpy(float), down)


def iteration_grid(table: pd.DataFrame, ranks: int, iterations: int) -> RankGrid:
    """A merged cell shows its longest member, as a mean would hide one slow rank."""
    down, across = _group_size(ranks, _GRID_ROWS), _group_size(iterations, _GRID_COLUMNS)
    seconds = np.zeros((_group_size(ranks, down), _group_size(iterations, across)))
    rank, iteration, time = (table[name].to_numpy() for name in ("rank", "iteration", "time_s"))
    np.maximum.at(seconds, (rank // down, iteration // across), time)
    return RankGrid(seconds, down, across)


def shift_grid(graph: Graph, before: Array, after: Array) -> RankGrid:
    """How much later each rank's operations end, against the time at which they ended before."""
    down, width = _group_size(graph.ranks, _GRID_ROWS), before.max() / _GRID_COLUMNS or 1.0
    column = np.minimum(before // width, _GRID_COLUMNS - 1).astype(np.int64)
    cell = graph.op_rank // down * _GRID_COLUMNS + column
    cells = _group_size(graph.ranks, down) * _GRID_COLUMNS
    total, count = np.bincount(cell, after - before, cells), np.bincount(cell, minlength=cells)
    mean = (total / np.where(count, count, np.nan)).reshape(-1, _GRID_COLUMNS)
    return RankGrid(pd.DataFrame(mean).ffill(axis=1).to_numpy() / NS_PER_S, down, width / NS_PER_S)


def timeline_picture(run: Execution) -> dict[str, Any]:
    steps = run.steps
    lane_of_op = np.zeros(len(run.graph.ops), np.int32)
    lane_of_op[steps.op[~steps.is_idle]] = steps.lane[~steps.is_idle]
    link_count = len(run.graph.receives) or len(run.graph.edges)
    is_exact = len(steps.op) + link_count <= _MOST_DETAILS
    per_row = 1 if is_exact else _group_size(run.processors, _MOST_ROWS)
    view = {
        "runTime": run.run_time,
        "rows": _row_names(run, per_row),
        "path": _critical_path(run, lane_of_op // per_row),
    }
    if is_exact:
        return view | {"steps": _steps(run), "links": _links(run, lane_of_op)}
    return view | {"cells": _cells(run, per_row)}


def _row_names(run: Execution, per_row: int) -> list[str]:
    rank = run.steps.rank
    place = position_in_group(rank)
    unit = "thread" if run.graph.ordered else "worker" if run.graph.kind is RunKind.TASKS else "cpu"
    if not place.any() and unit != "worker":
        pattern = "rank {0}"
    else:
        pattern = f"rank {{0}} {unit} {{1}}" if rank.any() else f"{unit} {{1}}"
    firsts = zip(rank[::per_row].tolist(), place[::per_row].tolist(), strict=True)
    return [pattern.format(*first) + "+" * (per_row > 1) for first in firsts]


def _critical_path(run: Execution, row_of_op: Array) -> dict[str, list[int]]:
    """The rows that the path visits, and when it comes to each."""
    path = CriticalPath(run)
    row, start = row_of_op[path.op], path.start
    if np.count_nonzero(starts_run(row)) > _MOST_PATH_PIECES:
        start = np.linspace(path.start[0], run.run_time, _MOST_PATH_PIECES, endpoint=False)
        row = row[np.searchsorted(path.start, start, side="right") - 1]
    moves = starts_run(row)
    return {"rows": row[moves].tolist(), "starts": _whole(start[moves])}


def _steps(run: Execution) -> dict[str, Any]:
    steps, ledger = run.steps, run.ledger
    every = np.arange(len(run.graph.ops))
    work = lookup(ledger.largest(every, every, np.ones(len(every))), steps.op, ledger.unnamed)
    is_call = lookup(run.graph.ops.kind > OpKind.ENTER, steps.op, False) | steps.is_idle
    call = np.where(is_call, ledger.site_of_call(steps.op), ledger.unnamed)
    sites, index = np.unique(np.append(work, call), return_inverse=True)
    names = [printable(shorten(site.name, _NAME_WIDTH)) for site in run.graph.sites] + [""]
    return {
        "first": steps.first.tolist(),
        "lengths": _whole(np.diff(np.rint(_boundaries(run)), axis=0).T),
        "work": index[: len(work)].tolist(),
        "call": index[len(work) :].tolist(),
        "names": [names[site] for site in sites],
    }


def _links(run: Execution, lane_of_op: Array) -> dict[str, list[int]]:
    """Messages from the send's call to the receive's return, or else a task graph's edges."""
    graph, timeline = run.graph, run.timeline
    if graph.kind is RunKind.TASKS:
        source, target = graph.edges.source, graph.edges.target
        left, came = timeline.call_end[source], timeline.work_start[target]
    else:
        taken = (timeline.matches != NONE) & (graph.receives.done != NONE)
        source, target = graph.sends.post[timeline.matches[taken]], graph.receives.done[taken]
        left, came = timeline.call_start[source], timeline.call_end[target]
    order = np.argsort(left, kind="stable")
    return {
        "from": lane_of_op[source[order]].tolist(),
        "to": lane_of_op[target[order]].tolist(),
        "gaps": _whole(np.diff(np.rint(left[order]), prepend=0)),
        "lengths": _whole((came - left)[order]),
    }


def _cells(run: Execution, per_row: int) -> dict[str, Any]:
    """For each state, the percentage of each cell that it fills."""
    members = np.bincount(np.arange(run.processors) // per_row)
    columns = min(_MOST_CELLS // len(members), _MOST_COLUMNS)
    row_start = (run.steps.lane // per_row).astype(np.int64) * columns

    def time_after(moments: Array) -> Array:
        """By cell, the sum over its row's moments of the part of the cell that follows them."""
        position = moments * (columns / (run.run_time or 1.0))
        column = np.minimum(position.astype(np.int64), columns - 1)
        cell, shape = row_start + column, (len(members), columns)
        count = np.bincount(cell, minlength=np.prod(shape)).reshape(shape)
        passed = np.bincount(cell, position - column, np.prod(shape)).reshape(shape)
        return np.asarray(count.cumsum(axis=1) - passed)

    shares = -np.diff([time_after(moments) for moments in _boundaries(run)], axis=0)
    percents = [_whole(100 * share / members[:, None]) for share in shares]
    return {"columns": columns, "perRow": per_row, "percents": percents}


def _boundaries(run: Execution) -> list[Array]:
    """When each step enters each state, and when it ends."""
    steps, delayed = run.steps, run.steps.called
    if run.change.delays:
        delay = lookup(run.timeline.call_start - run.timeline.work_end, steps.op, 0.0)
        delayed = np.maximum(steps.called - np.maximum(delay, 0), steps.begin)
    return [steps.begin, delayed, steps.called, steps.ready, steps.end]


def _whole(values: Array) -> list[int]:
    return list(np.rint(values).astype(np.int64).ravel().tolist())


def _group_size(count: int, most_groups: int) -> int:
    return max(-(-count // most_groups), 1)

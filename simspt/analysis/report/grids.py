"""The numbers behind the report's charts by rank, merged so that a run of any size fits a page."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.explain.lost_cycles import CATEGORIES
from simspt.graph.graph import Graph
from simspt.support.arrays import Array
from simspt.support.units import NS_PER_S

_GRID_ROWS, _GRID_COLUMNS = 128, 200


class RankGrid(NamedTuple):
    seconds: Array  # By row and column. NaN where nothing is known.
    ranks_per_row: int
    column_width: float = 1  # In iterations or seconds.


def category_grid(ranks: pd.DataFrame) -> RankGrid:
    """`explain`'s table of ranks, with a column for each category of processor time."""
    down = group_size(len(ranks), _GRID_ROWS)
    groups = ranks.groupby(ranks["rank"] // down).sum()
    return RankGrid(groups[[f"{category}_s" for category in CATEGORIES]].to_numpy(float), down)


def iteration_grid(table: pd.DataFrame, ranks: int, iterations: int) -> RankGrid:
    """A merged cell shows its longest member, as a mean would hide one slow rank."""
    down, across = group_size(ranks, _GRID_ROWS), group_size(iterations, _GRID_COLUMNS)
    seconds = np.zeros((group_size(ranks, down), group_size(iterations, across)))
    rank, iteration, time = (table[name].to_numpy() for name in ("rank", "iteration", "time_s"))
    np.maximum.at(seconds, (rank // down, iteration // across), time)
    return RankGrid(seconds, down, across)


def shift_grid(graph: Graph, before: Array, after: Array) -> RankGrid:
    """How much later each rank's operations end, against the time at which they ended before."""
    down, width = group_size(graph.ranks, _GRID_ROWS), before.max() / _GRID_COLUMNS or 1.0
    column = np.minimum(before // width, _GRID_COLUMNS - 1).astype(np.int64)
    cell = graph.op_rank // down * _GRID_COLUMNS + column
    cells = group_size(graph.ranks, down) * _GRID_COLUMNS
    total, count = np.bincount(cell, after - before, cells), np.bincount(cell, minlength=cells)
    mean = (total / np.where(count, count, np.nan)).reshape(-1, _GRID_COLUMNS)
    return RankGrid(pd.DataFrame(mean).ffill(axis=1).to_numpy() / NS_PER_S, down, width / NS_PER_S)


def group_size(count: int, most_groups: int) -> int:
    return max(-(-count // most_groups), 1)

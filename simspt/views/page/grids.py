"""Figures by rank and time, with neighbours merged so that a run of any size fits a picture."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.graph.graph import Graph
from simspt.support.arrays import Array
from simspt.support.units import NS_PER_S

MOST_ROWS, MOST_COLUMNS = 128, 200


class Grid(NamedTuple):
    seconds: Array  # By row and column. NaN where nothing is known.
    ranks_per_row: int
    column_width: float  # In iterations or seconds.


def group_size(count: int, most_groups: int) -> int:
    return max(-(-count // most_groups), 1)


def iteration_grid(table: pd.DataFrame, ranks: int, iterations: int) -> Grid:
    """A merged cell shows its longest member, as a mean would hide one slow rank."""
    down, across = group_size(ranks, MOST_ROWS), group_size(iterations, MOST_COLUMNS)
    seconds = np.zeros((group_size(ranks, down), group_size(iterations, across)))
    rank, iteration, time = (table[name].to_numpy() for name in ("rank", "iteration", "time_s"))
    np.maximum.at(seconds, (rank // down, iteration // across), time)
    return Grid(seconds, down, across)


def shift_grid(graph: Graph, before: Array, after: Array) -> Grid:
    """How much later each rank's operations end, against the time at which they ended before."""
    down, width = group_size(graph.ranks, MOST_ROWS), before.max() / MOST_COLUMNS or 1.0
    column = np.minimum(before // width, MOST_COLUMNS - 1).astype(np.int64)
    cell = graph.op_rank // down * MOST_COLUMNS + column
    cells = group_size(graph.ranks, down) * MOST_COLUMNS
    total, count = np.bincount(cell, after - before, cells), np.bincount(cell, minlength=cells)
    mean = (total / np.where(count, count, np.nan)).reshape(-1, MOST_COLUMNS)
    return Grid(pd.DataFrame(mean).ffill(axis=1).to_numpy() / NS_PER_S, down, width / NS_PER_S)

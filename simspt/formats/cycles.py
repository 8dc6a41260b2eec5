"""Finding a dependency cycle, so that a reader can name it."""

import numpy as np

from simspt.graph.tables import NONE, Edges
from simspt.kernels.jit import kernel
from simspt.support.arrays import Array

_SHOWN = 6


def find_cycle(edges: Edges, count: int) -> list[int]:
    """The operations of one cycle, each needing the next. Empty if there is none."""
    if (edges.source < edges.target).all():
        return []
    newest_edge, older_edge = np.full(count, NONE, np.int32), np.empty(len(edges), np.int32)
    path, finished = np.empty(count, np.int32), np.zeros(count, np.uint8)
    first, end = _search(edges.source, edges.target, newest_edge, older_edge, path, finished)
    return [int(op) for op in path[first:end]]


def describe_cycle(names: list[str]) -> str:
    """`a needs b needs a`, shortened if long."""
    shown = names if len(names) <= _SHOWN else [*names[: _SHOWN - 1], "…"]
    return " needs ".join([*shown, names[0]])


@kernel
def _search(
    source: Array, target: Array, newest_edge: Array, older_edge: Array, path: Array, mark: Array
) -> tuple[int, int]:
    """Depth first through each operation's predecessors. Returns the cycle's slice of `path`."""
    on_path, finished = 1, 2
    for edge in range(len(source)):
        older_edge[edge] = newest_edge[target[edge]]
        newest_edge[target[edge]] = edge
    for root in range(len(mark)):
        path[0], depth = root, 1
        while depth:
            op = path[depth - 1]
            edge = newest_edge[op]
            if edge == NONE:
                mark[op], depth = finished, depth - 1
                continue
            mark[op], newest_edge[op], needed = on_path, older_edge[edge], source[edge]
            if mark[needed] == on_path:
                first = 0
                while path[first] != needed:
                    first += 1
                return first, depth
            if mark[needed] != finished:
                path[depth], depth = needed, depth + 1
    return 0, 0

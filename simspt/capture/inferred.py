"""Links between operations that the merge infers, and how sure it is of each."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from simspt.graph.draft import Pairs, wake_edges
from simspt.graph.tables import Edges, Ops
from simspt.support.arrays import Array


class Likelihood(IntEnum):
    SEEN = 0
    LIKELY = 1
    POSSIBLE = 2


def for_all(needs: Array, links: Pairs) -> Array:
    """`needs` are those of the first links. Steps that have no doubts added the others."""
    return np.pad(needs, (0, len(links[0]) - len(needs)))


def inferred_edges(ops: Ops, links: Pairs, needs: Array) -> Edges:
    parts, needs = [], for_all(needs, links)
    for need in Likelihood:
        edges = wake_edges(ops, [(links[0][needs == need], links[1][needs == need])])
        in_doubt, is_likely = (
            np.array(need != Likelihood.SEEN),
            np.array(need != Likelihood.POSSIBLE),
        )
        parts.append(replace(edges, in_doubt=in_doubt, is_likely=is_likely))
    return Edges.concatenate(parts)

"""Splitting bursts among sampled functions. Bursts with few samples pool them."""

from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, group_ids
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE

# With fewer samples, one of them would move a share by more than six points.
_ENOUGH_SAMPLES = 16


class Shares(NamedTuple):
    """Sparse rows: `share` of the time of `owner` belongs to `site`."""

    owner: Array
    site: Array
    share: Array


def fold(graph: Graph, ending_site: Array) -> tuple[Array, Shares]:
    """Each operation's profile (or NONE), and each profile's shares."""
    ops, samples = graph.ops, graph.samples
    count = np.bincount(samples.op, samples.count, len(ops))
    octave = np.frexp(ops.work)[1]
    # From the narrowest pool to the widest, so that ranks and long bursts keep their own code.
    pools = (
        (np.arange(len(ops)),),
        (ending_site, ops.context, ops.thread, octave),
        (ending_site, ops.context, ops.thread),
        (ending_site, ops.context),
    )
    profile, profiles = np.full(len(ops), NONE), 0
    for keys in pools:
        left = np.flatnonzero(profile == NONE)
        pool, _ = group_ids(*(key[left] for key in keys))
        filled = np.bincount(pool, count[left]) >= (1 if keys is pools[-1] else _ENOUGH_SAMPLES)
        profile[left] = np.where(filled, profiles + np.cumsum(filled) - 1, NONE)[pool]
        profiles += int(filled.sum())
    sampled = profile[samples.op]
    entry, first = group_ids(sampled, samples.site)
    share = np.bincount(entry, samples.count) / np.bincount(sampled, samples.count)[sampled[first]]
    return profile, Shares(sampled[first], samples.site[first], share)

"""Why a site's time is what it is: how much the system took, and the instructions a cycle."""

import numpy as np

from simspt.analysis.counters import counted_by_op
from simspt.engine.cost.bursts import Bursts
from simspt.graph.sites import SAMPLED_KINDS
from simspt.support.arrays import NONE, Array
from simspt.support.units import NS_PER_S

_WHOLE_KINDS = ("call", "region", "lock")
_NEARLY_ALL = 0.8


def usage_columns(bursts: Bursts) -> dict[str, Array]:
    """By site: `system_s`, a part of its time, and `ipc`, which is NaN where it is unknown."""
    return {"system_s": _system_share(bursts) * bursts.site_time / NS_PER_S, "ipc": _ipc(bursts)}


def _ratio(part: Array, whole: Array) -> Array:
    return np.asarray(part / np.where(whole > 0, whole, np.nan))


def _by_whole_site(bursts: Bursts, by_op: Array) -> Array:
    return np.asarray(sum(bursts.by_site(by_op, kind) for kind in _WHOLE_KINDS))


def _system_share(bursts: Bursts) -> Array:
    graph, samples = bursts.graph, bursts.graph.samples
    if not samples.in_system.any():
        return np.zeros(len(graph.sites))

    def total(count: Array) -> Array:
        whole = _by_whole_site(bursts, np.bincount(samples.op, count, len(graph.ops)))
        if (stacks := graph.stacks) is not None:
            whole += bursts.sampled.by_site(np.bincount(stacks.of(samples), count, len(stacks)))
        return np.asarray(whole + np.bincount(samples.site, count, len(graph.sites)))

    return np.nan_to_num(_ratio(total(samples.count * samples.in_system), total(samples.count)))


def _ipc(bursts: Bursts) -> Array:
    if not len(bursts.graph.counters):
        return np.full(len(bursts.kinds), np.nan)
    counts = counted_by_op(bursts.graph)
    counts = np.where(np.isnan(counts).any(axis=0), 0, counts)
    whole = _ratio(*(_by_whole_site(bursts, each) for each in counts))
    return np.where(bursts.is_sampled, _of_functions(bursts, counts), whole)


def _of_functions(bursts: Bursts, counts: Array) -> Array:
    """From stretches that lay in one function, or else from the bursts that it nearly fills."""
    graph, sites = bursts.graph, len(bursts.kinds)
    rows = graph.counters.take(graph.counters.site != NONE)
    own = _ratio(
        *(np.bincount(rows.site, each, sites) for each in (rows.instructions, rows.cycles))
    )
    group, site, share = map(
        np.concatenate, zip(*map(bursts.group_shares, SAMPLED_KINDS), strict=True)
    )

    def where_it_fills(by_op: Array) -> Array:
        by_group = np.bincount(bursts.group, by_op)[group]
        return np.bincount(site, by_group * share * (share >= _NEARLY_ALL), sites)

    is_typical = where_it_fills(graph.ops.work * (counts[1] > 0)) > bursts.site_time / 2
    filled = np.where(is_typical, _ratio(*map(where_it_fills, counts)), np.nan)
    ipc = np.where(np.isnan(own), filled, own)
    # The counters see no instruction of the kernel.
    return np.where(_system_share(bursts) < 1, ipc, np.nan)

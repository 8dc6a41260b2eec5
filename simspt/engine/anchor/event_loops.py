"""Loops that handle whichever message comes first, as with `MPI_Waitany`."""

import numpy as np

from simspt.engine.anchor.readings import is_notable
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.pools import Takes, with_pools
from simspt.graph.tables import PoolKind, Pools
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, ranges, starts_run

_ALIKE = 2.0  # Times the mean of a site's other handlers.
_UNLIKE = 10.0


def with_event_loops(graph: Graph) -> Graph:
    """The work after such a call is its message's handler, and moves with the message."""
    ops, (pick, loop) = graph.ops, _picks(graph)
    if not len(pick):
        return graph
    is_last = np.diff(loop, append=NONE) != 0
    length = np.diff(pick)[~is_last[:-1]]
    inner, site = ranges(pick[~is_last] + 1, length), ops.site[pick]
    work = np.bincount(np.repeat(site[~is_last], length), ops.work[inner], len(graph.sites))
    matters = is_notable(graph, work)[site]
    if not matters.any():
        return graph
    pick, loop, is_last = pick[matters], group_ids(loop[matters])[0], is_last[matters]
    last, before = pick[is_last], pick[np.roll(is_last, -1)]
    # The last handler makes the same calls as the one before, and ends within the burst after them.
    ending = np.minimum(2 * last - before, len(ops) - 1)
    repeats = (ops.site[ending - 1] == ops.site[last - 1]) & (
        ops.thread[ending] == ops.thread[last]
    )
    ending = np.where(repeats & (ending < np.append(pick[1:], len(ops))[is_last]), ending, last + 1)
    counterpart = ops.work[before + ending - last]
    loops = np.bincount(ops.site[last], minlength=len(work))
    usual = np.bincount(ops.site[last], counterpart, len(work)) / loops.clip(1)
    share, is_sure, is_handler = _last_handlers(graph, ops.site[last], ending, inner, usual)

    op, pool = np.append(pick, ending), np.append(loop, loop[is_last])
    order, share = np.argsort(op), np.append(np.ones(len(pick)), share)
    stays = among(len(ops), ending)[graph.samples.op] & ~is_handler
    pools = Pools(np.array(PoolKind.EVENTS), ops.site[last], in_doubt=~is_sure)
    return with_pools(graph, pools, Takes(pool[order], op[order], share[order]), staying=stays)


def _picks(graph: Graph) -> tuple[Array, Array]:
    """The calls that chose among open receives, and a number for each loop of two or more."""
    ops, receives = graph.ops, graph.receives
    takes_first = lookup(sites_that(Trait.TAKES_FIRST, graph.sites), ops.site, False)
    picked = receives.take(lookup(takes_first, receives.done, False) & (receives.send != NONE))
    if len(picked) < 2:
        return np.zeros(0, int), np.zeros(0, int)
    picked = picked.take(np.argsort(picked.done, kind="stable"))
    once = starts_run(picked.done)
    pick, first_post = picked.done[once], np.minimum.accumulate(picked.post[::-1])[::-1][once]
    waits = among(len(ops), graph.members.done, receives.done, receives.probe) | takes_first
    waits |= graph.opens_thread | (ops.job != NONE)
    posts = np.cumsum(np.bincount(receives.post, minlength=len(ops)))[pick]
    # A server posts one receive for each that it handles. More than that begin another round.
    goes_on = (np.diff(np.cumsum(waits)[pick]) == 1) & (np.diff(posts) <= 1)
    goes_on &= (first_post[1:] < pick[:-1]) & (np.diff(ops.site[pick]) == 0)
    loop = np.cumsum(np.append(True, ~goes_on)) - 1
    # The burst after a loop must be there, and belong to no other pool.
    is_taken = graph.opens_thread | (ops.job != NONE) | among(len(ops), pick[starts_run(loop)])
    is_unfit = (
        np.append(is_taken, True)[pick + 1] | ((ops.job != NONE) | _serves_a_pool(graph))[pick]
    )
    kept = (np.bincount(loop) > 1)[loop] & (np.bincount(loop, is_unfit) == 0)[loop]
    return pick[kept], loop[kept]


def _serves_a_pool(graph: Graph) -> Array:
    """A master's turns stay in order, as each hands out the next job."""
    receives = graph.receives
    from_a_job = lookup(graph.ops.job[graph.sends.post], receives.send) != NONE
    return among(len(graph.ops), receives.done[from_a_job])


def _last_handlers(
    graph: Graph, site: Array, ending: Array, inner: Array, usual: Array
) -> tuple[Array, Array, Array]:
    """By loop, the handler's share of the burst `ending`, and whether it is sure. And its samples.

    Its functions are those of other handlers, or else the first to run. Failing that, or if they
    run much longer there, it is as long as is `usual` for the site.
    """
    samples, work, sites = graph.samples, graph.ops.work[ending], len(graph.sites)
    site_of = np.full(len(graph.ops), NONE)
    site_of[ending] = site
    at = site_of[samples.op] + 1

    def share_of(chosen: Array) -> Array:
        total = np.bincount(at, samples.count, sites + 1)
        return np.asarray((np.bincount(at, samples.count * chosen, sites + 1) / total.clip(1))[1:])

    is_known = among(sites, samples.site[among(len(graph.ops), inner)[samples.op]])[samples.site]
    pair, first = group_ids(at, samples.site)
    place = np.bincount(pair, samples.count * np.nan_to_num(samples.place)) / np.bincount(
        pair, samples.count
    )
    by_place = np.lexsort((place, at[first]))
    is_first = among(len(first), by_place[starts_run(at[first][by_place])])[pair]
    has_known = share_of(is_known) > 0
    is_handler = np.where(np.append(False, has_known)[at], is_known, is_first)
    share = share_of(is_handler)
    times_usual = (
        share
        * np.bincount(site, work, sites)
        / (usual * np.bincount(site, minlength=sites)).clip(1)
    )
    fits = (share > 0) & (times_usual < np.where(has_known, _ALIKE, _UNLIKE))
    by_length = np.minimum(usual[site] / work.clip(1), 1)
    is_whole = among(len(graph.ops), ending[by_length > 0.5])[samples.op]
    is_handler = np.where(np.append(False, fits)[at], is_handler, is_whole)
    return np.where(fits[site], share[site], by_length), (fits & has_known)[site], is_handler

"""How samples divide each burst among functions, or among stacks where sites are derived.

A burst's own samples come first. Most bursts have too few, and borrow from others of their kind.
The mean of unlike bursts would invent gains, so the bursts that end at one call site are split
for as long as their samples differ by length, thread, previous call, time or place in a period.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.readings import Judge
from simspt.engine.cost.burst_kinds import BurstKind, merged
from simspt.engine.cost.contrasts import SiteContrasts
from simspt.graph.graph import Graph
from simspt.graph.stacks import Stacks
from simspt.support.arrays import NONE, Array, group_ids, offsets

Views = list[BurstKind]  # The same bursts, by function and then as inside or outside some sites.


class Shares(NamedTuple):
    """Sparse rows: `share` of the time of `owner` belongs to `site`."""

    owner: Array
    site: Array
    share: Array


class Profiles(NamedTuple):
    of_op: Array  # NONE where no burst like it has a sample.
    shares: Shares
    precision: Array  # By profile: how many independent samples its shares are worth.


def fold(graph: Graph, ending_site: Array, judge: Judge, stacks: Stacks | None = None) -> Profiles:
    ops, samples = graph.ops, graph.samples.take(np.argsort(graph.samples.op, kind="stable"))
    stack = samples.site if stacks is None else stacks.of(samples)
    samples, _ = merged(samples, stack)
    profile, first = group_ids(ending_site, ops.context)
    families, members = len(first), np.argsort(profile, kind="stable")
    bounds, rows_of_op = offsets(profile, families), offsets(samples.op, len(ops))
    _, distinct = group_ids(profile[samples.op], samples.site)
    is_mixed = np.bincount(profile[samples.op[distinct]], minlength=families) > 1
    weight = samples.count.astype(float)
    lender, precision = np.arange(len(ops)), [np.full(families, np.inf)]
    kind_of = partial(BurstKind, graph, samples, rows_of_op)
    see = (lambda some: [kind_of(some)]) if stacks is None else SiteContrasts(stacks, kind_of).views
    for family in np.flatnonzero(is_mixed).tolist():
        for views in _alike(see, members[bounds[family] : bounds[family + 1]]):
            kind = views[0]
            own, lender[kind.ops] = _borrowing(views, judge)
            number = families + np.zeros(len(kind.ops), int)
            number[own] += 1 + kind.patterns(own)
            profile[kind.ops], count = number, int(number.max()) + 1 - families
            weight[kind.rows], worth = _weights(views)
            precision.append(np.full(count, worth))
            families += count
    owner = profile[samples.op]
    entry, first = group_ids(owner, samples.site)
    total = np.bincount(owner, weight, families)
    share = np.bincount(entry, weight) / np.where(total > 0, total, 1)[owner[first]]
    return Profiles(
        np.where(total[profile[lender]] > 0, profile[lender], NONE),
        Shares(owner[first], samples.site[first], share),
        np.concatenate(precision),
    )


def _alike(see: Callable[[Array], Views], ops: Array) -> Iterator[Views]:
    pending = [ops]
    while pending:
        views = see(ops := pending.pop())
        sides = (view.best_split() for view in views)
        if (side := next((side for side in sides if side is not None), None)) is None:
            yield views
        else:
            pending += [ops[side], ops[~side]]


def _borrowing(views: Views, judge: Judge) -> tuple[Array, Array]:
    """The places of the bursts that keep their own samples in any view, and each one's lender."""
    kind, (owns, lenders) = views[0], zip(*(view.borrowing(judge) for view in views), strict=True)
    own = np.unique(np.concatenate(owns))
    lender = next((each for each in lenders if (each != kind.ops).any()), None)
    if lender is None and len(own) == len(kind.sampled) < len(kind.ops):
        own = np.delete(own, kind.taken.argmin())  # The bursts with no samples need some.
    return own, kind.ops if lender is None else lender


def _weights(views: Views) -> tuple[Array, float]:
    """Those of the view that gains most by them, and the worth in the least precise view."""
    found = [view.weights() for view in views if view.mixture] or [views[0].weights()]
    return max(found, key=lambda each: each[1])[0], min(worth for _, worth in found)

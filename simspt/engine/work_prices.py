"""The prices of computation under a batch of changes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, group_ids, offsets, position_in_group, ranges
from simspt.engine.bursts import Bursts
from simspt.engine.network import Prices
from simspt.engine.scenario import Change, Target


class _Part(NamedTuple):
    """Some prices, each with a share of its time or a count of its visits."""

    price: Array
    amount: Array


def delayed_ops(bursts: Bursts, target: Target) -> Array:
    """The operations whose work a delay at `target` lengthens."""
    ops = bursts.visits_to(target.site)
    rank = bursts.graph.op_rank[ops]
    chosen = np.isin(rank, target.ranks) if target.ranks is not None else np.ones(len(ops), bool)
    if target.visit is not None:
        ops, rank = ops[chosen], rank[chosen]
        visits = np.maximum(
            bursts.graph.ops.visits[ops], bursts.graph.sites[target.site].kind == "lock"
        )
        through = np.cumsum(visits)
        through -= (through - visits)[np.arange(len(ops)) - position_in_group(rank)]
        chosen = (through - visits <= target.visit) & (target.visit < through)
    return np.asarray(ops[chosen])


def hastened_ops(bursts: Bursts, target: Target) -> Array:
    """The operations within one visit to a site: its unbroken stretch of the site's work."""
    graph, inside = bursts.graph, bursts.share_of(target.site) > 0
    visits, own = bursts.visits_to(target.site), delayed_ops(bursts, target)
    if not graph.ordered:
        return own
    # A region's stretch follows its entry; any other ends at the visit.
    entered = graph.sites[target.site].kind == "region"
    ops = np.flatnonzero(inside)
    visit = np.searchsorted(visits, ops, "right") - 1 if entered else np.searchsorted(visits, ops)
    return ops[np.isin(visits[visit.clip(0, len(visits) - 1)], own)]


class WorkPrices:
    """Splits the groups of operations just finely enough to tell the given targets apart."""

    def __init__(self, bursts: Bursts, targets: Iterable[Target], *, by_rank: bool = False) -> None:
        self._bursts = bursts
        limited = {target for target in targets if target.ranks or target.visit is not None}
        self.of_op, self._example = bursts.group, bursts.example
        if limited or by_rank:
            alone = np.full(len(self.of_op), -1, np.int32)
            for target in limited:
                if target.visit is not None:
                    ops = np.union1d(delayed_ops(bursts, target), hastened_ops(bursts, target))
                    alone[ops] = ops
            self.of_op, self._example = group_ids(self.of_op, bursts.graph.op_rank, alone)
        self.rank = bursts.graph.op_rank[self._example]
        self._bounds = offsets(bursts.group[self._example], len(bursts.example))
        self._shares: dict[tuple[Target, ...], _Part] = {}
        self._visits: dict[Target, _Part] = {}

    def prices(self, changes: Sequence[Change]) -> Prices:
        """A column for each change. Sampled functions share a burst; other sites overlap in it."""
        shape = len(self._example), len(changes)
        by_function, by_others, offset = np.ones(shape), np.ones(shape), np.zeros(shape)
        remaining, delays = _by_target(changes)
        for targets, kept in remaining.items():
            price, share = self._shares_of(targets)
            removed = share[:, None] * (1 - np.array(kept))
            if all(self._bursts.graph.sites[target.site].kind == "function" for target in targets):
                by_function[price] -= removed
            else:
                by_others[price] *= 1 - removed
        for target, delay in delays.items():
            price, visits = self._visits_to(target)
            offset[price] += visits[:, None] * np.array(delay)
        return Prices(np.maximum(by_function, 0) * by_others, offset)

    def _shares_of(self, targets: tuple[Target, ...]) -> _Part:
        if targets not in self._shares:
            price, share = map(np.concatenate, zip(*map(self._share, targets), strict=True))
            price, row = np.unique(price, return_inverse=True)
            self._shares[targets] = _Part(price, np.minimum(np.bincount(row, share), 1))
        return self._shares[targets]

    def _share(self, target: Target) -> _Part:
        groups, share = self._bursts.groups_of(target.site)
        count = self._bounds[groups + 1] - self._bounds[groups]
        price, share = ranges(self._bounds[groups], count), np.repeat(share, count)
        chosen = np.isin(self.rank[price], target.ranks) if target.ranks else slice(None)
        if target.visit is not None:
            chosen = np.isin(price, self.of_op[hastened_ops(self._bursts, target)])
        return _Part(price[chosen], share[chosen])

    def _visits_to(self, target: Target) -> _Part:
        if target not in self._visits:
            bursts = self._bursts
            price = np.unique(self.of_op[delayed_ops(bursts, target)])
            once = target.visit is not None
            visits = np.ones(len(price)) if once else bursts.delay_count[self._example[price]]
            self._visits[target] = _Part(price, visits)
        return self._visits[target]


def _by_target(
    changes: Sequence[Change],
) -> tuple[dict[tuple[Target, ...], list[float]], dict[Target, list[float]]]:
    """For each change: the share that remains of each set of sites, and each site's delay."""
    remaining: dict[tuple[Target, ...], list[float]] = defaultdict(lambda: [1.0] * len(changes))
    delays: dict[Target, list[float]] = defaultdict(lambda: [0.0] * len(changes))
    for column, change in enumerate(changes):
        options: dict[tuple[str, float], list[Target]] = defaultdict(list)
        for target, share in change.speedups:
            if target.option is None:
                remaining[(target,)][column] *= 1 - share
            else:
                options[target.option, share].append(target)
        for (_, share), targets in options.items():
            remaining[tuple(targets)][column] *= 1 - share
        for target, delay in change.delays:
            delays[target][column] += delay
    return remaining, delays

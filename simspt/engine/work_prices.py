"""The prices of computation under a batch of changes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from simspt.arrays import Array, group_ids, offsets, position_in_group, ranges
from simspt.engine.bursts import Bursts
from simspt.engine.network import Prices
from simspt.engine.scenario import Change, Target

Key = TypeVar("Key")
_Sites = Target | tuple[Target, ...]  # Their common time is sped up once.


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
        self._shares: dict[_Sites, _Part] = {}
        self._is_sampled: dict[_Sites, bool] = {}
        self._visits: dict[Target, _Part] = {}

    def prices(self, changes: Sequence[Change]) -> Prices:
        """A column for each change. Sampled functions share a burst; other sites overlap in it."""
        shape = len(self._example), len(changes)
        by_function, by_others, offset = np.ones(shape), np.ones(shape), np.zeros(shape)
        sites, cells, shares = _tabulated([_by_option(change.speedups) for change in changes])
        kept = np.ones((len(sites), len(changes)))
        np.multiply.at(kept, cells, 1 - shares)
        row, (price, share) = _joined([self._shares_of(each) for each in sites])
        removed = share[:, None] * (1 - kept[row])
        sampled = np.array([self._is_sampled[each] for each in sites], bool)[row]
        np.subtract.at(by_function, price[sampled], removed[sampled])
        np.multiply.at(by_others, price[~sampled], 1 - removed[~sampled])

        targets, cells, lengths = _tabulated([change.delays for change in changes])
        delay = np.zeros((len(targets), len(changes)))
        np.add.at(delay, cells, lengths)
        row, (price, visits) = _joined([self._visits_to(target) for target in targets])
        np.add.at(offset, price, visits[:, None] * delay[row])
        return Prices(np.maximum(by_function, 0) * by_others, offset)

    def _shares_of(self, sites: _Sites) -> _Part:
        if sites not in self._shares:
            targets = [sites] if isinstance(sites, Target) else sites
            _, (price, share) = _joined([self._share(target) for target in targets])
            price, row = np.unique(price, return_inverse=True)
            self._shares[sites] = _Part(price, np.minimum(np.bincount(row, share), 1))
            kinds = {self._bursts.graph.sites[target.site].kind for target in targets}
            self._is_sampled[sites] = kinds == {"function"}
        return self._shares[sites]

    def _share(self, target: Target) -> _Part:
        groups, share = self._bursts.groups_of(target.site)
        many = self._bounds[groups + 1] - self._bounds[groups]
        price, share = ranges(self._bounds[groups], many), np.repeat(share, many)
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


def _by_option(speedups: Sequence[tuple[Target, float]]) -> Sequence[tuple[_Sites, float]]:
    """`speedups`, with those that one SITE option matched taken together."""
    alone = [speedup for speedup in speedups if speedup[0].option is None]
    if len(alone) == len(speedups):
        return alone
    options: dict[tuple[str, float], list[Target]] = defaultdict(list)
    for target, share in speedups:
        if target.option is not None:
            options[target.option, share].append(target)
    return [*alone, *((tuple(targets), share) for (_, share), targets in options.items())]


def _tabulated(
    columns: Sequence[Sequence[tuple[Key, float]]],
) -> tuple[list[Key], tuple[Array, Array], Array]:
    """The distinct keys, and each pair's row and column, and its value.

    A screening design names half of all sites in each change, so this is done in bulk.
    """
    pairs = list(chain.from_iterable(columns))
    rows: dict[Key, int] = defaultdict(count().__next__)
    row = np.fromiter(map(rows.__getitem__, map(itemgetter(0), pairs)), int, len(pairs))
    column = np.repeat(np.arange(len(columns)), [len(each) for each in columns])
    return list(rows), (row, column), np.fromiter(map(itemgetter(1), pairs), float, len(pairs))


def _joined(parts: Sequence[_Part]) -> tuple[Array, _Part]:
    """All of `parts` as one, and which of them each row came from."""
    origin = np.repeat(np.arange(len(parts)), [len(part.price) for part in parts])
    empty = _Part(np.zeros(0, int), np.zeros(0))
    return origin, _Part(*map(np.concatenate, zip(empty, *parts, strict=True)))

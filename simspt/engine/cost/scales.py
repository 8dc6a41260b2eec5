"""What speedups leave of each class of work. Those that reach the same code multiply."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.choices import Chosen, tabulated
from simspt.engine.cost.profiles import Shares
from simspt.engine.cost.stack_shares import StackShares
from simspt.engine.scenario import Change, Target
from simspt.graph.sites import DERIVED_KINDS
from simspt.support.arrays import (
    Array,
    distinct,
    group_ids,
    offsets,
    position_in_group,
    ranges,
    stable_order,
)
from simspt.support.errors import InputError

_GREATEST_SLOWDOWN = 1e30

_Sites = Target | tuple[Target, ...]  # Their common time is sped up once.


class _Reach(NamedTuple):
    """What one speedup shortens: whole bursts, and in other bursts the shares of stacks."""

    whole: Array  # Cost classes.
    sampled: Shares  # Of cost classes in stacks.
    everywhere: Array  # Stacks, in all classes. A subtree would have too many rows in `sampled`.


class _Reaches:
    """Those of some speedups, in the form that any batch of them needs."""

    def __init__(self, sites: list[_Sites], each: Sequence[_Reach]) -> None:
        self.sites, speedups = sites, np.arange(len(each))
        whole = np.concatenate([speedups[:0], *(reach.whole for reach in each)])
        speedup = speedups.repeat([len(reach.whole) for reach in each])
        turn = position_in_group(whole)  # Few speedups reach one class, however many there are.
        turns = np.split(stable_order(turn), np.cumsum(np.bincount(turn))[:-1])
        self.turns = [(whole[rows], speedup[rows]) for rows in turns]
        self.wide = [row for row, reach in enumerate(each) if len(reach.everywhere)]
        self.everywhere = [each[row].everywhere for row in self.wide]

        self._speedup = speedups.repeat([len(reach.sampled.owner) for reach in each])
        columns = zip((speedups[:0],) * 3, *(reach.sampled for reach in each), strict=True)
        cost_class, stack, share = map(np.concatenate, columns)
        self._piece, self._first = group_ids(cost_class, stack)
        # Each stack in each cost class that they list.
        self.pieces = Shares(cost_class[self._first], stack[self._first], share[self._first])

    def kept_of_pieces(self, kept: Array) -> Array:
        found = kept[self._speedup[self._first]]
        again = np.flatnonzero(self._first[self._piece] != np.arange(len(self._piece)))
        np.multiply.at(found, self._piece[again], kept[self._speedup[again]])
        return found


# By the shares of one grouping of bursts, where each group is one cost class.
_REACHES = WeakKeyDictionary[StackShares, dict[_Sites, _Reach]]()


class CostClasses:
    """Parts of the groups of operations, sorted by group, each with an example and a rank."""

    def __init__(
        self, bursts: Bursts, example: Array, rank: Array, ops_of_visit: Callable[[Target], Array]
    ) -> None:
        self.bursts, self.group, self.rank = bursts, bursts.group[example], rank
        self._example, self._ops_of_visit = example, ops_of_visit
        self._bounds = offsets(self.group, len(bursts.example))
        self.are_groups = example is bursts.example

    def spread(self, of_groups: Shares) -> Shares:
        groups, site, share = of_groups
        many = self._bounds[groups + 1] - self._bounds[groups]
        return Shares(ranges(self._bounds[groups], many), site.repeat(many), share.repeat(many))

    def of(self, target: Target) -> Array:
        groups, share = self.bursts.groups_of(target.site)
        found = self.spread(Shares(groups, groups, share)).owner
        if target.within:
            context = self.bursts.graph.ops.context[self._example[found]]
            return np.asarray(found[np.isin(context, target.within)])
        if target.visit is not None:
            return np.asarray(found[np.isin(self._example[found], self._ops_of_visit(target))])
        return found[np.isin(self.rank[found], target.ranks)] if target.ranks else found


class WorkScales:
    def __init__(self, classes: CostClasses, sampled: StackShares) -> None:
        self._classes, self._sampled, self._bursts = classes, sampled, classes.bursts
        self._reaches: dict[_Sites, _Reach] = {}
        self._latest: _Reaches | None = None
        if classes.are_groups:  # Then one batch serves the next.
            self._reaches = _REACHES.setdefault(sampled, self._reaches)

    def shares(self, change: Change) -> Shares:
        """Rows sorted by cost class: the share of its changed work that each stack has."""
        reaches, kept = self._kept([change])
        cost_class, stack, share = self._classes.spread(self._sampled.rows)
        row, left = self._sampled.kept(reaches.everywhere, kept[reaches.wide])
        pieces, kept_of_piece = reaches.pieces, reaches.kept_of_pieces(kept)
        entry, first = group_ids(np.append(cost_class, pieces.owner), np.append(stack, pieces.site))
        share = (share * left[row[stack], 0])[first]
        share[entry[len(stack) :]] *= kept_of_piece[:, 0]
        cost_class, stack = cost_class[first], stack[first]
        rows = (share > 0) & (self.scales([change])[cost_class, 0] > 0)
        total = np.bincount(cost_class, share)[cost_class[rows]]
        return Shares(cost_class[rows], stack[rows], share[rows] / total)

    def _kept(self, changes: Sequence[Change]) -> tuple[_Reaches, Array]:
        """The speedups of all changes, and by speedup and change the share that it leaves."""
        sites, cells, shares = tabulated([_by_option(change.speedups) for change in changes])
        kept = np.ones((len(sites), len(changes)))
        np.multiply.at(kept, cells, 1 - shares)
        if (reaches := self._latest) is None or reaches.sites != sites:
            reaches = self._latest = _Reaches(sites, [*map(self._reach_of, sites)])
        return reaches, kept

    @np.errstate(over="ignore", invalid="ignore")
    def scales(self, changes: Sequence[Change]) -> Array:
        """Speedups of the same code multiply. Sampled stacks each have a part of a burst."""
        bursts, group = self._bursts, self._classes.group
        reaches, kept = self._kept(changes)
        by_others = np.ones((len(group), len(changes)))
        for cost_class, speedup in reaches.turns:
            by_others[cost_class] *= kept[speedup]

        row, left = self._sampled.kept(reaches.everywhere, kept[reaches.wide])
        (cost_class, stack, share), kept_of_piece = reaches.pieces, reaches.kept_of_pieces(kept)
        before = left[row[stack]] if len(left) > 1 else 1.0

        def mean_loss(power: int) -> Array:
            loss = np.zeros_like(by_others)
            if len(left) > 1:
                loss = self._sampled.weighted(row, (1 - left) ** power)[group]
            further = (1 - before * kept_of_piece) ** power - (1 - before) ** power
            np.add.at(loss, cost_class, share[:, None] * further)
            return loss

        is_sampled = len(left) > 1 or len(cost_class)
        saved = mean_loss(1) if is_sampled else np.zeros(1)
        if bursts.lean and is_sampled:
            error = self._sampled.error[group, None] * np.sqrt((mean_loss(2) - saved**2).clip(0))
            saved += bursts.lean * np.sign(saved) * np.minimum(error, np.abs(saved))
        scales = np.maximum(1 - saved, 0) * by_others if is_sampled else by_others
        if not scales.max(initial=0) <= _GREATEST_SLOWDOWN:
            raise InputError("Together, these slowdowns pass the limit of 1e30 times. Give fewer.")
        return np.asarray(scales)

    def _reach_of(self, sites: _Sites) -> _Reach:
        if sites not in self._reaches:
            self._reaches[sites] = self._reach([sites] if isinstance(sites, Target) else sites)
        return self._reaches[sites]

    def _reach(self, targets: Sequence[Target]) -> _Reach:
        """The targets of one option have the same ranks."""
        bursts, first, none = self._bursts, targets[0], np.zeros(0, np.int64)
        if first.within and bursts.is_sampled[first.site]:
            return _Reach(none, Shares(none, none, none), np.array(first.within))
        is_plain = len(targets) == 1 and first == Target(first.site, option=first.option)
        if is_plain and self._classes.are_groups and not bursts.is_sampled[first.site]:
            return _Reach(bursts.groups_of(first.site)[0], Shares(none, none, none), none)
        stacks = self._sampled.inside(*(t.site for t in targets if bursts.is_sampled[t.site]))
        if bursts.kinds[first.site] in DERIVED_KINDS and not first.ranks:
            return _Reach(none, Shares(none, none, none), stacks)
        parts = (self._classes.of(t) for t in targets if not bursts.is_sampled[t.site])
        whole = distinct(none, *parts)
        rows = self._classes.spread(self._sampled.rows_of(stacks))
        chosen = ~np.isin(rows.owner, whole) if len(whole) else np.ones(len(rows.owner), bool)
        chosen &= np.isin(self._classes.rank[rows.owner], first.ranks) if first.ranks else True
        return _Reach(whole, Shares(*(column[chosen] for column in rows)), none)


def _by_option(speedups: Sequence[tuple[Target, float]]) -> Sequence[tuple[_Sites, float]]:
    """`speedups`, with those that one SITE option matched taken together."""
    if isinstance(speedups, Chosen):
        return speedups
    alone = [speedup for speedup in speedups if speedup[0].option is None]
    if len(alone) == len(speedups):
        return alone
    options: dict[tuple[str, float, int], list[Target]] = defaultdict(list)
    uses: Counter[tuple[Target, float]] = Counter()  # The same words may be applied twice.
    for target, share in speedups:
        if target.option is not None:
            uses[target, share] += 1
            options[target.option, share, uses[target, share]].append(target)
    return [*alone, *((tuple(targets), share) for (_, share, _), targets in options.items())]

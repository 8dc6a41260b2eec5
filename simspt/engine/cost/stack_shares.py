"""How each group of bursts divides among stacks, and so among all the sites that are sampled."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from simspt.engine.cost.profiles import Shares
from simspt.graph.sites import SiteKind
from simspt.graph.stacks import Stacks
from simspt.support.arrays import NONE, Array, group_ids, offsets, ranges
from simspt.support.matrices import sparse


class StackShares:
    """The `site` of `rows` is a stack. Without `stacks`, each function is one stack."""

    def __init__(self, kinds: Array, stacks: Stacks | None, rows: Shares, error: Array) -> None:
        self.rows, self._kinds, self._stacks, self._groups = rows, kinds, stacks, len(error)
        self.error = error  # By group: 1/√n for shares from n samples.
        self.function = np.arange(len(kinds)) if stacks is None else stacks.function
        self._known: dict[tuple[SiteKind, bool], Shares] = {}

    def inside(self, *sites: int) -> Array:
        """The stacks that lie in any of `sites`."""
        if self._stacks is None or not sites:
            return np.unique(np.array(sites, np.int64))
        return np.unique(np.concatenate([*map(self._stacks.inside, sites)]))

    def rows_of(self, stacks: Array) -> Shares:
        order, bounds = self._by_stack
        rows = order[ranges(bounds[stacks], bounds[stacks + 1] - bounds[stacks])]
        return Shares(*(column[rows] for column in self.rows))

    def groups_of(self, *sites: int) -> tuple[Array, Array]:
        group, _, share = self.rows_of(self.inside(*sites))
        index, first = group_ids(group)
        return group[first], np.bincount(index, share).astype(float)

    def by_site(self, by_stack: Array) -> Array:
        """A time for each stack, charged to its function, or else to all its derived sites."""
        if (stacks := self._stacks) is None:
            return by_stack.astype(float)
        return np.bincount(stacks.site, by_stack[stacks.stack], len(self._kinds)).astype(float)

    def by_stack(self, by_owner: Array, rows: Shares | None = None) -> Array:
        owner, stack, share = rows or self.rows
        return np.bincount(stack, by_owner[owner] * share, len(self.function))

    def of_kind(self, kind: SiteKind, innermost: bool = False) -> Shares:
        """With `innermost`, a stack has just one site: its function, if it has none of `kind`."""
        if (key := (kind, innermost)) not in self._known:
            self._known[key] = self._of_kind(*key)
        return self._known[key]

    def _of_kind(self, kind: SiteKind, innermost: bool) -> Shares:
        if (stacks := self._stacks) is None:
            return Shares(*(column[:0] for column in self.rows))
        if innermost:
            site = stacks.innermost[kind]
            return _summed(self.rows, np.where(site == NONE, self.function, site))
        sites = np.flatnonzero(self._kinds == kind)
        product = (self._matrix @ stacks.members[:, sites]).tocoo()
        return Shares(product.row.astype(np.int64), sites[product.col], product.data)

    def kept(self, reached: Sequence[Array], kept: Array) -> tuple[Array, Array]:
        """Each stack's row in a table of what is left of it, by change. Row 0 is for the unreached.

        `reached` and `kept` go by speedup: its stacks, and what it leaves in each change.
        """
        row = np.zeros(len(self.function), np.int64)
        for stacks in reached:
            row[stacks] = 1
        row *= np.cumsum(row)
        left = np.ones((kept.shape[1], row.max(initial=0) + 1))
        for stacks, by_change in zip(reached, kept, strict=True):
            for change in np.flatnonzero(by_change != 1) if len(stacks) else ():
                left[change, row[stacks]] *= by_change[change]
        return row, left.T

    def weighted(self, row: Array, table: Array) -> Array:
        """By group, the sum of these rows of `table`, each times the share of its stack."""
        group, stack, share = self.rows
        return np.asarray(sparse(share, group, row[stack], (self._groups, len(table))) @ table)

    @cached_property
    def _matrix(self) -> Any:
        group, stack, share = self.rows
        return sparse(share, group, stack, (self._groups, len(self.function)))

    @cached_property
    def _by_stack(self) -> tuple[Array, Array]:
        stack = self.rows.site
        return np.argsort(stack, kind="stable"), offsets(stack, len(self.function))


def _summed(rows: Shares, site_of_stack: Array) -> Shares:
    site = site_of_stack[rows.site]
    entry, first = group_ids(rows.owner, site)
    return Shares(rows.owner[first], site[first], np.bincount(entry, rows.share))

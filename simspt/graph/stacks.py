"""A recording's samples, grouped by where they were taken, and the derived sites of each group."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from simspt.graph.profile_tables import Samples
from simspt.graph.sites import Site
from simspt.support.arrays import Array, offsets
from simspt.support.matrices import sparse


@dataclass(frozen=True, eq=False)
class Stacks:
    """A stack is a function and a call path. No site tells the samples of one stack apart."""

    sites: tuple[Site, ...]  # The derived ones. In a graph, they follow those of its file.
    first_site: int
    first_pair: int  # Sites such as `under:a/b` come last, and only where they were asked for.
    pairs: Mapping[str, list[int]]  # By the pattern that asked.
    functions: Mapping[int, tuple[int, ...]]  # Those that an `under` site names, the caller first.
    keys: Array  # Sorted; see `key_of`.
    stack_of_key: Array
    function: Array  # By stack, as are the next two.
    path: Array
    innermost: Mapping[str, Array]  # By kind: the one site that is charged, or NONE.
    # Each derived site that a stack lies in, once however deep the recursion. Sorted by stack.
    stack: Array
    site: Array

    def __len__(self) -> int:
        return len(self.function)

    def of(self, samples: Samples) -> Array:
        return np.asarray(self.stack_of_key[np.searchsorted(self.keys, key_of(samples))])

    def inside(self, site: int) -> Array:
        """The stacks of a function or a derived site."""
        stacks, bounds = self._by_site
        return stacks[bounds[site] : bounds[site + 1]]

    @cached_property
    def members(self) -> Any:
        """A sparse matrix by stack and site, with 1 where it lies in a derived site."""
        shape = len(self), self.first_site + len(self.sites)
        return sparse(np.ones(len(self.site)), self.stack, self.site, shape)

    @cached_property
    def _by_site(self) -> tuple[Array, Array]:
        site, stack = np.append(self.function, self.site), np.append(range(len(self)), self.stack)
        bounds = offsets(site.astype(np.int64), self.first_site + len(self.sites))
        return stack[np.argsort(site, kind="stable")].astype(np.int64), bounds


def key_of(samples: Samples) -> Array:
    return np.asarray(((samples.path.astype(np.int64) + 1) << 32) + samples.site)

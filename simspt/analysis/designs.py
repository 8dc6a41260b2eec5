"""Regular two-level designs: which factors are treated in which run.

A design of 2**m runs has m basic columns, those of a full factorial. Every factor is the product
of some of them, written as a bit mask, so an interaction is the XOR of its factors' masks and two
terms are aliased exactly when their masks are equal.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations, count, islice
from operator import xor

import numpy as np

from simspt.arrays import Array
from simspt.memory import reserve

Term = tuple[int, ...]  # Factor numbers: (2,) is a main effect, (0, 3) an interaction.


@dataclass(frozen=True)
class Design:
    masks: tuple[int, ...]
    # 4: no pair is aliased with a main effect. 5: nor with another pair. None: a full factorial.
    resolution: int | None

    @property
    def factors(self) -> int:
        return len(self.masks)

    @property
    def runs(self) -> int:
        return 1 << max(self.masks, default=0).bit_length()

    @property
    def has_clear_pairs(self) -> bool:
        return self.resolution is None or self.resolution >= 5

    @property
    def name(self) -> str:
        if self.resolution is None:
            return f"2^{self.factors} full factorial"
        left_out = self.factors - (self.runs.bit_length() - 1)
        numeral = "V" if self.has_clear_pairs else "IV"
        return f"2^({self.factors}-{left_out}) fraction of resolution {numeral}"

    @cached_property
    def levels(self) -> Array:
        """By run and factor: +1 where treated, else -1. Run 0 treats nothing."""
        reserve(2 * self.runs * self.factors, f"A {self.name}", "Name fewer sites with --factor")
        masks = np.array(self.masks, np.int64)
        levels = np.full((1, self.factors), -1, np.int8)
        while len(levels) < self.runs:
            flip = np.where(masks & len(levels), -1, 1).astype(np.int8)
            levels = np.vstack([levels, levels * flip])
        return levels

    def aliases(self, term: Term, order: int = 2) -> list[Term]:
        """The other terms of up to `order` factors that this design cannot tell from `term`."""
        wanted = self._mask(term)
        return [
            other
            for other in terms(self.factors, order)
            if self._mask(other) == wanted and set(other) != set(term)
        ]

    def _mask(self, term: Term) -> int:
        return reduce(xor, (self.masks[factor] for factor in term), 0)


def terms(factors: int, order: int) -> list[Term]:
    """The main effects, then the pairs, and so on up to `order` factors."""
    return [term for size in range(1, order + 1) for term in combinations(range(factors), size)]


def choose_design(factors: int, max_runs: int) -> Design:
    """The clearest design within `max_runs`, or else the smallest of resolution IV."""
    if 2**factors <= max_runs:
        return full_factorial(factors)
    pairs_could_fit = factors * (factors + 1) // 2 < max_runs
    if pairs_could_fit and (design := resolution_five(factors)).runs <= max_runs:
        return design
    return resolution_four(factors)


def full_factorial(factors: int) -> Design:
    return Design(tuple(1 << factor for factor in range(factors)), None)


def resolution_four(factors: int) -> Design:
    """Main effects clear of all pairs, in the first power of two from 2 × `factors` runs."""
    basic = (2 * factors - 1).bit_length()
    if factors <= basic:
        return full_factorial(factors)
    # A pair of odd products is an even one, so it is never a factor. Long products go first, as
    # they are aliased with fewer short terms.
    odd = [mask for mask in range(2**basic) if mask.bit_count() % 2 and mask.bit_count() > 1]
    odd.sort(key=int.bit_count, reverse=True)
    return Design((*full_factorial(basic).masks, *odd[: factors - basic]), 4)


def resolution_five(factors: int) -> Design:
    """All main effects and pairs clear of each other: 5 factors in 16 runs, 8 in 64, 17 in 256."""
    if factors < 5:
        return full_factorial(factors)
    return Design(tuple(islice(_masks_with_clear_pairs(), factors)), 5)


def _masks_with_clear_pairs() -> Iterator[int]:
    """Each the lowest that is not a product of three or fewer of those before it."""
    up_to_one, up_to_two, up_to_three = {0}, {0}, {0}
    for mask in count(1):
        if mask not in up_to_three:
            yield mask
            up_to_three |= {mask ^ product for product in up_to_two}
            up_to_two |= {mask ^ product for product in up_to_one}
            up_to_one.add(mask)

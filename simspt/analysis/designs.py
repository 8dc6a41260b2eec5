"""Regular two-level designs: which factors are treated in which run.

A design of 2**m runs has m basic columns, those of a full factorial. Every factor is the product
of some of them, written as a bit mask, so an interaction is the XOR of its factors' masks and two
terms are aliased exactly when their masks are equal.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, count, islice

import numpy as np

from simspt.support.arrays import Array
from simspt.support.memory import reserve

_QUANTILE = 0.975  # Of Student's t, for 95% limits on both sides.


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


def pair_effects(levels: Array, response: Array) -> dict[tuple[int, int], float]:
    """The interaction of each pair of factors, by their numbers."""
    pairs = list(combinations(range(levels.shape[1]), 2))
    columns = levels[:, np.array(pairs, int).reshape(-1, 2)].prod(axis=2, dtype=levels.dtype)
    effects = contrasts(np.ascontiguousarray(columns), response)
    return dict(zip(pairs, effects.tolist(), strict=True))


def contrasts(columns: Array, response: Array) -> Array:
    """The effect of each orthogonal column. `response` is by run, or by run and response."""
    # Taking one run away first keeps a small effect from drowning in rounding.
    change = response - response[0]
    return np.asarray(np.einsum("rt,r...->t...", columns, change) * 2 / len(columns))


def lenth_margin(effects: Array) -> float:
    """The size that an unreplicated effect must pass to stand out from the rest (Lenth's test).

    NaN where most effects are exactly zero, as they can be without noise.
    """
    sizes = np.abs(effects)
    first_guess = 1.5 * np.median(sizes) if len(sizes) else 0.0
    if not first_guess:
        return math.nan
    pseudo_error = 1.5 * float(np.median(sizes[sizes < 2.5 * first_guess]))
    return pseudo_error * _t_quantile(len(sizes) / 3)


def mean_interval(samples: Array) -> Array:
    """Student's interval for the mean along the first axis, as `[..., (low, high)]`."""
    count = len(samples)
    margin = samples.std(axis=0, ddof=1) / math.sqrt(count) * _t_quantile(count - 1)
    return np.stack([samples.mean(axis=0) - margin, samples.mean(axis=0) + margin], axis=-1)


def _t_quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # Loads far sooner than scipy.stats.

    return float(stdtrit(degrees_of_freedom, _QUANTILE))

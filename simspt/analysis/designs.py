"""Regular two-level designs: which factors are treated in which run.

A design of 2**m runs has m basic columns, those of a full factorial. Every factor is the product
of some of them, written as a bit mask, so an interaction is the XOR of its factors' masks and two
terms are aliased exactly when their masks are equal.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations, count, islice
from operator import xor

import numpy as np

from simspt.support.arrays import Array
from simspt.support.memory import reserve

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


@dataclass(frozen=True, eq=False)
class Fit:
    """One value for each term. What needs spare runs is NaN where there are none."""

    mean: float
    effects: Array
    standard_errors: Array
    residual_sd: float
    degrees_of_freedom: int
    r_squared: float

    def margins(self, confidence: float = 0.95) -> Array:
        """Half the width of each effect's confidence interval."""
        return self.standard_errors * _t_quantile(self.degrees_of_freedom, (1 + confidence) / 2)


def term_columns(levels: Array, terms: Sequence[Term]) -> Array:
    """By run and term, the product of the term's factors."""
    columns = np.empty((len(levels), len(terms)), levels.dtype)
    for index, term in enumerate(terms):
        columns[:, index] = levels[:, term].prod(axis=1)
    return columns


def contrasts(columns: Array, response: Array) -> Array:
    """The effect of each orthogonal column. `response` is by run, or by run and response."""
    # Taking one run away first keeps a small effect from drowning in rounding.
    change = response - response[0]
    return np.asarray(np.einsum("rt,r...->t...", columns, change) * 2 / len(columns))


def fit_effects(levels: Array, response: Array, terms: Sequence[Term]) -> Fit:
    """Least squares, so runs may be repeated, missing or at centre points (level 0)."""
    model = np.column_stack([np.ones(len(levels)), term_columns(levels, terms)])
    coefficients, _, rank, _ = np.linalg.lstsq(model, response, rcond=None)
    if rank < model.shape[1]:
        raise ValueError("These runs cannot tell the terms apart.")
    unexplained = float(np.sum((response - model @ coefficients) ** 2))
    total = float(np.sum((response - response.mean()) ** 2))
    spare = len(response) - int(rank)
    sd = math.sqrt(unexplained / spare) if spare else math.nan
    errors = sd * np.sqrt(np.diag(np.linalg.inv(model.T @ model)))
    r_squared = 1 - unexplained / total if total else math.nan
    return Fit(float(coefficients[0]), 2 * coefficients[1:], 2 * errors[1:], sd, spare, r_squared)


def lenth_margin(effects: Array, confidence: float = 0.95, *, simultaneous: bool = False) -> float:
    """The size that an unreplicated effect must pass to stand out from the rest (Lenth's test).

    NaN where most effects are exactly zero, as they can be without noise.
    """
    sizes = np.abs(effects)
    first_guess = 1.5 * np.median(sizes) if len(sizes) else 0.0
    if not first_guess:
        return math.nan
    pseudo_error = 1.5 * float(np.median(sizes[sizes < 2.5 * first_guess]))
    each = confidence ** (1 / len(sizes)) if simultaneous else confidence
    return pseudo_error * _t_quantile(len(sizes) / 3, (1 + each) / 2)


def mean_interval(samples: Array, confidence: float = 0.95) -> Array:
    """Student's interval for the mean along the first axis, as `[..., (low, high)]`."""
    count = len(samples)
    error = samples.std(axis=0, ddof=1) / math.sqrt(count)
    margin = error * _t_quantile(count - 1, (1 + confidence) / 2)
    return np.stack([samples.mean(axis=0) - margin, samples.mean(axis=0) + margin], axis=-1)


def _t_quantile(degrees_of_freedom: float, probability: float) -> float:
    from scipy.special import stdtrit  # Loads far sooner than scipy.stats.

    return float(stdtrit(degrees_of_freedom, probability))

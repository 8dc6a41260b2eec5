"""Effects of a two-level experiment, and how sure they are.

`levels` holds -1 and +1 by run and factor. An effect is the mean response at +1 less the mean at
-1, which is twice the regression coefficient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simspt.analysis.designs import Term
from simspt.arrays import Array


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

"""Whether two sets of run times differ by more than their noise."""

from typing import Literal, NamedTuple

import numpy as np

from simspt.support.arrays import Array

Verdict = Literal["faster", "slower", "unclear"]

CONFIDENCE = 0.95
# Runs that follow each other share the host's state, so their spread does not show its drift.
DRIFT = 0.02
_FEWEST_WITH_AN_OUTLIER, _RUNS_AN_OUTLIER = 4, 5
_OUTLIER_RISK = 0.005  # That a run among normal ones is taken for an outlier.
_LEAST_OUTLIER = 0.05
_DIGITS = 12  # Sums of equal times can differ in their last digits.


class RelativeChange(NamedTuple):
    """Of the mean, as a share of that before."""

    likely: float
    interval: tuple[float, float] | None

    @property
    def verdict(self) -> Verdict:
        low, high = self.interval or (0, 0)
        return "slower" if low > 0 else "faster" if high < 0 else "unclear"

    def exactly(self) -> "RelativeChange":
        """Where there is no noise."""
        change = round(self.likely, _DIGITS)
        return self if np.isnan(change) else self._replace(interval=(change, change))


def relative_change(before: Array, after: Array, drift: float = 0.0) -> RelativeChange:
    """Welch's interval for the logarithm of the ratio. A lone run borrows the others' spread."""
    from scipy.special import stdtrit

    sides = before, after
    if not before.mean():
        return RelativeChange(np.nan, None)
    ratio, counts = float(after.mean() / before.mean()), np.array([*map(len, sides)])
    if counts.max() < 2 or not ratio:
        return RelativeChange(ratio - 1, None)
    spread = np.array([np.var(side / side.mean(), ddof=len(side) > 1) for side in sides])
    errors = (spread if counts.min() > 1 else spread.max()) / counts
    freedom = counts.max() - 1.0
    if counts.min() > 1 and errors.any():
        freedom = errors.sum() ** 2 / (errors**2 / (counts - 1)).sum()
        # Two or three runs often agree by chance, and Welch's interval is then too narrow.
        pooled = spread @ (counts - 1) / (counts.sum() - 2) * (1 / counts).sum()
        errors *= max(pooled / errors.sum(), 1)
    margin = np.hypot(stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(errors.sum()), drift)
    low, high = np.round(ratio * np.exp([-margin, margin]) - 1, _DIGITS).tolist()
    return RelativeChange(ratio - 1, (low, high))


def outliers(sides: list[Array]) -> list[Array]:
    """By side, which runs are far slower than the noise of the others explains.

    A host disturbs a run only by slowing it. At most one in five goes, as more are a habit.
    """
    from scipy.special import stdtrit

    logs = [np.log(side.clip(min=np.finfo(float).tiny)) for side in sides]
    cores = [np.sort(each)[: len(each) - _most_outliers(len(each))] for each in logs]
    found = []
    for number, each in enumerate(logs):
        is_out = np.zeros(len(each), bool)
        order = np.argsort(each, kind="stable")
        for rest in range(len(cores[number]), len(each)):
            usual, others = each[order[:rest]], cores[:number] + cores[number + 1 :]
            freedom = sum(len(part) - 1 for part in (usual, *others))
            pooled = sum(len(part) * part.var() for part in (usual, *others)) / freedom
            error = np.sqrt(max(pooled, usual.var(ddof=1)) * (1 + 1 / rest))
            limit = stdtrit(freedom, 1 - _OUTLIER_RISK / len(each)) * error
            if each[order[rest]] - usual.mean() > max(limit, _LEAST_OUTLIER):
                is_out[order[rest:]] = True
                break
        found.append(is_out)
    return found


def _most_outliers(runs: int) -> int:
    return max(runs // _RUNS_AN_OUTLIER, 1) if runs >= _FEWEST_WITH_AN_OUTLIER else 0

"""Which category and which site will limit a program's scaling."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from simspt.analysis.scale.model import COMPUTATION, ScalingModel
from simspt.analysis.scale.regimes import FitSum
from simspt.analysis.scale.series import RANKS
from simspt.support.arrays import Array

_NOTHING = 1e-9  # Of the run time.
_STRONG = -0.25  # Work that falls faster than this power of the ranks is being shared out.


@dataclass(frozen=True)
class Limit:
    """What costs the most at the last point predicted, or else at the last one measured."""

    category: str
    share: float  # Of the run time there.
    chance: float  # That it is the largest, given how loosely the data fix the formulas.
    site: str | None
    site_id: str | None
    site_chance: float | None


def find_limit(
    model: ScalingModel,
    point: Array,
    sites: pd.DataFrame,
    site_fits: Mapping[str, FitSum],
    draws: Mapping[str, Array],
    site_draws: Mapping[str, Array],
) -> Limit | None:
    """`sites` and the draws (by category, and by site) are for `point`. None if nothing is lost."""
    lost = {name: float(fit(point)[0]) for name, fit in model.parts.items()}
    total, draws = sum(lost.values()), dict(draws)
    site: tuple[str | None, str | None, float | None] = None, None, None
    if len(sites):
        start = _where_scaling_starts(model, point)
        first = float(model.parts[COMPUTATION](start)[0])
        needed = _ideal_computation(model, point)
        lost[COMPUTATION] -= needed
        draws[COMPUTATION] = (draws[COMPUTATION] - needed) * (lost[COMPUTATION] > 0)
        ideal = np.hstack([site_fits[each](start) for each in sites.id])
        ideal *= needed / first if first else 0
        behind = sites.predicted_s - ideal
        if behind.max() > _NOTHING * total:
            row, leaders = behind.idxmax(), (np.hstack(list(site_draws.values())) - ideal).argmax(1)
            site = sites.name[row], sites.id[row], float(np.mean(leaders == row))
    worst = max(lost, key=lost.__getitem__)
    if lost[worst] <= _NOTHING * total:
        return None
    chance = np.mean(np.hstack(list(draws.values())).argmax(axis=1) == list(draws).index(worst))
    return Limit(worst, min(lost[worst] / total, 1), float(chance), *site)


def _where_scaling_starts(model: ScalingModel, point: Array) -> Array:
    """The same problem on the fewest ranks; or, if ranks do not vary, the smallest problem."""
    if RANKS not in model.parameters:
        return np.asarray(model.points[:1])
    return np.where(np.array(model.parameters) == RANKS, model.points.min(axis=0), point)


def _ideal_computation(model: ScalingModel, point: Array) -> float:
    """What each processor would compute if a fixed problem were shared out without extra work."""
    fit = model.parts[COMPUTATION]
    if RANKS not in model.parameters:
        return float(fit(point)[0])
    axis, both = model.parameters.index(RANKS), np.repeat(point, 3, axis=0)
    ranks = both[:2, axis] = model.points[:, axis].min(), model.points[:, axis].max()
    at_fewest, at_most, there = fit(both)
    is_strong = at_most < at_fewest * (ranks[1] / ranks[0]) ** _STRONG
    return float(min(at_fewest * ranks[0] / point[0, axis], there) if is_strong else there)

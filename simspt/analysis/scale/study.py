"""One program's fitted model, and the points at which its predictions can be trusted."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from simspt.analysis.scale.fit import FEWEST_POINTS
from simspt.analysis.scale.model import ScalingModel
from simspt.analysis.scale.network import Extreme, NetworkUse
from simspt.analysis.scale.runs import Runs
from simspt.analysis.scale.series import Series
from simspt.support.arrays import Array
from simspt.support.errors import InputError
from simspt.support.text import counted

_NEGLIGIBLE = 0.05  # A network that can change a run time by less than this share does not matter.
_DISAGREEMENT = 1.5  # The factor by which two sound ways to predict may differ.


class ScalingStudy:
    def __init__(
        self, series: Series, asked: Mapping[str, Sequence[float]], runs: Runs | None = None
    ) -> None:
        self.runs, self._asked = runs, asked
        self._use = use = NetworkUse(runs.placed) if runs else None
        self.model = ScalingModel(series, asked, use.settled_borders if use else ())
        self._extreme_models: dict[Extreme, ScalingModel] = {}
        if use and use.borders != use.settled_borders:
            ends = np.concatenate([self.model.points[-1:], self.model.targets()])
            if self._network_matters(ends).any():
                self.model = ScalingModel(series, asked, use.borders)

    def check_targets(self) -> None:
        """Refuse to predict where the measurements say too little."""
        targets = self.model.targets()
        unknown = self._rests_on_unknown_network(targets)
        for point in targets[unknown][:1]:
            assert self._use
            (ranks,) = self.model.ranks_at(point[None])
            raise InputError(
                f"These runs cannot predict {ranks:,} ranks: there {self._use.objection(ranks)}, "
                "or use simspt predict on a run or model of that size."
            )
        for point in targets[self.model.is_guess(targets)][:1]:
            raise InputError(self._no_formula(point))
        for point in targets[self._is_unsettled(targets)][:1]:
            (ranks,) = self.model.ranks_at(point[None])
            raise InputError(
                f"These runs cannot predict {ranks:,} ranks: the load on the network between nodes "
                "is still changing in them, and may go on growing or level off. Add runs on more "
                "nodes, or use simspt predict on a run or model of that size."
            )

    def is_sound(self, line: Array) -> Array:
        """By point of a rising line: whether a prediction there would be given."""
        sound = ~self.model.is_guess(line)
        fitting = self._fitting_the_machine(line)
        sound[fitting:] = False
        sound[:fitting] &= ~self._rests_on_unknown_network(line[:fitting])
        return np.asarray(sound)

    def predictions(self) -> pd.DataFrame:
        """Each interval is widened to hold what else the network could do there."""
        table, targets = self.model.predictions(), self.model.targets()
        others = [[time] for time in self._at_the_last_load(targets)]
        if (rows := np.flatnonzero(self._is_beyond_the_runs(targets))).size:
            for row, times in zip(rows, self._extremes(targets[rows]).T, strict=True):
                others[row] = list(times)
        for ends, times in zip(table.interval_s, others, strict=True):
            low, high = (1 - _NEGLIGIBLE) * min(times), (1 + _NEGLIGIBLE) * max(times)
            ends[:] = float(np.fmin(ends[0], low)), float(np.fmax(ends[1], high))
        return table

    def regime_changes(self) -> pd.DataFrame:
        rows = [
            (part, self.model.parameters[change.axis], *change[1:])
            for part, fit in self.model.summands.items()
            for change in fit.changes
        ]
        table = pd.DataFrame(rows, columns=["part", "parameter", "before", "after", "values_after"])
        return table.drop_duplicates(["part", "parameter", "after"], ignore_index=True)

    @property
    def warnings(self) -> list[str]:
        if not (self._use and self._use.stays_on_one_node and self.runs) or self.runs.has_machine:
            return []
        if max(self.model.ranks_at(self.model.targets()), default=0) <= self._use.largest:
            return []
        return [
            "Every run was recorded on one node, so this holds only for ranks that fit on one. "
            "For a cluster, give --machine and --set ranks_per_node, or record on several nodes."
        ]

    def _no_formula(self, point: Array) -> str:
        names, changes = self.model.parameters, self.regime_changes()
        where = ", ".join(f"{name}={x:,.10g}" for name, x in zip(names, point, strict=True))
        is_below = (point < self.model.points.min(axis=0)).any()
        if changes.empty or is_below:
            return (
                f"These measurements cannot predict {where}: the nearest ones follow no formula "
                "with the rest. Measure nearer to it."
            )
        latest = changes.sort_values("after").groupby(["part", "parameter"]).tail(1)
        last = latest.loc[latest.values_after.idxmin()]
        cause = (
            f"These measurements cannot predict {where}: the regime changes between "
            f"{last.parameter}={last.before:,.10g} and {last.after:,.10g}"
        )
        if (missing := FEWEST_POINTS - last.values_after) <= 0 or len(names) > 1:
            return (
                f"{cause}, and too few points beyond it follow one formula. Measure "
                f"{FEWEST_POINTS} values of {last.parameter} in the target's regime, with the "
                "other parameters as at the target."
            )
        return (
            f"{cause}, and a formula for the new one needs {FEWEST_POINTS} values. Measure "
            f"{counted(missing, 'more value')} above {last.after:,.10g}. If the last measurements "
            "were disturbed, repeat them or leave them out."
        )

    def _is_unsettled(self, points: Array) -> Array:
        ratio = self.model(points) / self._at_the_last_load(points)
        return np.asarray((ratio > _DISAGREEMENT) | (ratio < 1 / _DISAGREEMENT))

    def _at_the_last_load(self, points: Array) -> Array:
        """A second opinion, where few runs follow a change of network. Elsewhere it is NaN.

        The load on a link often levels off after the first few nodes. This is the run time if it
        stays as far from the best extreme towards the worst as it was in the last run.
        """
        times = np.full(len(points), np.nan)
        if not (self._use and self._use.is_settling):
            return times
        ranks = np.array(self.model.ranks_at(points), float)
        rows = (ranks > self._use.largest) & ~self._is_beyond_the_runs(points)
        if rows.any():
            worst, *best = self._extremes(self.model.points[-1:])[:, 0]
            room = worst - sum(best)
            share = np.clip((self.model.measured[-1] - sum(best)) / room, 0, 1) if room else 1
            # Nodes may fill up as ranks are added, and then each point has its own worst.
            fullness = np.array([self._use.reach(int(n)).most_on_a_node for n in ranks[rows]])
            for alike in (np.flatnonzero(rows)[fullness == n] for n in set(fullness)):
                worst, *best = self._extremes(points[alike])
                times[alike] = sum(best) + share * (worst - sum(best))
        return times

    def _fitting_the_machine(self, line: Array) -> int:
        """How many of the points have no more ranks than the machine has room for."""
        for count, ranks in enumerate(self.model.ranks_at(line) if self._use else ()):
            assert self._use
            try:
                self._use.objection(ranks)
            except InputError:
                return count
        return len(line)

    def _is_beyond_the_runs(self, points: Array) -> Array:
        if not self._use:
            return np.zeros(len(points), bool)
        return np.array([bool(self._use.objection(n)) for n in self.model.ranks_at(points)], bool)

    def _rests_on_unknown_network(self, points: Array) -> Array:
        unknown = self._is_beyond_the_runs(points)
        if unknown.any():
            unknown[unknown] = self._network_matters(points[unknown])
        return unknown

    def _network_matters(self, points: Array) -> Array:
        predicted = self.model(points)
        return np.asarray(
            (np.abs(self._extremes(points) - predicted) > _NEGLIGIBLE * predicted).any(axis=0)
        )

    def _extremes(self, points: Array) -> Array:
        """By extreme and point: run times if all messages took the worst way, or the best."""
        assert self._use
        assert self.runs
        models, borders = [], self._use.settled_borders
        for extreme in self._use.extremes(max(self.model.ranks_at(points))):
            if extreme not in self._extreme_models:
                self._extreme_models[extreme] = ScalingModel(
                    self.runs.series(extreme.applied_to),
                    self._asked,
                    borders if extreme.keeps_nodes else (),
                )
            models.append(self._extreme_models[extreme])
        return np.array([model(points) for model in models])

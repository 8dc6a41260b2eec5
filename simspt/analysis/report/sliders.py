"""The points behind the report's sliders. The page cannot replay, so they are replayed here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.explain.network_tolerance import mean_network, network_parameters
from simspt.analysis.report.networks import LARGE_RUN, uses_network
from simspt.analysis.screen.experiment import RUN_TIME, Experiment, Speedups
from simspt.analysis.screen.factors import Factor
from simspt.engine.streaming import StreamedReplay
from simspt.support.units import NS_PER_S

SMALL_RUN = 50_000  # Operations. Beyond it, fewer points are replayed.
_SITE_SLIDERS = 3
_STOPS_IN_A_DECADE = (1, 1.5, 2, 3, 5, 7)


@dataclass(frozen=True)
class Slider:
    """It sets a cost: the multiple of its time that a site or the network takes."""

    factor: Factor
    stops: Sequence[float]  # From left to right.
    alone: Sequence[float]  # The costs that are replayed, rising.
    together: Sequence[float]
    base: float = 1.0  # A network parameter's own value, in ns or bytes a second.

    def value(self, cost: float) -> float:
        return self.base / cost if self.factor.id.endswith("bandwidth") else self.base * cost


class ReplayedPoint(NamedTuple):
    time_s: float
    bounds_s: list[float]


class Sliders:
    """Each is replayed alone at many costs, and all on a coarse grid for their interactions."""

    def __init__(self, ensemble: Ensemble, leaders: Sequence[Factor]) -> None:
        experiment, size = Experiment(ensemble, RUN_TIME), ensemble.typical.operations
        sites = [_site_slider(factor, size) for factor in leaders]
        network = list(_network_sliders(ensemble, size))
        self.joined = [*sites[:_SITE_SLIDERS], *network]  # Those that the page lets move.
        alone = [[(s.factor, cost)] for s in (*sites, *network) for cost in s.alone]
        corners = product(*([(s.factor, cost) for cost in s.together] for s in self.joined))
        trials = [
            {f: _saved(cost) for f, cost in point if cost != 1} for point in (*alone, *corners)
        ]
        seconds = (experiment.baseline - experiment.gains(trials)) / NS_PER_S
        # Of a long run the readings are kept, but only for its own network.
        is_apart = np.array([any(f.parameter for f in trial) for trial in trials], bool)
        is_apart &= isinstance(ensemble.typical, StreamedReplay)
        limits, causes = np.zeros((len(trials), 2)), list[str]()
        for rows in filter(len, (np.flatnonzero(~is_apart), np.flatnonzero(is_apart))):
            bounds = experiment.bounds([trials[row] for row in rows])
            limits[rows], causes = bounds.run_times(seconds[rows]), [*causes, *bounds.causes]
        self.bounds_from = list(dict.fromkeys(causes))
        times = map(ReplayedPoint, seconds.tolist(), limits.tolist())
        self.start_s = experiment.baseline / NS_PER_S  # With every slider at rest.
        # Run time at each of `alone`, for every leader; then at each combination of `together`.
        self.curves = [(s, [next(times) for _ in s.alone]) for s in (*sites, *network)]
        self.grid = list(times)  # The last slider runs fastest.


def network_trials(ensemble: Ensemble) -> list[Speedups]:
    """Those of a large run's sliders that move its network."""
    sliders = _network_sliders(ensemble, ensemble.typical.operations)
    return [{each.factor: _saved(cost)} for each in sliders for cost in each.alone if cost != 1]


def _saved(cost: float) -> float:
    """Rounded, so that the screening's replay of the same speedup serves."""
    return round(1 - cost, 9)


def _site_slider(factor: Factor, size: int) -> Slider:
    stride = 5 if size <= SMALL_RUN else 10 if size <= LARGE_RUN else 25
    return Slider(
        factor,
        stops=[percent / 100 for percent in range(100, -1, -1)],
        alone=[percent / 100 for percent in sorted({*range(0, 101, stride), 90})],
        together=(0, 0.5, 1) if size <= SMALL_RUN else (0, 1),
    )


def _network_sliders(ensemble: Ensemble, size: int) -> Iterator[Slider]:
    if not any(uses_network(replay.graph) for replay in ensemble.replays):
        return
    latency, bandwidth = mean_network(ensemble)
    delay, rate = network_parameters(ensemble.typical.graph)
    for name, base, decades in ((delay, latency, 3), (rate, bandwidth, 2)):
        if not 0 < base < float("inf"):  # No multiple of it is any different.
            continue
        stops = [round(m * 10.0**e, 2) for e in range(-1, decades) for m in _STOPS_IN_A_DECADE]
        stops.append(10.0**decades)
        together = (1, 10 * (decades - 1), stops[-1]) if size <= SMALL_RUN else (1, stops[-1])
        yield Slider(
            Factor(name, name, "parameter"),
            stops=stops if name == delay else stops[::-1],
            alone=stops[:: 2 if size <= LARGE_RUN else len(_STOPS_IN_A_DECADE)],
            together=together if size <= LARGE_RUN else (1,),  # Another network is a slow replay.
            base=base,
        )

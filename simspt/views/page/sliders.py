"""The replayed points behind the sliders and the curves.

Every slider sets a cost: the multiple of its time that a site or the network takes. Each is
replayed alone at many costs, and all together on a coarse grid that shows how they interact.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from simspt.analysis.explain.network_tolerance import mean_network
from simspt.analysis.screen.experiment import Experiment
from simspt.analysis.screen.factors import Factor
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind, OpKind
from simspt.support.units import NS_PER_S, format_rate, format_time

LARGE_RUN = 500_000  # Operations. Beyond that, fewer points are replayed.
_SMALL_RUN = 50_000
_SITE_SLIDERS = 3
_STOPS_IN_A_DECADE = (1, 1.5, 2, 3, 5, 7)


@dataclass(frozen=True)
class Slider:
    factor: Factor
    stops: Sequence[float]  # From left to right.
    alone: Sequence[float]  # The costs that are replayed, rising.
    together: Sequence[float]
    base: float = 1.0  # A network parameter's own value, in ns or bytes a second.

    def value(self, cost: float) -> float:
        return self.base / cost if self.factor.id == "bandwidth" else self.base * cost

    def label(self, cost: float) -> str:
        if self.factor.target:
            return f"{1 - cost:.0%} off"
        show = format_rate if self.factor.id == "bandwidth" else format_time
        return show(self.value(cost))

    def option(self, cost: float) -> str:
        if self.factor.target:
            return f"--speedup {self.factor.id}={1 - cost:.0%}"
        return f"--set {self.factor.id}=x{self.value(cost) / self.base:.9g}"


@dataclass(frozen=True)
class Sliders:
    start_s: float  # With every slider at rest.
    curves: list[tuple[Slider, list[float]]]  # Run time at each of `alone`; for every leader.
    joined: list[Slider]  # Those that the page lets move.
    grid: list[float]  # Run time at each combination of `together`; the last runs fastest.

    def data(self) -> dict[str, Any]:
        """What sliders.js reads."""
        axes = [
            {
                "stops": slider.stops,
                "labels": [slider.label(cost) for cost in slider.stops],
                "options": [slider.option(cost) for cost in slider.stops],
                "alone": slider.alone,
                "times": times,
                "together": slider.together,
            }
            for slider, times in self.curves
            if slider in self.joined
        ]
        return {"start": self.start_s, "axes": axes, "grid": self.grid}


def replay_sliders(experiment: Experiment, leaders: Sequence[Factor]) -> Sliders:
    def run_times(points: Sequence[dict[Factor, float]]) -> list[float]:
        trials = [{f: 1 - cost for f, cost in point.items() if cost != 1} for point in points]
        return list(((experiment.baseline - experiment.gains(trials)) / NS_PER_S).tolist())

    size = len(experiment.ensemble.typical.graph.ops)
    sites = [_site_slider(factor, size) for factor in leaders]
    network = list(_network_sliders(experiment, size))
    joined = [*sites[:_SITE_SLIDERS], *network]
    factors = [slider.factor for slider in joined]
    corners = product(*(slider.together for slider in joined))
    alone = [{s.factor: cost} for s in (*sites, *network) for cost in s.alone]
    times = iter(run_times([*alone, *(dict(zip(factors, c, strict=True)) for c in corners)]))
    curves = [(slider, [next(times) for _ in slider.alone]) for slider in (*sites, *network)]
    return Sliders(experiment.baseline / NS_PER_S, curves, joined, list(times))


def uses_network(graph: Graph) -> bool:
    members = graph.members
    between_ranks = (members.kind != CollectiveKind.THREAD_BARRIER) & (
        graph.ops.kind[members.post] == OpKind.MPI
    )
    return bool(len(graph.sends) or between_ranks.any())


def _site_slider(factor: Factor, size: int) -> Slider:
    stride = 5 if size <= _SMALL_RUN else 10 if size <= LARGE_RUN else 25
    return Slider(
        factor,
        stops=[percent / 100 for percent in range(100, -1, -1)],
        alone=[percent / 100 for percent in sorted({*range(0, 101, stride), 90})],
        together=(0, 0.5, 1) if size <= _SMALL_RUN else (0, 1),
    )


def _network_sliders(experiment: Experiment, size: int) -> Iterator[Slider]:
    if not any(uses_network(replay.graph) for replay in experiment.ensemble.replays):
        return
    latency, bandwidth = mean_network(experiment.ensemble)
    for name, base, decades in (("latency", latency, 3), ("bandwidth", bandwidth, 2)):
        if not 0 < base < float("inf"):  # No multiple of it is any different.
            continue
        stops = [round(m * 10.0**e, 2) for e in range(-1, decades) for m in _STOPS_IN_A_DECADE]
        stops.append(10.0**decades)
        together = (1, 10 * (decades - 1), stops[-1]) if size <= _SMALL_RUN else (1, stops[-1])
        yield Slider(
            Factor(name, name, "parameter"),
            stops=stops if name == "latency" else stops[::-1],
            alone=stops[:: 2 if size <= LARGE_RUN else len(_STOPS_IN_A_DECADE)],
            together=together if size <= LARGE_RUN else (1,),  # Another network is a slow replay.
            base=base,
        )

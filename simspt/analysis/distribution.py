"""What noise does to a run: the spread of its time, and each site's chance of being critical."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.diagnosis.chains import critical_chain
from simspt.analysis.effects import mean_interval
from simspt.analysis.extremes import extreme_value_estimate
from simspt.arrays import Array
from simspt.engine.bursts import Bursts
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change
from simspt.engine.timeline import Timeline
from simspt.graph.sites import SITE_KINDS
from simspt.units import NS_PER_S

_PERCENTILES = (0, 2.5, 25, 50, 75, 97.5, 100)
_ROUNDING = 1e-12  # Of the run time. Paths that differ by less are tied.
_FEW_SAMPLES = 40  # With fewer, no sample lies outside a 95% interval.


@dataclass(frozen=True, eq=False)
class Distribution:
    """The what-if's run time under noise. docs/noise.md describes each field."""

    noise: str
    samples: int
    seed: int
    noiseless_s: float
    mean_s: float
    deviation_s: float | None
    percentiles_s: dict[str, float]
    effect_interval_s: tuple[float, float] | None
    extreme_value_s: float | None
    critical: pd.DataFrame
    run_times_s: list[float]


class Noisy(NamedTuple):
    """Means over the samples, in nanoseconds."""

    baseline: float
    predicted: float
    before: Array  # By rank.
    after: Array
    distribution: Distribution


def under_noise(replay: Replay, change: Change) -> Noisy:
    """With a change, both sides meet the same noise. Without one, the noise is the change."""
    assert replay.sampler
    sampler, bursts = replay.sampler, replay.bursts
    quiet = replay.timeline(change)
    noiseless, before = quiet.run_time, quiet.rank_finish
    estimate = extreme_value_estimate(quiet, sampler.noise)
    del quiet
    times, (after, chance, on_path) = replay.by_sample(
        change, lambda timeline: (timeline.rank_finish, *_criticality(bursts, timeline))
    )
    baselines = np.array([noiseless])
    if change:
        baselines, (before,) = replay.by_sample(Change(), lambda timeline: (timeline.rank_finish,))
    seconds, several = times / NS_PER_S, len(times) > 1
    if len(times) < _FEW_SAMPLES:
        replay.warnings.append(f"With under {_FEW_SAMPLES} samples, the interval is too narrow.")
    effects = (times - baselines) / NS_PER_S
    distribution = Distribution(
        noise=sampler.spec.text,
        samples=len(times),
        seed=sampler.seed,
        noiseless_s=noiseless / NS_PER_S,
        mean_s=float(seconds.mean()),
        deviation_s=float(seconds.std(ddof=1)) if several else None,
        percentiles_s={f"{p:g}": float(np.percentile(seconds, p)) for p in _PERCENTILES},
        effect_interval_s=tuple(mean_interval(effects).tolist()) if several else None,
        extreme_value_s=None if estimate is None else estimate / NS_PER_S,
        critical=_critical_table(bursts, chance, on_path),
        run_times_s=seconds.tolist(),
    )
    return Noisy(float(baselines.mean()), float(times.mean()), before, after, distribution)


def _criticality(bursts: Bursts, timeline: Timeline) -> tuple[Array, Array]:
    """By site: whether slowing it lengthens the run at once, and its work on a critical path."""
    work = timeline.work_end - timeline.work_start
    critical = timeline.slack <= _ROUNDING * timeline.run_time
    visited = np.bincount(bursts.graph.ops.site + 1, critical, len(bursts.graph.sites) + 1)[1:]
    on_path = np.isin(timeline.work_task, critical_chain(timeline))
    return _by_site(bursts, work * critical) + visited > 0, _by_site(bursts, work * on_path)


def _by_site(bursts: Bursts, time: Array) -> Array:
    return np.asarray(np.sum([bursts.by_site(time, kind) for kind in SITE_KINDS], axis=0))


def _critical_table(bursts: Bursts, chance: Array, on_path: Array) -> pd.DataFrame:
    sites = bursts.graph.sites
    table = pd.DataFrame(
        {name: [getattr(site, name) for site in sites] for name in ("id", "name", "kind")}
        | {"chance": chance, "critical_s": on_path / NS_PER_S}
    )[(bursts.site_time > 0) | (bursts.site_visits > 0)]
    order = ["critical_s", "chance"]
    return table.sort_values(order, ascending=False, kind="stable", ignore_index=True)

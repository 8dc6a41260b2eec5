"""What noise does to a run: the spread of its time, and each site's chance of being critical."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.diagnosis.chains import critical_chain
from simspt.analysis.effects import mean_interval
from simspt.analysis.extremes import extreme_value_estimate
from simspt.analysis.pooling import mean, mean_table
from simspt.arrays import Array
from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.noise import Sampler
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change
from simspt.engine.timeline import Timeline
from simspt.errors import Caveat, Topic
from simspt.graph.sites import SITE_KINDS
from simspt.units import NS_PER_S

_PERCENTILES = (0, 2.5, 25, 50, 75, 97.5, 100)
_ROUNDING = 1e-12  # Of the run time. Paths that differ by less are tied.
_MOST_CRITICAL = ["critical_s", "chance"]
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


class NoisyRuns(NamedTuple):
    """The samples of one recording, in nanoseconds."""

    sampler: Sampler
    noiseless: float
    extreme_value: float | None
    baselines: Array  # By sample.
    times: Array
    before: Array  # By rank, as means over the samples.
    after: Array
    critical: pd.DataFrame


def under_noise(replay: Replay, change: Change) -> NoisyRuns:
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
    critical = _critical_table(bursts, chance, on_path)
    return NoisyRuns(sampler, noiseless, estimate, baselines, times, before, after, critical)


def sample_caveats(runs: NoisyRuns) -> list[Caveat]:
    text = f"With under {_FEW_SAMPLES} samples, the interval is too narrow."
    return [Caveat(Topic.NOISE, text)] * (len(runs.times) < _FEW_SAMPLES)


def distribution_of(recordings: Sequence[NoisyRuns]) -> Distribution:
    """Over the samples of all recordings together."""
    sampler = recordings[0].sampler
    seconds = np.concatenate([each.times for each in recordings]) / NS_PER_S
    # The recordings share a seed, so only the samples' numbers are independent trials.
    effects = mean(each.times - each.baselines for each in recordings) / NS_PER_S
    estimates = [each.extreme_value for each in recordings]
    return Distribution(
        noise=sampler.text,
        samples=len(seconds),
        seed=sampler.seed,
        noiseless_s=mean(each.noiseless for each in recordings) / NS_PER_S,
        mean_s=float(seconds.mean()),
        deviation_s=float(seconds.std(ddof=1)) if len(seconds) > 1 else None,
        percentiles_s={f"{p:g}": float(np.percentile(seconds, p)) for p in _PERCENTILES},
        effect_interval_s=tuple(mean_interval(effects).tolist()) if len(effects) > 1 else None,
        extreme_value_s=None if None in estimates else mean(estimates) / NS_PER_S,
        critical=mean_table([each.critical for each in recordings], ["id"], _MOST_CRITICAL),
        run_times_s=seconds.tolist(),
    )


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
    return table.sort_values(_MOST_CRITICAL, ascending=False, kind="stable", ignore_index=True)

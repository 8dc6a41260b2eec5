"""The tables of a screening, in seconds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from simspt.analysis.designs import mean_interval
from simspt.analysis.pooling import mean
from simspt.analysis.screen.measurement import Interaction, Measurement
from simspt.analysis.screen.plan import PlanStep
from simspt.support.arrays import Array
from simspt.support.units import NS_PER_S

_FIGURES = ("effect", "gain", "ceiling")
_MEANINGS = {
    "parallel": "they run in parallel and mask each other, so both must be fixed",
    "series": "they lie on one path and use up the same slack",
    "overlap": "they hold some of the same computation",
    "weaken": "each weakens the other's effect",
    "strengthen": "each strengthens the other's effect",
}


def factor_table(measured: Measurement) -> pd.DataFrame:
    """By falling gain, with intervals if there are several recordings."""
    factors, recordings = list(measured.effects), measured.experiment.work
    computation = mean(each.work.sum() + each.delay.sum() for each in recordings)
    rows = [(measured.effects[f][0], *measured.gains[f][:2]) for f in factors]
    figures = np.array(rows, float).reshape(len(factors), len(_FIGURES)) / NS_PER_S
    times = np.array([factor.time for factor in factors], float)
    table = pd.DataFrame(
        {
            "id": [factor.id for factor in factors],
            "name": [factor.name for factor in factors],
            "kind": [factor.kind for factor in factors],
            "time_s": times / NS_PER_S,
            "time_share": times / (computation or np.nan),
            **{f"{figure}_s": figures[:, i] for i, figure in enumerate(_FIGURES)},
            "ceiling_speedup": [measured.gains[factor].ceiling_speedup for factor in factors],
        }
    )
    if len(recordings) > 1:
        intervals = _intervals(measured)
        for i, figure in enumerate(_FIGURES):
            table[f"{figure}_interval_s"] = intervals[:, i].tolist()
    order = ["gain_s", "ceiling_s", "effect_s", "time_s"]
    return table.sort_values(order, ascending=False, kind="stable", ignore_index=True)


def _intervals(measured: Measurement) -> Array:
    """By factor and figure. Student's limits are cut off where the figure cannot go."""
    intervals = mean_interval(measured.by_recording() / NS_PER_S)
    effect, gain, ceiling = intervals.swapaxes(0, 1)
    ceiling[:] = ceiling.clip(min=0)
    if measured.experiment.is_convex(measured.effects):  # More work then never shortens the run.
        gain[:] = gain.clip(min=0)
        effect[:] = effect.clip(max=0) if measured.treatment.slowdown < 0 else effect.clip(min=0)
    return intervals


def dropped_table(measured: Measurement) -> pd.DataFrame:
    sifted = measured.prescreen
    dropped = [(factor, "slack", 0.0) for factor in sifted.off_path]
    dropped += [(factor, "tiny", bound) for factor, bound in sifted.tiny.items()]
    rows = [(f.id, f.name, f.time / NS_PER_S, why, bound / NS_PER_S) for f, why, bound in dropped]
    return pd.DataFrame(rows, columns=["id", "name", "time_s", "reason", "bound_s"])


def interaction_table(pairs: Sequence[Interaction]) -> pd.DataFrame:
    rows = [
        (a.id, b.id, effect / NS_PER_S, a.name, b.name, gain / NS_PER_S, kind, _MEANINGS[kind])
        for a, b, effect, gain, kind in pairs
    ]
    columns = ["a", "b", "effect_s", "a_name", "b_name", "joint_gain_s", "kind", "meaning"]
    return pd.DataFrame(rows, columns=columns)


def plan_table(steps: Sequence[PlanStep]) -> pd.DataFrame:
    """A row for each factor of each step."""
    rows = [
        (
            number,
            factor.id,
            factor.name,
            step.speedups[factor],
            step.gain / NS_PER_S,
            step.takes_over.name if step.takes_over else None,
        )
        for number, step in enumerate(steps, start=1)
        for factor in step.factors
    ]
    columns = ["step", "id", "name", "speedup", "cumulative_gain_s", "takes_over"]
    return pd.DataFrame(rows, columns=columns)


def idle_tables(measured: Measurement) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The idle time at each synchronisation, and each factor's effect on it."""
    experiment = measured.experiment
    graph = experiment.ensemble.typical.graph
    sites = [graph.sites[site] for site in experiment.response.synchronisations]
    idle = experiment.tidy(experiment.baselines[1:]) / NS_PER_S
    longest_first = np.argsort(-idle, kind="stable").tolist()
    effects = [
        (factor.id, factor.name, sites[i].id, sites[i].name, by_column[1 + i] / NS_PER_S)
        for factor, by_column in measured.effects.items()
        for i in longest_first
    ]
    return (
        pd.DataFrame(
            [(sites[i].id, sites[i].name, idle[i]) for i in longest_first],
            columns=["id", "name", "idle_s"],
        ),
        pd.DataFrame(effects, columns=["id", "name", "at", "at_name", "effect_s"]),
    )

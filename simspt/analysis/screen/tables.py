"""The tables of a screening, in seconds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from simspt.analysis.designs import mean_interval
from simspt.analysis.pooling import mean
from simspt.analysis.screen.interactions import Interaction
from simspt.analysis.screen.measurement import Measurement
from simspt.analysis.screen.plan import Step
from simspt.support.units import NS_PER_S

_FIGURES = ("effect", "gain", "ceiling")


def factor_table(measured: Measurement) -> pd.DataFrame:
    """By falling gain, with intervals if there are several recordings."""
    factors, replays = list(measured.effects), measured.experiment.ensemble.replays
    rows = [(measured.effects[f][0], *measured.gains[f][:2]) for f in factors]
    figures = np.array(rows, float).reshape(len(factors), len(_FIGURES)) / NS_PER_S
    times = np.array([factor.time for factor in factors], float)
    table = pd.DataFrame(
        {
            "id": [factor.id for factor in factors],
            "name": [factor.name for factor in factors],
            "kind": [factor.kind for factor in factors],
            "time_s": times / NS_PER_S,
            "time_share": times / (mean(r.graph.ops.work.sum() for r in replays) or np.nan),
            **{f"{figure}_s": figures[:, i] for i, figure in enumerate(_FIGURES)},
            "ceiling_speedup": [measured.gains[factor].ceiling_speedup for factor in factors],
        }
    )
    if len(replays) > 1:
        intervals = mean_interval(measured.by_recording() / NS_PER_S)
        for i, figure in enumerate(_FIGURES):
            table[f"{figure}_interval_s"] = intervals[:, i].tolist()
    order = ["gain_s", "ceiling_s", "effect_s", "time_s"]
    return table.sort_values(order, ascending=False, kind="stable", ignore_index=True)


def dropped_table(measured: Measurement) -> pd.DataFrame:
    sifted = measured.prescreen
    dropped = [(factor, "slack", 0.0) for factor in sifted.off_path]
    dropped += [(factor, "tiny", bound) for factor, bound in sifted.tiny.items()]
    rows = [(f.id, f.name, f.time / NS_PER_S, why, bound / NS_PER_S) for f, why, bound in dropped]
    return pd.DataFrame(rows, columns=["id", "name", "time_s", "reason", "bound_s"])


def interaction_table(pairs: Sequence[Interaction]) -> pd.DataFrame:
    rows = [
        (
            p.a.id,
            p.b.id,
            p.effect / NS_PER_S,
            p.a.name,
            p.b.name,
            p.joint_gain / NS_PER_S,
            p.kind,
            p.meaning,
        )
        for p in pairs
    ]
    columns = ["a", "b", "effect_s", "a_name", "b_name", "joint_gain_s", "kind", "meaning"]
    return pd.DataFrame(rows, columns=columns)


def plan_table(steps: Sequence[Step]) -> pd.DataFrame:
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

"""Two small experiments of the report: sites against synchronisations, and other machines."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.machines import machines
from simspt.analysis.screen.experiment import Experiment, parse_response
from simspt.analysis.screen.factors import Factor, Treatment
from simspt.analysis.screen.measurement import measure
from simspt.analysis.screen.tables import idle_tables
from simspt.engine.scenario import Scenario
from simspt.support import progress
from simspt.support.units import NS_PER_S
from simspt.views.advice import advised
from simspt.views.page.sliders import LARGE_RUN, uses_network

TREATMENT = Treatment(slowdown=0.1)
_SYNCHRONISATIONS = 8
_FOR_A_LARGE_RUN = ("ideal", "infiniband-400g", "ethernet-10g")


class Machines(NamedTuple):
    table: pd.DataFrame  # That of `machines`, with `predicted_s`; the fastest first.
    caveats: list[str]


def against_synchronisations(ensemble: Ensemble, leaders: Sequence[Factor]) -> pd.DataFrame | None:
    """A row for each of the longest waits: `name`, `idle_s`, and each leader's effect by its id."""
    if not (leaders and ensemble.typical.graph.ordered):
        return None
    response = parse_response(ensemble.bursts, "all")
    if not response.synchronisations:
        return None
    experiment = Experiment(ensemble, response)
    waits, effects = idle_tables(measure(experiment, leaders, TREATMENT, sift=False))
    longest = waits[waits["idle_s"] > 0].head(_SYNCHRONISATIONS)
    by_wait = effects.pivot(index="at", columns="id", values="effect_s")
    return longest.join(by_wait, on="id") if len(longest) else None


def on_other_machines(ensemble: Ensemble) -> Machines | None:
    """The presets, each with the what-if's changes to the code."""
    if not any(uses_network(replay.graph) for replay in ensemble.replays):
        return None
    table, known = machines().machines, ensemble.warnings
    if len(ensemble.typical.graph.ops) > LARGE_RUN:
        table = table[table["name"].isin(_FOR_A_LARGE_RUN)]
    with progress.stage("Trying other machines"):
        presets = [Scenario(machine=name) for name in table["name"]]
        times = ensemble.on_machines([presets] * len(ensemble))
    table = table.assign(predicted_s=times / NS_PER_S).sort_values("predicted_s", kind="stable")
    return Machines(table, [advised(caveat) for caveat in ensemble.warnings if caveat not in known])

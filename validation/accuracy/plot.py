"""The plot of predicted against measured effects."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from simspt.lab.verify.verdicts import TOLERANCE

_STYLES = {
    "delay": ("Injected delay", "o", "#0072b2"),
    "slowdown": ("Injected slowdown", "s", "#d55e00"),
    "speedup": ("Real speedup", "^", "#009e73"),
}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.add_subplot(aspect="equal")
    for kind, (label, marker, colour) in _STYLES.items():
        if chosen := [_percentages(row) for row in rows if row["kind"] == kind]:
            predicted, measured, _, high = np.array(chosen).T
            style = {"fmt": marker, "color": colour, "markersize": 4, "elinewidth": 0.7}
            axes.errorbar(measured, predicted, xerr=high - measured, label=label, **style)
    ends = np.array(
        [min(*axes.get_xlim(), *axes.get_ylim()), 0, max(*axes.get_xlim(), *axes.get_ylim())]
    )
    band = (ends * (1 - TOLERANCE), ends * (1 + TOLERANCE))
    axes.fill_between(ends, *band, color="0.9", zorder=0, label=f"Within {TOLERANCE:.0%}")
    axes.plot(ends, ends, color="0.5", linewidth=0.7, zorder=1)
    axes.set(xlim=ends[::2], ylim=ends[::2], ylabel="Predicted effect (% of run time)")
    axes.set_xlabel("Measured effect, with its 95% interval (% of run time)")
    axes.legend(loc="upper left", frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "simspt"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _percentages(row: dict[str, Any]) -> np.ndarray:
    effects = (row["predicted_effect_s"], row["measured_effect_s"], *row["interval_s"])
    return 100 * np.array(effects) / row["baseline_s"]

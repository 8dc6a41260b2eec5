"""A screening in words: where to work, what was dropped, and how to check it for real."""

import shlex
from collections.abc import Sequence

import pandas as pd

from simspt.analysis.tuning.experiment import Experiment
from simspt.analysis.tuning.gains import PROBE
from simspt.analysis.tuning.plan import Step
from simspt.analysis.tuning.prescreening import NEGLIGIBLE, Prescreen
from simspt.graph.graph import Graph
from simspt.text import counted, percent, shorten
from simspt.units import format_seconds, format_time

_NAME_WIDTH = 60
_MOST_OF_THE_GAIN = 0.8


def conclusion(
    experiment: Experiment, contenders: pd.DataFrame, steps: Sequence[Step], baseline_s: float
) -> str:
    """Where to work and what that would save. `contenders` are rows of the factor table."""
    response = experiment.response.name
    if steps and len(steps[0].factors) > 1:
        return _work_on_several(experiment, steps[0])
    if not (contenders.ceiling_s > 0).any():
        return (
            f"No speedup of one of these factors alone cuts the {response}. "
            "Try another --by, or --factor latency --factor bandwidth."
        )
    best = (
        contenders.iloc[0] if contenders.gain_s.iloc[0] > 0 else _largest(contenders, "ceiling_s")
    )
    text = (
        f"Work on {_short(best['name'])}: {PROBE:.0%} off its time saves "
        f"{format_seconds(best.gain_s)} ({percent(best.gain_s, baseline_s)} of the {response}), "
        f"and no speedup of it saves more than {format_seconds(best.ceiling_s)} "
        f"({percent(best.ceiling_s, baseline_s)})."
    )
    return _misleading_profile(contenders, best) + text


def _work_on_several(experiment: Experiment, step: Step) -> str:
    return (
        f"Work on {listed([factor.name for factor in step.factors])} together, as each masks the "
        f"other{'s' * (len(step.factors) > 2)}: {step.speedups[step.factors[0]]:.0%} off their "
        f"time saves {format_time(step.gain)} "
        f"({percent(step.gain, experiment.baseline)} of the {experiment.response.name})."
    )


def _misleading_profile(contenders: pd.DataFrame, best: pd.Series) -> str:
    if not (contenders.time_s > best.time_s).any():
        return ""
    largest = _largest(contenders, "time_s")
    if largest.gain_s > best.gain_s / 2:
        return ""
    saving = f"at most {format_seconds(largest.ceiling_s)}" if largest.ceiling_s else "nothing"
    return f"{_short(largest['name'])} takes the most time, but speeding it up saves {saving}. "


def _largest(table: pd.DataFrame, column: str) -> pd.Series:
    return table.loc[table[column].idxmax()]


def listed(names: Sequence[str]) -> str:
    *others, last = map(_short, names)
    return f"{', '.join(others)} and {last}" if others else last


def _short(name: str) -> str:
    return shorten(name, _NAME_WIDTH)


def prescreen_note(sifted: Prescreen) -> str | None:
    reasons = {
        "with too much slack to reach the critical path in any scenario": len(sifted.off_path),
        f"too small to move the run time by {NEGLIGIBLE:.2%}": len(sifted.tiny),
    }
    if not (dropped := sum(reasons.values())):
        return None
    why = " and ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
    total = counted(dropped + len(sifted.kept), "site")
    return f"Pre-screening dropped {dropped:,} of {total}: {why}."


def verify_command(graph: Graph, path: str, steps: Sequence[Step], window: str) -> str | None:
    """One joint check of the steps that bring most of the gain, if the run can be launched again.

    One large change stands out from noise in fewer real runs than several small ones.
    """
    launch = graph.notes.provenance.get("command")
    if not steps or not isinstance(launch, list | tuple):
        return None
    enough = next(step for step in steps if step.gain >= _MOST_OF_THE_GAIN * steps[-1].gain)
    if any(factor.parameter for factor in enough.speedups):
        return None
    words = ["simspt", "verify", f"./{path}" if path.startswith("-") else path]
    for factor, share in enough.speedups.items():
        words += ["--speedup", f"{factor.id}={share * 100:g}%"]
    words += ["--together"] * (len(enough.speedups) > 1) + ["--window", window] * (window != "mpi")
    return shlex.join([*words, "--", *map(str, launch)])

"""A screening in words: where to work, what was dropped, and how to check it for real."""

import shlex
from collections.abc import Sequence

import pandas as pd

from simspt.analysis.screen.experiment import Experiment
from simspt.analysis.screen.gains import PROBE
from simspt.analysis.screen.plan import WORTHWHILE, Step
from simspt.analysis.screen.prescreening import NEGLIGIBLE, Prescreen
from simspt.graph.graph import Graph
from simspt.support.text import counted, listed, percent, shorten
from simspt.support.units import NS_PER_S, format_seconds, format_time

_NAME_WIDTH = 60
_MOST_OF_THE_GAIN = 0.8
_SUBJECTS = {
    "call": "the computation before {}",
    "lock": "the code that holds {}",
    "parameter": "the machine's {}",
}
_LOOK_FURTHER = "Try screen with another --by, or --factor latency --factor bandwidth."


def conclusion(experiment: Experiment, contenders: pd.DataFrame, steps: Sequence[Step]) -> str:
    """Where to work and what that would save. `contenders` are rows of the factor table."""

    def saving(ns: float) -> str:
        share = percent(ns, experiment.baseline)
        return f"{format_time(ns)} ({share} of the {experiment.response.name})"

    if steps and len(group := steps[0].factors) > 1:
        together = experiment.gains([dict.fromkeys(group, PROBE)])[0]
        names = listed([_short(factor.name) for factor in group])
        return (
            f"Work on {names} together, as they mask each other: "
            f"{PROBE:.0%} off their time saves {saving(together)}."
        )
    if not (contenders.ceiling_s > 0).any():
        return (
            f"No speedup of one factor alone cuts the {experiment.response.name}. {_LOOK_FURTHER}"
        )
    best = contenders.iloc[0] if contenders.gain_s.max() > 0 else _largest(contenders, "ceiling_s")
    ceiling = best.ceiling_s * NS_PER_S
    if contenders.ceiling_s.max() * NS_PER_S < WORTHWHILE * experiment.baseline:
        return (
            f"No factor matters much alone. The best is {_subject(best)}, which can save at most "
            f"{saving(ceiling)}. {_LOOK_FURTHER}"
        )
    return (
        f"{_misleading_profile(contenders, best)}Work on {_subject(best)}: {PROBE:.0%} off its "
        f"time saves {saving(best.gain_s * NS_PER_S)}, and no speedup of it saves more than "
        f"{format_time(ceiling)} ({percent(ceiling, experiment.baseline)})."
    )


def _misleading_profile(contenders: pd.DataFrame, best: pd.Series) -> str:
    if not (contenders.time_s > best.time_s).any():
        return ""
    largest = _largest(contenders, "time_s")
    if largest.gain_s > best.gain_s / 2:
        return ""
    saving = f"at most {format_seconds(largest.ceiling_s)}" if largest.ceiling_s else "nothing"
    return f"The most time goes to {_subject(largest)}, but speeding that up saves {saving}. "


def _subject(factor: pd.Series) -> str:
    return _SUBJECTS.get(factor.kind, "{}").format(_short(factor["name"]))


def _largest(table: pd.DataFrame, column: str) -> pd.Series:
    return table.loc[table[column].idxmax()]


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

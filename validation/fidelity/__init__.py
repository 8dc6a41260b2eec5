"""Whether recordings of real programs are faithful: LAMMPS, hpcc, and ranks that share a core."""

import os
import shutil
from pathlib import Path
from statistics import median

import simspt
from validation.common.building import MELT, executable, number, printed, recorded
from validation.common.study import Figures, Row, Setup

PAGE = "accuracy.md"
_HPCC_INPUT = "/usr/share/doc/hpcc/examples/_hpccinf.txt"


def measure(setup: Setup) -> Figures:
    setup.need("mpicc", "mpirun", "lmp", "hpcc")
    return {"lammps": _lammps(), "cpu_clock": _cpu_clock(1 if setup.quick else 5), "hpcc": _hpcc()}


def _lammps() -> Figures:
    own = number(recorded(MELT), r"^Pair .*\|(.*)$") / 100
    screening = simspt.screen("run.sspt")
    first = screening.factors.iloc[0]
    share = first["time_s"] / 2 / screening.baseline_s
    return {"first": first["name"].removeprefix("LAMMPS_NS::"), "share": share, "pair_timer": own}


def _cpu_clock(rounds: int) -> float:
    """The error of two cores' run time, as predicted from two ranks on one core."""
    program = executable(Path(__file__).with_name("fixed_work.c"))
    launcher, one_core = (
        ["mpirun", "-np", "2"],
        ["taskset", "-c", str(min(os.sched_getaffinity(0)))],
    )
    errors = []
    for _ in range(rounds):
        recorded([*launcher, *one_core, *program], clock="cpu")
        real = float(printed([*launcher, *program]))
        errors.append(simspt.predict("run.sspt").baseline_s / real - 1)
    return median(errors)


def _hpcc() -> Figures:
    shutil.copy(_HPCC_INPUT, "hpccinf.txt")
    summary = simspt.record(["mpirun", "--oversubscribe", "-np", "4", "hpcc"], "hpcc.sspt")
    return {"messages": summary.messages, "unmatched": summary.unmatched}


def rows(figures: Figures) -> list[Row]:
    lammps, error, hpcc = figures["lammps"], figures["cpu_clock"], figures["hpcc"]
    return [
        Row(
            f"Share of `{lammps['first']}` in LAMMPS",
            f"{lammps['share']:.1%}; {lammps['pair_timer']:.1%} by its own timer",
        ),
        Row(
            "Two cores, predicted from one with `--clock cpu`",
            f"{error:+.1%}",
            "10%",
            abs(error) <= 0.1,
        ),
        Row("Unmatched messages in hpcc", f"{hpcc['unmatched']} of {hpcc['messages']:,}"),
    ]

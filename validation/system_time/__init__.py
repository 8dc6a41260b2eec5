"""The gain of `[page faults]`, against the real one from two malloc settings."""

import os
import statistics
from pathlib import Path

import simspt
from simspt.graph.sites import PAGE_FAULTS
from validation.common.building import number, recorded
from validation.common.measuring import run
from validation.common.study import Figures, Row, Setup, at_most, progress

PAGE = "accuracy.md"
KEEPS_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}
CASES = {
    "heap": "A heap that grows and shrinks",
    "mapped": "Blocks of 40 MB",
    "short": "Faults in stretches of 0.1 ms",
    "mixed": "Faults beside `pread`",
    "threads": "A thread's own arena",
    "ranks": "Two ranks, one with most faults",
}
_MODES = {"perf": {}, "ticks": {"SIMSPT_NO_PERF": "1"}}
_TARGET = 0.25


def command(case: str, steps: int) -> list[str]:
    binary, with_mpi = (
        Path("paging-mpi" if case == "ranks" else "paging").absolute(),
        case == "ranks",
    )
    if not binary.exists():
        compiler = ["mpicc", "-DWITH_MPI"] if with_mpi else ["cc"]
        run(
            [*compiler, "-O2", "-g", "-pthread", Path(__file__).with_name("paging.c"), "-o", binary]
        )
    return [*["mpirun", "-np", "2"] * with_mpi, str(binary), case, str(steps)]


def measure(setup: Setup) -> Figures:
    setup.need("cc", "mpicc", "mpirun")
    steps, rounds = (48, 1) if setup.quick else (240, 5)
    return {"cases": [measured(case, steps, rounds) for case in CASES]}


def measured(case: str, steps: int, rounds: int) -> Figures:
    """As shares of the run, and in turns, since the host's speed drifts."""
    progress(case)
    words, found = command(case, steps), {name: [] for name in ("real", *_MODES)}
    for _ in range(rounds):
        before, after = (
            number(run(words, env=os.environ | settings).answer[0], r"elapsed (\S+)")
            for settings in ({}, KEEPS_MEMORY)
        )
        found["real"].append(1 - after / before)
        for mode, env in _MODES.items():
            recorded(words, env=env)
            result = simspt.predict("run.sspt", speedup={PAGE_FAULTS: "100%"})
            found[mode].append(1 - result.predicted_s / result.baseline_s)
    return {"case": case, **{name: statistics.median(each) for name, each in found.items()}}


def _worst(figures: Figures, mode: str) -> float:
    return max(abs(case[mode] / case["real"] - 1) for case in figures["cases"])


def rows(figures: Figures) -> list[Row]:
    gains = "{real:.0%} real, {perf:.0%} predicted, {ticks:.0%} without perf"
    return [
        *(Row(CASES[case["case"]], gains.format(**case)) for case in figures["cases"]),
        at_most("Worst error of the gain", _worst(figures, "perf"), _TARGET),
        at_most("The same without perf", _worst(figures, "ticks"), _TARGET),
    ]


def is_plausible(figures: Figures) -> bool:
    return _worst(figures, "perf") < 1

"""Predicted against real gains in MPI programs that a seeded generator writes."""

from dataclasses import replace
from itertools import count
from pathlib import Path

from validation.common.study import Figures, Row, Setup
from validation.generated.cases import FUNCTIONS, Case
from validation.generated.figures import draw_gains, figures_of, is_plausible, judged
from validation.generated.programs import MPIS, Burst, generate

__all__ = ["draw", "generate", "is_plausible", "measure", "rows"]

PAGE = "accuracy.md"
LABELS = {"openmpi": "Open MPI", "mpich": "MPICH"}
SEEDS = range(8001, 8201)
# The options of each quick case. In all of them, each rank waits for the other in every step.
_QUICK = (
    ("openmpi", "probing", "exchange", "Probe-Mprobe"),
    ("mpich", "polling", "exchange", "filler"),
    ("openmpi", "started", "persistent", "Allreduce"),
    ("mpich", "one-sided", "fence"),
    ("openmpi", "flag", "exchange"),
    ("mpich", "collective", "Alltoall", "two-groups"),
)


def measure(setup: Setup) -> Figures:
    setup.need(*(f"{tool}.{mpi}" for mpi in MPIS for tool in ("mpicc", "mpirun")))
    if setup.quick and not setup.seeds:
        cases = (_lopsided(*options) for options in _QUICK)
    else:
        cases = (generate(seed) for seed in setup.seeds or SEEDS)
    return figures_of(cases, setup.keep or Path.cwd())


def _lopsided(mpi: str, *options: str) -> Case:
    """The first program with these options, where one rank has nearly all the work.

    Most of the run is then saved, but none of it if the other rank's wait is taken for work.
    """
    case = next(
        case
        for case in map(generate, count())
        if case.toolchain == mpi and set(options) <= set(case.parts[0].choices.values())
    )
    burst = Burst("by-rank", FUNCTIONS[:3], us=8000, ratio=0.05, side=0, period=2)
    part = replace(case.parts[0], bursts=dict.fromkeys(case.parts[0].bursts, burst), size=64)
    return replace(case, parts=(part,), function=FUNCTIONS[0], speedup=0.8, run_us=200_000)


def rows(figures: Figures) -> list[Row]:
    return judged(figures, widest=0.03)


def draw(figures: Figures, canvas) -> None:
    """Predicted against real gains in generated programs"""
    draw_gains(figures, canvas, LABELS)

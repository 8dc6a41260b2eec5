"""Predicted against real gains in generated programs of threads, processes and workers."""

from dataclasses import replace
from itertools import count
from pathlib import Path

from validation import generated
from validation.common.study import Figures, Row, Setup
from validation.generated.cases import Case
from validation.generated.figures import draw_gains, figures_of, is_plausible, judged
from validation.generated.programs import MPIS
from validation.threads.programs import GRAMMAR, generate

__all__ = ["draw", "generate", "is_plausible", "measure", "rows"]

PAGE = "accuracy.md"
SEEDS = range(5001, 5201)
# The options of each quick case, in all of which work can move.
_QUICK = (
    ("gcc", "loop", "dynamic"),
    ("clang", "loop", "dynamic"),
    ("gcc", "tasks", "flat"),
    ("clang", "pool", "mutex"),
    ("gcc", "queue", "condition"),
    ("gcc", "jobs"),
    ("openmpi", "pull"),
)


def measure(setup: Setup) -> Figures:
    setup.need("gcc", "clang", *(f"{tool}.{mpi}" for mpi in MPIS for tool in ("mpicc", "mpirun")))
    if setup.quick and not setup.seeds:
        cases = (_one_long_item(*options) for options in _QUICK)
    else:
        cases = (generate(seed) for seed in setup.seeds or SEEDS)
    return figures_of(cases, setup.keep or Path.cwd())


def _one_long_item(toolchain: str, *options: str) -> Case:
    """The first program with these options, made plain, where the first item is half the work.

    A third of the run is then saved, but none of it if the other items stay where they ran.
    """
    case = next(
        case
        for case in map(generate, count())
        if case.toolchain == toolchain and set(options) <= set(case.parts[0].choices.values())
    )
    part = case.parts[0]
    plain = {choice: next(iter(GRAMMAR[choice])) for choice in part.SIMPLIFIABLE}
    long_first = {"pattern": "long-first", "items": 41, "few": 1, "us": 5000, "share": 0.5}
    part = replace(part, choices={**part.choices, **plain}, **long_first)
    return replace(case, parts=(part,), function=part.functions[0], speedup=0.8, run_us=0)


def rows(figures: Figures) -> list[Row]:
    return judged(figures, widest=0.05)


def draw(figures: Figures, canvas) -> None:
    """Predicted against real gains in generated programs of threads, processes and workers"""
    draw_gains(figures, canvas, {"gcc": "GCC", "clang": "Clang", **generated.LABELS})

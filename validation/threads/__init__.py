"""Predicted against real gains in generated programs of threads, processes and workers."""

from pathlib import Path

from validation import generated
from validation.common.study import Figures, Row, Setup
from validation.generated.cases import Case
from validation.generated.figures import draw_gains, figures_of, is_plausible, judged
from validation.generated.programs import MPIS
from validation.threads.programs import case_of, generate, plain_part

__all__ = ["draw", "generate", "is_plausible", "measure", "rows"]

PAGE = "accuracy.md"
SEEDS = range(9001, 9201)
# The toolchain and choices of each quick case, in all of which work can move.
_QUICK = (
    ("gcc", {"idiom": "loop", "schedule": "dynamic"}),
    ("clang", {"idiom": "loop", "schedule": "dynamic"}),
    ("gcc", {"idiom": "tasks", "spawning": "flat"}),
    ("clang", {"idiom": "pool", "taking": "mutex"}),
    ("gcc", {"idiom": "queue", "feeding": "condition"}),
    ("gcc", {"idiom": "jobs"}),
    ("openmpi", {"idiom": "pull"}),
)


def measure(setup: Setup) -> Figures:
    setup.need("gcc", "clang", *(f"{tool}.{mpi}" for mpi in MPIS for tool in ("mpicc", "mpirun")))
    if setup.quick and not setup.seeds:
        cases = (_one_long_item(number, *each) for number, each in enumerate(_QUICK))
    else:
        cases = (generate(seed) for seed in setup.seeds or SEEDS)
    return figures_of(cases, setup.keep or Path.cwd())


def _one_long_item(number: int, toolchain: str, choices: dict[str, str]) -> Case:
    """The first item is half the work, and most of it goes.

    That saves 40% of the run, but nothing if the other items stay where they ran.
    """
    part = plain_part(choices, pattern="long-first", items=41, us=5000, share=0.5)
    return case_of(number, toolchain, (part,), False, part.functions[0], 0.8, 0)


def rows(figures: Figures) -> list[Row]:
    return judged(figures, widest=0.05)


def draw(figures: Figures, canvas) -> None:
    """Predicted against real gains in generated programs of threads, processes and workers"""
    draw_gains(figures, canvas, {"gcc": "GCC", "clang": "Clang", **generated.LABELS})

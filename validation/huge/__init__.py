"""`predict` on a hundred million operations, with 8 GB of scratch space and 10 GB of memory."""

from pathlib import Path

from validation.common.measuring import timed_simspt
from validation.common.schedules import Schedule, write_goal
from validation.common.study import Figures, Row, Setup

PAGE = "speed.md"


def measure(setup: Setup) -> Figures:
    schedule = Schedule("stencil", 64, 10**5 if setup.quick else 10**8)
    goal = write_goal(schedule, Path("huge.goal"))
    size = {"operations": schedule.operations, "file_gb": goal.stat().st_size / 1e9}
    return size | timed_simspt("predict", goal).cost


def rows(figures: Figures) -> list[Row]:
    peak = figures["peak_mb"] / 1e3
    work = f"{figures['operations'] / 1e6:.3g} million operations, {figures['file_gb']:.1f} GB"
    return [
        Row(
            f"`predict`, {work} of GOAL",
            f"{figures['seconds']:.0f} s, {peak:.1f} GB",
            "16 GB",
            peak < 16,
        )
    ]

"""A hundred million operations. It needs 7 GB of scratch space."""

from validation.speed.findings import Findings, Setup, Target
from validation.speed.measuring import simspt
from validation.speed.schedules import Schedule, write_goal


def study(setup: Setup) -> Findings:
    schedule = Schedule("stencil", 64, 10**5 if setup.quick else 10**8)
    goal = write_goal(schedule, setup.folder / "huge.goal")
    timing = simspt("predict", goal)
    text = (
        f"`predict` takes {timing.seconds:.0f} s on the stencil of 64 ranks and "
        f"{schedule.operations:,} operations, which is {goal.stat().st_size / 1e9:.1f} GB of GOAL."
    )
    peak = timing.peak_bytes / 1e9
    target = Target(
        "Peak memory of `predict`, 1e8 operations", "16 GB", f"{peak:.1f} GB", peak < 16
    )
    return Findings(text, [target])

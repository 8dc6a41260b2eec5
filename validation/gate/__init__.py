"""`compare --fail-above` on real recordings: of a binary and itself, and of 10% more work."""

import subprocess
from itertools import pairwise

import simspt
from validation.common.study import Figures, Row, Setup, progress
from validation.system_time import command

PAGE = "accuracy.md"
REPEATS = 5
# A case of paging.c, its steps, and how many rounds of two plain blocks and a slower one it gets.
PROGRAMS = {"computing": (100, 7), "mixed": (40, 6), "ranks": (60, 2)}


def measure(setup: Setup) -> Figures:
    setup.need("cc", "mpicc", "mpirun")
    return {
        case: measured(case, *((10, 1) if setup.quick else size)) for case, size in PROGRAMS.items()
    }


def measured(case: str, steps: int, rounds: int) -> Figures:
    """The lower end of each interval. Each side is one block, which is the worse way to record."""
    progress(case)

    def block(length: int) -> simspt.Graph:
        simspt.record(command(case, length), "run.sspt", repeat=REPEATS, stdout=subprocess.DEVNULL)
        return simspt.load("run.sspt")

    def least_change(before: simspt.Graph, after: simspt.Graph) -> float:
        return round(simspt.compare(before, after).change_interval[0], 4)

    blocks = [[block(n) for n in (steps, steps, steps * 11 // 10)] for _ in range(rounds)]
    plain = [each for *both, _ in blocks for each in both]
    return {
        "itself": [least_change(*pair) for pair in pairwise(plain)],
        "slower": [least_change(before, after) for _, before, after in blocks],
    }


def rows(figures: Figures) -> list[Row]:
    itself, slower = (
        [low for f in figures.values() for low in f[key]] for key in ("itself", "slower")
    )
    found = []
    for limit in (0, 0.05):
        alarms, caught = (sum(low > limit for low in lows) for lows in (itself, slower))
        gate = f"`--fail-above {limit:.0%}`"
        found += [
            Row(
                f"{gate} fails a binary against itself",
                f"{alarms} of {len(itself)}",
                "1 in 20",
                20 * alarms <= len(itself),
            ),
            Row(
                f"{gate} catches 10% more work",
                f"{caught} of {len(slower)}",
                "9 in 10",
                10 * caught >= 9 * len(slower),
            ),
        ]
    return found

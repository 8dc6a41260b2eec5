"""Real changes to paced loops and to threads that take results as they come."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import simspt
from simspt.capture.building import build_program
from validation.common.building import recorded
from validation.common.study import Row, Setup

PAGE = "accuracy.md"
HERE = Path(__file__).parent
LIMIT, OF_RUN = 0.1, 0.02

# The program, its way, and the share of its work that `changed` then does.
CHANGES = {
    "`clock_nanosleep` on a grid, work halved": ("cases.c", "absolute", 0.5),
    "`timerfd` in `epoll`, work halved": ("cases.c", "epoll", 0.5),
    "`usleep(period - elapsed)` with overruns, work halved": ("cases.c", "overruns", 0.5),
    "A timed wait on a grid, work tripled": ("cases.c", "condition", 3),
    "A fixed sleep after timed work, work halved": ("cases.c", "fixed", 0.5),
    "`time.sleep(due - now)`, work halved": ("cases.py", "grid", 0.5),
    "`asyncio.sleep` beside a task, work halved": ("cases.py", "async_beside", 0.5),
    "`asyncio.Semaphore`, a long job 80% shorter": ("windows.py", "async_threads", 0.2),
    "`wait(FIRST_COMPLETED)` on processes, likewise": (
        "windows.py",
        "first_completed_processes",
        0.2,
    ),
    "A window that waits for its oldest job, likewise": ("windows.py", "oldest_first", 0.2),
    "`as_completed` with work on each result, likewise": ("windows.py", "as_completed", 0.2),
    "`imap_unordered` with work on each result, likewise": ("windows.py", "imap_unordered", 0.2),
}


def measure(setup: Setup) -> dict[str, list[float]]:
    """By change: the run time, the real effect and the predicted one, as medians of rounds."""
    rounds = 1 if setup.quick else 9 if setup.full else 5
    changes = list(CHANGES.items())[:: 7 if setup.quick else 1]
    return {
        name: [*map(median, zip(*(_round(*change) for _ in range(rounds)), strict=True))]
        for name, change in changes
    }


def _command(program: str) -> list[str]:
    if program.endswith(".py"):
        return [sys.executable, "-IS", str(HERE / program)]
    return [str(build_program([HERE / program], flags=["-g", "-pthread"]))]


def _time(command: list[str]) -> float:
    """Python's programs say how long they took after their imports."""
    began = time.perf_counter()
    return float(subprocess.check_output(command) or time.perf_counter() - began)


def _round(program: str, way: str, share: float) -> tuple[float, float, float]:
    command = [*_command(program), way]
    before = _time([*command, "1"])
    recorded([*command, "1"])
    after = _time([*command, str(share)])
    found = simspt.predict("run.sspt", speedup={"changed": f"{1 - share:.0%}"})
    return before, after - before, found.effect_s


def rows(figures: dict[str, list[float]]) -> list[Row]:
    return [
        Row(
            name,
            f"{1e3 * predicted:+.0f} ms; really {1e3 * real:+.0f} ms",
            f"{LIMIT:.0%}, or {OF_RUN:.0%} of the run",
            abs(predicted - real) <= max(LIMIT * abs(real), OF_RUN * run),
        )
        for name, (run, real, predicted) in figures.items()
    ]

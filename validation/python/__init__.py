"""Real changes to Python programs with threads, against what one recording predicts."""

import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

import simspt
from validation.common.building import recorded
from validation.common.study import Row, Setup

PAGE = "accuracy.md"
PROGRAM = Path(__file__).with_name("cases.py")
NEWER = "python3.13"  # From 3.13.1, a lock calls nothing unless it has to sleep.
LIMIT = 0.15


class Change(NamedTuple):
    case: str
    kind: str
    workers: int = 2
    share: float = 0.2
    python: str = sys.executable


CHANGES = {
    "`ThreadPoolExecutor`, a long sleep 80% shorter": Change("executor", "sleep"),
    "`ThreadPoolExecutor`, a long hash 80% faster": Change("executor", "hashlib"),
    "`ThreadPoolExecutor`, one thread for two": Change("executor", "sleep", 1, 1),
    "`ThreadPool`, a long sleep 80% shorter": Change("thread_pool", "sleep"),
    "`queue.Queue`, a long sleep 80% shorter": Change("daemons", "sleep"),
    "Two threads of Python code, one 80% faster": Change("two_threads", "python"),
    "Python code 80% faster beside a thread that naps": Change("naps", "python"),
    "Python 3.13, an uncontended lock held 10 times as long": Change("lock", "sleep", 2, 10, NEWER),
}


def measure(setup: Setup) -> dict[str, list[float]]:
    """By change: the real effect and the predicted one, each a median of interleaved rounds."""
    rounds = 1 if setup.quick else 9 if setup.full else 3
    return {
        name: [*map(median, zip(*(_round(change) for _ in range(rounds)), strict=True))]
        for name, change in CHANGES.items()
        if setup.has(change.python)
    }


def _round(change: Change) -> tuple[float, float]:
    command = [change.python, "-I", str(PROGRAM), change.case, change.kind]
    before = float(subprocess.check_output([*command, "2", "1"]))
    recorded([*command, "2", "1"])
    after = float(subprocess.check_output([*command, str(change.workers), str(change.share)]))
    found = simspt.predict(
        "run.sspt", speedup={"changed": f"{1 - change.share:.0%}"}, set={"threads": change.workers}
    )
    return after - before, found.predicted_s - found.baseline_s


def rows(figures: dict[str, list[float]]) -> list[Row]:
    return [
        Row(
            name,
            f"{1e3 * predicted:+.0f} ms; really {1e3 * real:+.0f} ms",
            f"{LIMIT:.0%}",
            abs(predicted / real - 1) <= LIMIT,
        )
        for name, (real, predicted) in figures.items()
    ]

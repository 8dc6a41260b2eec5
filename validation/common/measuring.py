"""Timing whole processes, in turns.

A child inherits its parent's peak memory. So a study that measures memory imports nothing large,
and whatever calls simspt runs in a `worker`.
"""

import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

ROUNDS = 3


class Timing(NamedTuple):
    seconds: float
    peak_bytes: float = 0
    answer: Any = None
    stopped: bool = False  # At the time limit, so `seconds` is a lower bound.

    @property
    def cost(self) -> dict[str, float]:
        return {"seconds": self.seconds, "peak_mb": self.peak_bytes / 1e6}


def run(command: Sequence[object], limit_s: float | None = None, **options: Any) -> Timing:
    """The answer is what the command printed: its output, and its errors."""
    words = list(map(str, command))
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors}
        child = subprocess.Popen(words, process_group=0, **streams, **options)
        timer = threading.Timer(limit_s, _stop, [child.pid])
        timer.start()
        try:
            _, status, usage = os.wait4(child.pid, 0)
        except KeyboardInterrupt:
            _stop(child.pid)
            raise
        finally:
            timer.cancel()
        seconds, child.returncode = time.perf_counter() - began, status
        output.seek(0)
        errors.seek(0)
        printed = output.read(), errors.read()
    stopped = bool(status and limit_s and seconds >= limit_s)
    if status and not stopped:
        raise RuntimeError(f"{' '.join(words)} failed:\n{''.join(printed)[-1000:]}")
    return Timing(seconds, usage.ru_maxrss * 1024, printed, stopped)


def _stop(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def timed_simspt(*arguments: object, **options: Any) -> Timing:
    """The answer is the command's JSON."""
    timing = run([sys.executable, "-m", "simspt", *arguments, "--json"], **options)
    return timing._replace(answer=json.loads(timing.answer[0]))


def worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_a_worker(function: Callable[..., Any], *arguments: object) -> Any:
    with worker() as fresh:
        return fresh.submit(function, *arguments).result()


def in_turns(
    contestants: Mapping[Any, Callable[[], Timing]], budget_s: float, rounds: int = ROUNDS
) -> dict[Any, Timing]:
    """The median of each. A further round begins only if it should end within the budget."""
    taken: dict[Any, list[Timing]] = {name: [] for name in contestants}
    began = time.monotonic()
    for done in range(1, rounds + 1):
        for name, contestant in contestants.items():
            if not any(timing.stopped for timing in taken[name]):
                taken[name].append(contestant())
        if (time.monotonic() - began) * (done + 1) / done > budget_s:
            break
    return {name: median(timings) for name, timings in taken.items()}


def median(timings: Sequence[Timing]) -> Timing:
    return timings[-1]._replace(
        seconds=statistics.median(timing.seconds for timing in timings),
        peak_bytes=max(timing.peak_bytes for timing in timings),
    )

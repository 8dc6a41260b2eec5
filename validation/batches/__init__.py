"""Many scenarios at once: a sweep against LogGOPSim, and what a second thread gains."""

import os
import statistics
import time
from functools import cache, partial
from pathlib import Path

from validation.common import simulators
from validation.common.measuring import ROUNDS, Timing, in_turns, median, timed_simspt, worker
from validation.common.schedules import Schedule, write_goal
from validation.common.study import Figures, MissingError, Row, Setup

PAGE = "speed.md"
POINTS, FIRST_NS, STEP_NS = 2048, 1000, 10
_SAMPLES_A_ROUND = 3
# Without overheads and gaps nothing competes, so the fixed order is exact.
_EXACT = {"o": 0, "g": 0, "G": 0}
_EXACT_TEXT = ",".join(f"{name}={value}" for name, value in _EXACT.items())
_EVENT_LOOPS = 8


def measure(setup: Setup) -> Figures:
    if len(os.sched_getaffinity(0)) < 2:
        raise MissingError("it needs two cores.")
    schedule = Schedule("stencil", 64, 20_000 if setup.quick else 10**6)
    goal = write_goal(schedule, Path("batch.goal"))
    return {"sweep": _sweep(goal, setup), "threads": _threads(goal, setup)}


def _timed_sweep(goal: Path, *options: object) -> Timing:
    vary = f"latency={FIRST_NS}ns..{FIRST_NS + STEP_NS * (POINTS - 1)}ns:{POINTS}"
    return timed_simspt("sweep", goal, "--loggops", _EXACT_TEXT, "--vary", vary, *options)


def _sweep(goal: Path, setup: Setup) -> Figures:
    """LogGOPSim runs a sample of the latencies, and its conversion is not counted."""
    _timed_sweep(goal)  # Warms the caches.
    rounds, sampled = 1 if setup.quick else ROUNDS, []
    if setup.has(*simulators.LOGGOPSIM):
        simulators.txt2bin(goal)
        count = rounds * _SAMPLES_A_ROUND
        sampled = [sample * (POINTS - 1) // (count - 1) for sample in range(count)]
    ours, theirs = [], {}
    for turn in range(rounds):
        ours.append(_timed_sweep(goal))
        for point in sampled[turn::rounds]:
            theirs[point] = simulators.loggopsim(goal, L=FIRST_NS + STEP_NS * point, **_EXACT)
    own = median(ours)
    if not sampled:
        return own.cost
    points = own.answer["points"]
    return own.cost | {
        "loggopsim_s": POINTS * statistics.mean(timing.seconds for timing in theirs.values()),
        "sampled": len(sampled),
        "equal": sum(round(points[p]["predicted_s"] * 1e9) == theirs[p].answer for p in sampled),
    }


def _threads(goal: Path, setup: Setup) -> Figures:
    """The seconds with one thread, and how many times as fast two are."""
    batches = {"the tape": (_EXACT_TEXT, POINTS), "the event loop": ("", _EVENT_LOOPS)}
    seconds = {}
    with worker() as inside:

        def timed(loggops: str, points: int, jobs: int) -> Timing:
            return inside.submit(_timed_batch, goal, loggops, points, jobs).result()

        for name, (loggops, points) in batches.items():
            contestants = {jobs: partial(timed, loggops, points, jobs) for jobs in (1, 2)}
            one, two = in_turns(contestants, setup.budget_s(35)).values()
            if one.answer != two.answer:
                raise RuntimeError(f"With two threads, {name} answers differently.")
            seconds[name] = one.seconds, two.seconds
    seconds["the whole command"] = [_timed_sweep(goal, "--jobs", jobs).seconds for jobs in (1, 2)]
    return {name: {"one_s": one, "gain": one / two} for name, (one, two) in seconds.items()}


def _timed_batch(goal: Path, loggops: str, points: int, jobs: int) -> Timing:
    replay, changes = _warmed(goal, loggops, points, jobs)
    began = time.perf_counter()
    times = replay.run_times(changes)
    return Timing(time.perf_counter() - began, answer=times.tolist())


@cache
def _warmed(goal: Path, loggops: str, points: int, jobs: int):
    from simspt import Scenario, load
    from simspt.engine.options import ReplayOptions
    from simspt.engine.replay import Replay

    replay = Replay.of(load(goal), ReplayOptions(loggops=loggops, jobs=jobs))
    latencies = (f"{FIRST_NS + STEP_NS * point}ns" for point in range(points))
    changes = [replay.resolve(Scenario(set={"latency": latency})) for latency in latencies]
    replay.run_times(changes)
    return replay, changes


def rows(figures: Figures) -> list[Row]:
    sweep = figures["sweep"]
    cost = f"{sweep['seconds']:.2f} s, {sweep['peak_mb']:.0f} MB"
    found = [Row(f"`sweep` of {POINTS:,} latencies", cost)]
    if "loggopsim_s" in sweep:
        ratio = sweep["loggopsim_s"] / sweep["seconds"]
        equal, sampled = sweep["equal"], sweep["sampled"]
        measured = f"{ratio:.0f} times as fast; {equal} of {sampled} answers equal"
        found.append(Row("Against LogGOPSim", measured, "100", ratio >= 100 and equal == sampled))
    for name, threads in figures["threads"].items():
        gain = threads["gain"]
        found.append(
            Row(f"Two threads, on {name}", f"{gain:.2f} times as fast", "1.7", gain >= 1.7)
        )
    return found

"""Many scenarios at once: a sweep against LogGOPSim, a second thread, and the tape's lanes."""

import os
import statistics
import time
from functools import cache, partial
from pathlib import Path

from validation.accuracy.tables import table
from validation.speed import lanes, rivals
from validation.speed.findings import Findings, Setup, Target, megabytes
from validation.speed.measuring import ROUNDS, Timing, in_turns, median, simspt, worker
from validation.speed.schedules import Schedule, write_goal

POINTS, FIRST_NS, STEP_NS = 2048, 1000, 10
_SAMPLES_A_ROUND = 3
# Without overheads and gaps nothing competes, so the fixed order is exact.
_EXACT = {"o": 0, "g": 0, "G": 0}
_EXACT_TEXT = ",".join(f"{name}={value}" for name, value in _EXACT.items())
_EVENT_LOOPS = 8


def study(setup: Setup) -> Findings:
    schedule = Schedule("stencil", 64, 20_000 if setup.quick else 10**6)
    goal = write_goal(schedule, setup.folder / "batch.goal")
    sweep_text, sweep = _sweep(goal, 1 if setup.quick else ROUNDS)
    threads_text, threads = _threads(goal, setup)
    with worker() as inside:
        vectors = inside.submit(lanes.vector_instructions).result()
    used = Target(
        "The tape's lanes",
        "vector instructions",
        ", ".join(f"{count} `{name}`" for name, count in vectors.items()) or "none",
        lanes.are_vectorised(vectors),
    )
    intro = f"On the stencil of 64 ranks and {schedule.operations:,} operations."
    return Findings(f"{intro} {sweep_text}\n\n{threads_text}", [sweep, threads, used])


def _timed_sweep(goal: Path, *options: object) -> Timing:
    vary = f"latency={FIRST_NS}ns..{FIRST_NS + STEP_NS * (POINTS - 1)}ns:{POINTS}"
    return simspt("sweep", goal, "--loggops", _EXACT_TEXT, "--vary", vary, *options)


def _sweep(goal: Path, rounds: int) -> tuple[str, Target]:
    target = Target("A sweep of 2,048 latencies, 1e6 operations", "100× LogGOPSim, equal answers")
    sweep = partial(_timed_sweep, goal)
    sweep()  # Warms the caches.
    has_peer = rivals.is_installed("LogGOPSim")
    if has_peer:
        rivals.txt2bin(goal)
    count = rounds * _SAMPLES_A_ROUND
    sampled = [sample * (POINTS - 1) // (count - 1) for sample in range(count)] if has_peer else []
    ours, theirs = [], {}
    for turn in range(rounds):
        ours.append(sweep())
        for point in sampled[turn::rounds]:
            theirs[point] = rivals.loggopsim(goal, L=FIRST_NS + STEP_NS * point, **_EXACT)
    own = median(ours)
    text = f"`simspt sweep` takes {own.seconds:.2f} s and {megabytes(own.peak_bytes)} MB."
    if not has_peer:
        return text, target
    each = statistics.mean(timing.seconds for timing in theirs.values())
    points = own.answer["points"]
    equal = sum(round(points[p]["predicted_s"] * 1e9) == theirs[p].answer for p in sampled)
    ratio = POINTS * each / own.seconds
    text += f" LogGOPSim takes {each:.2f} s a latency, or {POINTS * each:.0f} s for all."
    measured = f"{ratio:.0f}×; {equal} of {count} sampled answers equal"
    return text, target._replace(measured=measured, met=ratio >= 100 and equal == count)


def _threads(goal: Path, setup: Setup) -> tuple[str, Target]:
    target = Target("Two threads against one, on a batch", "1.7×", "needs two cores")
    if len(os.sched_getaffinity(0)) < 2:
        return "", target
    batches = {"tape": (_EXACT_TEXT, POINTS), "event loop": ("", _EVENT_LOOPS)}
    rows, ratios = [], {}
    with worker() as inside:

        def timed(loggops: str, points: int, jobs: int) -> Timing:
            return inside.submit(_timed_batch, goal, loggops, points, jobs).result()

        for name, (loggops, points) in batches.items():
            contestants = {jobs: partial(timed, loggops, points, jobs) for jobs in (1, 2)}
            one, two = in_turns(contestants, setup.budget_s(35), rounds=3).values()
            if one.answer != two.answer:
                raise RuntimeError(f"The {name} answers differently with two threads.")
            ratios[name] = one.seconds / two.seconds
            rows.append((name, f"{points:,}", f"{one.seconds:.2f}", f"{two.seconds:.2f}"))
    measured = ", ".join(f"{ratio:.2f}× on the {name}" for name, ratio in ratios.items())
    one, two = (_timed_sweep(goal, "--jobs", jobs).seconds for jobs in (1, 2))
    rows.append(("the whole `sweep` command", f"{POINTS:,}", f"{one:.2f}", f"{two:.2f}"))
    measured += f"; {one / two:.2f}× with start-up, reading and writing the tape"
    text = table(("Work", "Scenarios", "One thread (s)", "Two threads (s)"), rows, "<>>>")
    return text, target._replace(measured=measured, met=min(*ratios.values(), one / two) >= 1.7)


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

"""Trees of processes: real speedups in a build, a pipeline and pools, and what recording adds."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import simspt
from simspt.capture.building import PROBE_FOLDER
from simspt.capture.launching import launch
from simspt.capture.session import Probe
from validation.common.building import executable, recorded
from validation.common.study import Figures, Row, Setup, progress

PAGE = "accuracy.md"
_HERE = Path(__file__).parent
_LEFT = 0.25  # Of the changed function's work.
_SHORT_LIVES = 1000


class TreeCase(NamedTuple):
    name: str
    command: list[str]
    function: str


class TreeRun(NamedTuple):
    seconds: float
    outcome: tuple[int, bytes]  # The exit status and the output.


def _cases(scale: float) -> list[TreeCase]:
    make = ["make", "-Bsj2", "-f", str(_HERE / "build.mk"), f"SOURCES={PROBE_FOLDER}"]
    stages = f"seq {int(100_000 * scale)} | ./step 3000 | gzip | cksum"
    jobs, turns = [sys.executable, str(_HERE / "jobs.py")], str(int(12e6 * scale))
    return [
        TreeCase("A step of `make -j2`", [*make, f"TURNS={4e8 * scale}"], "scramble"),
        TreeCase("A stage of a pipeline of four", ["sh", "-c", stages], "scramble"),
        TreeCase("A job in a forked `Pool`", [*jobs, "Pool", "fork", turns], "long_job"),
        TreeCase("A job in a spawned executor", [*jobs, "Executor", "spawn", turns], "long_job"),
    ]


def measure(setup: Setup) -> Figures:
    setup.need("cc", "make", "gzip", "xargs")
    executable(_HERE / "step.c", mpi=False)
    rounds, scale = (1, 0.3) if setup.quick else (9 if setup.full else 3, 1.0)
    cases = _cases(scale)[1:3] if setup.quick else _cases(scale)
    lives = int(_SHORT_LIVES * scale)
    command = ["sh", "-c", f"seq {lives} | xargs -P2 -n1 true"]
    pairs = [(_run(command), _run(command, Probe.build(command))) for _ in range(rounds)]
    plain, probed = (median(run.seconds for run in runs) for runs in zip(*pairs, strict=True))
    return {
        "cases": [_measured(case, rounds) for case in cases],
        "short_lives": {"count": lives, "plain_s": plain, "probed_s": probed},
    }


def _run(
    command: Sequence[str], probe: Probe | None = None, env: Mapping[str, str] | None = None
) -> TreeRun:
    """The time leaves out the merging of the records."""
    folder = Path(tempfile.mkdtemp(dir=os.curdir))
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        if probe:
            status = probe.run(command, folder, {}, output.fileno())
        else:
            status = launch(command, env=env, output=output)
        seconds = time.perf_counter() - began
        output.seek(0)
        shutil.rmtree(folder, ignore_errors=True)
        return TreeRun(seconds, (status, output.read()))


def _measured(case: TreeCase, rounds: int) -> Figures:
    """Plain, changed and recorded runs take turns. Each prediction is from one recording."""
    progress(case.name)
    probe, turns, predicted = Probe.build(case.command), [], []
    for _ in range(rounds):
        plain, changed = _run(case.command), _run(case.command, env={"LEFT": str(_LEFT)})
        turns.append((plain, changed, _run(case.command, probe)))
        recorded(case.command)
        result = simspt.predict("run.sspt", speedup={case.function: f"{1 - _LEFT:.0%}"})
        predicted.append(-result.effect_s)
    return {
        "name": case.name,
        "real_s": median(plain.seconds - changed.seconds for plain, changed, _ in turns),
        "predicted_s": predicted,
        "overhead": median(probed.seconds / plain.seconds - 1 for plain, _, probed in turns),
        "same_output": all(plain.outcome == probed.outcome for plain, _, probed in turns),
    }


def _error(case: Figures) -> float:
    return float(median(case["predicted_s"]) / case["real_s"] - 1)


def rows(figures: Figures) -> list[Row]:
    cases, short = figures["cases"], figures["short_lives"]
    gains = [
        Row(
            f"{case['name']}, four times as fast",
            f"saves {case['real_s'] * 1e3:.0f} ms; predicted {_error(case):+.0%}",
            "15%",
            abs(_error(case)) <= 0.15,
        )
        for case in cases
    ]
    costs = [
        Row(
            f"Recording adds to {case['name'].split(' of ', 1)[-1].split(' in ')[-1]}",
            f"{case['overhead']:+.1%}",
            "3%",
            case["overhead"] <= 0.03,
        )
        for case in cases
    ]
    added, same = short["probed_s"] / short["plain_s"] - 1, sum(c["same_output"] for c in cases)
    each_ms = (short["probed_s"] - short["plain_s"]) / short["count"] * 1e3
    return [
        *gains,
        *costs,
        Row(
            f"Recording adds to {short['count']:,} processes that do nothing, two at a time",
            f"{added:+.0%}, or {each_ms:.2f} ms each",
            "3%",
            added <= 0.03,
        ),
        Row(
            "Output and exit status unchanged", f"{same} of {len(cases)}", "all", same == len(cases)
        ),
    ]


def is_plausible(figures: Figures) -> bool:
    return all(case["same_output"] and min(case["predicted_s"]) > 0 for case in figures["cases"])

"""Runs on too few cores or a busy host, real delays on shared cores, and a hot lock."""

import os
import random
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import simspt
from validation.common.building import printed, recorded, verified
from validation.common.measuring import run
from validation.common.pages import span
from validation.common.study import Figures, MissingError, Row, Setup, progress

PAGE = "accuracy.md"
_SOURCE = Path(__file__).with_name("team.c")
_NAMES = {"threads": "threads", "openmp": "OpenMP", "mpi": "MPI"}
# The mode and the workers, and how much of each function is left.
_CHANGES = {
    "Four threads on two cores, one faster": ("openmp", 4, 0.25, 1),
    "Four threads on two cores, three faster": ("openmp", 4, 1, 0.25),
    "A hot lock, held for a quarter as long": ("lock", 2, 0.25, 1),
    "A hot lock, held for twice as long": ("lock", 2, 2, 1),
}
_PIGZ_BYTES = 12_000_000


def measure(setup: Setup) -> Figures:
    setup.need("cc", "mpicc", "mpirun", "taskset", "pigz")
    if len(os.sched_getaffinity(0)) < 2:
        raise MissingError("it needs two cores.")
    run(["cc", "-O1", "-g", "-fopenmp", "-pthread", _SOURCE, "-o", "team"])
    run(["mpicc", "-O1", "-g", "-fopenmp", "-DMPI", _SOURCE, "-o", "team_mpi"])
    rounds = 1 if setup.quick else 5
    return {
        "hosts": {mode: _other_hosts(mode, rounds) for mode in _NAMES},
        "changes": {name: _change(*change, rounds) for name, change in _CHANGES.items()},
        "pigz": _pigz(setup.quick),
    }


def _on(cores: int, command: Sequence[str]) -> list[str]:
    chosen = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    return ["taskset", "-c", chosen, *command]


def _team(mode: str, workers: int, first: float, others: float) -> list[str]:
    arguments = [mode, str(workers), str(first), str(others)]
    if mode != "mpi":
        return ["./team", *arguments]
    return ["mpirun", "--bind-to", "none", "-np", str(workers), "./team_mpi", *arguments]


@contextmanager
def _busy_loops(count: int) -> Iterator[None]:
    command = _on(2, [sys.executable, "-c", "while True: pass"])
    loops = [subprocess.Popen(command) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def _other_hosts(mode: str, rounds: int) -> Figures:
    """The errors of the run time on two quiet cores, from each kind of recording."""
    progress(f"Recording {_NAMES[mode]} on one core and on a busy host")
    command, errors = _team(mode, 2, 1, 0.6), list[tuple[float, float]]()
    for _ in range(rounds):
        recorded(_on(1, command))
        from_one = simspt.predict("run.sspt", set={"cores": 2}).predicted_s
        real = float(printed(_on(2, command)))
        with _busy_loops(2):
            recorded(_on(2, command))
        errors.append((from_one / real - 1, simspt.predict("run.sspt").baseline_s / real - 1))
    one_core, busy = zip(*errors, strict=True)
    return {"one_core": list(one_core), "busy": list(busy)}


def _change(mode: str, workers: int, first: float, others: float, rounds: int) -> Figures:
    """Shares of the run time."""
    progress(f"Changing {workers} workers in the mode {mode}")
    before, after = (_on(2, _team(mode, workers, *left)) for left in ((1, 1), (first, others)))
    speedup = {"first": f"{1 - first:.0%}", "others": f"{1 - others:.0%}"}
    found = []
    for _ in range(rounds):
        recorded(before)
        answer = simspt.predict("run.sspt", speedup=speedup)
        times = (answer.predicted_s, *answer.bounds_s)
        real = float(printed(after)) / float(printed(before)) - 1
        found.append([real, *(time / answer.baseline_s - 1 for time in times)])
    medians = map(median, zip(*found, strict=True))
    return dict(zip(("real", "predicted", "low", "high"), medians, strict=True))


def _pigz(quick: bool) -> list[dict[str, Any]]:
    """Four compressing threads, a reader and a writer on two cores."""
    progress("Delaying pigz")
    draw = random.Random(0)
    words = [draw.randbytes(draw.randint(2, 5)).hex() for _ in range(5000)]
    Path("text").write_text(" ".join(draw.choices(words, k=_PIGZ_BYTES // (64 if quick else 8))))
    command = _on(2, ["pigz", "-p", "4", "-k", "-f", "text"])
    recorded(command)
    sites = simspt.sites("run.sspt").sites
    calls = sites[(sites["kind"] == "call") & (sites["visits"] >= 10)]
    base = simspt.predict("run.sspt").baseline_s
    chosen = calls.nlargest(1 if quick else 3, "time_s")
    # Each delay adds as much work as one core does in the whole run.
    delay = {site.id: f"{base / site.visits:.6f}s" for site in chosen.itertuples()}
    rounds = 2 if quick else 6
    result = verified("run.sspt", command, delay=delay, max_runs=rounds * (len(delay) + 1))
    return [
        {"site": name, "predicted_s": row["predicted_effect_s"], "real_s": row["measured_effect_s"]}
        for name, row in zip(chosen["name"], result["rows"], strict=True)
    ]


def rows(figures: Figures) -> list[Row]:
    found = []
    for key, words in (("one_core", "from one core"), ("busy", "from beside two busy loops")):
        for mode, name in _NAMES.items():
            errors = figures["hosts"][mode][key]
            error, worst = median(errors), max(errors, key=abs)
            text = f"{error:+.1%}; {worst:+.1%} at worst"
            found.append(Row(f"Two quiet cores {words}: {name}", text, "10%", abs(error) <= 0.1))
    errors = [case["predicted_s"] / case["real_s"] - 1 for case in figures["pigz"]]
    figure = "Real delays in `pigz -p 4` on two cores"
    found.append(Row(figure, span(errors, "+.1%"), "15%", max(map(abs, errors)) <= 0.15))
    for name, case in figures["changes"].items():
        text = f"{case['predicted']:+.0%} predicted, {case['real']:+.0%} real"
        is_met = abs(case["predicted"] - case["real"]) <= 0.15 * abs(case["real"])
        found.append(Row(name, text, "15% of the effect", is_met))
    return found

"""Predicted against real effects of injected delays, injected slowdowns and real speedups."""

import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import simspt
from simspt.graph.graph import Graph
from simspt.lab.verify.verdicts import HARMLESS, ONLY_RISK, estimate
from validation.accuracy import building, cases
from validation.accuracy.cases import Case, Program
from validation.accuracy.tables import ms, table, with_margin

Row = dict[str, Any]
LARGE = 0.05  # Of run time. The relative error of a smaller effect is mostly noise.
QUICK_TOLERANCE = 0.5


class Target(NamedTuple):
    figure: str
    target: str
    measured: str
    met: bool


def study(quick: bool = False, programs: Sequence[str] = ()) -> dict[str, Any]:
    chosen = cases.QUICK if quick else cases.PROGRAMS
    rows = []
    for program in (p for p in chosen if p.name in programs or not programs):
        print(f"{program.name}: {len(program.cases)} cases", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            rows += _study_program(program, Path(folder))
    return {"quick": quick, "cases": rows}


def _study_program(program: Program, folder: Path) -> list[Row]:
    command = building.launch_command(program, folder)
    run = building.typical_recording(command, folder)
    found: dict[Case, Row] = {}
    for batch in _batches([case for case in program.cases if case.kind != "speedup"]):
        found |= _inject(run, command, batch, program.rounds, folder)
    if speedups := [case for case in program.cases if case.kind == "speedup"]:
        found |= _speed_up(run, command, speedups, program.rounds)
    about = {"program": program.name, "ranks": program.ranks}
    return [about | vars(case) | found[case] for case in program.cases]


def _batches(waiting: list[Case]) -> Iterator[list[Case]]:
    """One `verify` names a site once, and lists delays before slowdowns."""
    while waiting:
        batch = list({(case.kind, case.site): case for case in waiting}.values())
        yield sorted(batch, key=lambda case: case.kind)
        waiting = [case for case in waiting if case not in batch]


def _inject(
    run: Graph, command: list[str], batch: list[Case], rounds: int, folder: Path
) -> dict[Case, Row]:
    journal = folder / "journal.jsonl"
    result = simspt.verify(
        run,
        command=command,
        delay={case.site: case.amount for case in batch if case.kind == "delay"},
        speedup={
            _function(run, case.site): f"-{case.amount}"
            for case in batch
            if case.kind == "slowdown"
        },
        max_runs=rounds * (len(batch) + 1),
        all_runs=True,  # To stop on agreement would flatter the errors.
        journal=journal,
        quiet=True,
    )
    journal.unlink()
    return {
        case: row | {"baseline_s": result.measured_baseline_s}
        for case, row in zip(batch, result.to_dict()["rows"], strict=True)
    }


def _function(run: Graph, site: str) -> str:
    """A piece is both a function and a region. Its id picks the one that is slowed by samples."""
    name, at, ranks = site.partition("@")
    (found,) = (s for s in run.sites if s.kind == "function" and fnmatchcase(s.name, name))
    return found.id + at + ranks


def _speed_up(run: Graph, command: list[str], speedups: list[Case], rounds: int) -> dict[Case, Row]:
    """Timed by the program itself, with no part of simspt loaded."""
    predictions = [simspt.predict(run, speedup={case.site: case.amount}) for case in speedups]
    commands = [command, *([*command, case.argument] for case in speedups)]
    times = np.zeros((rounds, len(commands)))
    for row in times:
        for index in random.sample(range(len(commands)), len(commands)):
            row[index] = _elapsed(commands[index])
    found = {}
    for index, (case, prediction) in enumerate(zip(speedups, predictions, strict=True), start=1):
        measured = estimate(times[:, [0, index]], np.array([-1, 1]), ONLY_RISK)
        found[case] = {
            "analytic_effect_s": None,
            "predicted_effect_s": prediction.predicted_s - prediction.baseline_s,
            "measured_effect_s": measured.effect,
            "interval_s": [measured.low, measured.high],
            "baseline_s": float(np.median(times[:, 0])),
        }
    return found


def _elapsed(command: list[str]) -> float:
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(re.findall(r"elapsed (\S+)", output)[0])


def error(row: Row) -> float:
    return abs(row["predicted_effect_s"] / row["measured_effect_s"] - 1)


def _error_beyond_noise(row: Row) -> float:
    predicted = row["predicted_effect_s"]
    nearest = np.clip(predicted, *row["interval_s"])
    return float(abs(predicted - nearest) / max(abs(predicted), abs(nearest)))


def is_large(row: Row) -> bool:
    return abs(row["measured_effect_s"]) > LARGE * row["baseline_s"]


def targets(results: dict[str, Any]) -> list[Target]:
    rows = results["cases"]
    if results["quick"]:
        worst = max(map(_error_beyond_noise, rows))
        return [_at_most("Worst error beyond the measured interval", worst, QUICK_TOLERANCE)]
    errors = [error(row) for row in rows if is_large(row)]
    median, tail = np.percentile(errors or [np.nan], [50, 90])
    harmless = [r for r in rows if abs(r["predicted_effect_s"]) < HARMLESS * r["baseline_s"]]
    harm = max((abs(r["measured_effect_s"]) / r["baseline_s"] for r in harmless), default=np.nan)
    threaded = max((error(r) for r in rows if not r["ranks"] and is_large(r)), default=np.nan)
    return [
        Target(
            f"Effects above 5% of run time, of {len(rows)} cases",
            "at least 40",
            str(len(errors)),
            len(errors) >= 40,
        ),
        _at_most("Median error of those effects", median, 0.05),
        _at_most("90th percentile of their errors", tail, 0.15),
        _at_most("Worst error at a lock, barrier or OpenMP task", threaded, 0.1),
        _at_most(
            f"Largest share of run time among {len(harmless)} predicted harmless", harm, HARMLESS
        ),
    ]


def _at_most(figure: str, value: float, limit: float) -> Target:
    return Target(figure, f"at most {limit:.0%}", f"{value:.1%}", bool(value <= limit))


def met(results: dict[str, Any]) -> bool:
    return all(target.met for target in targets(results))


def markdown(results: dict[str, Any]) -> str:
    figures = [(*target[:3], "met" if target.met else "**missed**") for target in targets(results)]
    headers = ("Program", "Change", "Run", "Analytic", "Simulated", "Real (95%)", "Error")
    return "\n\n".join(
        (
            table(("Figure", "Target", "Measured", ""), figures, "<<><"),
            "![Predicted against measured effects](accuracy.svg)",
            "Times are in ms. An effect under 5% of the run has no error.",
            table(headers, map(_cells, results["cases"]), "<<>>>>>"),
        )
    )


def _cells(row: Row) -> tuple[str, ...]:
    change = {"delay": "+{}", "slowdown": "{} slower", "speedup": "{} faster"}[row["kind"]]
    return (
        row["program"],
        f"`{row['site'].replace('*', '')}` {change.format(row['amount'])}",
        ms(row["baseline_s"]),
        "" if row["analytic_effect_s"] is None else ms(row["analytic_effect_s"]),
        ms(row["predicted_effect_s"]),
        with_margin(row["measured_effect_s"], row["interval_s"]),
        f"{error(row):.1%}" if is_large(row) else "",
    )

"""What `screen` promises for each remedy, beside what it saves once it is really carried out.

Each program does real arithmetic, and has the remedy behind an argument. The overlaps need Open
MPI, and root for the 1 Gbit/s link of the study `networks`.
"""

import re
import subprocess
from pathlib import Path
from statistics import median
from typing import NamedTuple

import simspt
from validation.common import building
from validation.common.study import Figures, Row, Setup, at_most, progress
from validation.networks import NETWORKS

PAGE = "accuracy.md"
ROUNDS = 3
_NEXT_TO_NOTHING = 0.03  # Of the run time.


class Case(NamedTuple):
    program: str
    arguments: str
    remedy: str
    site: str  # A part of its name.
    network: str = "shared memory"
    pays: bool = True
    calibrated: bool = False  # Or else the recording does not show the eager limit.


_SLOW, _UNEVEN = "1 Gbit/s", "steps=50 solve=1000 smooth=500 skew=2"
_SERIAL = "steps=50 solve=700 smooth=300 plan=1500"
CASES = {
    "Balance over ranks": Case("ranks", _UNEVEN, "balance", "solve"),
    "Balance over ranks, where the imbalance moves": Case(
        "ranks", f"{_UNEVEN} moves=1", "balance", "solve"
    ),
    "Balance over OpenMP threads": Case("team", _UNEVEN, "balance", "solve"),
    "Overlap small messages that come late": Case(
        "exchange", "steps=50 bytes=200 interior=1000 skew=2", "overlap", "swap"
    ),
    "Overlap 60 kB at 1 Gbit/s, calibrated": Case(
        "exchange", "steps=80 bytes=60000 interior=1000", "overlap", "swap", _SLOW, calibrated=True
    ),
    "Overlap and poll for 200 kB at 1 Gbit/s": Case(
        "exchange", "steps=20 bytes=200000 interior=4000", "overlap+poll", "swap", _SLOW
    ),
    "Overlap 1 MB in shared memory": Case(
        "exchange", "steps=100 bytes=1000000 interior=1000", "overlap", "swap", pays=False
    ),
    "Parallelise over ranks": Case("ranks", _SERIAL, "parallelise", "plan"),
    "Parallelise over OpenMP threads": Case("team", _SERIAL, "parallelise", "plan"),
    "Drop an MPI barrier": Case("ranks", f"{_UNEVEN} counter=1 barrier=1", "drop", "meet"),
    "Drop an OpenMP barrier": Case("team", f"{_UNEVEN} counter=1", "drop", "barrier"),
}


def measure(setup: Setup) -> Figures:
    """The speed of a shared host drifts, so runs without and with a remedy take turns."""
    setup.need("cc", "mpicc", "mpirun", "unshare", "ip", "tc")
    names = list(CASES)[:1] if setup.quick else CASES
    return {"cases": [measure_case(name, 1 if setup.quick else ROUNDS) for name in names]}


def measure_case(name: str, rounds: int) -> Figures:
    progress(name)
    case = CASES[name]
    is_mpi = case.program != "team"
    process = building.executable(Path(__file__).with_name(f"{case.program}.c"), is_mpi)
    command = [*NETWORKS[case.network] * is_mpi, *process, *case.arguments.split(), "work=count"]
    simspt.record(command, "run.sspt", repeat=rounds, stdout=subprocess.DEVNULL)
    recordings, fix = simspt.load("run.sspt").recordings, case.remedy.split("+")[-1]
    output = building.printed([*command, f"fix={fix}", f"rounds={5 * rounds}"])
    before, after = (
        [*map(float, re.findall(rf"{when} (\d+)", output))] for when in ("before", "after")
    )
    source = simspt.calibrate(NETWORKS[case.network]).machine if case.calibrated else None
    return {
        "case": name,
        "promised": median(_promise(case, run, source) for run in recordings),
        "saved": median(1 - new / old for old, new in zip(before, after, strict=True)),
    }


def _promise(case: Case, run: simspt.Graph, source: simspt.Machine | None) -> float:
    """As a share of the run time. It is 0 if the remedy is not offered."""
    screening = simspt.screen(run, source_machine=source)
    gains = (
        row.gain_s
        for row in screening.remedies.itertuples()
        if (row.remedy, len(row.what_if)) == (case.remedy, 1) and case.site in row.name
    )
    return float(sum(gains)) / screening.baseline_s


def _errors(figures: Figures) -> list[float]:
    paying = (case for case in figures["cases"] if CASES[case["case"]].pays)
    return [abs(case["promised"] / case["saved"] - 1) for case in paying]


def is_plausible(figures: Figures) -> bool:
    return all(case["promised"] > 0.05 for case in figures["cases"])


def rows(figures: Figures) -> list[Row]:
    def row(case: Figures) -> Row:
        promised, saved = case["promised"], case["saved"]
        both = f"promised {promised:.1%} of the run, saved {saved:.1%}"
        if CASES[case["case"]].pays:
            return Row(case["case"], both, "within 15%", abs(promised - saved) <= 0.15 * saved)
        return Row(case["case"], both, "within 3 points", abs(promised - saved) <= _NEXT_TO_NOTHING)

    errors = _errors(figures)
    return [
        *map(row, figures["cases"]),
        Row("Median error on the saving", f"{median(errors):.1%}"),
        at_most("Worst error on the saving", max(errors), 0.15),
    ]

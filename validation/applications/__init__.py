"""Predicted against real gains from real changes to LAMMPS, GROMACS and ScaLAPACK."""

import sys
from contextlib import chdir
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import simspt
from validation.applications.changes import CHANGES, LU_TEST, OPENBLAS, RealChange
from validation.common.measuring import run
from validation.common.study import Figures, MissingError, Row, Setup, progress

PAGE = "accuracy.md"
TOLERANCE = 0.15
_ROUNDS = 3


def measure(setup: Setup) -> Figures:
    setup.need("mpirun.openmpi", "lmp", "gmx", "gmx_mpi")
    if not (LU_TEST.exists() and OPENBLAS.exists()):
        raise MissingError("install Debian's scalapack-mpi-test and libopenblas0-serial.")
    cases = []
    for change in CHANGES:
        with TemporaryDirectory(dir=Path.cwd()) as folder, chdir(folder):
            cases.append(_tried(change, 1 if setup.quick else _ROUNDS))
        progress(" ".join(_row(cases[-1])[:2]))
    return {"cases": cases}


def _tried(change: RealChange, rounds: int) -> Figures:
    """All four kinds of run take turns. The shortest of each counts, as noise only adds time."""
    commands = change.commands()
    real: list[list[float]] = [[], []]
    recorded: list[list[tuple[float, str]]] = [[], []]
    for turn in range(rounds):
        for side, command in enumerate(commands):
            file = f"{side}-{turn}.sspt"
            run([sys.executable, "-m", "simspt", "record", "-o", file, "--", *command])
            recorded[side].append((simspt.predict(file).baseline_s, file))
        for side in (0, 1, 1, 0):
            real[side].append(run(commands[side]).seconds)
    (_, before), (_, after) = map(min, recorded)
    old, new = _changed_code(change, before), _changed_code(change, after)
    speedup = 1 - sum(new.values()) / sum(old.values())
    answer = simspt.predict(before, speedup=dict.fromkeys(old, f"{speedup:.4%}"))
    return {
        "program": change.program,
        "change": change.name,
        "speedup": speedup,
        "run_s": min(real[0]),
        "recorded_s": answer.baseline_s,
        "real_s": min(real[0]) - min(real[1]),
        "predicted_s": -answer.effect_s,
        "least_s": answer.baseline_s - answer.bounds_s[1],
        "most_s": answer.baseline_s - answer.bounds_s[0],
        "profile_s": speedup * sum(old.values()) / len(answer.rank_finish_s),
    }


def _changed_code(change: RealChange, recording: str) -> dict[str, float]:
    """Seconds on all ranks, by site."""
    return {
        site.id: site.time_s
        for site in simspt.sites(recording, kind="function").sites.itertuples()
        for glob in change.code
        if site.time_s and (fnmatchcase(site.name, glob) or fnmatchcase(str(site.module), glob))
    }


def _row(case: Figures) -> Row:
    error = case["predicted_s"] / case["real_s"] - 1
    return Row(
        f"{case['program']}: {case['change']}",
        f"{error:+.1%} ({case['predicted_s']:.2f} s predicted, {case['real_s']:.2f} s real, "
        f"of {case['run_s']:.1f} s; {case['profile_s']:.2f} s by the profile)",
        f"{TOLERANCE:.0%}",
        abs(error) <= TOLERANCE,
    )


def rows(figures: Figures) -> list[Row]:
    return [_row(case) for case in figures["cases"]]

"""Predicted against real gains from real changes to LAMMPS, GROMACS and ScaLAPACK."""

import sys
from contextlib import chdir
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import simspt
from validation.applications.changes import CHANGES, LU_TEST, OPENBLAS, RealChange
from validation.common.measuring import run
from validation.common.study import Figures, MissingError, Row, Setup, progress

PAGE = "accuracy.md"
TOLERANCE = 0.15
_ROUNDS = 5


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
    """All four kinds of run take turns. Gains are shares of run time, as the host drifts."""
    commands, pairs, predictions = change.commands(), [], []
    for turn in range(rounds):
        files = [f"{side}-{turn}.sspt" for side in (0, 1)]
        for file, command in zip(files, commands, strict=True):
            run([sys.executable, "-m", "simspt", "record", "-o", file, "--", *command])
        predictions.append(_predicted(change, *files))
        before, after, again, last = (run(commands[side]).seconds for side in (0, 1, 1, 0))
        pairs += [(before, after), (last, again)]
    gains = [1 - after / before for before, after in pairs]
    return {
        "program": change.program,
        "change": change.name,
        "run_s": median(before for before, _ in pairs),
        "real": median(gains),
        "pairs": gains,
        **{key: median(each[key] for each in predictions) for key in predictions[0]},
    }


def _predicted(change: RealChange, before: str, after: str) -> dict[str, float]:
    """The unchanged code shows how fast the host was during each recording."""
    (old, old_rest), (new, new_rest) = (_changed_code(change, file) for file in (before, after))
    speedup = 1 - (sum(new.values()) / new_rest) / (sum(old.values()) / old_rest)
    answer = simspt.predict(before, speedup=dict.fromkeys(old, f"{speedup:.4%}"))
    by_profile = speedup * sum(old.values()) / len(answer.rank_finish_s)
    whole_s = simspt.predict(before, window="all").baseline_s
    return {
        "speedup": speedup,
        "predicted": -answer.effect_s / whole_s,
        "profile": by_profile / whole_s,
    }


def _changed_code(change: RealChange, recording: str) -> tuple[dict[str, float], float]:
    """Seconds on all ranks: by site for the changed code, and in all other code."""
    sites = simspt.sites(recording, kind="function").sites
    changed = {
        site.id: site.time_s
        for site in sites.itertuples()
        for glob in change.code
        if site.time_s and (fnmatchcase(site.name, glob) or fnmatchcase(str(site.module), glob))
    }
    return changed, sites.time_s.sum() - sum(changed.values())


def _row(case: Figures) -> Row:
    error = case["predicted"] / case["real"] - 1
    return Row(
        f"{case['program']}: {case['change']}",
        f"{error:+.1%} ({case['predicted']:.1%} of {case['run_s']:.1f} s predicted, "
        f"{case['real']:.1%} real, from {min(case['pairs']):.0%} to {max(case['pairs']):.0%}; "
        f"{case['profile']:.1%} by the profile)",
        f"{TOLERANCE:.0%}",
        abs(error) <= TOLERANCE,
    )


def rows(figures: Figures) -> list[Row]:
    return [_row(case) for case in figures["cases"]]

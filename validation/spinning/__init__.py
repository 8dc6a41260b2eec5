"""Whether GROMACS's threads, which spin, get the same advice as its ranks, which call MPI."""

import sys

import simspt
from validation.applications.changes import LAUNCHER, water
from validation.common.measuring import run
from validation.common.study import Figures, Row, Setup, at_most

PAGE = "accuracy.md"
TOLERANCE = 0.2
_WAIT = "tMPI_Event_wait"


def measure(setup: Setup) -> Figures:
    setup.need("mpirun.openmpi", "gmx", "gmx_mpi")
    _, *options = water()
    options += ["-nsteps", "50" if setup.quick else "200"]
    commands = {
        "threads": ["gmx", *options, "-ntmpi", "2", "-pin", "on"],
        "ranks": [*LAUNCHER, "gmx_mpi", *options],
    }
    found: dict[str, list[Figures]] = {name: [] for name in commands}
    for _ in range(1 if setup.quick else 3):
        for name, command in commands.items():
            run([sys.executable, "-m", "simspt", "record", "-o", "run.sspt", "--", *command])
            found[name].append(_screened("run.sspt"))
    # Noise only adds time.
    return {name: min(each, key=lambda run: run["run_s"]) for name, each in found.items()}


def _screened(recording: str) -> Figures:
    result = simspt.screen(recording)
    top = result.factors.iloc[0]
    return {
        "run_s": result.baseline_s,
        "top": top["name"],
        "gain_s": float(top["gain_s"]),
        "wait_is_a_factor": bool((result.factors["name"] == _WAIT).any()),
    }


def rows(figures: Figures) -> list[Row]:
    threads, ranks = figures["threads"], figures["ranks"]
    tops = " and ".join(f"`{name}`" for name in dict.fromkeys([threads["top"], ranks["top"]]))
    gains = [
        Row(
            f"Its gain at 10% faster, with {name}",
            f"{1e3 * s['gain_s']:.0f} ms of {s['run_s']:.2f} s",
        )
        for name, s in figures.items()
    ]
    is_factor = threads["wait_is_a_factor"]
    return [
        Row("The top factor", tops, "the same", threads["top"] == ranks["top"]),
        *gains,
        at_most("How far they differ", abs(threads["gain_s"] / ranks["gain_s"] - 1), TOLERANCE),
        Row(f"`{_WAIT}` is a factor", "yes" if is_factor else "no", "no", not is_factor),
    ]

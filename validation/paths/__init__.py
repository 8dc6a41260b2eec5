"""How many call paths are whole in real applications, and how their nameless code is grouped."""

import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import simspt
from simspt.graph.deriving import samples_under
from simspt.graph.sites import UNKNOWN_CALLERS
from validation.common.building import MELT, recorded
from validation.common.study import Figures, Row, Setup, at_most, progress

PAGE = "accuracy.md"
MOST_INCOMPLETE, MOST_COST, LEAST_IN_ONE_ROW = 0.01, 0.03, 0.9
ESPRESSO = ["pw.x", "-in", str(Path(__file__).with_name("silicon.in"))]
ALGEBRA = """
import numpy as np
def solve(a): return np.linalg.solve(a @ a.T, a)
a = np.random.default_rng(0).random((500, 500))
for _ in range(30): solve(a)
"""
# The kernels for these processors are written in assembly, without unwind tables.
KERNELS = ("Haswell", "Nehalem")


def measure(setup: Setup) -> Figures:
    setup.need("mpirun", "lmp")
    cases = {"LAMMPS": _case([*MELT, "-log", "none"], {})}
    for kernels in KERNELS[: 1 if setup.quick else None]:
        chosen = {"OPENBLAS_CORETYPE": kernels, "OPENBLAS_NUM_THREADS": "1"}
        cases[f"NumPy, {kernels} kernels"] = _case([sys.executable, "-c", ALGEBRA], chosen)
    openblas = next(Path("/usr/lib").glob("*/openblas-serial"), None)
    if setup.quick or not (setup.has("pw.x") and openblas):
        return {"cases": cases}
    chosen = {"OPENBLAS_CORETYPE": KERNELS[0], "LD_LIBRARY_PATH": str(openblas)}
    cases["Quantum ESPRESSO"] = _case(ESPRESSO, chosen)
    return {"cases": cases, "espresso": _grouping()}


def _case(command: list[str], environment: dict[str, str]) -> Figures:
    progress(command[0])
    began = time.monotonic()
    with mock.patch.dict(os.environ, environment):
        recorded(command)
    took, run = time.monotonic() - began, simspt.load("run.sspt")
    run = replace(run, samples=run.samples.take(~run.samples.in_system))
    unknown = [index for index, site in enumerate(run.sites) if site.name == UNKNOWN_CALLERS]
    return {
        "samples": int(run.samples.count.sum()),
        "incomplete": samples_under(run, unknown) if unknown else 0,
        "cost": run.notes.provenance["probe_s"] / (run.span_ns / 1e9),
        "merge_s": took - run.span_ns / 1e9,
    }


def _grouping() -> Figures:
    top = simspt.screen("run.sspt").factors.head(10)
    whole = simspt.predict("run.sspt", speedup={"module:libfftw3*": "100%"})
    rows = top[top["name"].str.contains("fftw")]
    largest = simspt.predict("run.sspt", speedup={rows["id"].iloc[0]: "100%"})
    return {
        "top": list(top["name"]),
        "fftw_gain": -whole.effect_s / whole.baseline_s,
        "in_one_row": largest.effect_s / whole.effect_s,
    }


def rows(figures: Figures) -> list[Row]:
    cases = figures["cases"]
    found = [
        at_most(
            f"{name}: incomplete paths among {case['samples']:,} samples",
            case["incomplete"] / case["samples"],
            MOST_INCOMPLETE,
        )
        for name, case in cases.items()
    ]
    cost = max(case["cost"] for case in cases.values())
    found.append(at_most("The probe's own time, at worst", cost, MOST_COST))
    merge_s = cases["LAMMPS"]["merge_s"]
    found.append(Row("LAMMPS: what `record` takes beyond the run", f"{merge_s:.1f} s"))
    if espresso := figures.get("espresso"):
        offsets = sum(bool(re.search(r"\+0x", name)) for name in espresso["top"])
        share, gain = espresso["in_one_row"], espresso["fftw_gain"]
        found += [
            Row("Quantum ESPRESSO: offsets in `screen`'s top ten", str(offsets), "0", not offsets),
            Row(
                f"Of FFTW's joint gain of {gain:.0%}, the share in one row",
                f"{share:.0%}",
                f"{LEAST_IN_ONE_ROW:.0%}",
                share >= LEAST_IN_ONE_ROW,
            ),
        ]
    return found


def is_plausible(figures: Figures) -> bool:
    return all(case["incomplete"] < case["samples"] / 10 for case in figures["cases"].values())

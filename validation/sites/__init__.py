"""Real gains from modules, subtrees, loops and lines, against what a recording predicts."""

import subprocess
from pathlib import Path
from typing import Any

import numpy as np

import simspt
from validation.common.building import printed, typical_recording, verified
from validation.common.measuring import run
from validation.common.study import Row, Setup, at_most, progress

PAGE = "accuracy.md"
SOURCE = Path(__file__).with_name("planted.c")
LIMIT, TWIN_LIMIT = 0.15, 0.02
LEFT = 0.25
KINDS = ("`module:`", "`under:`", "`under:a/b`", "`loop:`", "`line:`")
COMPILERS = {
    "MPI": ["mpicc", "-DWITH_MPI"],
    "threads": ["cc", "-pthread"],
    "OpenMP": ["cc", "-fopenmp"],
}


def site_names(role: str) -> list[str]:
    """In the program's order. The `busy` ones are on the critical path, and the `idle` ones not."""
    lines = SOURCE.read_text().splitlines()
    loop, line = (
        next(number for number, text in enumerate(lines, 1) if f"/* {kind} {role} */" in text)
        for kind in ("loop", "line")
    )
    subtrees = f"under:{role}_assemble", f"under:{role}_solve/kernel"
    return [f"module:lib{role}.so", *subtrees, f"loop:planted.c:{loop}", f"line:planted.c:{line}"]


def build(model: str, folder: Path) -> list[str]:
    """The command, without the program's arguments."""
    libraries = [folder / f"lib{role}.so" for role in ("busy", "idle")]
    for path in libraries:
        flags = "-O2", "-shared", "-fPIC", "-s", f"-DENTRY={path.stem[3:]}_library"
        run(["cc", *flags, SOURCE.with_name("library.c"), "-o", path])
    run([*COMPILERS[model], "-O2", "-g", SOURCE, *libraries, "-o", folder / model])
    return [*["mpirun", "-np", "2"] * (model == "MPI"), str(folder / model)]


def measure(setup: Setup) -> dict[str, Any]:
    """Pairs of a real effect and a predicted one, as shares of the run time, in KINDS' order."""
    setup.need("mpicc", "mpirun")
    gains, slowdowns = {}, {}
    for model in COMPILERS:
        command = build(model, Path.cwd())
        for turns in (0, 1):
            progress(name := model + ", roles by turns" * turns)
            gains[name] = _gains(command, turns, setup)
        slowdowns[model] = _slowdowns(command, setup)
    return {"gains": gains, "slowdowns": slowdowns}


def _gains(command: list[str], turns: int, setup: Setup) -> list[list[float]]:
    """The real changes alternate within one run, so that the processor's drift hits all alike."""
    steps = 45 if setup.quick else 450
    output = printed([*command, str(3 * steps), str(turns), str(LEFT)])
    unchanged, *changed = map(float, output.split())
    recording = typical_recording([*command, str(steps), str(turns)], 1 if setup.quick else 3)
    pairs = []
    for site, time in zip(site_names("busy") + site_names("idle"), changed, strict=True):
        found = simspt.predict(recording, speedup={site: f"{1 - LEFT:.0%}"})
        pairs.append([1 - time / unchanged, -found.effect_s / found.baseline_s])
    return pairs


def _slowdowns(command: list[str], setup: Setup) -> list[list[float]]:
    command = [*command, "10" if setup.quick else "80", "0"]
    speedup = dict.fromkeys(site_names("busy"), "-400%")
    rounds = 1 if setup.quick else 9 if setup.full else 3
    simspt.record(command, "run.sspt", repeat=2 * rounds, stdout=subprocess.DEVNULL)
    found = verified("run.sspt", command, speedup=speedup, max_runs=rounds * (1 + len(speedup)))
    return [
        [
            row["measured_effect_s"] / found["measured_baseline_s"],
            row["predicted_effect_s"] / found["baseline_s"],
        ]
        for row in found["rows"]
    ]


def rows(figures: dict[str, Any]) -> list[Row]:
    real, predicted = np.array(list(figures["gains"].values())).T
    busy, idle = slice(len(KINDS)), slice(len(KINDS), None)
    errors = np.abs(predicted[busy] / real[busy] - 1).max(axis=1)
    measured, foretold = np.array(list(figures["slowdowns"].values())).T
    cases = real.shape[1]
    return [
        *(
            at_most(f"{kind}, worst error of the gain in {cases} programs", error, LIMIT)
            for kind, error in zip(KINDS, errors.tolist(), strict=True)
        ),
        at_most(
            "Twins off the critical path, worst error as a share of the run",
            float(np.abs(predicted[idle] - real[idle]).max()),
            TWIN_LIMIT,
        ),
        at_most(
            f"`verify`, worst error of {measured.size} injected slowdowns",
            float(np.abs(foretold / measured - 1).max()),
            LIMIT,
        ),
    ]


def is_plausible(figures: dict[str, Any]) -> bool:
    predicted = np.array(list(figures["gains"].values()))[..., 1]
    return bool(predicted[:, : len(KINDS)].mean() > predicted[:, len(KINDS) :].mean())

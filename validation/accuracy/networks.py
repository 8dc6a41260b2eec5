"""Predict each of three real networks from one recording on another, and run the real thing.

    python -m validation.accuracy networks

It needs Open MPI, and root for the 1 Gbit/s link, which lives in a network namespace that ends
with each run.
"""

import itertools
import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import simspt
from validation.accuracy.building import SOURCES, typical_recording

RECORDINGS, ROUNDS = 5, 7

_MPIRUN = [shutil.which("mpirun.openmpi") or "mpirun", "-np", "2", "--oversubscribe"]
_MPIRUN += ["--bind-to", "core", "--mca", "pml", "ob1"]
_TCP = [*_MPIRUN, "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]
_THROTTLE = (
    "ip link set lo up mtu 9000"
    ' && tc qdisc add dev lo root tbf rate 1gbit burst 16k latency 200ms && exec "$@"'
)
NETWORKS = {
    "shared memory": [*_MPIRUN, "--mca", "btl", "self,vader"],
    "TCP": _TCP,
    "1 Gbit/s": ["unshare", "--net", "sh", "-c", _THROTTLE, "sh", *_TCP],
}
PROGRAMS = {
    "halo": "steps=350 bytes=75000 interior=400 boundary=300 skew=1.2",
    "transpose": "steps=350 bytes=131072 rows=300 columns=400 logging=100",
    "pipeline": "steps=450 bytes=200000 produce=500 consume=600",
    "wavefront": "steps=600 bytes=2048 sweep=40 source=100",
    "jacobi": "steps=700 width=4096 height=32",
}


def study(quick: bool = False) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        machines = {name: simspt.calibrate(launch).machine for name, launch in NETWORKS.items()}
        names = ["transpose"] if quick else PROGRAMS
        cases = [case for name in names for case in _cases(name, machines, Path(scratch), quick)]
    return {"cases": cases, "quick": quick}


def _cases(program: str, machines: dict, scratch: Path, quick: bool) -> list[dict]:
    binary = scratch / program
    compiler = shutil.which("mpicc.openmpi") or "mpicc"
    subprocess.run([compiler, "-O2", "-g", SOURCES / f"{program}.c", "-o", binary], check=True)
    commands = {
        name: [*launcher, str(binary), *PROGRAMS[program].split()]
        for name, launcher in NETWORKS.items()
    }
    cases = []
    for source, command in commands.items():  # Every prediction is made before any real run.
        run = typical_recording(command, scratch, 1 if quick else RECORDINGS)
        for target in (name for name in NETWORKS if name != source):
            what_if = simspt.Scenario(machine=machines[target])
            calibrated = simspt.predict(run, what_if, source_machine=machines[source])
            cases.append(
                {
                    "program": program,
                    "source": source,
                    "target": target,
                    "baseline_s": calibrated.baseline_s,
                    "calibrated_s": calibrated.predicted_s,
                    "estimated_s": simspt.predict(run, what_if).predicted_s,
                }
            )
    rounds = [
        {name: _elapsed(run) for name, run in commands.items()}
        for _ in range(3 if quick else ROUNDS)
    ]
    real = {name: statistics.median(times[name] for times in rounds) for name in NETWORKS}
    scatter = max(abs(times[name] / real[name] - 1) for times in rounds for name in NETWORKS)
    return [
        {
            **case,
            "source_s": real[case["source"]],
            "measured_s": real[case["target"]],
            "scatter": scatter,
        }
        for case in cases
    ]


def _elapsed(command: list[str]) -> float:
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(re.search(r"elapsed (\S+)", output)[1])


def time_error(case: dict, prediction: str) -> float:
    return abs(case[prediction] / case["measured_s"] - 1)


def change_error(case: dict, prediction: str) -> float:
    predicted = case[prediction] - case["baseline_s"]
    return abs(predicted / (case["measured_s"] - case["source_s"]) - 1)


def markdown(results: dict) -> str:
    cases = results["cases"]
    large = [case for case in cases if abs(case["measured_s"] / case["source_s"] - 1) > 0.05]
    lines = [
        f"| Prediction | Run time, {len(cases)} cases: median error | Worst "
        f"| Change, in the {len(large)} above 5%: median error | Worst |",
        "|---|--:|--:|--:|--:|",
    ]
    for label, key in (
        ("Both networks calibrated", "calibrated_s"),
        ("Source estimated from the run", "estimated_s"),
        ("No change", "baseline_s"),
    ):
        errors = [time_error(c, key) for c in cases], [change_error(c, key) for c in large]
        cells = (f"{pick(each):.1%}" for each in errors for pick in (statistics.median, max))
        lines.append(f"| {label} | {' | '.join(cells)} |")
    lines += ["", "Each program's error in run time, with the source calibrated / estimated:", ""]
    programs = list(dict.fromkeys(case["program"] for case in cases))
    lines += [f"| Recorded on | Predicted for | {' | '.join(programs)} |"]
    lines += ["|---|---|" + "--:|" * len(programs)]
    for source, target in itertools.permutations(NETWORKS, 2):
        cells = (
            " / ".join(
                f"{c[k] / c['measured_s'] - 1:+.1%}" for k in ("calibrated_s", "estimated_s")
            )
            for c in cases
            if (c["source"], c["target"]) == (source, target)
        )
        lines.append(f"| {source} | {target} | {' | '.join(cells)} |")
    scatter = {case["program"]: f"{case['scatter']:.1%}" for case in cases}
    lines.append(f"| Furthest real run | from its median | {' | '.join(scatter.values())} |")
    return "\n".join(lines)


def met(results: dict) -> bool:
    errors = [time_error(case, "calibrated_s") for case in results["cases"]]
    if results["quick"]:  # Six cases say too little for the targets; they must beat no change.
        unchanged = [time_error(case, "baseline_s") for case in results["cases"]]
        return statistics.median(errors) < statistics.median(unchanged) / 2
    return statistics.median(errors) <= 0.05 and max(errors) <= 0.15

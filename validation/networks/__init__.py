"""Each of three real networks, predicted from a recording on another.

It needs Open MPI, and root for the 1 Gbit/s link, which lives in a network namespace that ends
with each run. Debian's NWChem is used if it is installed.
"""

import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median

import simspt
from simspt.graph.window import trim
from validation.common import building
from validation.common.study import Figures, Row, Setup, at_most, progress

PAGE = "accuracy.md"
ROUNDS = 3
LARGE = 0.05  # Of run time. The relative error of a smaller effect is mostly noise.

_MPIRUN = ["mpirun", "-np", "2", "--oversubscribe", "--bind-to", "core", "--mca", "pml", "ob1"]
_TCP = [*_MPIRUN, "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]
_TCP += ["--mca", "osc", "pt2pt"]  # Or else windows would still be shared memory.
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
    "lookup": "steps=700 bytes=32768 digest=400",
    "steady jacobi": "steps=700 width=4096 height=32 steady=160",
    "jacobi": "steps=700 width=4096 height=32",
}
# Their own speed depends on the caches, so they have rows of their own.
APART = ("jacobi", "NWChem")
_NWCHEM = ["env", "OMP_NUM_THREADS=1", "nwchem.openmpi", str(Path(__file__).with_name("water.nw"))]
# How the source network is known, and the guess that nothing changes.
_WAYS = ("calibrated", "estimated", "unchanged")


def measure(setup: Setup) -> Figures:
    """A shared host only ever slows a run, and for seconds at a time.

    So all is measured once in each round, and the quickest of each kind counts.
    """
    setup.need("mpicc", "mpirun", "unshare", "ip", "tc")
    commands = _commands(setup)
    calibrations, recordings, times = defaultdict(list), defaultdict(list), defaultdict(list)
    for number in range(1 if setup.quick else ROUNDS):
        progress(f"round {number + 1}")
        for network, launcher in NETWORKS.items():
            calibrations[network].append(simspt.calibrate(launcher))
        for (program, network), command in commands.items():
            # NWChem times itself too coarsely for its short run to be a target.
            if (program, network) != ("NWChem", "TCP"):
                recordings[program, network].append(_recording(command))
            times[program, network].append(_elapsed(program, command))
    machines = {
        network: min(each, key=lambda found: geometric_mean(found.fit.measured_s)).machine
        for network, each in calibrations.items()
    }
    cases = [
        case
        for key, each in recordings.items()
        for case in _cases(*key, min(each, key=lambda run: run.span_ns), machines, times)
    ]
    changed = [case.pop("effect_errors") for case in cases]
    steady = [case for case in cases if case["program"] not in APART]
    large = [e for e, case in zip(changed, cases, strict=True) if e and case in steady]
    return {
        "run_time": {way: _summary([case[way] for case in steady]) for way in _WAYS},
        "effect": {way: _summary([errors[way] for errors in large]) for way in _WAYS},
        "large_effects": len(large),
        "cases": cases,
    }


def _commands(setup: Setup) -> dict[tuple[str, str], list[str]]:
    commands = {}
    for program in ["transpose"] if setup.quick else PROGRAMS:
        process = building.executable(building.PROGRAMS / f"{program.split()[-1]}.c")
        for network, launcher in NETWORKS.items():
            commands[program, network] = [
                *launcher,
                *process,
                *PROGRAMS[program].split(),
                "work=count",
            ]
    if not setup.quick and setup.has("nwchem.openmpi"):
        commands |= {("NWChem", n): [*NETWORKS[n], *_NWCHEM] for n in ("shared memory", "TCP")}
    return commands


def _recording(command: list[str]) -> simspt.Graph:
    simspt.record(command, "run.sspt", stdout=subprocess.DEVNULL)
    return trim(simspt.load("run.sspt"))


def _elapsed(program: str, command: list[str]) -> float:
    if program == "NWChem":
        return building.number(building.printed(command), r"Total times.*wall: *([\d.]+)s")
    return building.elapsed(command)


def _cases(
    program: str, source: str, run: simspt.Graph, machines: dict, times: dict
) -> Iterator[Figures]:
    """Each has the relative error in run time of each way to predict."""
    times = {network: each for (name, network), each in times.items() if name == program}
    real = {network: min(each) for network, each in times.items()}
    scatter = max(max(each) / min(each) - 1 for each in times.values())
    for target in (network for network in times if network != source):
        what_if = simspt.Scenario(machine=machines[target])
        calibrated = simspt.predict(run, what_if, source_machine=machines[source])
        seconds = {
            "calibrated": calibrated.predicted_s,
            "estimated": simspt.predict(run, what_if).predicted_s,
            "unchanged": calibrated.baseline_s,
        }
        case = {"program": program, "source": source, "target": target, "scatter": scatter}
        case |= {way: seconds[way] / real[target] - 1 for way in _WAYS}
        effect = real[target] - real[source]
        errors = {way: (seconds[way] - seconds["unchanged"]) / effect - 1 for way in _WAYS}
        yield case | {"effect_errors": errors if abs(effect) > LARGE * real[source] else None}


def _summary(errors: list[float]) -> Figures:
    return {"median": median(map(abs, errors)), "worst": max(map(abs, errors))}


def is_plausible(figures: Figures) -> bool:
    errors = figures["run_time"]
    return errors["calibrated"]["median"] < errors["unchanged"]["median"] / 2


def rows(figures: Figures) -> list[Row]:
    def both(errors: Figures) -> str:
        return f"median {errors['median']:.1%}, worst {errors['worst']:.1%}"

    def apart(program: str) -> list[Figures]:
        return [case for case in cases if case["program"] == program]

    time, effect, cases = figures["run_time"], figures["effect"], figures["cases"]
    steady = [case for case in cases if case["program"] not in APART]
    jacobi = [case["calibrated"] for case in apart("jacobi")]
    noisiest = max(cases, key=lambda case: case["scatter"])
    return [
        at_most(
            f"Median error on the {figures['large_effects']} effects above 5% of run time",
            effect["calibrated"]["median"],
            0.05,
        ),
        Row("Worst error on the effect", f"{effect['calibrated']['worst']:.1%}"),
        Row("The effect, with the source network estimated", both(effect["estimated"])),
        at_most(
            f"Median error on run time, in {len(steady)} cases", time["calibrated"]["median"], 0.05
        ),
        at_most("Worst error on run time", time["calibrated"]["worst"], 0.12),
        Row("Run time, with the source network estimated", both(time["estimated"])),
        Row("Run time, guessing that nothing changes", both(time["unchanged"])),
        *([Row("Run time of the memory-bound jacobi", both(_summary(jacobi)))] if jacobi else []),
        *(
            at_most(
                f"Run time of NWChem on {case['target']}, from {case['source']}",
                abs(case["calibrated"]),
                0.3,
            )
            for case in apart("NWChem")
        ),
        Row(
            "Slowest real run beside its quickest",
            f"+{noisiest['scatter']:.1%} ({noisiest['program']})",
        ),
    ]


def draw(figures: Figures, canvas) -> None:
    """Errors on run time"""
    canvas.set_size_inches(8, 2.8)
    axes = canvas.add_subplot(xlabel="Error on run time, with both networks calibrated (%)")
    for program in dict.fromkeys(case["program"] for case in figures["cases"]):
        cases = [case for case in figures["cases"] if case["program"] == program]
        moves = [f"{case['source']} to {case['target']}" for case in cases]
        axes.plot([100 * case["calibrated"] for case in cases], moves, linestyle="", label=program)
    axes.axvspan(-12, 12, color="0.92", zorder=0, label="Within the target")
    axes.axvline(0, color="0.5", linewidth=0.7)
    axes.invert_yaxis()
    canvas.legend(loc="outside right upper")

"""Each of three real networks, predicted from a recording on another.

It needs Open MPI, and root for the 1 Gbit/s link, which lives in a network namespace that ends
with each run.
"""

from collections.abc import Iterator
from statistics import median

import simspt
from validation.common import building
from validation.common.study import Figures, Row, Setup, progress

PAGE = "accuracy.md"
RECORDINGS, ROUNDS = 5, 7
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
    "jacobi": "steps=700 width=4096 height=32",
}
# How the source network is known, and the guess that nothing changes.
_WAYS = ("calibrated", "estimated", "unchanged")


def measure(setup: Setup) -> Figures:
    setup.need("mpicc", "mpirun", "unshare", "ip", "tc")
    machines = {name: simspt.calibrate(launch).machine for name, launch in NETWORKS.items()}
    names = ["transpose"] if setup.quick else PROGRAMS
    cases = [case for name in names for case in _cases(name, machines, setup.quick)]
    changed = [case.pop("effect_errors") for case in cases]
    large = [errors for errors in changed if errors]
    return {
        "run_time": {way: _summary([case[way] for case in cases]) for way in _WAYS},
        "effect": {way: _summary([errors[way] for errors in large]) for way in _WAYS},
        "large_effects": len(large),
        "cases": cases,
    }


def _cases(program: str, machines: dict, quick: bool) -> Iterator[Figures]:
    """Each has the relative error in run time of each way to predict."""
    progress(program)
    process = [*building.executable(building.PROGRAMS / f"{program}.c"), *PROGRAMS[program].split()]
    commands = {name: [*launcher, *process] for name, launcher in NETWORKS.items()}
    predictions = {}
    for source, command in commands.items():  # Every prediction is made before any real run.
        run = building.typical_recording(command, 1 if quick else RECORDINGS)
        for target in (name for name in NETWORKS if name != source):
            what_if = simspt.Scenario(machine=machines[target])
            calibrated = simspt.predict(run, what_if, source_machine=machines[source])
            predictions[source, target] = {
                "calibrated": calibrated.predicted_s,
                "estimated": simspt.predict(run, what_if).predicted_s,
                "unchanged": calibrated.baseline_s,
            }
    rounds = [
        {name: building.elapsed(command) for name, command in commands.items()}
        for _ in range(3 if quick else ROUNDS)
    ]
    real = {name: median(times[name] for times in rounds) for name in NETWORKS}
    scatter = max(abs(times[name] / real[name] - 1) for times in rounds for name in NETWORKS)
    for (source, target), seconds in predictions.items():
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

    time, effect, cases = figures["run_time"], figures["effect"], figures["cases"]
    middle, worst = time["calibrated"]["median"], time["calibrated"]["worst"]
    noisiest = max(cases, key=lambda case: case["scatter"])
    return [
        Row(
            f"Error on the effect, in the {figures['large_effects']} cases above 5% of run time",
            both(effect["calibrated"]),
        ),
        Row("The same, with the source network estimated", both(effect["estimated"])),
        Row(
            f"Median error on run time, in {len(cases)} cases",
            f"{middle:.1%}",
            "5%",
            middle <= 0.05,
        ),
        Row("Worst error on run time", f"{worst:.1%}", "15%", worst <= 0.15),
        Row("Run time, with the source network estimated", both(time["estimated"])),
        Row("Run time, guessing that nothing changes", both(time["unchanged"])),
        Row(
            "Furthest real run from its median",
            f"{noisiest['scatter']:.1%} ({noisiest['program']})",
        ),
    ]


def draw(figures: Figures, canvas) -> None:
    """Errors on run time"""
    canvas.set_size_inches(8, 2.8)
    axes = canvas.add_subplot(xlabel="Error on run time, with both networks calibrated (%)")
    for program in PROGRAMS:
        cases = [case for case in figures["cases"] if case["program"] == program]
        moves = [f"{case['source']} to {case['target']}" for case in cases]
        axes.plot([100 * case["calibrated"] for case in cases], moves, linestyle="", label=program)
    axes.axvspan(-15, 15, color="0.92", zorder=0, label="Within the target")
    axes.axvline(0, color="0.5", linewidth=0.7)
    axes.invert_yaxis()
    canvas.legend(loc="outside right upper")

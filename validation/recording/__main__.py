"""What recording costs, and whether it is faithful: python -m validation.recording [STUDY...]

The studies are calls, lammps, cpu-clock and hpcc. They need Open MPI, two free cores, and
Debian's lammps, lammps-examples and hpcc.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from statistics import median, quantiles

import simspt
from simspt.capture.building import build_program
from simspt.capture.launching import launch
from simspt.capture.session import Probe

HERE = Path(__file__).resolve().parent
MELT = ["mpirun", "-np", "2", "lmp", "-in", "/usr/share/lammps/examples/melt/in.melt"]
HPCC_INPUT = "/usr/share/doc/hpcc/examples/_hpccinf.txt"


def printed(run: Callable[[int], object]) -> str:
    with tempfile.TemporaryFile("w+") as output:
        run(output.fileno())
        output.seek(0)
        return output.read()


def plainly(command: list[str]) -> str:
    return printed(lambda output: launch(command, output=output))


def in_pairs(command: list[str], pairs: int) -> list[tuple[str, str]]:
    """The output without and with the probe, which take turns to go first."""
    probe = Probe.build(command)

    def probed(command: list[str]) -> str:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            return printed(lambda output: probe.run(command, Path(folder), {}, output))

    orders = ((plainly, probed), (probed, plainly))
    outputs = ({way: way(command) for way in orders[pair % 2]} for pair in range(pairs))
    return [(output[plainly], output[probed]) for output in outputs]


def compiled(name: str) -> str:
    return str(build_program([HERE / name], Path(shutil.which("mpicc") or "mpicc")))


def calls() -> None:
    added: dict[str, list[float]] = {}
    for pair in in_pairs(["mpirun", "-np", "1", compiled("calls.c")], 15):
        plain, probed = (dict(line.split("\t") for line in text.splitlines()) for text in pair)
        for name in plain:
            added.setdefault(name, []).append(float(probed[name]) - float(plain[name]))
    for name, times in added.items():
        print(f"{name}: the probe adds {median(times):.0f} ns a call (target: 250 ns)")


def timer(output: str, pattern: str) -> float:
    return float(re.findall(pattern, output, re.MULTILINE)[0])


def lammps() -> None:
    loop = r"^Loop time of (\S+)"
    added = [timer(probed, loop) / timer(plain, loop) - 1 for plain, probed in in_pairs(MELT, 21)]
    low, middle, high = quantiles(added)
    print(
        f"LAMMPS melt: the probe adds {middle:.1%}, quartiles {low:.1%} to {high:.1%} (target: 3%)"
    )
    output = printed(lambda output: simspt.record(MELT, "melt.sspt", stdout=output))
    screening = simspt.screen("melt.sspt")
    first = screening.factors.iloc[0]
    share, own = first["time_s"] / 2 / screening.baseline_s, timer(output, r"^Pair .*\|(.*)$") / 100
    print(f"First in the screen: {first['name']}, {share:.1%} of the time; Pair timer {own:.1%}")


def cpu_clock() -> None:
    program, core = compiled("fixed_work.c"), str(min(os.sched_getaffinity(0)))
    crowded = ["mpirun", "-np", "2", "taskset", "-c", core, program]
    errors, stretches = [], []
    for _ in range(5):
        taken = printed(lambda fd: simspt.record(crowded, "cpu.sspt", clock="cpu", stdout=fd))
        real = float(plainly(["mpirun", "-np", "2", program]))
        errors.append(simspt.predict("cpu.sspt").baseline_s / real - 1)
        stretches.append(float(taken) / real)
    print(
        f"--clock cpu: one core took {median(stretches):.2f} times as long as two, "
        f"and predicted two within {median(errors):+.1%} (target: 10%)"
    )


def hpcc() -> None:
    shutil.copy(HPCC_INPUT, "hpccinf.txt")
    summary = simspt.record(["mpirun", "--oversubscribe", "-np", "4", "hpcc"], "hpcc.sspt")
    ideal = simspt.predict("hpcc.sspt", simspt.Scenario(machine="ideal"))
    print(
        f"hpcc: {summary.messages:,} messages, {summary.unmatched} unmatched; replayed run time "
        f"{ideal.baseline_s:.2f} s, and {ideal.predicted_s:.2f} s on an ideal network"
    )


def run_studies(studies: dict[str, Callable[[], None]]) -> None:
    """Those named on the command line, or all."""
    os.environ |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in sys.argv[1:] or studies:
            studies[name]()


if __name__ == "__main__":
    run_studies({"calls": calls, "lammps": lammps, "cpu-clock": cpu_clock, "hpcc": hpcc})

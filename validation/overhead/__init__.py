"""What recording adds to calls, locks and whole programs, and that it changes no output."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import median, quantiles

import numpy as np

import simspt
from validation.common.building import MELT, executable, number, printed, recorded
from validation.common.pages import span
from validation.common.study import Figures, Row, Setup

PAGE = "speed.md"
_HERE = Path(__file__).parent
_WATER = """#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
water
[ molecules ]
SOL {}
"""
_MDRUN = "gmx_mpi -quiet mdrun -ntomp 2 -reprod -pin off 2>/dev/null"


def measure(setup: Setup) -> Figures:
    setup.need("mpicc", "mpirun", "lmp", "pigz", "xz")

    def pairs(command: Sequence[str], usual: int) -> list[tuple[str, str]]:
        return _in_pairs(command, 1 if setup.quick else usual)

    np.random.default_rng(0).integers(16, size=6_000_000, dtype=np.uint8).tofile("data")
    figures = {
        "calls": _costs(pairs(["mpirun", "-np", "1", *executable(_HERE / "calls.c")], 15)),
        "threads": _costs(pairs(executable(_HERE / "locks.c", mpi=False), 5)),
        "lammps": _quartiles(pairs(MELT, 21), r"^Loop time of (\S+)"),
        "unchanged": {
            "pigz": _is_unchanged(["pigz", "-p2", "-k", "data"], "data.gz"),
            "xz": _is_unchanged(["xz", "-T2", "-0", "-k", "data"], "data.xz"),
        },
    }
    if setup.has("gmx", "gmx_mpi"):
        _prepare_water()
        crowded = "OMP_WAIT_POLICY=passive mpirun --bind-to none --mca mpi_yield_when_idle 1 -np 2"
        hybrid = ["sh", "-c", f"{crowded} {_MDRUN}"]
        figures["unchanged"]["GROMACS"] = _is_unchanged(hybrid, "confout.gro")
        alone = ["sh", "-c", f"mpirun --bind-to none -np 1 {_MDRUN}; cat md.log"]
        figures["gromacs"] = _quartiles(pairs(alone, 7), r"^ +Time: +\S+ +(\S+)")[1]
    return figures


def _in_pairs(command: Sequence[str], count: int) -> list[tuple[str, str]]:
    """The output without and with the probe, which take turns to go first."""
    orders = ((printed, recorded), (recorded, printed))
    outputs = ({way: way(command) for way in orders[pair % 2]} for pair in range(count))
    return [(output[printed], output[recorded]) for output in outputs]


def _costs(pairs: list[tuple[str, str]]) -> Figures:
    """The program prints a name and a figure on each line: nanoseconds, or KiB for its `peak`."""
    samples: dict[str, list[tuple[float, float]]] = {}
    for pair in pairs:
        plain, probed = (dict(line.split("\t") for line in text.splitlines()) for text in pair)
        for name in plain:
            samples.setdefault(name, []).append((float(plain[name]), float(probed[name])))
    return {
        name: {"alone": median(a for a, _ in values), "added": median(b - a for a, b in values)}
        for name, values in samples.items()
    }


def _quartiles(pairs: list[tuple[str, str]], timer: str) -> list[float]:
    """Of the share that the probe adds to the program's own timer."""
    added = [number(probed, timer) / number(plain, timer) - 1 for plain, probed in pairs]
    return quantiles(added) if len(added) > 1 else added * 3


def _is_unchanged(command: Sequence[str], result: str) -> bool:
    outputs = []
    for way in (printed, recorded):
        way(command)
        outputs.append(Path(result).read_bytes())
        Path(result).unlink()
    simspt.screen("run.sspt")  # The recording must also be of use.
    return outputs[0] == outputs[1]


def _prepare_water() -> None:
    os.environ["GMX_MAXBACKUP"] = "-1"
    printed(["gmx", "-quiet", "solvate", "-cs", "spc216.gro", "-box", "2.5", "-o", "water.gro"])
    Path("topol.top").write_text(_WATER.format(Path("water.gro").read_text().count("OW")))
    Path("grompp.mdp").write_text("nsteps=300\ndt=0.002\ncoulombtype=PME\nrcoulomb=0.7\nrvdw=0.7\n")
    printed(["gmx", "-quiet", "grompp", "-c", "water.gro", "-maxwarn", "3"])


def rows(figures: Figures) -> list[Row]:
    def added(costs: Figures, word: str = "") -> list[float]:
        return [cost["added"] for name, cost in costs.items() if word in name]

    calls, threads, unchanged = added(figures["calls"]), figures["threads"], figures["unchanged"]
    low, middle, high = figures["lammps"]
    found = [
        Row("An MPI call", f"{span(calls, '.0f')} ns", "250 ns", max(calls) <= 250),
        Row("An uncontended lock and unlock", f"{span(added(threads, 'lock'), '.0f')} ns"),
        Row("A marker", f"{span(added(threads, 'marker'), '.0f')} ns"),
        Row("A parallel region", f"{added(threads, 'region')[0] / 1e3:.1f} µs"),
        Row("A thread's start and join", f"{added(threads, 'join')[0] / 1e3:.0f} µs"),
        Row("Memory, over two million locks", f"{threads['peak']['added'] / 1024:.1f} MiB"),
        Row(
            "LAMMPS, two ranks",
            f"{middle:.1%}; quartiles {low:.1%} and {high:.1%}",
            "3%",
            middle <= 0.03,
        ),
    ]
    if "gromacs" in figures:
        found.append(Row("GROMACS, two threads", f"{figures['gromacs']:.1%}"))
    changed = ", ".join(name for name, same in unchanged.items() if not same)
    return [
        *found,
        Row(f"Changed output, of {', '.join(unchanged)}", changed or "none", "none", not changed),
    ]

"""What recording threads costs, and that it changes no output.

python -m validation.recording.threads [costs] [compressors] [gromacs]

It needs two free cores, and Debian's pigz, xz-utils and gromacs.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

import simspt
from simspt.capture.building import build_program
from validation.recording.__main__ import HERE, in_pairs, run_studies, timer

WATER = """#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
water
[ molecules ]
SOL {}
"""


def costs() -> None:
    flags = ["-fopenmp", f"-I{Path(simspt.__file__).with_name('include')}"]
    figures: dict[str, list[tuple[float, float]]] = {}
    for pair in in_pairs([str(build_program([HERE / "locks.c"], flags=flags))], 5):
        plain, probed = (dict(line.split("\t") for line in text.splitlines()) for text in pair)
        for name in plain:
            figures.setdefault(name, []).append((float(plain[name]), float(probed[name])))
    for name, pairs in figures.items():
        alone, added = median(a for a, _ in pairs), median(b - a for a, b in pairs)
        label, unit = ("Peak memory", "KiB") if name == "peak" else (name, "ns")
        print(f"{label}: {alone:,.1f} {unit}, and the probe adds {added:,.0f} {unit}")


def compare(name: str, command: list[str], result: str) -> None:
    """Run `command` alone and recorded, and screen the run."""
    outputs = []
    ways: tuple[Callable[[], object], ...] = (
        lambda: subprocess.run(command, check=True),
        lambda: simspt.record(command, "run.sspt"),
    )
    for way in ways:
        way()
        outputs.append(Path(result).read_bytes())
        Path(result).unlink()
    graph, screening = simspt.load("run.sspt"), simspt.screen("run.sspt")
    print(
        f"{name}: output {'unchanged' if outputs[0] == outputs[1] else 'CHANGED'}; "
        f"{len(graph.threads)} threads, {len(graph.ops):,} operations; "
        f"first in the screen: {screening.factors.iloc[0]['name']}"
    )
    if outputs[0] != outputs[1]:
        sys.exit(1)


def compressors() -> None:
    np.random.default_rng(0).integers(16, size=6_000_000, dtype=np.uint8).tofile("data")
    compare("pigz", ["pigz", "-p2", "-k", "data"], "data.gz")
    compare("xz", ["xz", "-T2", "-0", "-k", "data"], "data.xz")


def gmx(arguments: str) -> None:
    subprocess.run(["gmx", "-quiet", *arguments.split()], check=True, capture_output=True)


def gromacs() -> None:
    os.environ["GMX_MAXBACKUP"] = "-1"
    gmx("solvate -cs spc216.gro -box 2.5 -o water.gro")
    Path("topol.top").write_text(WATER.format(Path("water.gro").read_text().count("OW")))
    Path("grompp.mdp").write_text("nsteps=300\ndt=0.002\ncoulombtype=PME\nrcoulomb=0.7\nrvdw=0.7\n")
    gmx("grompp -c water.gro -maxwarn 3")
    mdrun = "gmx_mpi -quiet mdrun -ntomp 2 -reprod -pin off 2>/dev/null"
    crowded = "OMP_WAIT_POLICY=passive mpirun --bind-to none --mca mpi_yield_when_idle 1 -np 2"
    compare("GROMACS, 2 ranks of 2 threads", ["sh", "-c", f"{crowded} {mdrun}"], "confout.gro")
    alone = ["sh", "-c", f"mpirun --bind-to none -np 1 {mdrun}; cat md.log"]
    wall = r"^ +Time: +\S+ +(\S+)"
    added = median(
        timer(probed, wall) / timer(plain, wall) - 1 for plain, probed in in_pairs(alone, 7)
    )
    print(f"GROMACS, 1 rank of 2 threads: the probe adds {added:.1%}")


if __name__ == "__main__":
    run_studies({"costs": costs, "compressors": compressors, "gromacs": gromacs})

"""Building, running and recording real programs, in the current folder."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import simspt
from validation.common.measuring import run

PROGRAMS = Path(__file__).with_name("programs")
MELT = ["mpirun", "-np", "2", "lmp", "-in", "/usr/share/lammps/examples/melt/in.melt"]
_MARKERS = Path(simspt.__file__).with_name("include")


def executable(source: Path, mpi: bool = True) -> list[str]:
    """The words that run one process of `source`, which is compiled if it must be."""
    if source.suffix == ".py":
        return [sys.executable, str(source)]
    if source.name.startswith("in."):
        return ["lmp", "-in", str(source), "-log", "none", "-screen", "none"]
    compiler = ["mpicc"] if mpi else ["cc", "-fopenmp"]
    compiler = ["mpif90"] if source.suffix == ".f90" else [*compiler, f"-I{_MARKERS}"]
    binary = Path(source.stem).absolute()
    if not binary.exists():
        run([*compiler, "-O2", "-g", source, "-o", binary])
    return [str(binary)]


def printed(command: Sequence[str]) -> str:
    """The output of a run with no part of simspt loaded."""
    return run(command).answer[0]


def recorded(command: Sequence[str], **options: Any) -> str:
    """The output of a run that is recorded into run.sspt."""
    with tempfile.TemporaryFile("w+") as output:
        simspt.record(command, "run.sspt", stdout=output.fileno(), **options)
        output.seek(0)
        return output.read()


def number(output: str, pattern: str) -> float:
    return float(re.findall(pattern, output, re.MULTILINE)[0])


def elapsed(command: Sequence[str]) -> float:
    """The seconds that a program under programs/ measures for itself."""
    return number(printed(command), r"elapsed (\S+)")


def typical_recording(command: Sequence[str], among: int = 3) -> Any:
    """The middle one by length, as a stall of the host spoils a short recording."""
    simspt.record(command, "run.sspt", repeat=among, stdout=subprocess.DEVNULL)
    first = simspt.load("run.sspt")
    recordings = [replace(first, repeats=()), *first.repeats]
    return sorted(recordings, key=lambda graph: simspt.predict(graph).baseline_s)[among // 2]


def verified(recording: Any, command: Sequence[str], **options: Any) -> dict[str, Any]:
    """`verify` with all its runs, since to stop on agreement would flatter the errors."""
    journal = Path("journal.jsonl")
    result = simspt.verify(
        recording, command=command, all_runs=True, journal=journal, quiet=True, **options
    )
    journal.unlink()
    return result.to_dict()

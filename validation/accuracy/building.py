"""Building and recording the study's programs."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import simspt
from simspt.graph.graph import Graph
from simspt.graph.window import trim
from validation.accuracy.cases import Program

SOURCES = Path(__file__).with_name("programs")
_MARKERS = Path(simspt.__file__).with_name("include")
_SHARED_MEMORY = ("--mca", "pml", "ob1", "--mca", "btl", "self,vader")


def launch_command(program: Program, folder: Path) -> list[str]:
    """Build `program` in `folder`, and return the command that runs it."""
    command = [*_executable(program, folder), *program.arguments.split()]
    if not program.ranks:
        return command
    crowded = ["--oversubscribe"] if program.ranks > 2 else []
    return ["mpirun", "-np", str(program.ranks), *crowded, *_SHARED_MEMORY, *command]


def _executable(program: Program, folder: Path) -> list[str]:
    source = SOURCES / program.source
    if source.suffix == ".py":
        return [sys.executable, str(source)]
    if source.name.startswith("in."):
        return ["lmp", "-in", str(source), "-log", "none", "-screen", "none"]
    compiler = ["mpicc"] if program.ranks else ["cc", "-fopenmp"]
    compiler = ["mpif90"] if source.suffix == ".f90" else [*compiler, f"-I{_MARKERS}"]
    binary = folder / source.stem
    if not binary.exists():
        subprocess.run([*compiler, "-O2", "-g", source, "-o", binary], check=True, cwd=folder)
    return [str(binary)]


def typical_recording(command: list[str], folder: Path, among: int = 3) -> Graph:
    """The middle one by length, as a stall of the host spoils a short recording."""
    simspt.record(command, folder / "run.sspt", repeat=among, stdout=subprocess.DEVNULL)
    first = simspt.load(folder / "run.sspt")
    recordings = [replace(first, repeats=()), *first.repeats]
    return sorted(recordings, key=lambda graph: trim(graph, "mpi").span_ns)[among // 2]

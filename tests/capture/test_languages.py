"""One ring in every language and MPI, and the names that its sites get."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import simspt
from simspt.graph.tables import CollectiveKind


def assert_is_the_ring(run):
    sends, members = run.sends, run.members
    messages = zip(run.op_rank[sends.post], sends.dest, sends.tag, sends.size, strict=True)
    assert list(messages) == [(r, 1 - r, lap, 80 * lap) for r in (0, 1) for lap in range(1, 6)]
    assert run.unmatched == 0
    members = members.take(members.kind != CollectiveKind.BARRIER)
    assert list(zip(members.kind, members.size, members.is_root, strict=True)) == [
        *[(CollectiveKind.ALLREDUCE, 16, False)] * 10,
        (CollectiveKind.BCAST, 8, False),
        (CollectiveKind.BCAST, 8, True),
    ]


def assert_names_the_send(run, source):
    (site,) = (run.sites[index] for index in set(run.ops.site[run.sends.post]))
    assert (site.name, site.function, site.file) == ("pass_on:MPI_Send", "pass_on", str(source))
    lines = source.read_text().splitlines()
    assert "Send(" in "".join(lines[site.line - 1 - (source.suffix == ".F90") : site.line])


def test_c(recorded, compiled, mpirun, programs, capfd):
    run = recorded(*mpirun(2), compiled("ring.c"))
    assert capfd.readouterr().out == "sum 2\n"
    assert_is_the_ring(run)
    assert_names_the_send(run, programs / "ring.c")


def test_mpich_behind_a_script(recorded, compiled, need, tmp_path):
    script = tmp_path / "job"
    program = compiled("ring.c", compiler="mpicc.mpich")
    script.write_text(f"#!/bin/sh\n{need('mpirun.mpich')} -np 2 {program}\n")
    script.chmod(0o755)
    run = recorded(script)
    assert_is_the_ring(run)
    assert run.notes.provenance["mpi"].startswith("MPICH")


@pytest.mark.parametrize(
    ("mpi", "binding"), [(".openmpi", 1), (".openmpi", 2), (".openmpi", 3), (".mpich", 3)]
)
def test_fortran(recorded, need, programs, tmp_path, mpi, binding):
    source = programs / "ring.F90"
    build = [need(f"mpif90{mpi}"), "-g", "-O1", f"-DBINDING={binding}", source, "-o", "ring"]
    subprocess.run(build, cwd=tmp_path, check=True)
    spare = ["--oversubscribe"] * (mpi == ".openmpi")
    run = recorded(f"mpirun{mpi}", *spare, "-np", "2", tmp_path / "ring")
    assert_is_the_ring(run)
    assert_names_the_send(run, source)


def test_python(recorded, mpirun, programs):
    pytest.importorskip("mpi4py")
    run = recorded(*mpirun(2), sys.executable, programs / "ring.py")
    assert_is_the_ring(run)
    assert_names_the_send(run, programs / "ring.py")


def test_python_pickles_and_functions(recorded, mpirun, programs):
    pytest.importorskip("mpi4py")
    run = recorded(*mpirun(2), sys.executable, programs / "pickles.py")
    assert run.unmatched == 0
    assert np.count_nonzero((run.sends.size > 1000) & (run.sends.size < 1100)) == 10
    count = np.bincount(run.samples.site, run.samples.count)
    found = {site.name: (site, count[i]) for i, site in enumerate(run.sites) if not site.call}
    (step, more), (other, fewer) = found["Solver.step"], found["größe"]
    assert (Path(step.file).name, step.line, other.line) == ("pickles.py", 11, 17)
    assert 2 < more / fewer < 4.5


def test_ids_are_the_same_in_every_recording(recorded, compiled, mpirun):
    run = recorded(*mpirun(2), compiled("ring.c"), repeat=2, param={"n": "4096", "dt": 0.5})
    first, second = ({s.name: s.id for s in r.sites if s.call} for r in (run, *run.repeats))
    assert first == second
    assert run.notes.provenance["parameters"] == {"n": 4096, "dt": 0.5}


def test_a_stripped_program_gets_offsets_and_one_hint(recorded, compiled, mpirun):
    run = recorded(*mpirun(2), compiled("ring.c", "-s"))
    (site,) = (site for site in run.sites if site.call == "MPI_Send")
    assert site.name == f"ring+{site.addresses[0]:#x}:MPI_Send"
    assert sum("Stripped" in warning for warning in simspt.info(run).warnings) == 1


def test_cpp_names_are_as_short_as_they_can_be(recorded, need, mpirun, programs, tmp_path):
    build = [need("mpicxx"), "-g", "-DOMPI_SKIP_MPICXX", programs / "overloads.cpp", "-o", "app"]
    subprocess.run(build, cwd=tmp_path, check=True)
    run = recorded(*mpirun(1), tmp_path / "app")
    assert {site.name: site.function for site in run.sites if site.call == "MPI_Barrier"} == {
        "mesh::Halo::operator():MPI_Barrier": "mesh::Halo::operator()(int) const",
        "mesh::swap:MPI_Barrier:9": "mesh::swap(int)",
        "mesh::swap:MPI_Barrier:12": "mesh::swap(double)",
        "mesh::swap:MPI_Barrier:13": "mesh::swap(double)",
        "mesh::größe:MPI_Barrier": "mesh::größe()",
    }

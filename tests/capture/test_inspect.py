"""`inspect`, against the sources of planted programs and against their real recordings."""

import json
import os
import platform
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

import simspt
from simspt.cli.app import main
from simspt.support.errors import InputError

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="It reads x86 code.")
PROGRAMS = Path(__file__).parent / "programs"
inspected = cache(simspt.inspect)


@pytest.fixture(scope="module")
def built(need, tmp_path_factory):
    @cache
    def build(compiler, source, flags):
        path = tmp_path_factory.mktemp("inspected") / "app"
        command = [need(compiler), PROGRAMS / source, *flags.split(), "-o", path]
        subprocess.run(command, check=True, cwd=path.parent)
        return path

    return build


@pytest.fixture(scope="module")
def planted(built):
    return lambda flags="-g -O2": built("mpicc", "inspected.c", f"-fopenmp -pthread {flags}")


def saying(result, words):
    rows = result.factors[result.factors.kind == "function"]
    return set(rows.name[rows.reason.str.contains(words)])


@pytest.mark.parametrize(
    "flags", ["-g -O0", "-g -O2", "-O3 -fno-pie -no-pie", "-O2 -fno-plt -fcf-protection"]
)
def test_reasons_say_where_each_function_runs(planted, flags):
    result = inspected(planted(flags))
    factors = result.factors.set_index("name")
    assert result.factors.name[0] == "kernel"
    assert result.factors.score.is_monotonic_decreasing
    assert "between MPI_Bcast and MPI_Allreduce" in factors.reason["kernel"]
    assert factors.loop_depth[["kernel", "by_jump", "by_pointer", "at_start"]].tolist() == [
        4,
        2,
        2,
        1,
    ]
    assert saying(result, "one rank") == {"on_root", "on_saved_root", "on_given_root"}
    assert saying(result, "one thread") == {"on_master"}
    assert saying(result, "under a lock") - {"give"} == {"under_lock", "under_wrapped_lock"}
    assert {"in_thread", "after_lock"} <= saying(result, "in threads")
    assert "in_team" in saying(result, "in an OpenMP region")
    assert "by_pointer" in saying(result, "through a pointer")
    assert "unused" in saying(result, "Nothing is seen to call")
    score = factors.score
    assert score["under_lock"] > 2 * score["after_lock"] > 100 * score["unused"]
    assert score["on_root"] > score["on_others"] > score["at_start"]
    depths = result.synchronisations.groupby("call").loop_depth.max()
    assert depths[["MPI_Init", "MPI_Allreduce", "MPI_Barrier", "GOMP_parallel"]].tolist() == [
        0,
        1,
        1,
        1,
    ]


def recorded_ids(graph, program, kind):
    return {site.id for site in graph.sites if site.module == program.name and site.kind == kind}


@pytest.mark.parametrize("flags", ["-g -O2", "-O2 -s"])
def test_ids_are_those_of_a_recording(planted, recorded, mpirun, flags):
    program = planted(flags)
    graph, result = recorded(*mpirun(2), program), inspected(program)
    called = {
        site.id
        for site in graph.sites
        if site.module == program.name
        and site.kind == "call"
        and site.call.startswith(("MPI_", "pthread_", "GOMP_parallel"))
        and site.call != "GOMP_parallel_end"
    }
    assert len(called) >= 8
    assert called <= set(result.synchronisations.id)
    locks = set(result.factors.id[result.factors.kind == "lock"])
    assert len(locks) == 2
    assert recorded_ids(graph, program, "lock") == locks
    profile = simspt.sites(graph, kind="function").sites
    busy = profile[
        (profile.module == program.name) & (profile.time_s > 0.02 * profile.time_s.max())
    ]
    assert busy.id.iloc[0] == result.factors.id[0]
    assert set(busy.id) <= set(result.factors.id)
    loops = simspt.sites(graph, kind="loop").sites
    loops = loops[(loops.module == program.name) & (loops.time_s > 0.02 * profile.time_s.max())]
    assert len(loops) >= 4
    assert set(loops.id) <= set(result.factors.id)


def test_nameless_code_is_grouped_as_in_a_recording(need, recorded, tmp_path):
    data = tmp_path / "data"
    data.write_bytes(Path(__file__).read_bytes().hex().encode() * 300)
    profile = simspt.sites(recorded(need("pigz"), "-9p2", data), kind="function").sites
    assert profile.name[0].endswith(" under deflate")
    assert profile.id[0] in set(simspt.inspect("pigz").factors.id[:5])


def test_fortran_passes_its_rank_by_reference(built, recorded, mpirun):
    program = built("mpif90", "inspected.f90", "-g -O2 -fno-inline")
    result = simspt.inspect(program)
    assert saying(result, "one rank") == {"on_root"}
    calls = result.synchronisations
    assert dict(zip(calls.call, calls.loop_depth, strict=True)) == {
        "MPI_Allreduce": 1,
        "MPI_Init": 0,
        "MPI_Finalize": 0,
    }
    assert recorded_ids(recorded(*mpirun(2), program), program, "call") == set(calls.id)


@pytest.mark.parametrize("flags", ["-g -O2", "-O1 -fno-pie -no-pie"])
def test_virtual_functions_and_threads_of_cpp(built, flags):
    result = simspt.inspect(built("g++", "inspected.cpp", f"-pthread -fno-devirtualize {flags}"))
    depths = result.factors.set_index("name").loop_depth
    assert result.factors.name[0] == "Euler::advance"
    assert depths[["Euler::advance", "Euler::prepare"]].tolist() == [3, 1]
    assert "guarded" in saying(result, "under a lock") & saying(result, "in threads")
    assert {"pthread_create", "pthread_join"} <= set(result.synchronisations.call)


def test_a_launcher_is_read_with_its_own_library(planted, need, tmp_path):
    library = shutil.copy(planted("-g -O2 -shared -fPIC -Dmain=solve"), tmp_path / "libsolver.so")
    (tmp_path / "main.c").write_text(
        "int solve(int, char **); int main(int n, char **v) { return solve(n, v); }"
    )
    link = ["main.c", "-L.", "-lsolver", "-Wl,-rpath,$ORIGIN", "-o", "launcher"]
    subprocess.run([need("gcc"), *link], check=True, cwd=tmp_path)
    whole, alone = simspt.inspect(tmp_path / "launcher"), simspt.inspect(library)
    assert whole.libraries == [str(library)]
    assert whole.factors.id[0] == alone.factors.id[0]
    assert whole.factors.loc[0, ["name", "module"]].tolist() == ["kernel", "libsolver.so"]
    assert saying(whole, "one rank") == {"on_root", "on_saved_root", "on_given_root"}
    assert "kernel" not in set(simspt.inspect(tmp_path / "launcher", libraries=False).factors.name)
    library.unlink()
    assert "libsolver.so" in simspt.inspect(tmp_path / "launcher").warnings[0]


def test_the_command_takes_a_name_on_path(planted, monkeypatch, capsys):
    monkeypatch.setenv("PATH", f"{planted().parent}{os.pathsep}{os.environ['PATH']}")
    for extra in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            main(["inspect", "app", "--kind", "loop", *extra])
    text, brace, rest = capsys.readouterr().out.partition("{")
    assert "1. loop:inspected.c:19" in text
    names = [row["name"] for row in json.loads(brace + rest)["factors"]]
    assert names[:3] == [f"loop:inspected.c:{line}" for line in (19, 20, 21)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: b"#!/bin/sh\nexec app\n", "is a script"),
        (lambda _: b"time,rank\n", "not compiled code"),
        (lambda _: b"MZ" + bytes(99), "Windows"),
        (lambda good: good[:30], "cut short"),
        (lambda good: good[: len(good) // 2], "cut short"),
        (lambda good: good[:18] + bytes([183, 0]) + good[20:], "another processor .AArch64"),
        (lambda good: good[:16] + bytes([1, 0]) + good[18:], "object file"),
        (lambda good: good[:40] + bytes(8) + good[48:60] + bytes(4) + good[64:], "neither symbols"),
    ],
)
def test_a_file_of_another_kind_is_refused_in_words(planted, tmp_path, change, words):
    (tmp_path / "file").write_bytes(change(planted().read_bytes()))
    with pytest.raises(InputError, match=words):
        simspt.inspect(tmp_path / "file")


def test_what_is_no_file_is_refused_in_words(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    cases = {
        tmp_path: "folder",
        tmp_path / "pipe": "pipe",
        "no-such-program": "on PATH",
        "": "empty",
    }
    for name, words in cases.items():
        with pytest.raises(InputError, match=words):
            simspt.inspect(name)

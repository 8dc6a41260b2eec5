"""Call paths, against programs whose paths are known from their source."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import simspt
from simspt.capture.source_names import source_names
from simspt.engine.scenario import select
from simspt.graph.sites import UNKNOWN_CALLERS
from simspt.graph.tables import OpKind


def rows_to(run, row):
    return [*rows_to(run, run.paths.parent[row]), row] if row >= 0 else []


def names_to(run, row):
    rows = (each for each in rows_to(run, row) if not run.paths.is_loop[each])
    return tuple(run.sites[run.paths.site[each]].name for each in rows)


def paths_of(run, function):
    """The samples that it was charged, by their path down to it."""
    found, samples = Counter(), run.samples.take(~run.samples.in_system)
    for site, row, count in zip(samples.site, samples.path, samples.count, strict=True):
        if run.sites[site].name == function:
            names = names_to(run, row)
            found[names[: len(names) - names[::-1].index(function)]] += count
    return found


def line_of(path, mark):
    return next(n for n, text in enumerate(path.read_text().splitlines(), 1) if mark in text)


@pytest.fixture(scope="module")
def program(compiled):
    return compiled("paths.c", "-fopenmp", "-lm", "-fomit-frame-pointer", compiler="gcc")


@pytest.fixture(scope="module")
def library(compiled):
    return compiled("nameless.c", "-shared", "-fPIC", "-s", compiler="gcc")


@pytest.fixture(scope="module")
def plain(recorded, program):
    return recorded(program, "plain")


def test_samples_are_shared_among_callers_as_time_is(plain):
    found = paths_of(plain, "leaf")
    assert set(found) == {("main", each, "leaf") for each in ("heavy", "light", "realigned")}
    ratio = found["main", "heavy", "leaf"] / found["main", "light", "leaf"]
    assert ratio == pytest.approx(2, rel=0.3)
    assert set(paths_of(plain, "in_library")) == {("main", "in_library")}
    assert set(paths_of(plain, "sleeper")) == {("main", "sleeper")}


def test_a_path_holds_loops_lines_and_inlined_calls(plain, programs):
    paths, totals = plain.paths, Counter()
    for row, count in zip(plain.samples.path, plain.samples.count, strict=True):
        rows = rows_to(plain, row)
        names = (plain.sites[site].name for site in paths.site[rows])
        totals[tuple(zip(names, paths.line[rows], paths.is_loop[rows], strict=True))] += count
    expected = [
        ("main", "/* steps", True),
        ("main", "/* heavy call", False),
        ("heavy", "void heavy", False),
        ("leaf", "/* outer loop", True),
        ("leaf", "/* inlined call", False),
        ("inlined", "/* inner loop", True),
        ("inlined", "/* hot line", False),
    ]
    source = programs / "paths.c"
    assert max(totals, key=totals.get) == tuple((f, line_of(source, m), k) for f, m, k in expected)


def test_wrong_tables_signal_stacks_jumps_and_recursion(recorded, program):
    run = recorded(program, "hard")
    for kernel in ("without_table", "with_wrong_table"):
        assert set(paths_of(run, kernel)) == {("main", "driver", kernel)}
    assert set(paths_of(run, "jumper")) == {("main", "jumps", "jumper")}
    found = paths_of(run, "leaf")
    handled = {path for path in found if "handler" in path}
    assert {path[:2] for path in handled} == {("main", "interrupted")}
    recursive = found.keys() - handled
    assert {(path[0], *sorted(set(path[1:]))) for path in recursive} == {
        ("main", "even", "leaf", "odd")
    }
    assert max(map(len, recursive)) < 12


def test_a_program_without_unwind_tables_has_the_same_paths(recorded, compiled, plain):
    flags = "-O3", "-march=native", "-fno-asynchronous-unwind-tables", "-lm"
    run = recorded(compiled("paths.c", *flags, compiler="gcc"), "plain")
    for function in ("leaf", "in_library", "sleeper"):
        assert set(paths_of(run, function)) == set(paths_of(plain, function))


def test_the_unwinder_is_clean_and_needs_no_new_glibc(
    recorded, program, library, need, monkeypatch, capfd
):
    asked = [need("gcc"), "-print-file-name=libasan.so"]
    monkeypatch.setenv("LD_PRELOAD", subprocess.check_output(asked, text=True).strip())
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    flags = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all -DWITHOUT_FIND_OBJECT"
    monkeypatch.setenv("SIMSPT_CFLAGS", flags)
    run = recorded(program, "hard")
    assert set(paths_of(run, "without_table")) == {("main", "driver", "without_table")}
    recorded(program, "reload", library)
    assert capfd.readouterr().out == "done\n" * 2


@pytest.mark.parametrize("mode", ["coroutine", "deep"])
def test_incomplete_paths_are_counted(recorded, program, mode):
    run = recorded(program, mode)
    lost = sum(n for path, n in paths_of(run, "leaf").items() if "heavy" not in path)
    assert {path[0] for path in paths_of(run, "leaf") if "heavy" not in path} == {UNKNOWN_CALLERS}
    assert run.notes.provenance["incomplete_paths"] >= lost > 10
    assert any(UNKNOWN_CALLERS in warning for warning in run.notes.warnings)


def test_libraries_may_come_and_go(recorded, program, library):
    run = recorded(program, "reload", library)
    found = {tuple(dict.fromkeys(path)) for path in paths_of(run, "nameless under first_entry")}
    assert {path[:-2] for path in found} >= {("main", "reloads"), ("reloads",)}
    assert {path[-3] for path in found if UNKNOWN_CALLERS not in path} == {"reloads"}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_team_and_its_tasks_lie_under_their_opener(recorded, compiled, compiler):
    run = recorded(compiled("paths.c", "-fopenmp", "-lm", compiler=compiler), "team")
    found = {tuple(dict.fromkeys(path)) for path in paths_of(run, "leaf")}
    assert found == {("main", "solve", "share", "leaf"), ("main", "solve", "spawn", "leaf")}
    assert len(np.unique(run.ops.thread[run.samples.op])) == 2
    assert not [site.name for site in run.sites if "omp_fn" in site.name or ".omp" in site.name]


def test_nameless_code_is_grouped_under_its_nearest_named_caller(recorded, program, library):
    run = recorded(program, "nameless", library)
    charged = {run.sites[site].name: run.sites[site] for site in run.samples.site}
    first, second = (charged[f"nameless under {each}_entry"] for each in ("first", "second"))
    assert not [name for name in charged if "+0x" in name]
    assert (len(first.addresses), len(second.addresses)) == (4, 2)
    assert set(second.addresses) < set(first.addresses)
    chosen = select(run, f"nameless+{second.addresses[0]:#x}")
    assert {first, second} <= {run.sites[target.site] for target in chosen}


@pytest.mark.parametrize(("flags", "main"), [(["-g"], "weather"), ([], "main")])
def test_fortran_reads_as_its_source(recorded, programs, need, tmp_path, flags, main):
    options = ["-O1", "-fno-inline", "-fopenmp", f"-J{tmp_path}", *flags]
    subprocess.run(
        [need("gfortran"), *options, programs / "paths.f90", "-o", tmp_path / "f"], check=True
    )
    run = recorded(tmp_path / "f")
    assert set(paths_of(run, "inner")) == {("main", main, "advance", "physics::relax", "inner")}
    assert {path[:3] for path in paths_of(run, "physics::relax")} == {("main", main, "advance")}
    gains = [
        simspt.predict(run, speedup={f"under:{name}": "50%"}).predicted_s
        for name in ("advance", "advance_", "advance_/__physics_MOD_relax")
    ]
    assert gains == pytest.approx([gains[0]] * 3)
    (region,) = select(run, "__physics_MOD_relax._omp_fn.0:omp_parallel")
    assert run.sites[region.site].name == "physics::relax:omp_parallel"


def test_python_frames_and_native_ones_interleave(recorded, programs):
    run = recorded(sys.executable, programs / "paths.py")
    paths = {names_to(run, row): row for row in run.samples.path}
    packing = [path for path in paths if "deflate" in path]
    assert {path[1:3] for path in packing} == {("step", "pack")}
    rows = rows_to(run, paths[packing[0]])
    lines = run.paths.line[rows][~run.paths.is_loop[rows]]
    assert lines[2] == line_of(programs / "paths.py", "# packs")
    called_back = [path for path in paths if "compare" in path]
    assert called_back
    for path in called_back:
        assert path[1] == "step"
        assert any("sort" in name for name in path[2 : path.index("compare")])


def test_calls_have_their_paths(recorded, compiled, mpirun):
    run = recorded(*mpirun(1), compiled("paths_of_calls.c"))
    rows = Counter(run.ops.path[run.ops.kind == OpKind.MPI].tolist())
    found = Counter()
    for row, count in rows.items():
        found[names_to(run, row)] += count
    calls = {"set_up": 1, "step": 3000, "check": 1000}
    assert found == {("main", caller, "meet"): count for caller, count in calls.items()}


def test_paths_survive_trees_repeats_windows_and_files(program, tmp_path):
    command = ["sh", "-c", f"{program} team; {program} coroutine; true"]
    simspt.record(command, tmp_path / "run.sspt", repeat=2, stdout=subprocess.DEVNULL)
    simspt.convert(tmp_path / "run.sspt", tmp_path / "copy.sspt", window="1ms:")
    run = simspt.load(tmp_path / "copy.sspt")
    assert run.repeats
    for each in (run, *run.repeats):
        assert {path[1] for path in paths_of(each, "leaf")} == {"solve", "heavy", "coroutine"}


@pytest.mark.parametrize(
    ("symbol", "file", "name"),
    [
        ("dgemm_", None, "dgemm"),
        ("member_", "a.cpp", "member_"),
        ("__grid.halo_MOD_swap.constprop.0", None, "grid::swap"),
        ("solve_._omp_fn.2.lto_priv.0", "a.F90", "solve"),
        ("_QMgridPswap", None, "grid::swap"),
        ("_QMgridFswapPpack", None, "grid::pack"),
        ("_QPsolve..omp_par.1", None, "solve"),
        ("grid_mp_swap_", None, "grid::swap"),
        ("solve_IP_pack_", None, "pack"),
        ("L_solve__31__par_loop0_2_4", None, "solve"),
        ("solve.DIR.OMP.PARALLEL.LOOP.2.split13", None, "solve"),
        ("__nv_solve__F1L31_1_", None, "solve"),
        ("_ZN4Grid4swapEi.omp_outlined.3", None, "Grid::swap(int)"),
        ("_ZL4stepRi._omp_fn.0.cold", None, "step(int&)"),
        ("_ZN4rays5trace17h0123456789abcdefE.llvm.42", None, "rays::trace"),
        ("_RNvCs1234_4rays5trace", None, "rays::trace"),
    ],
)
def test_symbols_read_as_in_the_source(symbol, file, name):
    assert source_names([(symbol, file)])[symbol, file].name == name

"""Launches and ways of reaching MPI that are followed, and the true causes of the others."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import simspt
from simspt.capture.building import linked_mpis
from simspt.capture.elf import interpreter, needed_libraries
from simspt.capture.session import Probe
from simspt.support.errors import InputError

SHARED = ("-shared", "-fPIC")
MPICH = "mpicc.mpich"


@pytest.fixture(scope="module")
def ring(compiled):
    return compiled("ring.c", compiler=MPICH)


@pytest.fixture(scope="module")
def tool(compiled):
    return compiled("library.c", "-DTOOL", *SHARED, compiler=MPICH)


@pytest.fixture(scope="module")
def two(need):
    return [need("mpirun.mpich"), "-np", "2"]


def is_whole(run, messages):
    return (len(run.sends), run.unmatched, run.notes.provenance.get("partial")) == (
        messages,
        0,
        None,
    )


@pytest.mark.parametrize(
    "launch",
    [
        "env LD_PRELOAD={tool} {two} {ring}",
        "{two} env LD_PRELOAD={tool} {ring}",
        "{two} -genv LD_PRELOAD {tool} {ring}",
        "unset LD_PRELOAD; env -i PATH=$PATH LD_PRELOAD={tool} {two} {ring}",
        "{python} -c \"import os; os.environ['LD_PRELOAD']='{tool}'; os.system('{two} {ring}')\"",
    ],
    ids=["env", "in each rank", "-genv", "env -i", "system"],
)
def test_a_launch_that_preloads_another_tool(recorded, launch, two, ring, tool, capfd):
    text = launch.format(tool=tool, two=" ".join(two), ring=ring, python=sys.executable)
    assert is_whole(recorded("sh", "-c", text), 10)
    assert capfd.readouterr().out.count("the tool saw 5") == 2


def test_open_mpi_with_its_own_preload(recorded, compiled, mpirun, capfd):
    tool = compiled("library.c", "-DTOOL", *SHARED)
    assert is_whole(recorded(*mpirun(2), "-x", f"LD_PRELOAD={tool}", compiled("ring.c")), 10)
    assert capfd.readouterr().out.count("the tool saw 5") == 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("mpiexec -genvlist A ls", "-genvlist A,LD_PRELOAD,.*SIMSPT_FOLDER.* ls"),
        ("mpirun -np 2 ls -x LD_PRELOAD=x : -x LD_PRELOAD=x ls", ".*=x : -x LD_PRELOAD=@:x ls"),
        ("mpiexec -genv A sh -genv LD_PRELOAD x ls", "-genv A sh -genv LD_PRELOAD @:x ls"),
    ],
)
def test_a_launchers_options_bring_the_probe_to_other_hosts(tmp_path, need, capfd, given, expected):
    name, *words = given.split()
    launcher, probe = shutil.copy(need("echo"), tmp_path / name), Probe.build([])
    assert probe.run([launcher, *words], tmp_path, {}) == 0
    assert re.fullmatch(f"{expected}\n", capfd.readouterr().out.replace(str(probe.core), "@"))


def test_a_tool_inside_the_program_is_not_a_site(recorded, compiled, programs, two):
    program = compiled("ring.c", "-DTOOL", str(programs / "library.c"), compiler=MPICH)
    names = {site.name for site in recorded(*two, program).sites}
    assert "pass_on:MPI_Send" in names


@pytest.mark.parametrize("how", ["local", "deep"])
def test_mpi_in_a_plug_in(recorded, compiled, host, two, how):
    assert is_whole(recorded(*two, host, how, compiled("library.c", *SHARED, compiler=MPICH)), 6)


def test_mpi_through_a_handle(recorded, host, two, ring):
    (library,) = linked_mpis([str(ring)]).values()
    summary = simspt.info(recorded(*two, host, "handle", library))
    assert (summary.ranks, summary.collectives) == (2, 1)


def test_a_program_that_looks_for_mpi_or_openmp_finds_none(recorded, compiled, host):
    plug_in = compiled("library.c", "-DOPTIONAL", *SHARED, compiler="gcc")
    assert "asking" in [site.name for site in recorded(host, "ask", plug_in).sites]


def test_a_weak_reference_finds_an_mpi_that_is_there(recorded, compiled, two):
    program = compiled("small.c", "-DOPTIONAL", "-Wl,--no-as-needed", "-lmpich", compiler="gcc")
    assert recorded(*two, program).ranks == 2


@pytest.mark.parametrize("how", ["linked", "opened"])
def test_mpi_in_a_constructor_and_a_destructor(recorded, compiled, host, two, how):
    library = compiled("library.c", "-DBY_ITSELF", *SHARED, compiler=MPICH)
    linked = [compiled("small.c", "-DLINKED", str(library), compiler="gcc")]
    assert is_whole(recorded(*two, *(linked if how == "linked" else [host, "local", library])), 6)


def test_plug_ins_that_are_closed_keep_their_names(recorded, compiled, host):
    names = ["first", "other"]
    plug_ins = [compiled("library.c", f"-DWORK={name}", *SHARED, compiler="gcc") for name in names]
    run = recorded(host, "close", *plug_ins)
    sampled = dict.fromkeys(run.sites[site].name for site in run.samples.site)
    assert [name for name in sampled if name in [*names, "[unknown code]"]] == names


def test_regions_of_plug_ins_that_are_closed_keep_their_names(recorded, compiled, host):
    names, flags = ["first", "other"], ("-fopenmp", *SHARED)
    plug_ins = [compiled("library.c", f"-DTEAM={name}", *flags, compiler="gcc") for name in names]
    # With its own OpenMP, the host keeps the workers from one plug-in to the next.
    with_openmp = ["sh", "-c", 'LD_PRELOAD=libgomp.so.1 exec "$@"', "sh", host]
    run = recorded(*with_openmp, "close", *plug_ins, plug_ins[0])
    regions = [site.name for site in run.sites if site.kind == "region" and site.name != "closed"]
    assert sorted(name[:5] for name in regions) == names
    assert not run.notes.repairs


def test_closed_plug_ins_give_their_addresses_back(recorded, compiled, host):
    """Together they would take 15 GB."""
    large = [compiled("library.c", f"-DLARGE={mb}", *SHARED, compiler="gcc") for mb in (100, 200)]
    run = recorded("sh", "-c", 'ulimit -v 2000000; exec "$@"', "sh", host, "reopen", *large)
    assert "reopened" in [site.name for site in run.sites]


def test_a_program_started_through_the_dynamic_linker(recorded, two, ring):
    run = recorded(*two, os.fsdecode(interpreter(ring)).rstrip("\0"), ring)
    assert (is_whole(run, 10), run.notes.provenance["executable"]) == (True, str(ring))
    assert "pass_on:MPI_Send" in [site.name for site in run.sites]
    assert not any("static" in text for text in run.notes.warnings)


@pytest.mark.parametrize("name", ["env.x", "srun", "timeout", "libmpi_test", "python_like"])
def test_a_program_may_have_any_name(recorded, two, ring, tmp_path, name):
    run = recorded(*two, shutil.copy(ring, tmp_path / name))
    assert is_whole(run, 10)
    assert "pass_on:MPI_Send" in [site.name for site in run.sites]


def test_an_mpi_under_any_name_with_no_mpicc(recorded, two, ring, tmp_path, need, monkeypatch):
    ((name, library),) = linked_mpis([str(ring)]).items()
    other = "libvendor".ljust(len(name) - 3, "_") + ".so"
    for folder, source in (("lib", library), ("bin", ring)):
        copy = tmp_path / folder / (other if folder == "lib" else "ring")
        copy.parent.mkdir()
        copy.write_bytes(source.read_bytes().replace(name.encode(), other.encode()))
        copy.chmod(0o755)
    shown = subprocess.run([need(MPICH), "-show"], capture_output=True, text=True).stdout.split()
    (tmp_path / "include").symlink_to(next(word[2:] for word in shown if word.startswith("-I")))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "lib"))
    assert other in needed_libraries(copy)
    assert is_whole(recorded(*two, copy), 10)


@pytest.mark.parametrize(
    "beside", [[], ["-Wl,--no-as-needed", "-lmpich"]], ids=["alone", "and MPI"]
)
def test_a_serial_stub(recorded, compiled, beside):
    stub = compiled("library.c", "-DSTUB", *SHARED, compiler="gcc")
    run = recorded(compiled("small.c", "-DSTUBBED", str(stub), *beside, compiler="gcc"))
    assert run.ranks == 1
    assert simspt.predict(run).baseline_s > 0


def test_llvms_openmp_without_ompt_gives_a_run_and_a_warning(recorded, compiled):
    run = recorded(compiled("small.c", "-fopenmp", compiler="clang"), env={"OMP_TOOL": "disabled"})
    faster = simspt.predict(run, simspt.Scenario(speedup={"*": "50%"}))
    assert any("libomp" in text and "wrong" in text for text in faster.warnings)


def test_a_program_built_with_a_sanitizer(recorded, compiled):
    program = compiled("small.c", "-fopenmp", "-fsanitize=address", compiler="gcc")
    assert len(recorded(program).threads) == 2


def test_a_static_wrapper_is_no_obstacle(recorded, compiled, two, ring):
    assert is_whole(
        recorded(compiled("small.c", "-DWRAPPER", "-static", compiler="gcc"), *two, ring), 10
    )


def test_a_static_helper_of_a_rank_is_no_missed_job(recorded, compiled, two, ring, tmp_path):
    static = compiled("small.c", "-static", compiler="gcc")
    (tmp_path / "rank").write_text(f"{static}; exec {ring}")
    (tmp_path / "job").write_text(f"{' '.join(two)} {static}; {' '.join(two)} {ring}")
    runs = recorded(*two, "sh", tmp_path / "rank"), recorded("sh", tmp_path / "job")
    assert [any("ran unrecorded" in text for text in run.notes.warnings) for run in runs] == [
        False,
        True,
    ]


def test_the_wrong_launcher_is_named(mpirun, ring, tmp_path):
    with pytest.raises(simspt.SimsptError, match="launcher of the program's own MPI"):
        simspt.record([*mpirun(2), ring], tmp_path / "run.sspt")


@pytest.fixture
def unrecordable(compiled, tmp_path, need):
    def altered(at, byte):
        content = bytearray(compiled("small.c", compiler="gcc").read_bytes())
        content[at] = byte
        (tmp_path / "app").write_bytes(content)
        (tmp_path / "app").chmod(0o755)
        return tmp_path / "app"

    def set_user():
        if os.getuid():
            pytest.skip("only root can give a file away")
        os.chown(path := altered(4, 2), 65534, -1)
        path.chmod(0o4755)
        return path

    def static_mpi():
        (library,) = linked_mpis([str(compiled("ring.c", compiler=MPICH))]).values()
        archive = Path(library).with_name("libmpich.a")
        others = [f"-l:{name}" for name in needed_libraries(library) if not name.startswith("ld-")]
        return compiled("ring.c", str(archive), *others, "-Wl,--as-needed", "-s", compiler=MPICH)

    return {
        "statically linked": lambda: compiled("small.c", "-static", compiler="gcc"),
        "32-bit": lambda: altered(4, 1),
        "another kind of processor": lambda: altered(18, 22),
        "set-user-ID": set_user,
        "MPI linked in statically": static_mpi,
    }


HIDEABLE = ["statically linked", "set-user-ID", "MPI linked in statically"]


@pytest.mark.parametrize("cause", [*HIDEABLE, "32-bit", "another kind of processor"])
def test_the_true_cause_is_named_before_the_job_runs(unrecordable, two, tmp_path, capfd, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        simspt.record([*two, unrecordable[cause]()], tmp_path / "run.sspt")
    assert "probe saw" not in str(refusal.value)
    assert not capfd.readouterr().out


@pytest.mark.parametrize("cause", HIDEABLE)
def test_the_true_cause_is_found_behind_a_script(unrecordable, two, tmp_path, cause):
    (tmp_path / "job").write_text(f"{' '.join(two)} {unrecordable[cause]()}")
    with pytest.raises(InputError, match=cause):
        simspt.record(["sh", tmp_path / "job"], tmp_path / "run.sspt")


def test_static_linking_is_not_blamed_without_cause(tmp_path):
    with pytest.raises(InputError, match="never started MPI") as refusal:
        simspt.record(["sh", "-c", "echo /"], tmp_path / "run.sspt")
    assert "static" not in str(refusal.value)

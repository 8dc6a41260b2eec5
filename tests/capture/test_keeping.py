"""Every job becomes a run, and records stay until one holds them."""

import errno
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import simspt
from simspt.analysis.record import prepare
from simspt.capture import merging
from simspt.capture.launching import launch
from simspt.graph.graph import Graph
from simspt.support.errors import InputError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def job(compiled, need):
    """The line that runs the ring on some ranks."""
    ring = compiled("ring.c", compiler="mpicc.mpich")
    return lambda ranks: f"{need('mpirun.mpich')} -np {ranks} {ring}"


def files():
    return sorted(path.name for path in Path().iterdir())


def shapes(*paths):
    runs = map(simspt.load, paths)
    return [(run.ranks, len(run.sends), run.unmatched, 1 + len(run.repeats)) for run in runs]


def assert_can_be_merged(message):
    (folder,) = re.findall(r"--merge (\S+)", message)
    assert simspt.record(merge=folder, output="rescued.sspt").messages == 10


def test_each_job_is_a_run_and_no_other_file_is_replaced(cli, job, compiled):
    Path("run.2.sspt").write_text("mine")
    script = f"{compiled('small.c', '-fopenmp', compiler='gcc')}; {job(2)}; ls; {job(3)}; {job(2)}"
    runs = cli("record", "--json", "--", "sh", "-c", script).json["runs"]
    names = [run["file"] for run in runs]
    assert names == ["run.sspt", "run.3.sspt", "run.4.sspt", "run.5.sspt"]
    assert [run["program"] for run in runs] == ["ring", "ring", "ring", "small"]
    assert shapes(*names) == [(2, 10, 0, 1), (3, 15, 0, 1), (2, 10, 0, 1), (1, 0, 0, 1)]
    assert (files(), Path("run.2.sspt").read_text()) == (sorted([*names, "run.2.sspt"]), "mine")


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_jobs_at_once_keep_their_own_ranks(compiled, need, mpi):
    """Each job has a rank that starts late, so the order of starting would mix them up."""
    ring, lines = compiled("ring.c", compiler=f"mpicc.{mpi}"), []
    for name, late in (("a", 0), ("b", 1)):
        shutil.copy(ring, name)
        rank = f"[ ${{PMI_RANK:-$PMIX_RANK}} = {late} ] && sleep 0.3; exec ./{name}"
        own = f"TMPDIR=$(mktemp -d -p {Path.cwd()})"  # Two mpiruns race to make one folder.
        lines.append(f"{own} {need(f'mpirun.{mpi}')} -np 2 sh -c '{rank}' &")
    result = simspt.record(["sh", "-c", f"{' '.join(lines)} wait"], repeat=2)
    assert sorted(run.program for run in result.runs) == ["a", "b"]
    for saved in result.runs:
        run = simspt.load(saved.file)
        assert shapes(saved.file) == [(2, 10, 0, 2)]
        assert {
            site.module for each in (run, *run.repeats) for site in each.sites if site.call
        } == {saved.program}


def test_a_prepared_folder_may_hold_several_jobs(cli, job):
    environment = prepare("parts", job(2)).environment
    assert launch(["sh", "-c", f"{job(2)}; {job(2)}"], env=environment) == 0
    assert "holds 2 jobs" in simspt.info("parts").warnings[0]
    assert "run.2.sspt (ring, 2 ranks)" in cli("record", "--merge", "parts").out
    for log in Path("parts").glob("*.log"):  # As under a launcher that names no job.
        log.write_text(re.sub(r"(?m)^job\t.*\n", "", log.read_text()))
    simspt.record(merge="parts", output="unnamed.sspt")
    assert shapes("run.sspt", "run.2.sspt", "unnamed.sspt", "unnamed.2.sspt") == [(2, 10, 0, 1)] * 4


def test_a_repeat_that_fails_keeps_every_recording(cli, job):
    Path("run.partial.sspt").write_text("mine")
    outcome = cli("record", "--repeat", "3", "--", "sh", "-c", f"{job(2)}; mkdir once")
    assert outcome.status == 1
    assert "run.partial.2.sspt and run.partial.3.sspt" in outcome.err
    assert shapes("run.partial.2.sspt", "run.partial.3.sspt") == [(2, 10, 0, 1)] * 2
    assert Path("run.partial.sspt").read_text() == "mine"
    assert not list(Path().glob("*.parts"))


def test_a_job_that_cannot_be_merged_costs_no_other_its_run(cli, job):
    lose_a_rank = "rm $(grep -l '^rank.2' \"$SIMSPT_FOLDER\"/*.log)"
    outcome = cli("record", "--", "sh", "-c", f"{job(2)}; {job(3)}; {lose_a_rank}")
    (parts,) = Path().glob("*.parts")
    assert (outcome.status, shapes("run.sspt")) == (2, [(2, 10, 0, 1)])
    assert re.search(f"left no records.* is in run.sspt.*{parts.name}", outcome.err)


@pytest.mark.parametrize("status", [0, 5])
@pytest.mark.parametrize(
    ("owner", "step", "error"),
    [
        (Graph, "save", OSError(errno.ENOSPC, "No space left on device")),
        (merging, "merge", MemoryError()),
        (merging, "merge", InputError("It is damaged.")),
    ],
    ids=["full disk", "no memory", "bad records"],
)
def test_a_failure_after_the_job_says_where_the_records_are(job, owner, step, error, status):
    def fail(*_):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, step, fail)
        with pytest.raises((simspt.SimsptError, MemoryError)) as failure:
            simspt.record(["sh", "-c", f"{job(2)}; exit {status}"])
    assert_can_be_merged(getattr(failure.value, "__notes__", [str(failure.value)])[-1])


INTERRUPTED = """
import ctypes, os, signal, sys
from simspt.capture import merging
from simspt.cli.app import main

def merge(*_):
    if {stuck}:  # As in one long sort: only the thread that stands by gets the signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        ctypes.CDLL(None).system(b"kill -{number} %d; sleep 2" % os.getpid())
    signal.raise_signal({number})

signal.signal(signal.SIGINT, signal.default_int_handler)
merging.merge = merge
main()
"""


@pytest.mark.parametrize(("number", "stuck"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_during_the_merge_says_where_the_records_are(job, number, stuck):
    script = INTERRUPTED.format(number=int(number), stuck=stuck)
    command = [sys.executable, "-c", script, "record", "--", *job(2).split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 128 + number
    assert_can_be_merged(done.stderr)


def test_records_that_cannot_be_fetched_stay_on_their_hosts(job, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("simspt.capture.session._unpack", fail)
    with pytest.raises(simspt.SimsptError, match="No space left") as failure:
        simspt.record(job(2), local_folder="local")
    (folder,) = Path("local").resolve().iterdir()
    assert str(folder) in str(failure.value)
    assert simspt.record(merge=folder).messages == 10

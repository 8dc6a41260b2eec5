"""Real threads on one core. Their work is a set amount of CPU time, which no other load changes."""

import os
import shlex
import subprocess

import pytest

import simspt
from simspt.capture.building import PROBE_FOLDER


@pytest.fixture(scope="module")
def crowd(compiled, need):
    core = str(min(os.sched_getaffinity(0)))
    return [need("taskset"), "-c", core, compiled("crowd.c", "-O1", "-pthread", compiler="gcc")]


@pytest.mark.parametrize("forbidden", [False, True], ids=["switches", "sums"])
def test_one_busy_core_predicts_quiet_ones(recorded, crowd, monkeypatch, forbidden):
    if forbidden:
        monkeypatch.setenv("SIMSPT_NO_PERF", "1")
    rival = subprocess.Popen([*crowd[:3], "sh", "-c", "while :; do :; done"])
    try:
        run = recorded(*crowd)
    finally:
        rival.kill()
        rival.wait()
    bursts = run.cpu_times.take(~run.cpu_times.in_call)
    assert run.notes.provenance["cores"] == [1]
    assert bursts.runnable.sum() > 0.16e9
    assert bursts.running.sum() == pytest.approx(0.16e9, rel=0.15)
    assert bursts.blocked.sum() == pytest.approx(0.04e9, rel=0.25)
    result = simspt.predict(run, set={"cores": 2})
    assert result.predicted_s == pytest.approx(4 * 0.03, rel=0.15)
    assert 0.16 * 0.9 < result.baseline_s < 0.2 * 1.1


@pytest.mark.parametrize(("in_interrupts", "seconds"), [(0, 0.04), (900, 0.1)])
def test_time_that_a_hypervisor_steals_is_no_work(
    recorded, compiled, tmp_path, in_interrupts, seconds
):
    (stat := tmp_path / "stat").write_text(f"cpu  500 0 90 800 3 {in_interrupts} 7 40 0 0\n")
    run = recorded(compiled("stolen.c", "-O1", "-pthread", "-rdynamic", compiler="gcc"), stat)
    assert simspt.predict(run).baseline_s == pytest.approx(seconds, rel=0.25)


def test_ranks_whose_library_yields_leave_the_core_to_each_other(recorded, compiled, mpirun, crowd):
    if "--oversubscribe" not in mpirun(5):
        pytest.skip("Only Open MPI can be told to yield.")
    run = recorded(*mpirun(5), *crowd[:3], compiled("sleepers.c"))
    assert run.notes.provenance["mpi_yields"]
    assert simspt.predict(run).baseline_s == pytest.approx(20 * 5e-3, rel=0.2)


def test_work_until_a_deadline_is_not_shortened(recorded, crowd):
    run = recorded("sh", "-c", f"{shlex.join(map(str, crowd))} deadline; true")
    assert run.notes.provenance["cores"] == [1]  # The shell had more, but hardly used them.
    assert simspt.predict(run, set={"cores": 2}).predicted_s > 0.95 * 4 * 0.03


def test_a_child_that_no_handler_sees_does_not_touch_the_ring(recorded, crowd, capfd):
    recorded(*crowd, "fork")
    assert capfd.readouterr().out == "7\n"


def test_quotas_are_found_in_both_kinds_of_control_group(tmp_path, need):
    files = {
        "job/cpu.max": "150000 100000",
        "job/step/cpu.max": "max 100000",
        "cpu/cpu.cfs_quota_us": "50000",
        "cpu/cpu.cfs_period_us": "200000",
        "cpu/box/cpu.cfs_quota_us": "-1",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "main.c").write_text(
        '#include "affinity.c"\n#include <stdarg.h>\n__thread struct thread simspt_self;\n'
        "void simspt_log(const char *format, ...)"
        '{ va_list rest; va_start(rest, format); vprintf(format, rest); puts(""); }\n'
        'int main(int count, char **words) { simspt_log_quotas(".", words[1]); }\n'
    )
    subprocess.run([need("gcc"), f"-I{PROBE_FOLDER}", "main.c"], cwd=tmp_path, check=True)
    groups = "4:cpuset:/job\n3:cpuacct,cpu:/box/hidden\n0::/job/step\n"
    printed = subprocess.check_output([tmp_path / "a.out", groups], cwd=tmp_path, text=True)
    assert printed == "quota\t50000\t200000\t./cpu\nquota\t150000\t100000\t./job\n"

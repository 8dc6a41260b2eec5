import re
import resource

import pytest

import simspt
from simspt.engine.run import Outputs
from simspt.engine.scenario import Change
from simspt.support import memory
from simspt.support.errors import InputError
from tests.engine.programs import replay_of

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the files of a machine that has 8 GiB available."""
    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.delenv("SIMSPT_MEMORY", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".replace("HERE", str(tmp_path)))

    write({"meminfo": "MemTotal: 99999999 kB\nMemAvailable: 7340032 kB\nSwapFree: 1048576 kB"})
    return write


def test_the_machine_limits_where_no_group_does(machine):
    assert memory.available() == (8 * GIB, "this machine")
    memory.reserve(8 * GIB, "Work")
    with pytest.raises(InputError, match=r"Work needs about 9 GiB .* this machine leaves 8 GiB"):
        memory.reserve(9 * GIB, "Work")


def test_a_job_limits_its_steps_and_the_file_cache_is_free(machine):
    machine(
        {
            "self/cgroup": "0::/job/step",
            "self/mountinfo": "30 1 0:26 / HERE/groups rw shared:4 - cgroup2 cgroup2 rw",
            "groups/job/step/memory.max": "max",
            "groups/job/step/memory.current": GIB,
            "groups/job/memory.max": 4 * GIB,
            "groups/job/memory.current": 4 * GIB,
            "groups/job/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
        }
    )
    assert memory.available() == (3 * GIB, "the job's or container's limit")


def test_a_container_sees_its_own_version_1_group_as_the_root(machine):
    machine(
        {
            "self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/",
            "self/mountinfo": "40 36 0:36 /docker/abc HERE/groups rw - cgroup cgroup rw,memory",
            "groups/memory.limit_in_bytes": 3 * GIB,
            "groups/memory.usage_in_bytes": 2 * GIB,
            "groups/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
        }
    )
    assert memory.available()[0] == 2 * GIB


def test_ulimit_counts_address_space(machine, monkeypatch):
    machine({"self/status": "Name:\tpython\nVmSize:\t 1048576 kB"})
    monkeypatch.setattr(resource, "getrlimit", lambda _: (3 * GIB, resource.RLIM_INFINITY))
    assert memory.available() == (2 * GIB, "ulimit -v")


def test_the_variable_overrules_the_machine(machine, monkeypatch):
    machine({"self/status": "VmRSS:\t 1048576 kB"})
    monkeypatch.setenv("SIMSPT_MEMORY", "64GiB")
    assert memory.available()[0] == 63 * GIB
    monkeypatch.setenv("SIMSPT_MEMORY", "lots")
    with pytest.raises(InputError, match="SIMSPT_MEMORY: Cannot read 'lots'"):
        memory.available()


def test_a_file_is_refused_once_its_start_shows_the_cost(machine, tmp_path):
    forecast = memory.Forecast(tmp_path / "run.prv", total=10_000)

    def read(blocks):
        for block in blocks:  # Compiling the reader takes 500 MiB once, and each block 1 MiB.
            machine({"self/status": f"VmRSS: {(block + 500 * (block > 2)) * 1024} kB"})
            forecast.reached(block)

    read(range(1, 80))
    with pytest.raises(InputError, match=r"run\.prv needs about 9\.7 GiB"):
        read([80])


@pytest.fixture
def no_room(monkeypatch):
    def limit():
        monkeypatch.setattr(memory, "_NOT_WORTH_ASKING", 0)
        monkeypatch.setenv("SIMSPT_MEMORY", "1")

    return limit


def test_each_large_step_asks_first(no_room, tmp_path):
    graph = simspt.load("model:halo")
    graph.save(tmp_path / "run.sspt")
    fresh, lowered = replay_of(graph), replay_of(graph)
    lowered.run_times([Change()])
    no_room()
    for work, step in {
        "Building the model": lambda: simspt.load("model:halo"),
        "Reading": lambda: simspt.load(tmp_path / "run.sspt"),
        f"Replaying {len(graph.ops)} operations": lambda: simspt.predict(graph),
        "Replaying": lambda: fresh.run_times([Change()]),
        "A replay of": lambda: lowered.timeline(Change()),
        "Keeping 16 results for each of 9": lambda: lowered.responses(
            [Change()] * 9, Outputs(ranks=True)
        ),
    }.items():
        with pytest.raises(InputError, match=f"{work}.* needs about"):
            step()


def test_the_command_gives_the_estimate_and_writes_nothing(no_room, cli, tmp_path):
    no_room()
    outcome = cli("convert", "model:halo", tmp_path / "out.sspt")
    assert outcome.status == 2
    assert re.search(r"needs about \d+ KiB more memory, but SIMSPT_MEMORY leaves 0 B", outcome.err)
    assert not list(tmp_path.iterdir())

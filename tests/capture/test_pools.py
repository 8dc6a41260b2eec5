"""Real pools. Delays far longer than the run count the jobs that follow each other."""

import platform
from pathlib import Path

import pytest

import simspt

INCLUDE = f"-I{Path(simspt.__file__).with_name('include')}"


@pytest.fixture(scope="module")
def pools(compiled):
    return compiled("pools.c", INCLUDE, "-pthread", compiler="gcc")


def delays_paid(graph, *sites, **options):
    found = simspt.predict(graph, delay=dict.fromkeys(sites, "1000s"), **options)
    assert "free order" in found.method
    return round(found.predicted_s / 1000)


@pytest.mark.parametrize(
    ("way", "batches"),
    [
        ("counter", 1),
        ("semaphore", 1),
        ("condition", 2),
        ("holding", 2),
        ("daemon", 2),
        ("wrapped", 1),
    ],
)
def test_both_workers_share_the_jobs_that_one_had(recorded, pools, way, batches):
    graph = recorded(pools, way)
    assert delays_paid(graph, "short") == 6 * batches
    assert delays_paid(graph, "long") == batches
    assert delays_paid(graph, "short", "long") == 7 * batches
    assert delays_paid(graph, "short", set={"threads": 1}) == 12 * batches
    assert delays_paid(graph, "short", set={"threads": 4, "cores": 8}) == 3 * batches


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It reads x86 code.")
def test_jobs_that_only_sleep_are_seen_in_a_pool_on_an_atomic_counter(recorded, pools):
    found = simspt.predict(recorded(pools, "atomic"), speedup={"rest": "100%"})
    assert found.predicted_s < 0.75 * found.baseline_s  # Half, and 0.9 if they stayed.


@pytest.mark.parametrize("way", ["sum", "barrier"])
def test_work_that_cannot_move_stays(recorded, pools, way):
    assert delays_paid(recorded(pools, way), "short") == 12


@pytest.mark.parametrize("way", ["receive", "probe", "waitany"])
def test_a_master_answers_the_first_free_worker(recorded, compiled, mpirun, way):
    graph = recorded(*mpirun(3), compiled("master.c", INCLUDE), way)
    assert delays_paid(graph, "short") == 6
    assert delays_paid(graph, "short", "long") == 7

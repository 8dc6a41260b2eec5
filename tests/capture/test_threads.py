"""Real threaded programs. A delay far longer than a run shows its structure on any machine."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import simspt
from simspt.graph.tables import CollectiveKind
from simspt.support.errors import ProgramError

INCLUDE = f"-I{Path(simspt.__file__).with_name('include')}"


@pytest.fixture(scope="module")
def threaded(compiled):
    return compiled("threaded.c", INCLUDE, "-pthread", compiler="gcc")


@pytest.fixture(scope="module")
def openmp(compiled):
    return compiled("openmp.c", INCLUDE, "-fopenmp", compiler="gcc")


def visits(graph, kind):
    table = simspt.sites(graph).sites
    table = table[table.kind == kind]
    return dict(zip(table.name, table.visits, strict=True))


def delays_paid(graph, site, **options):
    """How many of a site's delays lie on the critical path."""
    return round(
        simspt.predict(graph, set={"cores": 64}, delay={site: "1000s"}, **options).predicted_s
        / 1000
    )


def replays_its_span(graph):
    """Less, at most, what the probe cost and what threads waited for cores."""
    span, probe = graph.span_ns / 1e9, graph.notes.provenance["probe_s"]
    margin = max(0.02 * span, 1e-3) + graph.cpu_times.runnable.sum() / 1e9
    predicted = simspt.predict(graph, order="recorded").predicted_s
    return span - probe - margin <= predicted <= span + margin


def test_locks_barriers_and_joins(recorded, threaded):
    graph = recorded(threaded, "everything")
    assert (graph.ranks, len(graph.threads)) == (1, 3)
    assert sorted(visits(graph, "lock").values()) == [1, 6, 6, 6]  # Nested holds count once.
    assert graph.holds.shared.sum() == 6
    assert (graph.members.kind == CollectiveKind.THREAD_BARRIER).all()
    assert np.bincount(graph.members.collective).tolist() == [2, 2, 2]
    assert replays_its_span(graph)
    assert delays_paid(graph, "everything:mutex") == 6
    assert delays_paid(graph, "everything:pthread_barrier_wait") == 3
    assert delays_paid(graph, "gate") == 1
    assert sorted(delays_paid(graph, name) for name in visits(graph, "lock") if "rw" in name) == [
        3,
        6,
    ]


@pytest.mark.parametrize("pattern", ["condition", "semaphore"])
def test_a_consumer_that_did_not_wait_still_needs_its_item(recorded, threaded, pattern):
    graph = recorded(threaded, pattern)
    both = simspt.predict(graph, delay={"produce@0:3": "1000s", "consume@0:3": "1000s"})
    assert round(both.predicted_s / 1000) == 2
    later = simspt.predict(graph, delay={"produce@0:3": "1000s", "consume@0:2": "1000s"})
    assert round(later.predicted_s / 1000) == 1  # Item 2 does not need item 3.


def test_a_countdown_waits_for_those_that_did_not_signal(recorded, threaded):
    graph = recorded(threaded, "countdown")
    assert round(simspt.predict(graph, delay={"quick": "9s", "consume": "9s"}).predicted_s) == 18


@pytest.mark.parametrize("head_start_ms", ["0", "30"])
def test_a_bounded_queue_keeps_its_order_and_capacity(recorded, threaded, head_start_ms):
    graph = recorded(threaded, "bounded", head_start_ms)

    def in_turn(consumed, produced):
        delay = {f"consume@0:{consumed}": "100s", f"produce@0:{produced}": "100s"}
        return simspt.predict(graph, delay=delay).predicted_s > 150

    # While item 0 is consumed, items 1 and 2 fill the queue and item 3 is made but must wait.
    assert [in_turn(0, item) for item in (2, 3, 4, 5)] == [False, False, True, True]
    assert [in_turn(item, 3) for item in (2, 3)] == [False, True]


def test_the_last_to_reach_a_barrier_made_by_hand_needs_the_others(recorded, threaded):
    graph = recorded(threaded, "gathering")
    assert round(simspt.predict(graph, delay={"quick": "9s", "after slow": "9s"}).predicted_s) == 18


def test_uncontended_locks_are_merged_and_still_counted(recorded, threaded):
    graph = recorded(threaded, "uncontended", "1000000")
    assert visits(graph, "lock") == {"hammer:mutex": 1_000_000}
    assert len(graph.ops) < 200_000
    assert simspt.predict(graph, delay={"hammer:mutex": "1ms"}).effect_s == pytest.approx(1000)


def test_locks_without_threads_are_not_recorded(recorded, threaded):
    assert not len(recorded(threaded, "alone", "10").holds)


def test_a_killed_job_leaves_a_run(threaded, tmp_path):
    with pytest.raises(ProgramError):
        simspt.record([threaded, "killed"], tmp_path / "run.sspt")
    graph = simspt.load(tmp_path / "run.sspt")
    assert graph.notes.provenance["partial"]
    assert graph.members.collective.max() == 9
    assert "meet_for_ever:mutex" in set(simspt.screen(graph, by="lock").factors.name)


def test_a_thread_that_never_ends_does_not_hold_up_the_run(recorded, threaded):
    graph = recorded(threaded, "watched")
    assert simspt.predict(graph, speedup={"solve": "100%"}).effect_s < -0.099


@pytest.mark.parametrize(("pattern", "place"), [("spinning", "spin"), ("staring", "stare")])
def test_a_spin_waits_for_a_thread_that_slept(recorded, threaded, pattern, place):
    graph = recorded(threaded, pattern)
    woken = graph.edges.take(graph.ops.thread[graph.edges.source] == 0).target
    assert f"{place}:spin" in {graph.sites[site].name for site in graph.ops.site[woken]}


def test_standard_threads(recorded, programs, need, tmp_path):
    source, program = programs / "standard_threads.cpp", tmp_path / "play"
    subprocess.run([need("g++"), "-O1", "-g", INCLUDE, source, "-o", program], check=True)
    graph = recorded(program)
    assert visits(graph, "region") == {"ping": 5, "pong": 5}
    assert {"main:pthread_create", "main:pthread_join"} <= set(visits(graph, "call"))
    assert set(visits(graph, "lock")) == {"play:mutex", "play:rwlock"}
    assert round(simspt.predict(graph, delay={"p?ng": "100s"}).predicted_s) == 1000


def test_parallel_regions(recorded, openmp):
    graph = recorded(openmp, "phases")
    assert len(graph.threads) == 3
    assert visits(graph, "lock") == {"phases:critical": 9}
    assert replays_its_span(graph)
    paid = {site: delays_paid(graph, site) for site in ("before", "inside", "serial", "*_parallel")}
    assert paid == {"before": 3, "inside": 9, "serial": 3, "*_parallel": 6}
    # Workers are inside the region that their leader marked.
    table = simspt.sites(graph).sites.set_index("name")
    assert table.time_s["solve"] >= table.time_s["before"] + table.time_s["inside"]


def test_task_dependences(recorded, openmp):
    graph = recorded(openmp, "diamond")
    assert replays_its_span(graph)
    for branch in ("major", "minor"):
        delay = dict.fromkeys(("split", branch, "merge"), "100s")
        assert round(simspt.predict(graph, delay=delay).predicted_s / 100) == 3


CONSTRUCTS = "9903 4950 14757 21 21\n55 4950 225 45 32\n"


def test_every_construct_gives_the_same_result(recorded, openmp, capfd):
    graph = recorded(openmp, "constructs")
    assert capfd.readouterr().out == CONSTRUCTS
    assert replays_its_span(graph)
    assert delays_paid(graph, "*:GOMP_ordered_end") == 10


@pytest.mark.parametrize("pattern", ["everything", "constructs"])
def test_injection_visits_each_site_as_often_as_the_recording(
    recorded, threaded, openmp, pattern, tmp_path
):
    command = [threaded if pattern == "everything" else openmp, pattern]
    graph = recorded(*command)
    delay = {site.id: "1us" for site in graph.sites if site.kind != "function"}
    options = {"together": True, "max_runs": 2, "journal": tmp_path / "journal", "quiet": True}
    result = simspt.verify(graph, command=command, delay=delay, **options)
    assert len(delay) > 10
    assert [text for text in result.warnings if "visit" in text] == []


def test_a_runtime_that_python_loads_privately(recorded, compiled):
    library = compiled("openmp.c", INCLUDE, "-fopenmp", "-shared", "-fPIC", compiler="gcc")
    arguments = "2, (c.c_char_p * 2)(b'', b'phases')"
    graph = recorded(
        sys.executable, "-c", f"import ctypes as c; c.CDLL('{library}').main({arguments})"
    )
    assert len(graph.threads) == 3
    assert visits(graph, "lock") == {"phases:critical": 9}  # And none of Python's.


def test_thread_multiple(recorded, compiled, mpirun):
    graph = recorded(*mpirun(2), compiled("multiple.c", INCLUDE, "-pthread"))
    assert graph.threads.rank.tolist() == [0, 0, 1, 1]  # None of MPI's own.
    assert (len(graph.sends), graph.unmatched, len(graph.holds)) == (40, 0, 0)
    both = simspt.predict(graph, delay={"first@0": "100s", "second@1": "100s"})
    assert round(both.predicted_s / 100) == 10


@pytest.mark.parametrize("command", ["pigz -p2 -b32 -c", "xz -T2 -0 --block-size=64KiB -c"])
def test_compressors_are_unchanged(need, tmp_path, command):
    data, run = tmp_path / "data", tmp_path / "run.sspt"
    np.random.default_rng(0).integers(16, size=400_000, dtype=np.uint8).tofile(data)
    words = [need(command.split()[0]), *command.split()[1:], data]
    with (tmp_path / "packed").open("wb") as packed:
        simspt.record(words, run, stdout=packed.fileno())
    plain = subprocess.run(words, capture_output=True, check=True).stdout
    assert (tmp_path / "packed").read_bytes() == plain
    assert replays_its_span(graph := simspt.load(run))
    assert not any("spin" in text for text in graph.notes.warnings)
    assert len(simspt.screen(run).factors)


def test_clean_under_sanitizers(
    recorded, compiled, threaded, openmp, need, monkeypatch, capfd, tmp_path
):
    asked = [need("gcc"), "-print-file-name=libasan.so"]
    runtime = subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    flags = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
    monkeypatch.setenv("SIMSPT_CFLAGS", flags)
    shell = ["sh", "-c", f'LD_PRELOAD=$LD_PRELOAD:{runtime} exec "$0" "$@"']
    options = {"ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0"}
    for command in (["everything"], ["condition"], ["semaphore"], ["uncontended", "20000"]):
        assert len(recorded(*shell, threaded, *command, env=options).threads) > 1
    hand_made = compiled("hand_made.c", "-O2", "-fopenmp", compiler="gcc")
    monkeypatch.chdir(tmp_path)
    for how, has_holds in (("file_overlaps", True), ("wavefront", False)):
        graph = recorded(*shell, hand_made, how, "200", "1", "1", env=options)
        assert (len(graph.holds) > 0, len(graph.edges) > 0) == (has_holds, True)
    recorded(*shell, openmp, "constructs", env=options)
    assert capfd.readouterr().out.endswith(CONSTRUCTS)


def test_a_critical_section_is_one_visit_however_often_it_waits(recorded, threaded):
    graph = recorded(threaded, "bounded", "30")
    calls = visits(graph, "call")
    assert any("pthread_cond_wait" in name for name in calls)
    locked = sum(count for name, count in calls.items() if "pthread_mutex_lock" in name)
    assert sum(visits(graph, "lock").values()) == delays_paid(graph, "*:mutex") == locked


def test_a_race_that_starts_at_a_barrier_is_unstable(recorded, compiled):
    result = simspt.stability(recorded(compiled("dead_heat.c", "-pthread", compiler="gcc")))
    assert result.unstable_sites.name.tolist() == ["race:mutex"]

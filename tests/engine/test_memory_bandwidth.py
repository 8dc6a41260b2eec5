"""A node's memory as a shared resource, against closed forms. Times are in milliseconds."""

from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.graph.pools import Takes, with_pools
from simspt.graph.profile_tables import Counters
from simspt.graph.program import Program
from simspt.graph.tables import OpKind, PoolKind, Pools, Threads
from simspt.growth import growth_of
from simspt.support.errors import InputError
from tests.engine.timed import Recording

ENGINES = pytest.mark.parametrize("engine", ["fast", "simpy"])
NODE = {"memory_bandwidth": "20GB/s", "core_bandwidth": "10GB/s"}
STREAMS = {"site_memory.stream": "100%", "site_memory.*": 0}
HOST = simspt.Machine(**NODE, **STREAMS)


def near(time):
    return pytest.approx(time, abs=0.05, rel=1e-3)


def predicted(graph, **options):
    return simspt.predict(graph, **options).predicted_s * 1e3


def bounded(graph, **options):
    result = simspt.predict(graph, **options)
    low, high = np.multiply(result.bounds_s, 1e3)
    return low, result.predicted_s * 1e3, high


def model(memory="100MB", ranks=4):
    mpi = Program(ranks)
    mpi.compute("10ms", name="stream", memory=memory)
    mpi.compute("5ms", name="solve")
    mpi.collective("barrier")
    return mpi.build()


def recording(*work, cores=None, steps=1):
    """Each rank's functions and their times, all on one node."""
    run = Recording(len(work), provenance={"cores": [cores]} if cores else {})
    for _ in range(steps):
        run.barrier(*({name: 1e3 * time for name, time in each.items()} for each in work))
    return replace(run.graph(), threads=Threads(np.arange(len(work)), np.zeros(len(work))))


def full_node():
    """Alone, `stream` takes 10 ms."""
    return recording(*[{"stream": 20, "solve": 5}] * 4)


@ENGINES
@pytest.mark.parametrize(
    ("memory", "settings", "time"),
    [
        ("100MB", {"ranks_per_node": 1}, 15),
        ("100MB", {"ranks_per_node": 2}, 15),
        ("100MB", {"ranks_per_node": 4}, 25),
        ("60MB", {"ranks_per_node": 4}, 17),
        ("100MB", {"ranks_per_node": 4, "cpu_speed": 5}, 21),
        ("60MB", {"ranks_per_node": 1, "cpu_speed": 2}, 6 + 2 + 2.5),
        ("200MB", {"ranks_per_node": 1}, 25),
        ("100MB", {"ranks_per_node": 4, "cores": 1}, 60),
        ("100MB", {"ranks_per_node": 4, "cores": 3}, 20 + 5 * 4 / 3),
    ],
)
def test_a_model_moves_its_bytes(engine, memory, settings, time):
    assert predicted(model(memory), set=NODE | settings, engine=engine) == near(time)


@ENGINES
def test_a_recording_replays_to_its_own_times(engine):
    times = np.random.default_rng(1).uniform(1, 20, (5, 3))
    run = recording(*({"stream": a, "half": b, "solve": c} for a, b, c in times), steps=3)
    host = simspt.Machine(**NODE, **STREAMS, **{"site_memory.half": "3GB/s"})
    result = simspt.predict(run, source_machine=host, engine=engine)
    assert result.baseline_s * 1e3 == near(simspt.predict(run).baseline_s * 1e3)
    assert predicted(run, source_machine=host, set={"ranks_per_node": 1}) < 900 * result.baseline_s


@ENGINES
@pytest.mark.parametrize(
    ("what_if", "time"),
    [
        ({"set": {"ranks_per_node": 2}}, 15),
        ({"set": {"memory_bandwidth": "x2"}}, 15),
        ({"set": {"memory_bandwidth": "x4"}}, 15),
        ({"set": {"memory_bandwidth": "x4", "core_bandwidth": "x2"}}, 10),
        ({"set": {"memory_bandwidth": "10GB/s"}}, 45),
        ({"set": {"cpu_speed": 5}}, 21),
        ({"speedup": {"solve": "100%"}}, 20),
        ({"speedup": {"stream": "50%"}}, 15),
        ({"speedup": {"stream@0": "100%"}}, 20),
        ({"delay": {"MPI_Barrier": "3ms"}}, 28),
        ({"set": {"site_memory.stream": 0}}, 15),
    ],
)
def test_bursts_are_unstretched_and_stretched_again(engine, what_if, time):
    found = bounded(full_node(), source_machine=HOST, engine=engine, **what_if)
    assert found == near((time,) * 3)


def test_a_compute_bound_neighbour_gains_nothing_from_a_faster_stream():
    run = recording(*[{"stream": 15}] * 3, {"solve": 30})
    assert predicted(run, source_machine=HOST, speedup={"stream": "50%"}) == near(30)
    assert predicted(run, source_machine=HOST, speedup={"solve": "90%"}) == near(15)


def test_unknown_demands_are_bounded_by_none_and_all():
    settings = NODE | {"ranks_per_node": 4}
    assert bounded(model(None), set=settings) == near((15, 15, 30))
    assert bounded(model(None), set=settings | {"memory_bandwidth": "1GB/s"})[::2] == near((15, 60))
    host = simspt.Machine(**NODE)
    assert bounded(full_node(), source_machine=host, set={"cpu_speed": 2}) == near((12.5, 12.5, 25))
    result = simspt.predict(full_node(), source_machine=host, set={"memory_bandwidth": "x2"})
    assert np.multiply(result.bounds_s, 1e3) == near([12.5, 25])
    assert "memory" in result.bounds_from[0]


@pytest.mark.parametrize("told", [{}, STREAMS])
@pytest.mark.parametrize(
    "settings",
    [
        {"memory_bandwidth": "x2"},
        {"memory_bandwidth": "x0.25"},
        {"memory_bandwidth": "5GB/s"},
        {"memory_bandwidth": "200GB/s", "core_bandwidth": "20GB/s"},
        {"memory_bandwidth": "30GB/s", "cpu_speed": 3},
    ],
)
def test_bounds_hold_where_the_source_is_unknown(settings, told):
    truth = predicted(full_node(), source_machine=HOST, set=settings)
    low, likely, high = bounded(full_node(), set=settings | told)
    assert low - 0.03 <= min(truth, likely) <= max(truth, likely) <= high + 0.03


def test_other_what_ifs_keep_their_answers_and_their_tape():
    host = simspt.Machine(**NODE)
    assert bounded(full_node(), source_machine=host, speedup={"stream@0": "100%"}) == near([25] * 3)
    assert bounded(full_node(), set={"cpu_speed": 2}) == near([12.5] * 3)
    latencies = {"latency": [f"{n}us" for n in range(1, 7)]}
    plain, stated = (
        simspt.sweep(full_node(), vary=latencies, source_machine=m) for m in (None, host)
    )
    assert plain.method == stated.method


def test_a_calibration_of_the_same_processor_stands_for_the_source():
    run = full_node()
    run = replace(run, notes=replace(run.notes, provenance={"processor": "model 1"}))
    same, other = (simspt.Machine(**NODE, **STREAMS, processor=f"model {n}") for n in (1, 2))
    assert bounded(run, machine=same) == near([25] * 3)
    assert predicted(run, machine=same, set={"memory_bandwidth": "x2"}) == near(15)
    assert np.ptp(bounded(run, machine=other)) > 10


@pytest.mark.parametrize(("moved", "time"), [(100e6, 10), (40e6, 20)])
def test_counters_give_the_demand(moved, time):
    """The first fills the memory, and so would have taken more."""
    run = recording(*[{"stream": 20}] * 4)
    run = replace(run, counters=Counters(np.flatnonzero(run.ops.work), memory_bytes=moved))
    options = {"source_machine": simspt.Machine(**NODE)}
    assert predicted(run, set={"memory_bandwidth": "x2"}, **options) == near(time)
    assert predicted(
        run, set={"memory_bandwidth": "4GB/s", "core_bandwidth": "4GB/s"}, **options
    ) == near(4 * moved / 4e6)


def test_a_cpu_clock_had_as_many_at_work_as_it_had_cores():
    run = recording(*[{"stream": 20}] * 32)
    notes = replace(run.notes, provenance={"clock": "cpu", "running_cores": 4})
    run = replace(run, ops=replace(run.ops, start=np.nan, end=np.nan), notes=notes)
    for packed, time in ((1, 10), (4, 20), (32, 160)):
        assert predicted(run, source_machine=HOST, set={"ranks_per_node": packed}) == near(time)


@pytest.mark.parametrize("divided", [1, 4])
def test_two_occupancies_give_the_demands(divided):
    lone = recording({"stream": 10 * divided, "solve": 5 * divided})
    for source in (None, simspt.Machine(**NODE)):
        options = {"memory_from": lone, "source_machine": source}
        assert predicted(full_node(), **options) == near(25)
        assert predicted(full_node(), set={"ranks_per_node": 1}, **options) == near(15)
        assert predicted(full_node(), speedup={"stream@0": "100%"}, **options) == near(20)


def test_occupancies_must_differ_and_be_of_one_program():
    with pytest.raises(InputError, match="Each run had 4"):
        simspt.predict(full_node(), memory_from=full_node())
    with pytest.raises(InputError, match="no code that both have did the same work"):
        simspt.predict(full_node(), memory_from=recording({"stream": 1, "solve": 0.2}))
    other = Recording(1)
    other.call(0, "Wtime", parse=1000)
    with pytest.raises(InputError, match="too little computation in common"):
        simspt.predict(full_node(), memory_from=other.graph())


def test_a_grown_run_does_not_take_a_fuller_node_for_more_work():
    runs = [recording(*[{"stream": 5 * ranks, "solve": 5}] * ranks, steps=3) for ranks in (2, 4, 8)]
    grown = growth_of(runs).to(64)
    for packed, time in ((2, 15), (8, 45), (16, 85)):
        found = predicted(grown, machine="ideal", set={"ranks_per_node": packed})
        assert found == pytest.approx(3 * time, rel=0.02)


def test_a_grown_run_is_unstretched_from_the_occupancy_of_its_input():
    grown = growth_of([full_node()], "weak").to(64)
    for packed, time in ((1, 15), (4, 25), (8, 45)):
        options = {"source_machine": HOST, "machine": "ideal", "set": {"ranks_per_node": packed}}
        assert predicted(grown, **options) == pytest.approx(time, rel=0.02)


def test_hooks_and_noise_share_the_memory_too():
    options = {"set": NODE | {"ranks_per_node": 4}}
    assert predicted(model(), hook=lambda _: None, **options) == near(25)
    assert predicted(model(), noise="uniform:1%", samples=5, **options) == pytest.approx(25, 0.02)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"site_memory.stream": "150%"}, "no share from 0% to 100%"),
        ({"site_memory.stream": "5"}, "no bandwidth"),
        ({"site_memory.straem": "5GB/s"}, "No site matches"),
        ({"memory_bandwidth": "0GB/s"}, "above zero"),
        ({"core_bandwidth": "+1GB/s"}, "no value yet"),
    ],
)
def test_bad_values_are_refused(settings, problem):
    with pytest.raises(InputError, match=problem):
        simspt.predict(model(), set=settings)


def test_a_machine_file_keeps_memory_and_demands(tmp_path):
    machine = simspt.Machine(name="m", memory_bandwidth="x2", core_bandwidth="9GB/s", **STREAMS)
    machine.save(tmp_path / "m.toml")
    assert simspt.Machine.load(tmp_path / "m.toml") == machine


def test_explain_says_how_long_computation_waited():
    run = recording(*[{"stream": 20, "solve": 30}] * 4)
    result = simspt.explain(run, source_machine=HOST)
    assert result.memory_wait_s * 1e3 == near(40)
    finding = result.findings.iloc[0]
    assert (finding["kind"], finding["name"]) == ("memory_bandwidth", "stream")
    assert "would save 20" in finding["text"]
    assert result.lost_cycles_s["waiting_for_cores"] == 0
    assert simspt.explain(run).memory_wait_s is None
    assert simspt.explain(run, source_machine=HOST, set={"ranks_per_node": 2}).memory_wait_s == 0


def test_impossible_counts_are_no_demand():
    run = full_node()
    run = replace(run, counters=Counters(np.flatnonzero(run.ops.work), memory_bytes=1e18))
    assert bounded(run, set={"cpu_speed": 2}) == near([12.5] * 3)


def test_parallel_code_moves_the_same_bytes():
    mpi = Program(4)
    mpi.collective("barrier")
    with mpi.on([0]):
        mpi.compute("40ms", name="stream", memory="400MB")
    mpi.collective("barrier")
    options = {"remedy": {"stream": "parallelise"}}
    assert predicted(mpi.build(), **options) == near(10)
    assert predicted(mpi.build(), set=NODE | {"ranks_per_node": 4}, **options) == near(20)


@ENGINES
@pytest.mark.parametrize(
    ("ranks", "settings", "speedup", "time"),
    [
        ([0, 0], {"threads": 10}, {}, 1 + 12 / 2),
        ([0, 0], {"threads": 10, "cores": 1}, {}, 14),
        ([0, 1], {"memory_bandwidth": "10GB/s"}, {}, 14),
        ([0, 1], {"memory_bandwidth": "10GB/s", "ranks_per_node": 1}, {}, 7),
        ([0, 1], {"memory_bandwidth": "10GB/s"}, {"job@0": "50%"}, 1.5 + 8 / 2 + 4),
    ],
)
def test_jobs_use_the_memory_of_their_worker(engine, ranks, settings, speedup, time):
    """Each worker does one job before the pool deals twelve."""
    run = Recording(2)
    for thread in [0, 1] * 7:
        run.call(thread, "take", kind=OpKind.SYNC, job=1000)
    graph = replace(run.graph(), threads=Threads(ranks, [0, 0]))
    asks = np.flatnonzero(graph.ops.kind == OpKind.SYNC)
    asks = asks[np.argsort(graph.ops.start[asks], kind="stable")]
    graph = with_pools(graph, Pools(np.array([PoolKind.QUEUE])), Takes(0 * asks, asks))
    host = simspt.Machine(**NODE, site_memory={"job": "100%"})
    options = {"source_machine": host, "engine": engine, "speedup": speedup}
    assert predicted(graph, set=settings, **options) == near(time)


def test_a_sweep_keeps_a_journal_with_a_second_occupancy(tmp_path):
    options = {"memory_from": recording({"stream": 10, "solve": 5}), "csv": tmp_path / "s.csv"}
    result = simspt.sweep(full_node(), vary={"ranks_per_node": [1, 4]}, **options)
    assert result.points.predicted_s.to_numpy() * 1e3 == near([15, 25])


def on_a_cpu_clock():
    run = recording(*[{"stream": 20}] * 8)
    notes = replace(run.notes, provenance={"clock": "cpu", "running_cores": 4})
    return replace(run, ops=replace(run.ops, start=np.nan, end=np.nan), notes=notes)


@pytest.mark.parametrize("what_if", [{"cpu_speed": 1.0001}, {"memory_bandwidth": "x1.0001"}])
@pytest.mark.parametrize(
    ("run", "source"),
    [
        (lambda: model(None), NODE | {"ranks_per_node": 4}),
        (lambda: model(None), {"memory_bandwidth": "2GB/s", "ranks_per_node": 4}),
        (on_a_cpu_clock, NODE),
        (on_a_cpu_clock, NODE | {"ranks_per_node": 8}),
        (on_a_cpu_clock, {}),
        (lambda: recording({"stream": 30}, *[{"stream": 9}, {"solve": 2}] * 2, steps=3), NODE),
    ],
)
def test_next_to_no_change_has_bounds_next_to_the_baseline(run, source, what_if):
    options = {"source_machine": simspt.Machine(**source)}
    baseline = predicted(run(), **options)
    assert bounded(run(), set=what_if, **options) == near([baseline] * 3)


def test_a_crowded_baseline_gains_from_the_faster_of_processors_and_memory():
    options = {"source_machine": simspt.Machine(**NODE, ranks_per_node=4)}
    for what_if, likely in (({"cpu_speed": 2}, 7.5), ({"memory_bandwidth": "x2"}, 15)):
        assert bounded(model(None), set=what_if, **options) == near((7.5, likely, 15))


def test_a_large_run_bounds_its_brief_bursts_and_minor_factors_in_bulk(monkeypatch):
    """Four ranks that all stream take twice as long."""
    monkeypatch.setattr("simspt.engine.cost.memory._MANY_BURSTS", 0)
    monkeypatch.setattr("simspt.analysis.screen.experiment._SMALL_GRAPH", 0)
    mpi, times = Program(4), {"main": 100} | {f"minor{n}": n / 20 for n in range(1, 13)}
    for name, time in times.items():
        mpi.compute("1ms", time, name=name)
    run, settings = mpi.build(), NODE | {"ranks_per_node": 4}
    assert bounded(run, set=settings)[2] == near(2 * sum(times.values()))
    factors = simspt.screen(run, set=settings, prescreen=False).factors.set_index("name")
    for name, time in times.items():
        assert factors.gain_bounds_s[name] == pytest.approx([time / 1e4, 2 * time / 1e4])

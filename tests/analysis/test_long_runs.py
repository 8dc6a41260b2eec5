"""The commands that fold over parts, against the same commands on the whole graph."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import simspt
from simspt.engine.cost.profiles import Folding
from simspt.engine.streaming import drift, part_strands, survey
from simspt.graph.parts import LongRun, in_parts
from simspt.graph.profile_tables import Samples
from simspt.graph.run_files import write_sspt
from simspt.graph.sites import Site
from simspt.graph.tables import OpKind
from simspt.machine.machine import Machine
from simspt.support.errors import InputError, TooLargeError
from tests.graph import long_runs

SOURCE = {"source_machine": Machine(latency="1us", bandwidth="10GB/s")}
example = cache(lambda pattern: long_runs.example(pattern, is_timed=True))


@pytest.fixture
def only_parts(monkeypatch):
    """So that no test passes by falling back on the whole run."""
    monkeypatch.setattr(drift, "available", lambda: (0, "the test"))
    monkeypatch.setattr(LongRun, "whole", lambda _: pytest.fail("It took the whole run."))


def both(command, graph, size=700, **options):
    return command(in_parts(graph, size), **options), command(graph, **options)


def sampled(graph):
    """Each of two functions fills its region, and one of them is sampled in a single burst."""
    names = [site.name for site in graph.sites]
    solve, pack = (np.flatnonzero(graph.ops.site == names.index(n)) for n in ("solve", "pack"))
    functions = [Site(f"f{name}", "function", name, module="a.out") for name in ("hot", "rare")]
    site = np.append(np.full(len(solve), len(names)), len(names) + 1)
    samples = Samples(np.append(solve, pack[3]), site)
    samples = samples.take(np.argsort(samples.op))
    return replace(graph, sites=(*graph.sites, *functions), samples=samples)


@pytest.mark.usefixtures("only_parts")
@pytest.mark.parametrize(
    "options",
    [
        {"speedup": {"rare": "70%"}},
        {"speedup": {"module:a.out": "20%"}},
        {"delay": {"solve@0-3:77": "1ms", "pack@2:0": "2ms"}},
        {"speedup": {"solve": "30%"}, "window": "2ms:7ms"},
        {"speedup": {"solve": "30%"}, "engine": "simpy"},
        {"set": {"power.busy": "9W", "power.idle": "2W"}},
    ],
    ids=str,
)
def test_predict(options):
    parts, whole = both(simspt.predict, sampled(example(long_runs.halo)), **options, **SOURCE)
    assert whole.effect_s or whole.energy_j
    assert parts.rank_finish_s == pytest.approx(whole.rank_finish_s, rel=1e-9)
    assert parts.bounds_s == pytest.approx(whole.bounds_s, rel=1e-9)
    assert (parts.energy_j or 0) == pytest.approx(whole.energy_j or 0, rel=1e-9)


@pytest.mark.usefixtures("only_parts")
@pytest.mark.parametrize(
    "options",
    [
        {"remedy": {"solve": "balance"}},
        {"remedy": {"MPI_Allreduce": "overlap+poll"}},
        {"set": {"cores": 2, "ranks_per_node": 4}},
        {"set": {"topology.kind": "torus", "topology.shape": "2x2", "bandwidth": "20MB/s"}},
    ],
    ids=str,
)
def test_what_changes_the_tasks_is_within_a_hundredth(options):
    parts, whole = both(simspt.predict, example(long_runs.halo), **options, **SOURCE)
    assert abs(whole.effect_s) > 0.02 * whole.baseline_s
    assert parts.predicted_s == pytest.approx(whole.predicted_s, rel=0.01)


@pytest.mark.usefixtures("only_parts")
def test_the_source_machine_is_estimated_once_for_all_parts():
    parts, whole = both(simspt.predict, example(long_runs.ring), set={"bandwidth": "x0.1"})
    assert parts.source_machine == whole.source_machine
    assert parts.predicted_s == pytest.approx(whole.predicted_s, rel=1e-3)


@pytest.mark.usefixtures("only_parts")
def test_each_rank_counts_from_its_own_mpi_init_in_whichever_part():
    graph = example(long_runs.early_receive)
    kind, barriers = graph.ops.kind.copy(), graph.members.post.reshape(-1, 2)
    kind[barriers[70]], kind[barriers[180]] = OpKind.INIT, OpKind.FINALIZE
    graph = replace(graph, ops=replace(graph.ops, kind=kind))
    parts, whole = both(simspt.predict, graph, 200, speedup={"solve": "50%"}, **SOURCE)
    assert whole.baseline_s < 0.5 * graph.span_ns / 1e9
    assert parts.rank_finish_s == pytest.approx(whole.rank_finish_s, rel=1e-9)


@pytest.mark.usefixtures("only_parts")
def test_a_visit_beyond_the_run_is_refused_with_the_whole_count():
    with pytest.raises(InputError, match=f"that rank has {long_runs.STEPS} visits"):
        simspt.predict(in_parts(example(long_runs.halo), 700), delay={"solve@1:120": "1ms"})


@pytest.mark.usefixtures("only_parts")
def test_sweep_of_a_file(tmp_path):
    graph, vary = example(long_runs.halo), {"latency": "1us..50us:4", "solve": "0%,40%"}
    write_sspt(in_parts(graph, 700), path := tmp_path / "long.sspt")
    parts = simspt.sweep(path, vary=vary, csv=tmp_path / "table.csv", **SOURCE)
    pd.testing.assert_frame_equal(parts.table, simspt.sweep(graph, vary=vary, **SOURCE).table)


@pytest.mark.usefixtures("only_parts")
@pytest.mark.parametrize(("by", "size"), [("function", 1400), ("call", 300)])
def test_screen(by, size):
    parts, whole = both(simspt.screen, sampled(example(long_runs.halo)), size, by=by, **SOURCE)
    columns = ["name", "time_s", "effect_s", "gain_s", "ceiling_s"]
    pd.testing.assert_frame_equal(parts.factors[columns], whole.factors[columns])
    assert list(parts.remedies.remedy) == list(whole.remedies.remedy) != []
    for (low, high), gain in zip(parts.remedies.gain_bounds_s, whole.remedies.gain_s, strict=True):
        assert 0.98 * low < gain < 1.02 * high < 2 * gain


@pytest.mark.usefixtures("only_parts")
@pytest.mark.parametrize("pattern", [long_runs.double_buffers, long_runs.mutex])
def test_sites_and_info(pattern):
    graph = sampled(example(pattern))
    parts, whole = both(simspt.sites, graph, 300)
    pd.testing.assert_frame_equal(
        *(each.sites.set_index("id").sort_index() for each in (parts, whole))
    )
    parts, whole = (each.to_dict() for each in both(simspt.info, graph, 300))
    assert parts.pop("computation_s") == pytest.approx(whole.pop("computation_s"))
    assert parts == whole


@pytest.mark.usefixtures("only_parts")
@pytest.mark.parametrize("pattern", [long_runs.master, long_runs.pool])
def test_a_pool_is_told_from_a_fixed_partition_by_the_whole_run(pattern):
    parts, whole = both(simspt.predict, example(pattern), speedup={"solve@1": "-100%"}, **SOURCE)
    assert (whole.predicted_s < 1.4 * whole.baseline_s) == (pattern is long_runs.pool)
    assert parts.predicted_s == pytest.approx(whole.predicted_s, rel=0.02)


@pytest.fixture
def no_strands(monkeypatch):
    """As for threads that compete for more than locks."""
    monkeypatch.setattr(part_strands, "_MOST_STRANDS", 0)


@pytest.mark.usefixtures("only_parts")
@pytest.mark.parametrize("what_if", [{"speedup": {"solve": "90%"}}, {"delay": {"add": "9us"}}])
def test_threads_that_drift_apart_meet_at_their_lock_as_in_the_whole_run(what_if):
    parts, whole = both(simspt.predict, example(long_runs.shifts), 300, **what_if)
    assert parts.baseline_s == pytest.approx(whole.baseline_s, rel=0.002)  # Ties may differ.
    assert parts.predicted_s == pytest.approx(whole.predicted_s, rel=0.002)


@pytest.mark.usefixtures("only_parts")
def test_a_remedy_at_the_threads_own_pace_is_as_in_step_where_none_drifts(monkeypatch):
    run, remedy = in_parts(example(long_runs.mutex), 700), {"solve": "balance"}
    found = simspt.predict(run, remedy=remedy)
    monkeypatch.setattr(part_strands, "_MOST_STRANDS", 0)
    in_step = simspt.predict(run, remedy=remedy)
    assert found.predicted_s != in_step.predicted_s
    assert found.predicted_s == pytest.approx(in_step.predicted_s, rel=0.01)


@pytest.mark.usefixtures("no_strands")
def test_other_threads_that_drift_apart_are_replayed_whole():
    parts, whole = both(simspt.predict, example(long_runs.shifts), 300, speedup={"solve": "90%"})
    assert parts.predicted_s == whole.predicted_s


@pytest.mark.usefixtures("only_parts", "no_strands")
def test_or_else_the_bounds_cover_the_drift():
    parts, whole = both(simspt.predict, example(long_runs.shifts), 300, speedup={"solve": "90%"})
    assert parts.predicted_s > 1.1 * whole.predicted_s
    assert parts.bounds_s[0] <= whole.predicted_s <= parts.bounds_s[1]
    assert "drift" in parts.bounds_from[0]


@pytest.mark.usefixtures("only_parts", "no_strands")
@pytest.mark.parametrize("engine", ["fast", "simpy"])
def test_the_bounds_of_a_drift_reach_down_to_threads_that_never_meet(engine):
    graph = example(long_runs.shifts)
    found = simspt.predict(in_parts(graph, 300), speedup={"solve": "90%"}, engine=engine)
    ops, solve = graph.ops, [site.name for site in graph.sites].index("solve")
    alone = np.bincount(ops.thread, ops.work * np.where(ops.site == solve, 0.1, 1)).max()
    assert found.bounds_s[0] <= alone / 1e9 * 1.001


def test_what_cannot_fold_takes_the_whole_run_or_is_refused():
    graph = long_runs.example(long_runs.halo, is_timed=False)
    parts, whole = both(simspt.predict, graph, noise="uniform:5%", samples=2)
    assert parts.predicted_s == whole.predicted_s
    endless = replace(in_parts(graph), stated_weights=[10**9])
    with pytest.raises(TooLargeError, match=r"Noise needs the whole run.* needs about \d+ TiB"):
        simspt.predict(endless, noise="uniform:5%")


@pytest.mark.usefixtures("only_parts")
@pytest.mark.parametrize("is_sparse", [True, False])
def test_functions_that_take_turns_in_one_burst_are_told_apart(is_sparse, monkeypatch):
    """Every third `solve` runs `hot`, which the samples of all parts together show."""
    monkeypatch.setattr(survey, "MOST_SAMPLED_BURSTS", 10**6 * is_sparse)
    graph = sampled(example(long_runs.halo))
    solve = graph.samples.op[graph.samples.site == len(graph.sites) - 2]
    is_hot = np.arange(len(solve)) % 3 == 0
    seen = np.random.default_rng(0).random(len(solve)) < (0.15 if is_sparse else 0.9)
    graph = replace(graph, samples=Samples(solve, len(graph.sites) - 1 - is_hot).take(seen))
    found = simspt.sites(in_parts(graph, 350 if is_sparse else 1400)).sites.set_index("name").time_s
    assert found["hot"] == pytest.approx(graph.ops.work[solve[is_hot]].sum() / 1e9, rel=1e-9)


@pytest.mark.usefixtures("only_parts")
def test_kinds_within_kinds_are_those_of_the_whole():
    """Long bursts run `hot` in every other step, and short ones in the late steps."""
    graph = sampled(example(long_runs.halo))
    solve = graph.samples.op[graph.samples.site == len(graph.sites) - 2]
    step, is_long = np.arange(len(solve)) % long_runs.STEPS, graph.ops.work[solve] > 2**15
    is_hot = np.where(is_long, step % 2 == 0, step > 100)
    graph = replace(graph, samples=Samples(solve, len(graph.sites) - 1 - is_hot))
    graph = replace(graph, samples=graph.samples.take(np.arange(len(solve)) % 7 < 5))
    parts, whole = (each.sites.set_index("name").time_s for each in both(simspt.sites, graph))
    assert parts["hot"] == pytest.approx(whole["hot"], rel=1e-9)
    assert whole["hot"] == pytest.approx(graph.ops.work[solve[is_hot]].sum() / 1e9, rel=0.05)


@pytest.mark.usefixtures("only_parts")
def test_the_profiles_of_a_run_are_not_made_again_for_each_part(monkeypatch):
    made, profiles = [], Folding.profiles
    monkeypatch.setattr(Folding, "profiles", lambda *given: made.append(1) or profiles(*given))
    graph, counts = sampled(example(long_runs.halo)), []
    for size in (2800, 700):
        simspt.sites(in_parts(graph, size))
        counts.append(len(made))
        made.clear()
    assert counts[0] == counts[1] > 0


@pytest.mark.usefixtures("only_parts")
def test_workers_of_a_cluster_replay_the_parts():
    distributed = pytest.importorskip("distributed")
    graph, vary = sampled(example(long_runs.halo)), {"module:a.out": "0%..60%:3"}
    local = {"n_workers": 1, "processes": False, "protocol": "inproc", "dashboard_address": None}
    with distributed.LocalCluster(**local) as cluster:
        far = simspt.sweep(in_parts(graph, 1400), vary=vary, scheduler=cluster.scheduler_address)
        assert any("evaluate" in name for name in cluster.scheduler.task_prefixes)
    pd.testing.assert_frame_equal(far.table, simspt.sweep(in_parts(graph, 1400), vary=vary).table)

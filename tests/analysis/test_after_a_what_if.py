"""What a what-if leaves of each site: in `screen`'s shares, and in a predicted run."""

from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.graph.profile_tables import Samples
from simspt.graph.sites import SiteTable
from simspt.machine.machine import with_settings
from simspt.machine.parameters import RATES, TIMES
from simspt.machine.targets import retuned

FREE = {"source_machine": "ideal"}
WHAT_IFS = [
    {"speedup": {"ka": "100%"}},
    {"speedup": {"ka": "100%", "kb": "100%"}, "delay": {"loop": "2ms"}},
    {"speedup": {"ka": "50%", "kb": "-50%"}},
    {"speedup": {"ka@1": "70%", "k?": "20%"}},
    {"speedup": {"[kl]*": "30%", "loop@0:2": "90%"}},
    {"delay": {"meet": "5ms", "loop@1:3": "40ms"}},
    {"set": {"site_speed.kb": 4, "cpu_speed": 1.5}},
    {"set": {"site_transfer.loop": "3ms"}},
]


def sampled(*ranks, rounds=10):
    """Each rank has bursts with these samples of 1 ms: too few for a profile of their own."""
    builder, functions = simspt.GraphBuilder(len(ranks)), SiteTable()
    for _ in range(rounds):
        for rank, counts in enumerate(ranks):
            builder.compute(rank, f"{sum(counts.values())}ms", name="loop")
        builder.collective("barrier", name="meet")
    graph = builder.build()
    rows = [
        (op, len(graph.sites) + functions.add("function", name), count)
        for op in np.flatnonzero(graph.ops.work)
        for name, count in ranks[graph.op_rank[op]].items()
    ]
    sites = graph.sites + functions.freeze()
    return replace(graph, sites=sites, samples=Samples(*zip(*rows, strict=True)))


@pytest.fixture(scope="module")
def run():
    return sampled({"ka": 5, "kb": 5}, {"ka": 6, "kb": 2, "other": 1})


def by_name(screening, column):
    return screening.factors.set_index("name")[column].to_dict()


@pytest.mark.parametrize("what_if", WHAT_IFS)
def test_a_predicted_run_screens_as_the_original_does_under_the_what_if(run, what_if, tmp_path):
    simspt.convert(run, tmp_path / "predicted.sspt", **what_if, **FREE)
    original = simspt.screen(run, **what_if, **FREE)
    predicted = simspt.screen(tmp_path / "predicted.sspt", **FREE)
    for column in ("time_s", "time_share", "gain_s", "ceiling_s"):
        expected, found = by_name(original, column), by_name(predicted, column)
        assert {name: found.get(name, 0) for name in expected} == pytest.approx(expected, abs=1e-6)


def test_a_run_that_is_predicted_twice_has_one_function_for_its_delays(run, tmp_path):
    first = simspt.convert(run, tmp_path / "1.sspt", delay={"loop": "1ms"}, **FREE)
    simspt.convert(tmp_path / "1.sspt", tmp_path / "2.sspt", delay={"loop": "2ms"}, **FREE)
    times = simspt.sites(tmp_path / "2.sspt", kind="function").sites.set_index("name").time_s
    assert times.to_dict() == pytest.approx(
        {"ka": 0.11, "kb": 0.07, "other": 0.01, "[delay]": 0.06}, abs=1e-6
    )
    assert any("delays are computation" in warning for warning in first.warnings)


def test_only_a_real_run_gets_a_command_to_verify_it(run, tmp_path):
    launched = replace(run, notes=replace(run.notes, provenance={"command": ["./solver"]}))
    simspt.convert(launched, tmp_path / "predicted.sspt", speedup={"ka": "50%"}, **FREE)
    assert simspt.screen(launched, **FREE).verify_command.endswith("-- ./solver")
    assert simspt.screen(tmp_path / "predicted.sspt", **FREE).verify_command is None


def test_another_network_leaves_the_samples_alone(run, tmp_path):
    simspt.convert(run, tmp_path / "slow.sspt", set={"latency": "1ms"}, **FREE)
    assert simspt.info(tmp_path / "slow.sspt").samples == simspt.info(run).samples


def test_shares_and_advice_are_those_under_the_what_if(run):
    result = simspt.screen(run, speedup={"ka": "100%"}, **FREE)
    assert by_name(result, "time_s") == pytest.approx({"ka": 0, "kb": 0.07, "other": 0.01})
    assert by_name(result, "time_share") == pytest.approx({"ka": 0, "kb": 7 / 8, "other": 1 / 8})
    assert result.conclusion.startswith("Work on kb")
    named = simspt.screen(run, factor=["ka@1", "loop", "meet@0"], speedup={"ka": "50%"}, **FREE)
    assert by_name(named, "time_s") == pytest.approx({"ka@1": 0.03, "loop": 0.135, "meet@0": 0.075})


@pytest.mark.parametrize("treatment", ["10%", "-10%"])
def test_intervals_stop_where_their_figures_must(treatment):
    first, *others = (sampled({"ka": length, "kb": 2}) for length in (1, 2, 30))
    result = simspt.screen(replace(first, repeats=tuple(others)), treatment=treatment, **FREE)
    margin = 4.303 * np.std([0.03, 0.04, 0.32], ddof=1) / 3**0.5
    assert result.baseline_interval_s == pytest.approx((0, 0.13 + margin), 1e-3)
    assert by_name(result, "gain_interval_s")["ka"][0] == 0
    assert by_name(result, "ceiling_interval_s")["ka"][0] == 0
    assert by_name(result, "effect_interval_s")["ka"][treatment == "-10%"] == 0


def test_a_loop_is_one_phase_whichever_function_takes_more_of_it():
    old, new = sampled({"ka": 5, "kb": 6}), sampled({"ka": 9, "kb": 6})
    phases = simspt.compare(old, new, **FREE).phases
    assert phases.mean_s.tolist() == pytest.approx([0.011, 0.015])
    pooled = simspt.explain(replace(old, repeats=(new,)), **FREE).phases
    assert pooled[["bursts", "mean_s"]].to_numpy().tolist() == [pytest.approx([10, 0.013])]


def test_phases_of_one_loop_that_run_other_functions_are_not_confused():
    old, new = sampled({"ka": 40}, {"kb": 10}), sampled({"ka": 2}, {"kb": 10})
    phases = simspt.compare(old, new, **FREE).phases.groupby("name").mean_s.agg(list)
    assert phases.to_dict() == {"ka": [0.04, 0.002], "kb": [0.01, 0.01]}


@pytest.mark.parametrize("parameter", [*TIMES, *RATES])
def test_a_machine_is_retuned_by_numbers_as_it_is_by_settings(parameter):
    machine = simspt.Machine(base="archer2", latency="2us ± 5%", overhead="1us", gap="3ns")
    machine = with_settings(machine, {"storage.bandwidth": "2GB/s", "storage.latency": "1ms"})
    assert vars(retuned(machine, parameter, 1.7)) == vars(
        with_settings(machine, {parameter: "x1.7"})
    )
    if parameter in TIMES:
        assert retuned(machine, parameter, added=5.0) == with_settings(machine, {parameter: "+5ns"})

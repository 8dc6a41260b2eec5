"""Planted causes get their owner, and what looks like them does not."""

from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.graph.parts import in_parts
from simspt.graph.profile_tables import CpuTimes, Samples
from simspt.graph.sites import Site

ON_NODE_2 = np.array([1, 1, 1, 1, 1.5, 1.5, 1, 1])
EVERYWHERE = dict.fromkeys(("flux", "update", "solve"), ON_NODE_2)
TALKATIVE = {"size": 1_000_000}


def first(*runs):
    return simspt.triage(runs).runs.set_index("run").loc["run 1"]


def verdict(*runs):
    row = first(*runs)
    return row["owner"], row["cause"], row["confidence"]


def test_a_slow_node_is_named_and_costs_what_the_others_wait(planted):
    row = first(planted(clock=ON_NODE_2))
    assert (row["owner"], row["confidence"], row["where"]) == ("system", "likely", "cn02")
    assert "node cn02 (ranks 4 and 5)" in row["finding"]
    assert row["cost_s"] == pytest.approx(6 * 8 * 3e-3, rel=0.05)
    assert row["efficiency"] == pytest.approx((6 * 6 + 2 * 9) / (8 * 9.11), rel=0.02)
    assert row["lost_s"] == pytest.approx(8 * row["run_time_s"] * (1 - row["efficiency"]))


@pytest.mark.parametrize(
    ("more_work", "confidence"),
    [
        ({"flux": ON_NODE_2}, "likely"),
        ({"solve": np.array([9, 1, 1, 1, 1, 1, 1, 1])}, "likely"),  # A serial part.
        (dict.fromkeys(EVERYWHERE, np.array([1, 1, 1, 1, 1.5, 1, 1, 1])), "possible"),
        (dict.fromkeys(EVERYWHERE, np.linspace(1, 2, 8)), "possible"),
    ],
)
def test_imbalance_that_follows_a_site_or_ranks_is_the_programs(planted, more_work, confidence):
    assert verdict(planted(more_work=more_work)) == ("program", "waiting", confidence)


def test_counters_tell_more_work_from_a_slower_clock(planted):
    assert verdict(planted(clock=ON_NODE_2, counted=True)) == ("system", "slow_node", "sure")
    assert verdict(planted(more_work=EVERYWHERE, counted=True)) == ("program", "waiting", "sure")


def test_an_even_run_of_the_same_command_does_not_acquit_a_rank(planted):
    uneven = planted(nodes=1, more_work=dict.fromkeys(EVERYWHERE, np.array([2, 1])))
    assert verdict(uneven, planted(nodes=1))[0] == "program"


def test_samples_show_the_sites_between_two_calls(planted):
    def job(flux, solve):
        run = planted(per_node=1, sites={"step": 2e6}, more_work={"step": (flux + solve) / 2})
        op = np.flatnonzero(run.ops.work)
        counts = np.round(100 * np.append(flux[run.op_rank[op]], solve[run.op_rank[op]]))
        site = len(run.sites) + np.repeat([0, 1], len(op))
        samples = Samples(op=np.tile(op, 2), site=site, count=counts)
        return replace(
            run,
            sites=(*run.sites, *(Site(name, "function", name) for name in ("flux", "solve"))),
            samples=samples.take(np.argsort(samples.op, kind="stable")),
            notes=replace(run.notes, sample_period_ns=1e4),
        )

    slow = np.array([1, 1, 1.5, 1])
    assert verdict(job(slow, slow))[:2] == ("system", "slow_node")
    assert verdict(job(2 * slow - 1, np.ones(4))) == ("program", "waiting", "likely")


def test_two_ranks_with_one_site_do_not_tell(planted):
    run = planted(nodes=2, per_node=1, sites={"flux": 5e6}, clock=[1, 1.5])
    assert verdict(run) == ("program", "waiting", "possible")


def test_other_jobs_settle_whether_it_follows_the_host_or_the_ranks(planted):
    suspect = planted(clock=ON_NODE_2)
    same_host = planted(program="other", first_host=1, clock=np.roll(ON_NODE_2, -2))
    assert verdict(suspect, same_host) == ("system", "slow_node", "sure")
    recurring = simspt.triage([suspect, same_host]).recurring
    assert recurring[["cause", "where", "jobs"]].to_numpy().tolist() == [["slow_node", "cn02", 2]]
    assert verdict(suspect, planted(first_host=10, clock=ON_NODE_2))[0] == "program"
    assert verdict(suspect, planted(program="other"))[2] == "possible"


def test_a_copy_or_a_rerun_on_the_same_hosts_is_no_witness(planted):
    suspect = planted(clock=ON_NODE_2)
    assert verdict(suspect, suspect, planted(clock=ON_NODE_2))[2] == "likely"


def test_a_repeat_that_is_not_slow_shows_that_the_work_is_even(planted):
    row = first(replace(planted(clock=ON_NODE_2), repeats=(planted(),)))
    assert (row["owner"], row["confidence"]) == ("system", "sure")
    assert "in 1 of 2 recordings" in row["finding"]


def test_a_job_on_one_node_is_held_against_its_twins(planted):
    def job(host, **causes):
        return planted(nodes=1, first_host=host, **causes)

    assert verdict(job(0, clock=2), job(1), job(2)) == ("system", "slow_node", "possible")
    larger = job(0, counted=True, more_work=dict.fromkeys(EVERYWHERE, 2))
    assert verdict(larger, job(1, counted=True), job(2, counted=True))[0] == "program"


def test_a_slow_link_is_named(planted):
    row = first(planted(link=np.where(ON_NODE_2 > 1, 6, 1), **TALKATIVE))
    assert (row["owner"], row["cause"], row["where"]) == ("system", "slow_network", "cn02")


def test_a_slow_network_needs_a_standard(planted):
    slow = planted(link=6, **TALKATIVE)
    assert verdict(slow) == ("program", "communication", "possible")
    assert verdict(slow, planted(**TALKATIVE)) == ("system", "slow_network", "likely")
    others = [planted(program=name, **TALKATIVE) for name in "ab"]
    assert verdict(slow, *others) == ("system", "slow_network", "likely")
    assert verdict(others[0], slow, others[1])[0] == "program"
    assert verdict(planted(link=50, **TALKATIVE)) == ("system", "slow_network", "possible")


def test_another_cluster_is_no_standard(planted):
    quick = planted(**TALKATIVE)
    facts = {**quick.notes.provenance, "hosts": [f"gpu{number}" for number in range(4)]}
    quick = replace(quick, notes=replace(quick.notes, provenance=facts))
    assert verdict(planted(link=6, **TALKATIVE), quick)[0] == "program"


def test_sending_too_much_is_the_programs(planted):
    brief = planted(size=10_000_000, sites={"flux": 1e5})
    other = planted(program="other", size=10_000_000, sites={"flux": 1e9})
    assert verdict(brief, other, planted()) == ("program", "communication", "likely")


def test_storage_likewise(planted):
    def job(**causes):
        return planted(written=4_000_000, **causes)

    assert verdict(job(), job()) == ("program", "storage", "likely")
    assert verdict(job(disk=20), job()) == ("system", "slow_storage", "likely")
    assert first(job(disk=np.where(ON_NODE_2 > 1, 8, 1)))["where"] == "cn02"


def preempted(run, cores):
    """Every burst spent half of its time waiting for a core."""
    op = np.flatnonzero(run.ops.work)
    times = CpuTimes(op=op, running=run.ops.work[op] / 2, runnable=run.ops.work[op] / 2)
    facts = {**run.notes.provenance, "cores": [cores]}
    return replace(run, cpu_times=times, notes=replace(run.notes, provenance=facts))


def test_waiting_for_a_core_is_the_hosts_unless_the_job_explains_it(planted):
    run = planted(nodes=1, clock=2)
    row = first(preempted(run, cores=2))
    assert (row["cause"], row["confidence"], row["where"]) == ("busy_host", "sure", "cn00")
    assert row["lost_s"] == pytest.approx(2 * 8 * 6e-3, rel=0.05)
    assert verdict(preempted(run, cores=1)) == ("program", "cores", "sure")
    pinned = preempted(replace(run, ops=replace(run.ops, core=0 * run.ops.core)), cores=2)
    assert verdict(pinned) == ("program", "cores", "possible")


def test_a_run_in_parts_gets_the_same_verdict(planted):
    run = planted(clock=ON_NODE_2)
    parts = in_parts(run, 100)
    assert len(parts) > 1
    whole, folded = first(run), first(parts)
    assert folded["finding"] == whole["finding"]
    assert folded["lost_s"] == pytest.approx(whole["lost_s"], rel=0.01)


def test_the_figures_are_those_of_explain():
    graph = simspt.load("model:wavefront,ranks=4")
    row, found = first(graph), simspt.explain(graph)
    assert row["owner"] == "program"
    assert row["efficiency"] == pytest.approx(found.efficiency["parallel"])
    assert row["finding"].startswith(found.findings["text"][0])

import itertools
import shlex
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest

import simspt
from simspt.analysis.screen import experiment, measurement
from simspt.graph.recording import Notes

MS = 1e-3


def branches(*lengths, names="abcdefgh"):
    """Parallel branches of these lengths in ms, which meet at a barrier."""
    builder = simspt.GraphBuilder(len(lengths))
    for rank, length in enumerate(lengths):
        builder.compute(rank, f"{length}ms", name=names[rank])
    builder.collective("barrier", name="meet")
    return builder


def random_run(seed, sites=9, ranks=4, steps=30):
    """Messages and sites at random, with sites tied to ranks of very different load."""
    random, builder = np.random.default_rng(seed), simspt.GraphBuilder(ranks)
    load = random.uniform(0.05, 1, ranks) ** 2
    for _ in range(steps):
        site = int(random.integers(sites))
        rank = site % ranks
        builder.compute(rank, f"{random.uniform(1, 9) * load[rank]}ms", name=f"s{site}")
        if random.random() < 0.3:
            other = (rank + int(random.integers(1, ranks))) % ranks
            builder.send(rank, other, name=f"send{rank}")
            builder.recv(other, rank, name=f"recv{other}")
    return builder.build()


def screen(run, **options):
    run = run.build() if isinstance(run, simspt.GraphBuilder) else run
    return simspt.screen(run, **{"source_machine": "ideal"} | options)


def by_name(result, column):
    return dict(zip(result.factors.name, result.factors[column] / MS, strict=True))


def saved(run, speedups, **options):
    what_if = {name: f"{100 * share}%" for name, share in speedups.items()}
    result = simspt.predict(run, speedup=what_if, **{"source_machine": "ideal"} | options)
    return result.baseline_s - result.predicted_s


def test_two_racing_branches_by_hand():
    result = screen(branches(10, 9), treatment="4ms")
    assert result.baseline_s == pytest.approx(10 * MS)
    assert by_name(result, "effect_s") == pytest.approx({"a": 2.5, "b": 1.5})
    assert by_name(result, "gain_s") == pytest.approx({"a": 1, "b": 0})
    assert by_name(result, "ceiling_s") == pytest.approx({"a": 1, "b": 0})
    (pair,) = result.interactions.itertuples()
    assert {pair.a, pair.b} == set(result.factors.id)
    assert pair.effect_s == pytest.approx(-1.5 * MS)
    assert "mask each other" in pair.meaning


def test_sites_that_share_slack_interact_positively():
    builder = simspt.GraphBuilder(2)
    builder.compute(0, "10ms", name="long")
    builder.compute(1, "3ms", name="x")
    builder.compute(1, "3ms", name="y")
    (pair,) = screen(builder, factor=["x", "y"], treatment="4ms").interactions.itertuples()
    assert pair.effect_s == pytest.approx(2 * MS)
    assert "one path" in pair.meaning


def test_the_biggest_consumer_is_not_the_bottleneck():
    result = screen(branches(10, 6, 6, 6, names=["slow", "bulk", "bulk", "bulk"]))
    assert list(result.factors.name) == ["slow", "bulk"]
    assert list(result.factors.time_s) == pytest.approx([10 * MS, 18 * MS])
    assert result.dropped[["name", "reason"]].to_numpy().tolist() == [["bulk", "slack"]]
    assert "most time goes to bulk, but speeding that up saves nothing" in result.conclusion
    assert "Work on slow: 10% off its time saves 1 ms" in result.conclusion
    assert "more than 4 ms (40.0%)" in result.conclusion


def test_the_plan_follows_the_critical_path_from_branch_to_branch():
    plan = screen(branches(10, 8, 4)).plan
    assert plan[["step", "name"]].to_numpy().tolist()[:3] == [[1, "a"], [2, "a"], [2, "b"]]
    assert list(plan.speedup[:3]) == pytest.approx([0.2, 0.6, 0.5])
    assert list(plan.cumulative_gain_s[:3]) == pytest.approx([2 * MS, 6 * MS, 6 * MS])
    assert list(plan.takes_over[:3]) == ["b", "c", "c"]


def test_tied_branches_must_be_fixed_together():
    builder = branches(10, 10, 10, 2)
    builder.compute(0, "0.1ms", name="tail")
    result = screen(builder)
    assert by_name(result, "gain_s") == pytest.approx({"tail": 0.01} | dict.fromkeys("abcd", 0))
    assert set(result.plan.query("step == 1").name) == {"a", "b", "c"}
    assert "Work on a, b and c together" in result.conclusion


def test_a_region_that_only_wraps_others_is_not_the_advice():
    builder = simspt.GraphBuilder(1)
    with builder.region(0, "main"):
        builder.compute(0, "3ms", name="read")
        builder.compute(0, "7ms", name="solve")
    result = screen(builder)
    assert by_name(result, "gain_s") == pytest.approx({"main": 1, "solve": 0.7, "read": 0.3})
    assert result.conclusion.startswith("Work on solve")
    assert list(result.plan.name) == ["solve", "read"]
    assert set(result.interactions.kind) == {"overlap"}


def test_a_run_bound_by_its_network_gets_no_false_advice():
    builder = branches(1, 1, names="aa")
    result = screen(builder, source_machine=simspt.Machine(latency="1s"))
    assert result.conclusion.startswith("No factor matters much")
    assert result.plan.empty


@pytest.mark.parametrize("seed", range(4))
def test_effects_gains_and_plan_equal_single_predictions(seed):
    run = random_run(seed, sites=4)
    result = screen(run, treatment="50%")
    names = list(result.factors.name)
    corners = np.array(list(itertools.product([0, 1], repeat=len(names))))
    lost = [-saved(run, dict(zip(names, -0.5 * corner, strict=True))) for corner in corners]
    assert list(result.factors.effect_s) == pytest.approx((2 * corners.T - 1) @ lost / 8, abs=1e-12)
    for row in result.factors.itertuples():
        assert row.gain_s == pytest.approx(saved(run, {row.id: 0.1}), abs=1e-12)
        assert row.ceiling_s == pytest.approx(saved(run, {row.id: 1}), abs=1e-12)
    speedups = {}
    for _, step in result.plan.groupby("step"):
        speedups |= dict(zip(step.id, step.speedup, strict=True))
        assert step.cumulative_gain_s.iloc[0] == pytest.approx(saved(run, speedups))
    assert speedups


@pytest.mark.parametrize(
    ("by", "treatment"),
    [("region", "10%"), ("region", "-30%"), ("region", "1ms"), ("call", "20us")],
)
def test_prescreening_changes_no_figure_of_a_full_factorial(by, treatment):
    dropped = 0
    for seed in range(8):
        run = random_run(seed, sites=7)
        sifted, full = (
            screen(run, by=by, treatment=treatment, prescreen=sift) for sift in (True, False)
        )
        assert "full factorial" in full.design
        for column in ("effect_s", "gain_s", "ceiling_s"):
            assert by_name(sifted, column) == pytest.approx(by_name(full, column), abs=1e-9)
        dropped += len(sifted.dropped)
    assert dropped >= 4


def test_prescreening_keeps_sites_that_matter_only_together():
    builder = simspt.GraphBuilder(2)
    builder.compute(0, "10ms", name="long")
    for name in "xyz":
        builder.compute(1, "3.1ms", name=name)
    result = screen(builder)
    assert result.dropped.empty
    assert by_name(result, "effect_s")["x"] > 0


def test_thousands_of_sites():
    builder = simspt.GraphBuilder(2)
    for site in range(1000):
        builder.compute(0, f"{100 + site}ms" if site < 20 else "1us", name=f"busy{site}")
        builder.compute(1, "1ms", name=f"aside{site}")
    result = screen(builder)
    assert result.dropped.reason.value_counts().to_dict() == {"slack": 1000, "tiny": 872}
    assert "1,872 of 2,000 sites" in result.prescreening
    assert "resolution IV" in result.design
    assert list(result.factors.name[:20]) == [f"busy{site}" for site in range(19, -1, -1)]
    assert list(result.factors.effect_s[:20]) == pytest.approx(np.arange(119, 99, -1) * 0.1 * MS)
    assert (result.dropped.query("reason == 'tiny'").bound_s >= 1e-6).all()


def test_factors_beyond_the_design_take_one_run_each(monkeypatch):
    monkeypatch.setitem(measurement._MOST_IN_A_DESIGN, True, 4)
    builder = simspt.GraphBuilder(1)
    for site in range(1, 41):
        builder.compute(0, f"{site}ms", name=f"s{site}")
    result = screen(builder)
    assert result.design == "2^4 full factorial, and 36 smaller factors one at a time"
    assert list(result.factors.effect_s) == pytest.approx(np.arange(40, 0, -1) * 0.1 * MS)


def test_a_large_run_in_a_free_order_spends_few_replays(monkeypatch):
    """`long` pays until its thread is as quick as the other, at 63%."""
    monkeypatch.setattr(experiment, "_SMALL_GRAPH", 0)
    builder = simspt.GraphBuilder(1)
    other = builder.thread(0)
    for site in range(200):
        builder.compute(0, "1ns", name=f"speck{site}")
    for thread, time, name in ((0, "100ms", "long"), (other, "37ms", "short")):
        builder.compute(thread, time, name=name)
        with builder.lock(thread, "table"):
            builder.compute(thread, "1us")
    result = screen(builder, order="free")
    assert list(result.dropped.reason) == ["tiny"] * 186
    assert (result.plan.name[0], result.plan.speedup[0]) == ("long", 0.63)
    assert result.scenarios < 300


def test_pairs_among_the_leaders_of_a_fraction_are_clear():
    builder = branches(10, 9)
    for site in range(60):
        builder.compute(0, "1ms", name=f"after{site}")
    result = screen(builder, treatment="50%")
    assert "resolution IV" in result.design
    (pair,) = result.interactions.itertuples()
    assert {pair.a_name, pair.b_name} == {"a", "b"}
    assert pair.effect_s == pytest.approx((15 - 15 - 13.5 + 10) / 2 * MS)


def test_under_contention_the_ceiling_is_short_of_a_full_speedup():
    builder = simspt.GraphBuilder(1)
    other = builder.thread(0)
    builder.compute(0, "10ms", name="early")
    with builder.lock(0, "table"):
        builder.compute(0, "30ms")
    builder.compute(other, "3.95ms")
    with builder.lock(other, "table"):
        builder.compute(other, "0.01ms")
    builder.compute(other, "20ms")
    run = builder.build()
    (row,) = screen(run, factor="early", order="free").factors.itertuples()
    assert (row.ceiling_speedup, row.ceiling_s) == pytest.approx((0.6, 6 * MS))
    assert saved(run, {"early": 1}, order="free") < 0


def test_a_stall_in_one_scenario_puts_all_in_the_recorded_order():
    builder = simspt.GraphBuilder(3)
    for worker, length in ((1, 10), (2, 30)):
        builder.compute(worker, f"{length}ms", name=f"task{worker}")
        builder.send(worker, 0, synchronous=True)
        builder.recv(0, None)
        builder.send(0, worker, tag=1, synchronous=True)
        builder.recv(worker, 0, tag=1)
        builder.compute(0, "5ms", name="merge")
    builder.compute(1, "1ms", name="task1")
    result = screen(builder, treatment="-90%")
    assert result.method.endswith("recorded order")
    recorded = screen(builder, treatment="-90%", order="recorded")
    assert result.factors.equals(recorded.factors)


def test_idle_time_and_finish_times_as_responses():
    builder = branches(10, 6)
    builder.compute(0, "5ms", name="prepare")
    builder.send(0, 1)
    builder.recv(1, 0, name="fetch")
    builder.compute(1, "2ms", name="finish")
    nothing = dict.fromkeys(["a", "b", "prepare", "finish"], 0)
    expected = {
        "idle": (9, {"a": 1, "b": -0.6, "prepare": 0.5}),
        "idle:meet": (4, {"a": 1, "b": -0.6}),
        "idle:fetch@1": (5, {"prepare": 0.5}),
        "rank:0": (15, {"a": 1, "prepare": 0.5}),
    }
    for response, (baseline, effects) in expected.items():
        result = screen(builder, response=response)
        assert (result.baseline_s, result.response_s) == pytest.approx((17 * MS, baseline * MS))
        assert by_name(result, "effect_s") == pytest.approx(nothing | effects)
    table = screen(builder, response="all").idle_effects.query("effect_s != 0")
    assert dict(table.set_index(["name", "at_name"]).effect_s / MS) == pytest.approx(
        {("a", "meet"): 1, ("b", "meet"): -0.6, ("prepare", "fetch"): 0.5}
    )


def test_machine_parameters_beside_code_points():
    builder = simspt.GraphBuilder(2)
    builder.compute(0, "10ms", name="solve")
    builder.send(0, 1, 2_000_000)
    builder.recv(1, 0)
    machine = simspt.Machine(latency="3ms", bandwidth="1GB/s", eager_limit="1GB")
    options = {"source_machine": machine, "by": "region"}
    result = screen(builder, factor=["latency", "bandwidth", "cpu_speed"], **options)
    times = {"solve": 10, "cpu_speed": 10, "latency": 3, "bandwidth": 2}
    assert by_name(result, "ceiling_s") == pytest.approx(times)
    assert by_name(result, "gain_s") == pytest.approx({k: t / 10 for k, t in times.items()})
    on_top = screen(builder, factor="latency=x3", set={"latency": "1ms"}, **options)
    assert by_name(on_top, "effect_s") == pytest.approx({"solve": 1, "latency=x3": 2})


def test_a_site_on_some_ranks_is_a_factor_of_its_own():
    result = screen(branches(4, 10, 3, names="sss"), factor=["s@1", "s@0,2"])
    assert by_name(result, "time_s") == pytest.approx({"s@1": 10, "s@0,2": 7})
    assert by_name(result, "ceiling_s") == pytest.approx({"s@1": 6, "s@0,2": 0})


def test_screening_on_top_of_a_what_if():
    result = screen(branches(10, 8), speedup={"a": "50%"})
    assert result.baseline_s == pytest.approx(8 * MS)
    assert by_name(result, "ceiling_s") == pytest.approx({"b": 3, "a": 0})


def test_under_noise_both_tied_branches_gain():
    result = screen(branches(10, 10), noise="uniform:10%", samples=40)
    # For two uniform times of width w, shifting one down by w/2 lowers the mean maximum by 7w/48.
    assert by_name(result, "gain_s") == pytest.approx({"a": 0.29, "b": 0.29}, abs=0.15)


def test_intervals_across_recordings():
    first, *others = (branches(length, 2).build() for length in (10, 9, 11))
    result = screen(replace(first, repeats=tuple(others)))
    margin = 4.303 / 3**0.5 * MS
    assert result.baseline_interval_s == pytest.approx((10 * MS - margin, 10 * MS + margin), 1e-4)
    best = result.factors.iloc[0]
    assert best.gain_s == pytest.approx(1 * MS)
    assert best.gain_interval_s == pytest.approx([MS - margin / 10, MS + margin / 10], 1e-4)


def test_the_verify_command_survives_a_shell(tmp_path):
    launch = ["mpirun", "-np", "2", "./my app", "$(date)", "it's"]
    path = tmp_path / "two words.sspt"
    replace(branches(10, 10).build(), notes=Notes(provenance={"command": launch})).save(path)
    result = screen(path)
    a, b = result.factors.id
    changes = ["--speedup", f"{a}=100%", "--speedup", f"{b}=100%", "--together"]
    assert shlex.split(result.verify_command) == [
        *("simspt", "verify", str(path), *changes, "--", *launch)
    ]


@pytest.fixture
def saved_run(tmp_path):
    branches(10, 9.5, names=["=a", "b\x1b[31m"]).build().save(tmp_path / "run.sspt")
    return tmp_path / "run.sspt"


def test_the_command(cli, saved_run, tmp_path):
    found = cli("screen", saved_run, "--json", "--csv", tmp_path / "factors.csv").json
    assert {"id", "name", "time_s", "effect_s", "gain_s", "ceiling_s"} <= set(found["factors"][0])
    assert {"a", "b", "effect_s"} <= set(found["interactions"][0])
    assert found["scenarios"] > 4
    assert ",'=a," in (tmp_path / "factors.csv").read_text()
    text = cli("screen", saved_run, "--response", "all").out
    assert "A: meet, idle" in text
    assert "\x1b" not in text
    assert text.splitlines()[0].startswith("Work on =a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--by function", "no function sites to screen. Use --by region or --by call"),
        ("--by regoin", "Did you mean region?"),
        ("--factor nothing", "No site matches nothing"),
        ("--by call --factor =a", "matches no call"),
        ("--factor eager_limit", "--factor eager_limit=VALUE"),
        ("--factor latency --factor latency=x2", "two levels"),
        ("--treatment 200", "write 200% or 200us"),
        ("--treatment 0%", "A treatment cannot be 0%"),
        ("--treatment -1ms", "A treatment cannot be -1ms"),
        ("--response rank:2", "There is no rank 2"),
        ("--response idle:=a", "Nothing can wait at =a"),
        ("--response speed", "Write time, idle"),
    ],
)
def test_bad_input(cli, saved_run, arguments, message):
    outcome = cli("screen", saved_run, *arguments.split())
    assert outcome.status == 2
    assert message in outcome.err


def test_idle_time_is_refused_for_tasks_rather_than_given_as_zero(tmp_path):
    (tasks := tmp_path / "tasks.csv").write_text("name,duration,after\na,1s,\nb,3s,\nc,1s,a;b\n")
    with pytest.raises(simspt.SimsptError, match="tasks make none"):
        simspt.screen(tasks, response="idle")


@pytest.mark.parametrize(("treatment", "kind"), [("100%", "strengthen"), ("-50%", "weaken")])
def test_factors_that_multiply_strengthen_a_slowdown_and_weaken_a_speedup(treatment, kind):
    """Alone, halving either saves 5 s of 10. After the other, it saves 2.5 s."""
    graph = nx.DiGraph()
    graph.add_node("solve", duration="10s")
    result = simspt.screen(graph, factor=["solve", "cpu_speed"], treatment=treatment)
    assert result.interactions.kind.tolist() == [kind]


def test_advice_on_a_parameter_leaves_out_the_level_that_was_tried(cli):
    printed = cli("screen", "model:halo,work=1us", "--factor", "latency=1ms", "--verbose").out
    assert "or of the level given" in printed
    assert "Speed up latency by" in printed
    assert "Work on the machine's latency:" in printed

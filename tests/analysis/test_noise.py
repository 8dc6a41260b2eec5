import networkx as nx
import numpy as np
import pytest

import simspt
from simspt.support.errors import InputError

SMALL_HALO = "model:halo,ranks=4,iterations=3"


def fork_join(ranks, phases=1, time="1ms"):
    mpi = simspt.Program(ranks)
    for _ in range(phases):
        mpi.compute(time, name="task")
        mpi.collective("barrier")
    return mpi.build()


def on_ideal(run, **options):
    return simspt.predict(run, source_machine="ideal", **options)


def assert_mean(prediction, expected):
    spread = prediction.distribution
    assert abs(prediction.predicted_s - expected) < 4 * spread.deviation_s / spread.samples**0.5


@pytest.mark.parametrize("tasks", [2, 16, 1024])
def test_the_expected_maximum_of_uniform_tasks(tasks):
    expected = 0.5e-3 + 1e-3 * tasks / (tasks + 1)
    prediction = on_ideal(fork_join(tasks), noise="uniform:50%", samples=300)
    assert_mean(prediction, expected)
    assert prediction.distribution.extreme_value_s == pytest.approx(expected, rel=1e-4)
    assert prediction.baseline_s == pytest.approx(1e-3)
    limits = [0.5e-3 + 1e-3 * tail ** (1 / tasks) for tail in (0.025, 0.975)]
    assert prediction.interval_s == pytest.approx(limits, abs=0.15e-3 / tasks**0.5)


def test_a_task_graph_that_forks_and_joins():
    graph = nx.DiGraph()
    for task in range(9):
        graph.add_edges_from([("fork", task), (task, "join")])
    nx.set_node_attributes(graph, "1s", "duration")
    prediction = simspt.predict(graph, noise="uniform:10%", samples=200)
    assert_mean(prediction, 2 + 0.9 + 0.2 * 9 / 10)
    assert prediction.distribution.extreme_value_s == pytest.approx(3.08, rel=1e-4)


def test_normal_times_are_cut_off_at_three_deviations():
    spread = on_ideal(fork_join(4096), noise="normal:10%", samples=40).distribution
    assert 1.29e-3 < spread.mean_s < spread.percentiles_s["100"] <= 1.3e-3
    assert spread.extreme_value_s == pytest.approx(spread.mean_s, rel=2e-3)


def test_the_estimate_for_sums_of_tasks_is_near_the_simulated_mean():
    mpi = simspt.Program(16)
    for _ in range(25):
        mpi.compute("1ms")
    spread = simspt.predict(mpi.build(), noise="uniform:30%", samples=100).distribution
    # The largest of 16 standard normals is 1.766 on average.
    expected = 25e-3 + 1.766 * 5 * 0.3e-3 / 3**0.5
    assert spread.extreme_value_s == pytest.approx(expected, rel=1e-3)
    assert spread.mean_s == pytest.approx(expected, rel=1e-2)


def test_a_pipeline_gets_no_fork_join_estimate():
    prediction = simspt.predict("model:pipeline,items=4", noise="uniform:5%", samples=2)
    assert prediction.distribution.extreme_value_s is None


def test_strands_that_follow_each_other_are_not_taken_to_race():
    b = simspt.GraphBuilder(2)
    b.compute(0, "100us")
    b.send(0, 1)
    b.recv(1, 0)
    b.compute(1, "20us")
    assert on_ideal(b.build(), noise="uniform:50%", samples=2).distribution.extreme_value_s is None


def test_a_message_varies_too():
    mpi = simspt.Program(2)
    mpi.sendrecv([1, -1], [-1, 0], 10_000)
    spread = simspt.predict(mpi.build(), noise="uniform:30%", samples=300).distribution
    assert spread.noiseless_s == pytest.approx(2e-6)
    assert spread.mean_s == pytest.approx(2e-6, rel=0.04)
    assert spread.deviation_s == pytest.approx(2e-6 * 0.3 / 3**0.5, rel=0.1)


def test_the_chance_of_being_critical():
    builder = simspt.GraphBuilder(3)
    for rank, (name, time) in enumerate({"a": "1ms", "b": "1.1ms", "c": "0.1ms"}.items()):
        builder.compute(rank, time, name=name)
    spread = simspt.predict(builder.build(), noise="uniform:10%", samples=500).distribution
    chance = spread.critical.set_index("name").chance
    a_is_longer = 0.11**2 / 2 / (0.2 * 0.22)
    assert chance["a"] == pytest.approx(a_is_longer, abs=0.05)
    assert (chance["a"] + chance["b"], chance["c"]) == pytest.approx((1, 0))
    assert spread.critical.critical_s.sum() == pytest.approx(spread.mean_s)


@pytest.mark.parametrize("ranks", [1, 64])
def test_periodic_detours_hit_some_rank_ever_more_often(ranks):
    """Each phase grows by one detour unless every rank escapes, which each does 9,000:9,900."""
    noise = "os:period=10ms,length=100us"
    prediction = on_ideal(fork_join(ranks, time="0.9ms"), noise=noise, samples=300)
    expected = 0.9e-3 + 100e-6 * (1 - (9000 / 9900) ** ranks)
    assert prediction.predicted_s == pytest.approx(expected, abs=6e-6)
    if ranks > 1:
        assert prediction.distribution.extreme_value_s == pytest.approx(expected, rel=2e-3)


def test_a_faster_processor_does_not_shorten_a_detour():
    options = {"noise": "os:period=1ms,length=200us", "samples": 5, "set": {"cpu_speed": "x10"}}
    prediction = on_ideal(fork_join(1, time="80ms"), **options)
    assert (prediction.baseline_s, prediction.predicted_s) == pytest.approx((0.1, 0.01))


@pytest.mark.parametrize(
    "text", ["# ns\n0\t100000\n1e6\t300000\n", "\ufeff0ms, 100 us\r\n1ms, 300 us # long\r\n"]
)
def test_a_measured_trace_of_detours(tmp_path, text):
    """The cycle holds two gaps of 0.9 ms, and 0.4 ms of detours."""
    (tmp_path / "noise.txt").write_text(text)
    noise = f"os:file={tmp_path / 'noise.txt'}"
    prediction = on_ideal(fork_join(2, time="18ms"), noise=noise, samples=3)
    assert prediction.predicted_s == pytest.approx(22e-3)


def test_a_schedule_says_what_detours_miss(tmp_path):
    (path := tmp_path / "ping.goal").write_text(
        "num_ranks 2\nrank 0 {\nl1: send 8b to 1 tag 0\n}\nrank 1 {\nl1: recv 8b from 0 tag 0\n}\n"
    )
    prediction = simspt.predict(path, noise="os:period=1us,length=100ns", samples=2)
    assert any("only computation" in warning for warning in prediction.warnings)


def test_empirical_noise_draws_from_like_visits_and_keeps_slow_steps():
    mpi = simspt.Program(2)
    for step in range(40):
        mpi.compute("100ms" if step == 7 else "1ms", 1 + 0.2 * (step % 2) * (step != 7))
        mpi.collective("barrier")
    spread = on_ideal(mpi.build(), noise="empirical", samples=60).distribution
    # Recorded, both ranks are slow together in 19 of 39 steps. Drawn apart, either may be.
    assert spread.mean_s == pytest.approx(0.1 + 39e-3 * (1.2 - 0.2 * (20 / 39) ** 2), rel=2e-3)
    assert spread.deviation_s < 1e-3


def test_results_depend_on_the_seed_alone():
    def times(**options):
        prediction = simspt.predict(SMALL_HALO, noise="normal:20%", samples=6, **options)
        return prediction.distribution.run_times_s, prediction.rank_finish_s

    assert times(seed=1, jobs=1) == times(seed=1, jobs=3) != times(seed=2, jobs=1)
    assert times(seed=1, engine="simpy")[0] == pytest.approx(times(seed=1)[0], abs=1e-9)


def test_comparisons_use_common_random_numbers():
    options = {"noise": "uniform:50%", "samples": 10, "delay": {"task": "1us"}}
    prediction = on_ideal(fork_join(8, phases=3), **options)
    assert prediction.distribution.deviation_s > 1e-5
    assert prediction.distribution.effect_interval_s == pytest.approx((3e-6, 3e-6))


@pytest.mark.parametrize("noise", ["uniform:20%", "os:period=700us,length=50us"])
def test_a_sweep_meets_the_same_samples_as_predict(noise):
    options = {"noise": noise, "samples": 4, "seed": 3}
    points = simspt.sweep(SMALL_HALO, vary={"latency": "1us..60us:6"}, **options).points
    alone = simspt.predict(SMALL_HALO, set={"latency": "60us"}, **options)
    assert points.predicted_s.iloc[-1] == pytest.approx(alone.predicted_s, abs=1e-9)


def test_screen_finds_what_only_noise_makes_critical():
    builder = simspt.GraphBuilder(2)
    builder.compute(0, "1ms", name="long")
    builder.compute(1, "0.8ms", name="short")
    factors = simspt.screen(builder.build(), noise="uniform:40%", samples=30).factors
    assert 0 < factors.gain_s[1] < factors.gain_s[0] < 1e-4


def test_explain_and_convert_use_the_median_sample(cli, tmp_path):
    noise = ("--noise", "uniform:30%", "--samples", 5, "--json")
    times = cli("predict", SMALL_HALO, *noise).json["distribution"]["run_times_s"]
    explained = cli("explain", SMALL_HALO, *noise).json
    converted = cli("convert", SMALL_HALO, tmp_path / "noisy.sspt", *noise).json
    assert sum(explained["lost_cycles_s"].values()) == pytest.approx(4 * np.median(times))
    assert explained["lost_cycles_s"]["load_imbalance"] > 1e-4
    assert converted["predicted_s"] == pytest.approx(np.median(times))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "uniform:150%"}, "negative"),
        ({"noise": "normal:-5%"}, "negative"),
        ({"noise": "normal:5"}, "not a percentage"),
        ({"noise": "poisson:5%"}, "uniform:5%"),
        ({"noise": "empirical"}, "has none"),
        ({"noise": "os:period=1ms,length=1ms"}, "shorter than the period"),
        ({"noise": "os:period=10,length=1us"}, "needs a unit"),
        ({"noise": "os:period=1ms"}, "length=25us"),
        ({"noise": "os:file=absent.txt"}, "Cannot read absent.txt"),
        ({"noise": "normal:5%", "samples": 0}, "from 1 to 100,000"),
        ({"noise": "normal:5%", "seed": -1}, "seed"),
        ({"samples": 5}, "repeat a random replay"),
    ],
)
def test_impossible_noise_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        simspt.predict(SMALL_HALO, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 10\n", "at least two"),
        ("0 10\n5 10\n", "line 2: This detour starts before"),
        ("0 10\n10 10\n", "no time between"),
        ("0 10\n50 -1\n", "line 2: Cannot read"),
        ("0 10\n50 1kg\n", "line 2: .* not a time"),
    ],
)
def test_a_bad_trace_of_detours_is_refused(tmp_path, text, message):
    (tmp_path / "noise.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        simspt.predict(SMALL_HALO, noise=f"os:file={tmp_path / 'noise.txt'}")

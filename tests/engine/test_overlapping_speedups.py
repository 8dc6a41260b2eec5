"""Speedups that reach the same code multiply, however they name it."""

from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import pytest

import simspt
from simspt.graph.profile_tables import Samples
from simspt.graph.sites import SiteTable

# Each burst: its region, and the samples of each function in it. A sample is 1 ms.
BURSTS = [("first", {"fa": 20, "fb": 30, "g": 50}), ("second", {"fa": 60, "g": 40})]


@pytest.fixture(scope="module")
def run():
    builder, functions = simspt.GraphBuilder(1), SiteTable()
    for region, samples in BURSTS:
        builder.compute(0, f"{sum(samples.values())}ms", name=region)
    graph = builder.build()
    rows = [
        (op, len(graph.sites) + functions.add("function", name), count)
        for op, (_, samples) in zip(np.flatnonzero(graph.ops.work), BURSTS, strict=True)
        for name, count in samples.items()
    ]
    sites = graph.sites + functions.freeze()
    return replace(graph, sites=sites, samples=Samples(*zip(*rows, strict=True)))


def sample_by_sample(speedups):
    def kept(*names):
        reaching = (s for site, s in speedups.items() if any(fnmatchcase(n, site) for n in names))
        return np.prod([1 - share / 100 for share in reaching])

    return sum(n * kept(region, name) for region, counts in BURSTS for name, n in counts.items())


def predicted_ms(run, speedups, **options):
    speedup = {site: f"{share}%" for site, share in speedups.items()}
    return simspt.predict(run, speedup=speedup, **options).predicted_s * 1e3


def test_two_speedups_of_30_percent_take_51_percent_off(run):
    assert predicted_ms(run, {"f[ab]": 30, "fa": 30}) == pytest.approx(80 * 0.49 + 30 * 0.7 + 90)
    assert predicted_ms(run, {"fa@0": 30, "fa": 30}) == pytest.approx(80 * 0.49 + 120)


def test_any_mix_of_globs_functions_and_regions_is_right(run):
    random = np.random.default_rng(0)
    sites = ["*", "f*", "f?", "fa", "fb", "g", "[fg]*", "first", "second", "[sg]*", "*a"]
    for _ in range(60):
        chosen = random.choice(sites, random.integers(1, 5), replace=False).tolist()
        speedups = {site: int(random.integers(-80, 101)) for site in chosen}
        assert predicted_ms(run, speedups) == pytest.approx(sample_by_sample(speedups), abs=1e-9)


def test_a_machine_and_a_speedup_with_the_same_words_both_count(run):
    machine = simspt.Machine(site_speed={"f?": 2})
    assert predicted_ms(run, {"f?": 50}, machine=machine) == pytest.approx(110 / 4 + 90)


def test_a_screen_after_a_glob_speedup_gains_from_what_is_left(run):
    factors = simspt.screen(run, speedup={"f?": "30%"}).factors.set_index("name")
    assert factors.gain_s["fa"] == pytest.approx(0.1 * 0.7 * 0.080)
    assert factors.ceiling_s["fa"] == pytest.approx(0.7 * 0.080)

"""Modules, subtrees, loops and lines, against times that are worked out path by path."""

from dataclasses import replace

import numpy as np
import pytest
import simpy

import simspt
from simspt.graph.profile_tables import CallPaths
from simspt.graph.sites import SiteTable
from tests.engine.stacks import placed, sampled

# Milliseconds in the one burst of each of two ranks, and the derived sites that hold them.
STEP = "under:main loop:main.c:2 "
SOLVE = STEP + "line:main.c:3 under:solve "
PATHS = {
    "@2 main:3 > @5 @6 solve:7": ([300, 0], SOLVE + "loop:solve.c:5 loop:solve.c:6 line:solve.c:7"),
    "@2 main:3 > @5 solve:8": ([40, 0], SOLVE + "loop:solve.c:5 line:solve.c:8"),
    "@2 main:3 > solve:9 > lib_dot": ([160, 0], SOLVE + "under:lib_dot under:solve/lib_dot"),
    "@2 main:4 > check:1 > lib_dot": ([0, 200], STEP + "under:check under:lib_dot"),
    "@2 main:4 > check:2 > walk:1 > walk:1 > walk:2": (
        [100, 50],
        STEP + "under:check under:walk under:walk/walk line:walk.c:1 line:walk.c:2",
    ),
    "@2 main:4 > check:2 > walk:2": ([20, 0], STEP + "under:check under:walk line:walk.c:2"),
}
IDEAL = {"source_machine": "ideal"}


def holders(path):
    function = path.split()[-1].partition(":")[0]
    module = "module:libm.so" if function == "lib_dot" else "module:app"
    return {function, module, *PATHS[path][1].split()}


@pytest.fixture(scope="module")
def run():
    return sampled({path: np.array(ms)[:, None] * 1e6 for path, (ms, _) in PATHS.items()})


def path_by_path(speedups):
    ranks = np.zeros(2)
    for path, (ms, _) in PATHS.items():
        left = np.array(ms, float)
        for text, share in speedups.items():
            site, _, rank = text.partition("@")
            if site in holders(path):
                left[int(rank) if rank else slice(None)] *= 1 - share / 100
        ranks += left
    return ranks.max() / 1e3


def predicted(run, speedups):
    speedup = {site: f"{share}%" for site, share in speedups.items()}
    return simspt.predict(run, speedup=speedup, **IDEAL).predicted_s


def times(run, kind):
    return simspt.sites(run, kind=kind).sites.set_index("name").time_s


@pytest.mark.parametrize("kind", ["module", "under", "loop", "line"])
def test_each_site_has_the_time_of_its_paths_and_recursion_counts_once(run, kind):
    listed = times(run, kind)
    assert len(listed) >= 2
    for name, time in listed.items():
        expected = sum(sum(ms) for path, (ms, _) in PATHS.items() if name in holders(path))
        assert time == pytest.approx(expected / 1e3) or name in ("line:solve.c:9", "line:check.c:1")


def test_any_mix_of_kinds_and_ranks_multiplies_and_removes_nothing_twice(run):
    random = np.random.default_rng(0)
    sites = sorted(set().union(*map(holders, PATHS)))
    for _ in range(25):
        chosen = random.choice(sites, random.integers(1, 6), replace=False)
        speedups = {
            site + random.choice(["", "", "@0", "@1"]): int(random.integers(-80, 101))
            for site in chosen.tolist()
        }
        assert predicted(run, speedups) == pytest.approx(path_by_path(speedups), abs=1e-9)


@pytest.mark.parametrize(
    ("glob", "same"),
    [
        ("loop:solve.c:*", "loop:solve.c:5"),
        ("under:*", "under:main"),
        ("under:s*/lib*", "under:solve/lib_dot"),
        ("under:*/lib_dot@0", "under:lib_dot@0"),
        ("module:libm*", "module:libm.so"),
    ],
)
def test_a_glob_speeds_up_what_its_sites_share_once(run, glob, same):
    assert predicted(run, {glob: 40}) == pytest.approx(path_by_path({same: 40}))


@pytest.mark.parametrize("name", ["under:solve/lib_dot", "loop:solve.c:6", "module:libm.so"])
def test_an_id_follows_from_the_name(run, name):
    (table := SiteTable()).add(name.partition(":")[0], name)
    assert predicted(run, {table.freeze()[0].id: 50}) == pytest.approx(path_by_path({name: 50}))


def test_a_pattern_without_a_prefix_matches_no_derived_site(run):
    expected = path_by_path({"solve": 50, "under:walk": 10})
    assert predicted(run, {"*solve*": 50, "under:walk": 10}) == pytest.approx(expected)
    assert set(simspt.sites(run).sites.name) == {"solve", "lib_dot", "walk", "MPI_Barrier"}
    assert set(simspt.screen(run, by="function", factor="*").factors.kind) == {"function"}
    assert set(simspt.screen(run, by="function", factor="*").factors.name).isdisjoint({"main"})


def test_a_caller_with_no_time_of_its_own_points_to_its_subtree(run):
    with pytest.raises(simspt.SimsptError, match=r"no time of its own.*under:main"):
        predicted(run, {"main": 50})
    mostly = sampled({"main:1": np.full((1, 1), 2e6), "main:2 > solve:1": np.full((1, 1), 98e6)})
    (warning,) = simspt.predict(mostly, speedup={"main": "50%"}, **IDEAL).warnings
    assert "2.0% of the time under it" in warning
    assert "under:main" in warning


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("under:slove", "Near names: under:solve"),
        ("loops:solve.c:5", "Did you mean loop:solve.c:5"),
        ("loop:solve.c:7", "nearest with samples: loop:solve.c:6"),
        ("loop:solve", "In solve: loop:solve.c:5"),
        ("solve.c:7", "Write line:solve.c:7"),
        ("libm.so", "write module:libm.so"),
        ("solve/lib_dot", "write under:solve/lib_dot"),
        ("under:walk/solve", "No sample of solve has walk among its callers"),
        ("under:solve@0:3", "samples do not count visits"),
    ],
)
def test_a_wrong_name_gets_advice(run, text, advice):
    with pytest.raises(simspt.SimsptError, match=advice) as error:
        predicted(run, {text: 10})
    assert error.value.exit_status == 2


def test_a_run_without_paths_has_modules_only(run):
    old = replace(run, paths=CallPaths.empty(), samples=replace(run.samples, path=-1))
    assert predicted(old, {"module:libm*": 50}) == pytest.approx(path_by_path({"lib_dot": 50}))
    assert simspt.screen(old, by="module").factors.name[0] == "module:app"
    for ask in (lambda: predicted(old, {"under:solve": 1}), lambda: times(old, "loop")):
        with pytest.raises(simspt.SimsptError, match="no call paths"):
            ask()


@pytest.mark.parametrize(
    ("kind", "best"),
    [("under", "under:solve"), ("loop", "loop:solve.c:5"), ("line", "line:solve.c:7")],
)
def test_a_screen_names_a_part_and_not_what_wraps_it(run, kind, best):
    result = simspt.screen(run, by=kind, **IDEAL)
    assert result.factors.name[0] == result.plan.name[0] == best
    gain = path_by_path({}) - path_by_path({best: 10})
    assert result.factors.gain_s[0] == pytest.approx(gain)


def test_a_screen_after_a_what_if_sees_what_is_left(run):
    what_if = {"loop:solve.c:6": "50%", "under:lib_dot@1": "100%"}
    found = simspt.screen(run, by="under", speedup=what_if, **IDEAL).factors.set_index("name")
    assert found.time_s["under:solve"] == pytest.approx(0.350)
    assert found.time_s["under:check"] == pytest.approx(0.170)


def test_sweeps_machines_and_hooks_take_the_new_names(run):
    name = "under:solve/lib_dot"
    points = simspt.sweep(run, vary={f"speedup:{name}": "0%,50%"}, **IDEAL).points
    assert [*points.predicted_s] == pytest.approx([path_by_path({name: s}) for s in (0, 50)])
    machine = simspt.Machine(site_speed={name: 2, "module:app": 4})
    expected = path_by_path({name: 50, "module:app": 75})
    assert simspt.predict(run, machine=machine, **IDEAL).predicted_s == pytest.approx(expected)
    hooked = simspt.predict(
        run, hook=lambda s: s.require("under:check", simpy.Resource(s.env)), **IDEAL
    )
    assert hooked.predicted_s == pytest.approx(0.870)


@pytest.mark.parametrize(
    ("kind", "first", "time"),
    [
        ("loop", "loop:solve.c:6", 0.3),
        ("under", "under:solve", 0.5),
        ("module", "module:app", 0.46),
    ],
)
def test_explain_charges_each_moment_to_one_site(run, kind, first, time):
    result = simspt.explain(run, by=kind, **IDEAL)
    assert result.critical_path.time_s.sum() == pytest.approx(0.620)
    assert (result.critical_path.name[0], result.critical_path.time_s[0]) == (
        first,
        pytest.approx(time),
    )


def test_a_predicted_run_keeps_its_paths_and_stores_no_derived_site(run, tmp_path):
    simspt.convert(run, path := tmp_path / "p.sspt", speedup={"loop:solve.c:6": "50%"}, **IDEAL)
    assert simspt.load(path).sites == run.sites
    assert times(path, "under")["under:solve"] == pytest.approx(0.350, rel=1e-3)


def test_a_site_that_one_recording_lacks_counts_as_zero_there():
    one = sampled({"main:1 > a:1 > f:1": np.full((1, 1), 100e6)})
    other = sampled({"main:2 > b:1 > f:1": np.full((1, 1), 60e6)})
    both = replace(one, repeats=(other,))
    expected = {"under:main": 0.08, "under:f": 0.08, "under:a": 0.05, "under:b": 0.03}
    assert times(both, "under").to_dict() == pytest.approx(expected)
    assert predicted(both, {"under:a/f": 100}) == pytest.approx(0.03)
    assert predicted(both, {"under:b/f": 100}) == pytest.approx(0.05)


def by_turns(pattern, burst, lines):
    rank, step = np.arange(2)[:, None], np.arange(int(500e6 / burst))[None]
    share = {
        "opposite turns": (rank + step) % 2,
        "every third": (rank + step) % 3 == 0,
        "one rank only": (rank == 0) + 0 * step,
        "mixed alike": 0.5 + 0 * (rank + step),
        "turns at random": np.random.default_rng(1).integers(2, size=(2, step.size)),
    }[pattern]
    a, b = burst * share.astype(float), burst * (1.0 - share)
    paths = {
        f"main:{at} > {caller}:1 > f:{line + 1}": time / lines
        for at, (caller, time) in enumerate({"a": a, "b": b}.items(), 1)
        for line in range(lines)
    }
    return sampled(paths), 1 - (a / 4 + b).max(axis=0).sum() / (a + b).max(axis=0).sum()


@pytest.mark.parametrize(
    ("pattern", "burst"),
    [
        *(
            (pattern, burst)
            for pattern in ("opposite turns", "every third", "one rank only", "mixed alike")
            for burst in (100e3, 2e6, 40e6)
        ),
        ("turns at random", 3e6),
    ],
)
def test_one_function_under_two_callers_is_not_averaged(pattern, burst):
    run, true = by_turns(pattern, burst, lines=30)
    result = simspt.predict(run, speedup={"under:a/f": "75%"}, **IDEAL)
    assert -result.effect_s / result.baseline_s == pytest.approx(true, abs=0.03)


def test_small_callers_take_turns_beside_much_larger_code():
    turn = (np.arange(2)[:, None] + np.arange(400)) % 2
    paths = {f"main:1 > big{n}:1 > g:1": np.full(turn.shape, 0.4e6) for n in range(12)}
    paths |= {"main:2 > a:1 > g:1": turn * 0.6e6, "main:3 > b:1 > g:1": (1 - turn) * 0.6e6}
    result = simspt.predict(sampled(paths), speedup={"under:a": "100%"}, **IDEAL)
    assert -result.effect_s < 0.01 * result.baseline_s  # Their mean would save 5.5%.


def test_places_sharpen_the_share_of_code_in_the_middle_of_its_bursts():
    """By chance alone, a share of a fifth from 500 samples is off by 9% of itself."""
    lengths = np.random.default_rng(0).uniform(0.18e6, 0.22e6, (1, 500))
    paths = {f"main:{line} > f:1": lengths for line in range(1, 6)}
    runs = [sampled(paths, seed) for seed in range(6)]
    gains = [simspt.predict(r, speedup={"line:main.c:3": "100%"}, **IDEAL).effect_s for r in runs]
    assert gains == pytest.approx([-lengths.sum() / 1e9] * len(runs), rel=0.05)


def test_turns_that_samples_cannot_show_are_within_the_bounds():
    run, true = by_turns("turns at random", 50e3, lines=1)
    result = simspt.predict(run, speedup={"under:a": "75%"}, **IDEAL)
    assert -result.effect_s / result.baseline_s > true + 0.1
    assert true - 0.05 < 1 - result.bounds_s[1] / result.baseline_s < true + 0.01


@pytest.mark.parametrize("place", ["loop:{}util.c:5", "line:{}util.c:7"])
def test_files_of_one_name_in_different_folders_have_sites_of_their_own(place):
    ms = {"@5 air:7": 100, "@5 sea:7": 200, "@5 copy:7": 400, "@5 ice:7": 800, "@9 air:10": 50}
    run = placed(
        sampled({path: np.full((1, 1), each * 1e6) for path, each in ms.items()}),
        air={"file": "/src/air/util.c"},
        sea={"file": "/src/sea/old/util.c"},
        copy={"file": "../sea/x/../old/util.c"},
        ice={"file": "/src/ice/old/util.c"},
    )
    folders = {"air/": 0.1, "sea/old/": 0.6, "ice/old/": 0.8}
    alone = "loop:util.c:9" if place.startswith("loop") else "line:util.c:10"
    expected = {place.format(folder): time for folder, time in folders.items()} | {alone: 0.05}
    assert times(run, place[:4]).to_dict() == pytest.approx(expected)
    assert predicted(run, {place.format("air/"): 100}) == pytest.approx(1.45)
    assert predicted(run, {place.format(""): 100}) == pytest.approx(0.05)

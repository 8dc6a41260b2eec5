"""Side files and values at, and beyond, their stated limits."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from simspt import Machine
from simspt.analysis.screen.factors import parse_treatment
from simspt.analysis.sweep.journal import LIKELY, read_journal
from simspt.engine.cost.noise import read_detours
from simspt.lab.calibrate.benchmark_tables import read_benchmarks
from simspt.lab.report import read_checks
from simspt.machine.machine import with_settings
from simspt.support.errors import InputError

RUN = "model:halo,ranks=4,iterations=2,size=1MiB"
JOURNAL = '{"format": "simspt sweep journal", "version": 1, "study": "5eed"}\n'
READERS = {
    "machine": Machine.load,
    "placement": lambda path: Machine(placement=path),
    "noise": read_detours,
    "benchmark": lambda path: read_benchmarks([path]),
    "journal": read_journal,
    "checks": read_checks,
}
OSU = "# OSU MPI Latency Test\n"


@pytest.mark.parametrize("kind", READERS)
def test_an_endless_file_is_refused(kind):
    with pytest.raises(InputError, match=r"/dev/zero is over the limit of \d+ MiB"):
        READERS[kind](Path("/dev/zero"))


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("machine", "a = " + "[" * 5000 + "]" * 5000, "limit of 64 levels"),
        ("machine", "a = " + "{a = " * 100 + "1" + "}" * 100, "limit of 64 levels"),
        ("machine", "\n" + "a." * 10**5 + "a = 1", "line 2: .* limit of 64 levels"),
        ("machine", "[" + "'a' . \"b\"." * 10**4 + "a]", "limit of 64 levels"),
        ("machine", "nodes = " + "9" * 5000, "limit of 1,000 digits"),
        ("machine", "format = 0x" + "f" * 5000, "limit of 1,000 digits"),
        ("machine", "nodes = 1e200", "from 1 to 2,147,483,647"),
        ("machine", 'topology.shape = "1' + "x1" * 50 + '"', "limit of 30"),
        ("machine", "[node_speed]\n" + "".join(f"{n}=2\n" for n in range(10001)), "of 10,000"),
        ("journal", JOURNAL + "[" * 10**5 + "\n", "limit of 64 levels"),
        ("journal", JOURNAL + '{"points": [1e999], "run_time_ns": [1]}\n', "damaged"),
        ("journal", JOURNAL + '{"points": [-1], "run_time_ns": [1]}\n', "damaged"),
        ("journal", JOURNAL + '{"points": [0], "run_time_ns": [Infinity]}\n', "damaged"),
        ("checks", "[" * 10**5, "limit of 64 levels"),
        ("checks", '{"rows": [], "warnings": [], "runs": 1, "baseline_s": 1e999}', "no result"),
        ("benchmark", "\n" * 300_000, "limit of 250,000 lines"),
        ("benchmark", OSU + "".join(f"{n} 1.0\n" for n in range(3000)), "the limit is 2,500"),
        ("benchmark", OSU + "1 1e-320\n", "impossible"),
        ("placement", "a " * 2**18, "line 1: .* limit of 262,144 characters"),
        ("machine", f'latency = "{"a" * 10**5}"', "limit of 65,536 characters"),
        ("noise", "0 1\n1e200 1\n", "line 2: .* over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_an_absurd_file_is_refused(tmp_path, kind, text, message):
    (tmp_path / "side").write_text(text)
    with pytest.raises(InputError, match=message):
        READERS[kind](tmp_path / "side")


@pytest.mark.parametrize(
    ("source", "message"),
    [("#" * 2**23, "limit of 4 MiB"), ("-" * 10**5 + "1", "nests deeper")],
    ids=["long", "deep"],
)
def test_an_absurd_model_file_is_refused(cli, tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    outcome = cli("info", f"model:{tmp_path}/mine.py")
    assert outcome.status == 2
    assert message in " ".join(outcome.err.split())


@pytest.mark.parametrize(
    "options",
    [
        "--set latency=x1e308",
        "--set bandwidth=x1e-308",
        "--set bandwidth=x1e-15 --machine wifi",
        "--set overhead=1e18ns --set send_overhead=x2",
        "--set bandwidth=unlimited±2%",
        "--set bandwidth=1GB/s±unlimited",
        "--set latency=1us±1e200%",
        "--delay stencil=1e250h",
        " ".join(f"--speedup s{'*' * stars}=-1e8%" for stars in range(1, 60)),
        "--speedup stencil=-1e250%",
        "--noise os:period=1e250s,length=1e249s",
    ],
)
def test_a_value_beyond_its_range_is_refused(cli, options):
    outcome = cli("predict", RUN, *options.split())
    assert outcome.status == 2
    assert "limit" in outcome.err


def test_a_model_computes_for_31_years_at_most(cli):
    assert "31 years" in cli("info", "model:conjugate-gradient,n=1e12").err


def test_a_treatment_takes_any_form_of_time():
    assert parse_treatment("0:00:01").delay == parse_treatment("PT1S").delay == 1e9


def test_loggops_parameters_have_limits(cli):
    assert "--loggops: G is over its limit" in cli("predict", RUN, "--loggops", "G=1e99").err


def test_a_route_around_a_huge_torus_is_refused(cli, tmp_path):
    far = Machine(topology={"kind": "torus", "shape": "999999999"}, placement=[0, 4 * 10**8, 1, 2])
    far.save(tmp_path / "far.toml")
    assert "the limit is 65,536" in cli("predict", RUN, "--machine", tmp_path / "far.toml").err


def test_all_limits_at_once_give_a_number(cli):
    slowest = "latency=1e18ns overhead=1e18ns gap=1e18ns bandwidth=0.001B/s cpu_speed=1e-9"
    slowest += " node_speed.0=1e-9 site_speed.stencil=1e-9"
    options = [word for setting in slowest.split() for word in ("--set", setting)]
    result = cli("predict", RUN, *options, "--speedup", "stencil=-1e8%", "--json").json
    assert result["predicted_s"] == pytest.approx(2 * 1e-3 * 1e27 * (1 + 1e6), rel=1e-6)


def test_no_chain_of_settings_leaves_the_range():
    random = np.random.default_rng(0)
    units = {"latency": "ns", "gap": "ns", "topology.hop_latency": "ns", "bandwidth": "B/s"}
    machine, accepted = Machine.load("archer2"), 0
    for _ in range(2000):
        name, number = random.choice(list(units)), f"1e{random.integers(-40, 40)}"
        value = random.choice([f"x{number}", f"+{number}{units[name]}", number + units[name]])
        try:
            machine = with_settings(machine, {str(name): str(value)})
        except InputError:
            continue
        accepted += 1
        assert max(machine.latency_ns, machine.gap_ns, machine.topology.hop_latency_ns) <= 1e18
        assert all(0 <= piece.ns_per_byte < 1e13 for piece in machine.pieces)
        assert math.isfinite(machine.bandwidth_bytes_per_s)
    assert accepted > 500


def test_a_whole_last_line_of_a_journal_counts_and_a_cut_one_does_not(tmp_path):
    part = json.dumps({"points": [3], "run_time_ns": [25.0]})
    for text, done in ((part, {3: 25.0}), (part[:-4], {})):
        (tmp_path / "journal").write_text(JOURNAL + text)
        assert read_journal(tmp_path / "journal") == ("5eed", {LIKELY: done} if done else {})

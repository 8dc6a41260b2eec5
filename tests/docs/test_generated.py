"""The generator behind the accuracy figures: its programs, its verdicts and its shrinker."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from validation import generated
from validation.common.measuring import run
from validation.common.study import ROOT, seed_list, seed_text
from validation.generated.programs import GRAMMAR, MPIS, PATTERNS, Case, generate
from validation.generated.shrinking import shrunk
from validation.generated.trials import Outcome, built

CASES = [generate(seed) for seed in range(1500)]


def test_a_seed_gives_the_same_program_in_every_process():
    command = [sys.executable, "-m", "validation.generated", "0-19", "--source"]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert all(f"{case.change} */\n{case.source}" in printed for case in CASES[:20])
    assert len({case.source for case in CASES[:20]}) == 20


@pytest.mark.parametrize("mpi", MPIS)
def test_every_option_is_reached_and_runs(mpi, tmp_path):
    if not shutil.which(f"mpicc.{mpi}"):
        pytest.skip(f"{mpi} is not installed")
    left = {("pattern", name) for name in PATTERNS} | {
        (choice, name)
        for choice, options in GRAMMAR.items()
        for name, option in options.items()
        if option.mpi in (None, mpi)
    }
    parts = []
    for part in (part for case in CASES if case.mpi == mpi for part in case.parts):
        if new := left & {*part.choices.items(), ("pattern", part.bursts["work"].pattern)}:
            left -= new
            brief = {slot: replace(burst, us=20) for slot, burst in part.bursts.items()}
            parts.append(replace(part, bursts=brief))
    assert not left
    command = built(Case(0, mpi, tuple(parts), True, "solve", 0.5, run_us=0), tmp_path)
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    printed, _ = run([*command, "solve", 0.5, 1], cwd=tmp_path, env=os.environ | as_root).answer
    assert printed.startswith("pair ")


def outcome(real, predicted, least=None, most=None, failure=""):
    bounds = (predicted if bound is None else bound for bound in (least, most))
    return Outcome(1, "mpich", "", "", 1000, real, 0, 1000, predicted, *bounds, failure)


@pytest.mark.parametrize(
    ("case", "verdicts"),
    [
        (outcome(500, 451), (True, True, False)),
        (outcome(500, 449), (False, False, False)),
        (outcome(-500, -549), (True, True, False)),
        (outcome(10, 29), (True, True, False)),
        (outcome(10, 31), (False, False, False)),
        (outcome(500, 0, most=460), (False, True, False)),
        (outcome(51, 0), (False, False, True)),
        (outcome(49, 0), (False, False, False)),
        (outcome(0, 0, failure="refused"), (False, False, False)),
    ],
)
def test_verdicts(case, verdicts):
    assert (case.is_right, case.is_bounded, case.denies_a_gain) == verdicts


@pytest.mark.parametrize(
    ("case", "passes"),
    [(outcome(790, 500), True), (outcome(790, 30), False), (outcome(0, 0, failure="x"), False)],
)
def test_the_quick_check_can_fail(case, passes):
    assert generated.is_plausible({"cases": [case._asdict()]}) == passes


def test_shrinking_keeps_only_what_the_fault_needs():
    def fails(case):
        return any("MPI_Win_fence" in part.code("step") for part in case.parts)

    def calls_the_function(case):
        return fails(
            replace(case, parts=[p for p in case.parts if case.function in p.code("step")])
        )

    large = next(case for case in CASES if len(case.parts) == 3 and calls_the_function(case))
    smallest = shrunk(large, fails)
    (part,) = smallest.parts
    assert fails(smallest)
    assert f"{large.function}(" in smallest.source
    assert (part.size, part.bursts["work"].pattern) == (8, "balanced")


def test_seeds_are_read_and_written():
    assert seed_list("3-5,9,4") == [3, 4, 5, 9]
    assert [seed_text(seed_list(text)) for text in ("1-200", "4,2")] == ["1-200", "4,2"]
    with pytest.raises(ValueError, match="5-3"):
        seed_list("5-3")

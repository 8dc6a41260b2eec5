"""The generator behind the accuracy figures: its programs, its verdicts and its shrinker."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from validation import generated, threads
from validation.common.measuring import run
from validation.common.study import ROOT, seed_list, seed_text
from validation.generated.programs import GRAMMAR, MPIS, PATTERNS, generate
from validation.generated.shrinking import shrunk
from validation.generated.trials import Outcome, built
from validation.threads import programs as of_threads

CASES = [generate(seed) for seed in range(1500)]


@pytest.fixture(scope="module")
def thread_cases():
    return [threads.generate(seed) for seed in range(1000)]


@pytest.mark.parametrize(("study", "flags"), [(generated, []), (threads, ["--threads"])])
def test_a_seed_gives_the_same_program_in_every_process(study, flags):
    command = [sys.executable, "-m", "validation.generated", "0-19", "--source", *flags]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    cases = [study.generate(seed) for seed in range(20)]
    assert all(f"{case.change} */\n{case.source}" in printed for case in cases)
    assert len({case.source for case in cases}) == 20


def options_of(grammar, toolchain, choice="idiom"):
    found = set()
    for name, option in grammar[choice].items():
        if option.suits(toolchain):
            named = (options_of(grammar, toolchain, n) for n in {*option.names} & {*grammar})
            found = found.union({(choice, name)}, *named)
    return found


def assert_that_it_runs(case, parts, folder):
    if not shutil.which(case.compiler[0]):
        pytest.skip(f"{case.toolchain} is not installed")
    command = built(replace(case, parts=tuple(parts), in_phases=True, run_us=0), folder)
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    printed, _ = run([*command, "solve", 0.5, 1], cwd=folder, env=os.environ | as_root).answer
    assert printed.startswith("pair ")
    assert printed.count("\n") == 1


@pytest.mark.parametrize("mpi", MPIS)
def test_every_option_is_reached_and_runs(mpi, tmp_path):
    left = {("pattern", name) for name in PATTERNS} | {
        (choice, name)
        for choice, options in GRAMMAR.items()
        for name, option in options.items()
        if option.suits(mpi)
    }
    cases, parts = [case for case in CASES if case.toolchain == mpi], []
    for part in (part for case in cases for part in case.parts):
        if new := left & {*part.choices.items(), ("pattern", part.bursts["work"].pattern)}:
            left -= new
            brief = {slot: replace(burst, us=20) for slot, burst in part.bursts.items()}
            parts.append(replace(part, bursts=brief))
    assert not left
    assert_that_it_runs(cases[0], parts, tmp_path)


@pytest.mark.parametrize("toolchain", of_threads.TOOLCHAINS)
def test_every_option_of_threads_is_reached_and_runs(toolchain, thread_cases, tmp_path):
    left = options_of(of_threads.GRAMMAR, toolchain) | {("pattern", p) for p in of_threads.PATTERNS}
    cases, parts = [case for case in thread_cases if case.toolchain == toolchain], []
    for part in (part for case in cases for part in case.parts):
        if new := left & {*part.choices.items(), ("pattern", part.pattern)}:
            left -= new
            parts.append(replace(part, us=20, items=9))
    assert not left
    assert_that_it_runs(cases[0], parts, tmp_path)


def outcome(real, predicted, least=None, most=None, failure=""):
    bounds = (predicted if bound is None else bound for bound in (least, most))
    return Outcome(1, "mpich", "", "", 1000, real, 0, real, 1000, predicted, *bounds, failure)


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


def test_shrinking_serves_programs_of_threads(thread_cases):
    def fails(case):
        return any("omp taskloop" in part.code("step") for part in case.parts)

    large = next(
        case
        for case in thread_cases
        for part in case.parts
        if len(case.parts) > 1 and part.pattern != "even" and case.function == part.functions[0]
        if fails(replace(case, parts=[part]))
    )
    (part,) = shrunk(large, fails).parts
    assert (part.idiom, part.pattern) == ("tasks two taskloop alone", "even")


def test_seeds_are_read_and_written():
    assert seed_list("3-5,9,4") == [3, 4, 5, 9]
    assert [seed_text(seed_list(text)) for text in ("1-200", "4,2")] == ["1-200", "4,2"]
    with pytest.raises(ValueError, match="5-3"):
        seed_list("5-3")

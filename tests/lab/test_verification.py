"""`verify` on real runs of programs/scripted.c, whose times are exact under any load."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import simspt
from simspt.capture.elf import interpreter
from simspt.capture.jobs import JobPosition
from simspt.capture.records import JobMember

MPIRUN = ["mpirun", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,vader", "-np"]
FIRST, SECOND = "first:MPI_Barrier", "second:MPI_Barrier"
ONE_DELAY = ("--delay", f"{FIRST}=1ms")


@pytest.fixture(scope="module")
def command(scripted):
    return [*MPIRUN, "2", scripted]


@pytest.fixture(scope="module")
def run(command):
    path = Path(command[-1]).with_suffix(".sspt")
    simspt.record(command, path, sampling=False)
    return path


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def effects_ms(rows, key="measured_effect_s"):
    return pytest.approx([row[key] * 1e3 for row in rows], abs=0.1)


def counting(command, fail_at=0):
    """`command`, after a line in the file `launches`. It fails while that has `fail_at` lines."""
    script = f'echo >> launches; [ $(wc -l < launches) = {fail_at} ] && exit 7; exec "$@"'
    return ["sh", "-c", script, "sh", *command]


def launches():
    return len(Path("launches").read_text()) if Path("launches").exists() else 0


def test_delays_and_slowdowns_land_where_they_are_asked_for(run, command):
    """Rank 0 takes 40 ms in ten steps, and rank 1 has 10 ms to spare."""
    delays = {
        f"{FIRST}@0": "1ms",
        f"{FIRST}@1": "500us",
        f"{SECOND}@1": "3ms",
        f"{FIRST}@0:9": "7ms",
    }
    speedups = {FIRST: "25%", f"{SECOND}@1": "-100%"}
    result = simspt.verify(run, command=command, delay=delays, speedup=speedups, max_runs=7)
    rows = result.to_dict()["rows"]
    for key in ("measured_effect_s", "predicted_effect_s"):
        assert effects_ms(rows, key) == [10, 0, 20, 7, 5, 10]
    assert effects_ms(rows[:4], "analytic_effect_s") == [10, 0, 20, 7]
    assert result.measured_baseline_s == pytest.approx(0.04, abs=1e-4)
    assert set(result.rows.verdict) == {"inconclusive"}  # One round gives no interval.
    assert rows[4]["what"] == f"{FIRST} 25% slower"
    assert len(result.notes) == 1
    assert "A speedup cannot be injected" in result.notes[0]


def test_regions_are_delayed_and_slowed_and_nested_slowdowns_multiply(run, command):
    delay, speedup = {"inner@0:2": "5ms"}, {"inner": "-50%", 'outer 100% "sure"': "-100%"}
    result = simspt.verify(
        run, command=command, delay=delay, speedup=speedup, together=True, max_runs=2
    )
    for key in ("measured_effect_s", "predicted_effect_s"):
        assert effects_ms(result.to_dict()["rows"], key) == [5 + 10 * (1 + 2)]


def test_locks_and_sampled_functions_are_slowed(command):
    """`crunch` takes 80 ms of processor time, which only samples can see."""
    command = [*MPIRUN, "1", command[-1], "1", "more"]
    simspt.record(command, "more.sspt")
    delay, speedup = {"update:mutex": "3ms"}, {"update:mutex": "-50%", "crunch": "-200%"}
    result = simspt.verify("more.sspt", command=command, delay=delay, speedup=speedup, max_runs=4)
    *locks, function = result.rows.measured_effect_s * 1e3
    assert locks == pytest.approx([3, 1], abs=0.3)
    assert function == pytest.approx(160, rel=0.3)
    both = {"crunch": "-200%", "crunch@0": "-200%"}
    result = simspt.verify("more.sspt", command=command, speedup=both, together=True, max_runs=2)
    assert result.rows.measured_effect_s[0] == pytest.approx(0.080 * (3 * 3 - 1), rel=0.3)


def test_it_shows_the_plan_then_stops_once_the_verdict_is_clear(cli, run, command):
    outcome = cli("verify", run, *ONE_DELAY, "--json", "--csv", "rows.csv", "--", *command)
    assert outcome.err.startswith("Plan: up to 40 runs, in 20 rounds of 2")
    assert "Expected time: 1.8 s" in outcome.err
    assert (outcome.json["runs"], outcome.json["warnings"]) == (8, [])
    (row,) = outcome.json["rows"]
    assert row["verdict"] == "confirmed"
    assert row["interval_s"] == pytest.approx([0.01, 0.01], abs=1e-4)
    assert [path.name for path in Path().iterdir()] == ["rows.csv"]


def test_another_input_is_refuted_with_a_warning(cli, run, command):
    outcome = cli("verify", run, *ONE_DELAY, "--max-runs", 4, "--", *command, 20)
    assert outcome.status == 0
    assert "refuted" in outcome.out
    assert f"visit {FIRST} more often than the recording's 20 times" in outcome.err
    assert "The real baseline takes 80 ms, and the recording took 40 ms" in outcome.err


def test_the_leaders_go_into_a_factorial_design(run, command):
    result = simspt.verify(run, command=command, top=2, by="call", treatment="2ms", max_runs=4)
    assert result.design == "2^2 full factorial"
    assert effects_ms(result.to_dict()["rows"]) == [20, 20]


def test_changes_can_be_checked_together(run, command):
    """Rank 1 overtakes rank 0 only with both."""
    delay = {f"{FIRST}@1": "1ms", f"{SECOND}@1": "1ms"}
    result = simspt.verify(run, command=command, delay=delay, together=True, max_runs=2)
    assert effects_ms(result.to_dict()["rows"]) == [10]


def test_the_window_can_take_in_the_whole_process(run, command):
    delay = {"main:MPI_Init": "30ms"}
    result = simspt.verify(run, command=command, delay=delay, window="all", max_runs=2)
    assert effects_ms(result.to_dict()["rows"]) == [30]
    assert result.measured_baseline_s == pytest.approx(1.04, abs=1e-3)


def test_a_failed_run_keeps_the_finished_ones_and_the_same_command_resumes(cli, run, command):
    arguments = ("verify", run, *ONE_DELAY, "--max-runs", 4, "--json", "--", *counting(command, 4))
    failed = cli(*arguments)
    (journal,) = Path().glob("*.jsonl")
    assert (failed.status, failed.out) == (7, "")
    assert f"{journal} keeps 3 finished runs" in failed.err
    assert "not finished" in cli("verify", "--from", journal, "--json").json["warnings"][0]
    resumed = cli(*arguments).json
    assert (resumed["runs"], resumed["rows"][0]["verdict"], launches()) == (4, "confirmed", 5)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda command: ["true"], "it ran no scripted"),
        (lambda command: [*MPIRUN, "1", command[-1]], "it ran 1 rank, and the recording has 2"),
        (lambda command: [*command, "0"], f"it never reached {FIRST}"),
    ],
)
def test_a_command_that_is_not_the_recorded_program_is_refused(cli, run, command, other, reason):
    outcome = cli("verify", run, *ONE_DELAY, "--", *other(command))
    assert outcome.status == 2
    assert f"is not the recorded program: {reason}" in outcome.err
    assert not list(Path().glob("*.jsonl"))


def test_another_build_is_refused(run, command, compile_program):
    other = [*command[:-1], compile_program(Path.cwd(), "-O1")]
    with pytest.raises(simspt.SimsptError, match="it ran another build of"):
        simspt.verify(run, command=other, delay={FIRST: "1ms"})


def misnumbered(scripted):
    """An MPICH job whose ranks also carry another launcher's variable, the wrong way round."""
    swap = 'OMPI_COMM_WORLD_RANK=$((1 - PMI_RANK)) exec "$0"'
    return ["mpiexec.mpich", "-n", "2", "sh", "-c", swap, scripted]


def test_ranks_are_those_of_mpi_and_not_of_the_environment(compile_program):
    command = misnumbered(compile_program(Path.cwd(), "-O2", compiler="mpicc.mpich"))
    simspt.record(command, "run.sspt", sampling=False)
    options = {"command": command, "max_runs": 2}
    result = simspt.verify("run.sspt", delay={f"{FIRST}@0": "1ms"}, **options)
    assert effects_ms(result.to_dict()["rows"]) == [10]
    with pytest.raises(simspt.SimsptError, match="until MPI_Init returned, the launcher called"):
        simspt.verify("run.sspt", delay={"main:MPI_Init@0": "1ms"}, window="all", **options)


def test_a_program_without_mpi_is_rank_0_whatever_it_inherits(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    Path("alone.py").write_text("import simspt\nwith simspt.region('all'): pass")
    command = [sys.executable, "alone.py"]
    simspt.record(command, "run.sspt")
    result = simspt.verify("run.sspt", command=command, delay={"all@0": "200ms"}, max_runs=2)
    assert result.measurements.time_s.max() > 0.2


def test_a_region_around_mpi_init_is_slowed_on_one_rank(run, command):
    result = simspt.verify(run, command=command, speedup={"whole@1": "-100%"}, max_runs=2)
    for key in ("measured_effect_s", "predicted_effect_s"):
        assert effects_ms(result.to_dict()["rows"], key) == [20]


def test_a_run_that_ends_before_the_delayed_visit_does_not_count(cli, run, command):
    outcome = cli("verify", run, "--delay", f"{FIRST}@0:9=7ms", "--", *command, 5)
    assert outcome.status == 2
    assert f"does not count: it never reached {FIRST} on the ranks or at the visit" in outcome.err


def test_predictions_are_the_mean_of_all_recordings(run, command):
    """Ten steps and thirty, whose mean is the twenty that really run."""
    simspt.record([*command, "30"], "long.sspt", sampling=False)
    short, long = simspt.load(run), simspt.load("long.sspt")
    options = {"command": [*command, "20"], "delay": {FIRST: "1ms"}, "journal": "runs.jsonl"}
    simspt.verify(short, max_runs=2, **options)
    result = simspt.verify(replace(short, repeats=(long,)), max_runs=4, **options)
    for key in ("measured_effect_s", "predicted_effect_s", "analytic_effect_s"):
        assert effects_ms(result.to_dict()["rows"], key) == [20]
    assert (result.runs, result.baseline_s) == (4, pytest.approx(0.08, abs=1e-4))
    leader = simspt.verify(
        replace(long, repeats=(short,)),
        command=command,
        top=1,
        by="call",
        treatment="1ms",
        dry_run=True,
    )
    assert effects_ms(leader.to_dict()["rows"], "predicted_effect_s") == [20]


def test_a_renamed_copy_is_the_same_program(run, command):
    copy = shutil.copy(command[-1], Path("a b").resolve())
    result = simspt.verify(run, command=[*command[:-1], copy], delay={FIRST: "1ms"}, max_runs=2)
    assert effects_ms(result.to_dict()["rows"]) == [10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--top", 2, *ONE_DELAY), "do not go with --delay"),
        (("--top", 0), "leaves nothing to check"),
        (("--treatment", "-10%"), "A speedup cannot be injected"),
        (("--max-runs", 1, *ONE_DELAY), "less than one round"),
        (("--delay", "frist:MPI_Barrier=1ms"), f"Near names: {FIRST}"),
        (("--delay", f"{FIRST}=5"), "needs a unit"),
        (("--window", "0s:1s"), "Use --window mpi or all"),
        (("--from", "."), "Give it alone"),
        (("--csv", "absent/rows.csv"), "its folder does not exist"),
        (("--journal", "absent/runs.jsonl"), "its folder does not exist"),
    ],
)
def test_bad_options_are_refused_before_any_run(cli, run, command, options, message):
    outcome = cli("verify", run, *options, "--", *counting(command))
    assert (outcome.status, launches()) == (2, 0)
    assert message in outcome.err


def test_it_needs_a_recording_and_a_command(cli, run, command):
    assert f"as in -- {shlex.join(command)}" in cli("verify", run).err
    assert "simspt record" in cli("verify", "model:halo,ranks=4", "--", *command).err


def test_a_dry_run_runs_nothing(cli, run, command):
    result = cli("verify", run, *ONE_DELAY, "--dry-run", "--json", "--", *counting(command)).json
    assert (result["runs"], result["max_runs"], list(Path().iterdir())) == (0, 40, [])
    assert effects_ms(result["rows"], "predicted_effect_s") == [10]


def test_a_job_array_keeps_every_word_as_typed_and_is_analysed_later(cli, run, command):
    words = ["$(touch bad)", "`touch bad`", "it's; touch bad", "a\n#SBATCH --time=1", "*", ""]
    show = ["sh", "-c", f'printf "%s\\0" "$@" > words; exec {shlex.join(command)}', "sh", *words]
    folder = Path("job '$(touch bad)' {0}")
    arguments = ("verify", run, *ONE_DELAY, "--max-runs", 4, "--slurm", folder, "--", *show)
    assert "sbatch" in cli(*arguments).out
    assert "is in use" in cli(*arguments).err
    assert "No run in" in cli("verify", "--from", folder).err
    script = (folder / "job.sh").resolve()
    assert "#SBATCH --array=0-1%1\n" in script.read_text()

    def task(number):
        environment = {**os.environ, "SLURM_ARRAY_TASK_ID": str(number)}
        subprocess.run(["bash", script], env=environment, cwd=folder, check=True)
        return json.loads(cli("verify", "--from", folder, "--json").out)

    assert "not finished" in task(1)["warnings"][0]
    result = task(0)
    assert (result["runs"], result["rows"][0]["verdict"]) == (4, "confirmed")
    assert effects_ms(result["rows"]) == [10]
    assert Path("words").read_text().split("\0")[:-1] == words
    assert not list(Path().rglob("bad"))


def test_a_script_that_never_runs_the_slowed_function_is_refused():
    script = "import simspt, time\ndef {0}(): time.sleep(0.1)\nwith simspt.region('all'): {0}()"
    Path("recorded.py").write_text(script.format("solve"))
    Path("other.py").write_text(script.format("rest"))
    simspt.record([sys.executable, "recorded.py"], "run.sspt")
    options = {"speedup": {"solve": "50%"}, "max_runs": 2}
    assert simspt.verify("run.sspt", command=[sys.executable, "recorded.py"], **options).runs == 2
    with pytest.raises(simspt.SimsptError, match="never reached solve"):
        simspt.verify("run.sspt", command=[sys.executable, "other.py"], **options)


@pytest.fixture(scope="module")
def jobs(compile_program, tmp_path_factory):
    """A script of four jobs, which take the steps in $A to $D. The recordings are of 2, 4, 2, 4."""
    folder = tmp_path_factory.mktemp("jobs")
    program = compile_program(folder, "-O2", compiler="mpicc.mpich")
    lines = [f"mpiexec.mpich -n 1 {program} ${{{name}}}" for name in ("A-2", "B-4", "C-2")]
    (folder / "jobs").write_text("\n".join([*lines, f"mpiexec.mpich -n 2 {program} ${{D-4}}"]))
    runs = simspt.record(["sh", folder / "jobs"], folder / "run.sspt", sampling=False).runs
    return program, ["sh", str(folder / "jobs")], [run.file for run in runs]


def measure(run, command):
    """The effect of a delay of 1 ms in each step, in ms."""
    result = simspt.verify(run, command=command, delay={FIRST: "1ms"}, max_runs=2)
    return round(result.rows.measured_effect_s[0] * 1e3)


@pytest.mark.parametrize(
    ("job", "changed", "steps"),
    [(1, [], 4), (3, [], 4), (1, ["A=4", "B=2"], 4), (2, ["A=5", "B=6", "C=7"], 7)],
    ids=["by arguments", "by ranks", "in another order", "with new arguments"],
)
def test_the_recorded_job_is_picked_from_those_of_a_script(jobs, job, changed, steps):
    _, command, runs = jobs
    assert measure(runs[job], ["env", *changed, *command]) == steps


def test_a_job_of_a_script_can_be_run_alone_and_no_other_stands_in(jobs):
    program, _, runs = jobs
    assert measure(runs[1], [program, "4"]) == 4
    with pytest.raises(simspt.SimsptError, match="another of the recorded command's jobs"):
        measure(runs[1], [program, "2"])
    with pytest.raises(simspt.SimsptError, match=r"ran 2 jobs of scripted with 2 ranks.* alone"):
        measure(runs[3], ["sh", "-c", '"$@"; "$@"', "sh", "mpiexec.mpich", "-n", "2", program])


@pytest.mark.parametrize(("second_begins", "picked"), [(10, 1), (9, None)])
def test_like_jobs_are_told_apart_only_if_they_take_turns(second_begins, picked):
    worlds = [
        [JobMember(arguments="a", began_ns=at, ended_ns=at + 10)] for at in (0, second_begins)
    ]
    assert JobPosition(["a", "a"], 1).pick(worlds) == (picked and worlds[picked])


def test_a_program_started_through_the_dynamic_linker_is_the_same(run, command):
    linker = os.fsdecode(interpreter(command[-1])).rstrip("\0")
    assert measure(run, [*command[:-1], linker, command[-1]]) == 10

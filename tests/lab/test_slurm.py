"""`record` and `verify` under a real Slurm, on programs/scripted.c, whose times are exact."""

import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import simspt
from simspt.capture.launching import with_exports
from simspt.capture.obstacles import only_submits
from simspt.lab.verify.slurm import cpus_per_task

ON_RANK_0 = {"first:MPI_Barrier@0": "1ms"}  # It adds 10 ms there, and nothing on rank 1.
MCA = ("OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,vader")  # MPI_Init then looks for no networks.
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca oob_tcp_if_include lo -n 2"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(scripted, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.sspt"
    simspt.record([*MPIRUN.split(), scripted], path, sampling=False)
    return path


@pytest.fixture(scope="module")
def team(compile_program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    program = compile_program(folder, "-pthread", name="team", compiler="cc")
    simspt.record([program], folder / "run.sspt")
    return program, simspt.load(folder / "run.sspt")


def on_cores(run, cores):
    provenance = {**run.notes.provenance, "cores_per_rank": cores}
    return replace(run, notes=replace(run.notes, provenance=provenance))


def script(name, *lines):
    Path(name).write_text("\n".join(["#!/bin/sh", *lines, ""]))
    Path(name).chmod(0o755)
    return str(Path(name).resolve())


def assert_confirms_10_ms(result):
    assert list(result.rows.measured_effect_s) == pytest.approx([0.01], abs=1e-4)
    assert result.warnings == []


def assert_is_scripted(path):
    run = simspt.load(path)
    assert (run.ranks, simspt.predict(run).baseline_s) == (2, pytest.approx(0.04, abs=1e-4))


@pytest.mark.parametrize(
    ("options", "variables", "passed"),
    [
        (["--export=NONE"], {}, ""),
        (["--export=A,B"], {}, "a"),
        ([], {"SLURM_EXPORT_ENV": "NONE"}, ""),
        (["--task-prolog=/bin/true"], {"SLURM_EXPORT_ENV": "A,B"}, "a"),
    ],
)
def test_record_passes_the_probe_and_no_more(
    slurm, scripted, monkeypatch, options, variables, passed
):
    for name, value in {"A": "a", "HELD_BACK": "secret", **variables}.items():
        monkeypatch.setenv(name, value)
    task = script("task", 'echo "$A$HELD_BACK" > passed', f"exec env {' '.join(MCA)} {scripted}")
    simspt.record(["srun", "-n", "2", *options, task], "a = b.sspt", sampling=False)
    assert_is_scripted("a = b.sspt")
    assert Path("passed").read_text().strip() == passed


@pytest.mark.parametrize(
    "launch",
    [
        "srun --export=NONE",
        "SLURM_TASK_PROLOG=$PWD/own srun --export=NONE",
        "srun --export=NONE --task-prolog=$PWD/own",
        "env -i PATH=$PATH srun -J true --task-pro own --export=NONE",
    ],
)
def test_the_users_task_prolog_still_runs(slurm, team, monkeypatch, launch):
    monkeypatch.setenv("SLURM_TASK_PROLOG", script("inherited", "echo export RAN=inherited"))
    script("own", "echo export RAN=own")
    task = script("task", 'echo $RAN "$@" > ran', f"exec {team[0]}")
    simspt.record(["sh", "-c", f"{launch} {task} --task-prolog=x"], "run.sspt")
    ran = "own" if "own" in launch else "inherited"
    assert Path("ran").read_text() == f"{ran} --task-prolog=x\n"
    assert len(simspt.load("run.sspt").threads) == 13


def test_an_sbatch_that_does_not_wait_is_refused_before_it_submits(slurm, cli, run):
    job = script("job", "#SBATCH --wait-all-nodes=1", "sleep 60")
    for command in (("record",), ("verify", run)):
        outcome = cli(*command, "--", "env", "A=1", "sbatch", job, "--wait")
        assert (outcome.status, "Give sbatch --wait" in outcome.err) == (2, True)
    assert (slurm.ask("squeue", "--noheader"), [*Path().iterdir()]) == ("", [Path("job")])


@pytest.mark.parametrize("words", ["--wait job", "-vW job", "-n 2 waiting", "--wrap true --wait"])
def test_the_ways_in_which_sbatch_waits(words):
    script("job"), script("waiting", "#SBATCH -n 2 --wait")
    assert not only_submits(["sbatch", *words.split()])


def test_a_job_that_a_script_submits_can_be_merged_later(slurm, cli, scripted):
    job = script("job", "until [ -e go ]; do sleep 0.1; done", f"{MPIRUN} {scripted}")
    outcome = cli(
        "record", "--no-sampling", "--param", "n=5", "--", "sh", "-c", f"sbatch -n2 {job}"
    )
    (folder,) = Path().resolve().glob("*.parts")
    assert (outcome.status, "never started" in outcome.err) == (2, False)
    assert f"simspt record --merge {folder}" in " ".join(outcome.err.split())
    Path("go").touch()
    slurm.finish()
    assert simspt.record(merge=folder).provenance["parameters"] == {"n": 5}
    assert_is_scripted("run.sspt")


def test_a_prepared_batch_script_records_without_the_environment(slurm, cli, scripted):
    Path("probe.sh").write_text(cli("record", "--prepare", "parts", "--", scripted).out)
    srun = f"srun /usr/bin/env {' '.join(MCA)} {scripted}"
    lines = [
        "#SBATCH --export=NONE -n 2",
        ". ./probe.sh",
        srun,
        f"env -u LD_PRELOAD SIMSPT_FOLDER= srun --export=ALL {srun[5:]}",
    ]
    slurm.run(script("job", *lines))
    simspt.record(merge="parts", output="run.sspt")
    assert_is_scripted("run.sspt")


def test_record_follows_sbatch_to_an_mpirun(slurm, scripted):
    job = script("job", "#SBATCH -n 2", "#SBATCH --export=NONE", f"{MPIRUN} {scripted}")
    wait = script("wait", '"$@"', 'while [ "$(squeue --noheader)" ]; do sleep 0.1; done')
    simspt.record([wait, "sbatch", job], "run.sspt", sampling=False)
    assert_is_scripted("run.sspt")


@pytest.mark.parametrize(
    ("command", "environment", "longer", "variable"),
    [
        ("sbatch --export=NONE job", {}, "sbatch --export=X job", "B,X"),
        (
            "sbatch --export A=1 job --export=csv",
            {},
            "sbatch --export A=1,X job --export=csv",
            "B,X",
        ),
        ("sbatch job", {"SBATCH_EXPORT": "none"}, "sbatch job", "X"),
        ("sbatch job", {"SBATCH_EXPORT": "ALL"}, "sbatch job", "ALL"),
        ("./job --export=csv", {}, "./job --export=csv", None),
    ],
)
def test_only_the_lists_of_sbatch_grow(command, environment, longer, variable):
    script("job", "#SBATCH -n 2 --export=B # why", "##SBATCH --export=C", ":", "#SBATCH --export=D")
    words, variables = with_exports(command.split(), environment, ["X"])
    assert (shlex.join(words), variables.get("SBATCH_EXPORT")) == (longer, variable)


def test_rounds_take_turns_and_are_delayed_without_the_environment(slurm, run, scripted):
    """Even if the job is submitted twice, and once with an array that has no limit."""
    srun = f"srun /usr/bin/env {' '.join(MCA)} {scripted}"
    logged = script("logged", "echo begin >> log", srun, "echo end >> log")
    job = simspt.verify(run, command=[logged], delay=ON_RANK_0, max_runs=4, slurm="job").script
    subprocess.run(
        ["sbatch", "--array=0-1", job], env={**os.environ, "SBATCH_EXPORT": "NONE"}, check=True
    )
    slurm.run("--export=A,B", job)
    assert Path("log").read_text().split() == ["begin", "end"] * 4
    assert_confirms_10_ms(simspt.verify(from_="job"))


def test_a_run_without_the_injector_is_not_done_and_is_redone(slurm, cli, run, scripted):
    launch = script("launch", "export SIMSPT_INJECT=elsewhere", f"{MPIRUN} {scripted}")
    job = simspt.verify(run, command=[launch], delay=ON_RANK_0, max_runs=2, slurm="job").script
    slurm.run(job)
    assert "1 run cannot be counted" in cli("verify", "--from", "job").err
    script("launch", f"{MPIRUN} {scripted}")
    slurm.run("--export=NONE", job)
    assert_confirms_10_ms(simspt.verify(from_="job"))


def test_verify_runs_srun_itself(slurm, run, scripted):
    command = ["srun", "-n", "2", "--export=NONE", "/usr/bin/env", *MCA, scripted]
    assert_confirms_10_ms(simspt.verify(run, command=command, delay=ON_RANK_0, max_runs=2))


def test_a_threaded_program_gets_a_cpu_for_each_thread(slurm, team):
    program, run = team[0], on_cores(team[1], 8)
    task = script("task", "echo $SLURM_CPUS_PER_TASK $SLURM_CPUS_ON_NODE > cpus", f"exec {program}")
    options = {"delay": {"work": "1ms"}, "max_runs": 2, "slurm": "job"}
    slurm.run(simspt.verify(run, command=["srun", task], **options).script)
    assert (Path("cpus").read_text(), simspt.verify(from_="job").runs) == ("4 4\n", 2)


@pytest.mark.parametrize(
    ("command", "cores", "cpus"),
    [
        ("srun team -c 9", 8, 4),
        ("srun team", 2, 2),
        ("srun -n 1 -c 6 team -c 9", 2, 6),
        ("/usr/bin/srun --cpus-per-task=3 team", 8, 3),
    ],
)
def test_cpus_follow_the_command_and_else_the_recording(team, command, cores, cpus):
    assert cpus_per_task(on_cores(team[1], cores), command.split()) == cpus

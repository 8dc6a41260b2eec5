"""A secret in a launched command reaches the program, and nothing that is kept or shown."""

import json
import sys
from pathlib import Path

import pytest

import simspt
from simspt.capture import records
from simspt.graph import recording

SECRET = "hunter2"
PROGRAM = f"""
import os, simspt
assert os.environ["API_KEY"] == "{SECRET}"
with simspt.region("work"):
    sum(range(10**6))
"""
COMMAND = ["env", f"API_KEY={SECRET}", "N=4", sys.executable, "program.py", f"--token={SECRET}"]
MASKED = ["env", "API_KEY=***", "N=4", sys.executable, "program.py", "--token=***"]


@pytest.fixture(autouse=True)
def _program(tmp_path, monkeypatch, need):
    need("cc")
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(PROGRAM)


def leaks(*outcomes):
    files = [path for path in Path().rglob("*") if path.is_file() and path.suffix != ".py"]
    shown = [text for outcome in outcomes for text in (outcome.out, outcome.err) if SECRET in text]
    return shown + [path for path in files if SECRET.encode() in path.read_bytes()]


def test_recording_and_verifying_keep_no_secret(cli):
    verify = ["verify", "run.sspt", "--speedup", "work=50%", "--max-runs", 2]
    outcomes = [
        cli("record", "-o", "run.sspt", "--", *COMMAND),
        cli("record", "--prepare", "parts", "--", *COMMAND),
        cli(*verify, "--journal", "journal.jsonl", "--", *COMMAND),
        cli(*verify, "--journal", "journal.jsonl", "--", *COMMAND),
        cli(*verify, "--", *COMMAND[:3], "false"),
    ]
    assert [outcome.status for outcome in outcomes] == [0, 0, 0, 0, 1]
    assert not leaks(*outcomes)
    assert simspt.info("run.sspt").provenance["command"] == MASKED
    assert "Put yours in place of ***" in cli(*verify, "--", *MASKED).err
    assert cli(*verify, "--slurm", "job", "--", *COMMAND).status == 0
    assert leaks() == [Path("job/job.sh")]
    assert not Path("job/job.sh").stat().st_mode & 0o077


def test_an_older_file_is_masked_when_it_is_shown(cli, monkeypatch):
    with monkeypatch.context() as as_released:
        for module in (recording, records):
            as_released.setattr(module, "masked", list)
        simspt.record(COMMAND, "old.sspt")
    assert leaks() == [Path("old.sspt")]
    outcomes = [
        cli("info", "old.sspt", "--json"),
        cli("screen", "old.sspt"),
        cli("verify", "old.sspt"),
        cli("report", "old.sspt", "-o", "report.html"),
        cli("convert", "old.sspt", "new.sspt"),
    ]
    assert outcomes[0].json["provenance"]["command"] == MASKED
    assert leaks(*outcomes) == [Path("old.sspt")]


def test_an_older_machine_file_is_masked_when_it_is_shown(cli):
    source = f"simspt calibrate under mpirun -x DB_PASS={SECRET} -np 2, on 2026-01-01"
    Path("old.toml").write_text(f"source = {json.dumps(source)}\nlatency = '1us'\n")
    shown = cli("machines", "old.toml").out
    assert "mpirun -x DB_PASS=*** -np 2, on 2026-01-01" in shown

"""No output takes the place of an input, or of a file of another kind."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import simspt
from simspt.lab.demo import SOURCE
from simspt.support.errors import InputError

MODEL = "model:halo,ranks=4"
TABLES = ("operations", "messages", "collectives", "sites")
SECTIONS = ("--path", "--cycles", "--phases", "--network", "--iterations stencil", "--delay *=1us")
TEXTS = {
    "tasks.csv": "name,duration,after\na,1s,\nb,2s,a\n",
    "m.toml": 'latency = "5us"\nbandwidth = "1GB/s"\n',
    "places.csv": "0\n0\n1\n1\n",
    "placed.toml": 'placement = "places.csv"\n',
    "detours.csv": "0,10\n1000,10\n2000,10\n",
    "lab.csv": "id,sample,time_s\n1,a,2\n",
    "notes.txt": "to do, tomorrow\n",
    "project.toml": "[project]\nlatency = 3\n",
    "index.html": "<!doctype html><title>Mine</title>",
    "flow.json": '{"workflow": {}}',
    "photo.png": "no image at all",
    "s.goal": "num_ranks 1\nrank 0 {\nl1: calc 5\n}\n",
    "osu.txt": "# OSU MPI Latency Test\n"
    + "".join(f"{2**n} {1 + 2**n / 1e4}\n" for n in range(22)),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Checks at the end that every file is as it was."""
    monkeypatch.chdir(tmp_path)
    for name, text in TEXTS.items():
        Path(name).write_text(text)
    for name in "abc":
        simspt.load(MODEL).save(f"{name}.sspt")
    shutil.copy(shutil.which("true"), "app")
    Path("soft.sspt").symlink_to("a.sspt")
    os.link("a.sspt", "hard.sspt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    yield
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    "line",
    [
        "screen tasks.csv --csv tasks.csv",
        "screen a.sspt --csv tasks.csv",
        "info a.sspt --csv a.sspt",
        "sites a.sspt --csv notes.txt",
        "sites a.sspt --csv lab.csv",
        "compare --csv a.sspt b.sspt c.sspt",
        "predict a.sspt --machine m.toml --csv m.toml",
        "predict a.sspt --set placement=places.csv --csv places.csv",
        "sweep a.sspt --vary latency=1us,2us --machine placed.toml --csv places.csv",
        "explain a.sspt --noise os:file=detours.csv --samples 2 --csv detours.csv",
        "sweep a.sspt --vary latency=1us,2us --plot photo.png",
        "record -o app -- ./app",
        "record -o a.sspt -- ./app --input=soft.sspt",
        "convert a.sspt soft.sspt",
        "convert a.sspt hard.sspt --speedup *=50%",
        "convert s.goal s.goal",
        "convert a.sspt flow.json",
        "convert a.sspt tasks.csv",
        "convert a.sspt notes.txt --to parquet",
        "report a.sspt -o index.html",
        "calibrate --from osu.txt -o osu.txt",
        "calibrate --from osu.txt -o project.toml",
    ],
)
def test_a_command_refuses_to_destroy_a_file(cli, line):
    outcome = cli(*shlex.split(line))
    assert outcome.status == 2
    assert "Cannot write" in outcome.err


def test_two_outputs_cannot_share_a_name(cli):
    assert cli("calibrate", "--from", "osu.txt", "-o", "new", "--csv", "./new").status == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: simspt.load(MODEL).save("notes.txt"),
        lambda: simspt.Machine(latency="1us").save("a.sspt"),
        lambda: simspt.convert(simspt.load("a.sspt"), "soft.sspt", speedup={"*": "50%"}),
        lambda: simspt.sweep("a.sspt", vary={"placement": "places.csv"}, csv="places.csv"),
        lambda: simspt.predict("a.sspt").plot("index.html"),
        lambda: simspt.record(["./app"], "app"),
    ],
)
def test_the_python_api_refuses_too(call):
    with pytest.raises(InputError, match="Cannot write"):
        call()


@pytest.mark.parametrize("name", ["coupled.c", "coupled", "coupled.sspt", "coupled.html"])
def test_the_demo_leaves_a_users_files_alone(cli, name):
    shutil.copy("a.sspt", name)
    assert cli("demo", ".").status == 2
    assert [path.name for path in Path().glob("coupled*")] == [name]
    assert Path(name).read_bytes() == Path("a.sspt").read_bytes()


def test_the_demo_keeps_an_edit_to_its_program(cli):
    Path("coupled.c").write_text(edited := SOURCE.read_text() + "/* Mine. */\n")
    assert cli("demo", ".").status == 2
    assert Path("coupled.c").read_text() == edited


@pytest.mark.parametrize(
    "line",
    [
        *(f"convert a.sspt out.{end}" for end in ("sspt", "goal", "json", "json.gz", "parquet")),
        *(f"convert a.sspt out.csv --table {table}" for table in TABLES),
        *(f"explain a.sspt {section} --csv out" for section in SECTIONS),
        "screen a.sspt --response all --csv out",
        *(
            f"sweep a.sspt --vary gap=1us,2us --plot out.{end}"
            for end in ("png", "svg", "pdf", "html")
        ),
        "calibrate --from osu.txt -o out.toml",
        f"record -o out.sspt -- {sys.executable} -c 'import simspt; simspt.point(\"p\")'",
    ],
)
def test_a_command_can_be_repeated(cli, line):
    assert [cli(*shlex.split(line)).status for _ in range(2)] == [0, 0]

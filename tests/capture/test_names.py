"""No name from a recorded program breaks a command."""

import json
import os
import random
import shutil
from dataclasses import replace

import pytest

import simspt
from simspt.support.text import legible

LATIN = os.fsdecode(b"r\xe9solution")


def regions(run):
    return {site.name for site in run.sites if site.kind == "region"}


@pytest.fixture(scope="module")
def odd(host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd") / f"{LATIN}\r\t"
    folder.mkdir()
    markers = [LATIN, "ж" * 140, "a\rb\nc", "$\\frac$ <b>"]
    command = [shutil.copy(host, folder / LATIN), "mark", *markers]
    simspt.record(command, folder.parent / "run.sspt")
    return command, folder.parent / "run.sspt"


def test_names_are_whole_characters(odd):
    assert regions(simspt.load(odd[1])) == {r"r\xe9solution", "ж" * 127, "a\rb c", "$\\frac$ <b>"}


def test_the_probe_spells_bytes_as_python_does(recorded, host):
    choose = random.Random(1).choices
    edges = b"a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5"
    markers = [bytes(choose(edges, k=250)) for _ in range(20)]
    expected = {marker.decode(errors="backslashreplace") for marker in markers}
    assert regions(recorded(host, "mark", *map(os.fsdecode, markers))) == expected
    assert {legible(os.fsdecode(marker)) for marker in markers} == expected


@pytest.fixture(scope="module")
def stored_raw(odd):
    """A file that holds the bytes themselves, as those of version 0.1 do."""
    run = simspt.load(odd[1])
    for site in run.sites:
        vars(site).update(name=site.name + LATIN, file=LATIN, module=LATIN)
    provenance = {**run.notes.provenance, "host": LATIN, "command": [LATIN]}
    notes = replace(run.notes, provenance=provenance, warnings=(LATIN,))
    replace(run, notes=notes).save(path := odd[1].with_name("raw.sspt"))
    assert rb"\udce9" in path.read_bytes()
    return path


@pytest.mark.parametrize(
    "words",
    [
        "info --csv out.csv",
        "sites --csv out.csv",
        "screen --by region --csv out.csv",
        "explain",
        "report -o out.html",
        "convert out.json",
    ],
)
def test_every_command_takes_them(cli, stored_raw, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    command, *options = words.split()
    outcome = cli(command, stored_raw, *options, "--json")
    assert outcome.status == 0, outcome.err
    assert json.dumps(outcome.json, ensure_ascii=False).encode()


def test_a_real_delay_finds_such_a_marker(odd, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    delay = ["--delay", "r*solution=1ms", "--delay", "жж*=1ms", "--max-runs", "9"]
    outcome = cli("verify", odd[1], *delay, "--", *odd[0])
    assert outcome.status == 0, outcome.err

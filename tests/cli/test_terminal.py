"""What all commands have in common, in a terminal and in a pipe."""

import csv
import io
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import threading
from contextlib import redirect_stderr, redirect_stdout

import pytest
from typer.main import get_command

import simspt
from simspt.cli.app import build_app
from simspt.support.outputs import Output, check_output
from simspt.views import text as terminal
from simspt.views.text import table

COMMANDS = get_command(build_app()).commands
STYLE = re.compile(r"\x1b\[[012]m")
SIMSPT = [sys.executable, "-m", "simspt"]


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        self.written.set()
        return super().write(text)


@pytest.fixture(autouse=True)
def _eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def test_output_fits_a_terminal_and_names_cannot_drive_it(cli, use):
    with redirect_stdout(Terminal()) as screen:
        outcome = cli(*use)
    assert outcome.status == 0, outcome.err
    text = STYLE.sub("", screen.getvalue())
    assert text.strip()
    assert "\x1b" not in text + outcome.err
    assert "😄" not in text
    assert [line for line in text.splitlines() if len(line) > 80 and "marked.py" not in line] == []


def test_a_pipe_gets_plain_text_and_a_spreadsheet_no_formula(cli, use, tmp_path, monkeypatch):
    monkeypatch.setattr(terminal, "_PATIENCE_S", 0)
    name, *arguments = use
    has_table = any("--csv" in parameter.opts for parameter in COMMANDS[name].params)
    outcome = cli(name, *["--csv", tmp_path / "out.csv"] * has_table, *arguments)
    assert outcome.status == 0, outcome.err
    assert not set("\x1b\r") & set(outcome.out + outcome.err)
    if name in ("compare", "explain", "predict", "scale", "screen", "sites"):
        assert "[bold red]x[/] :smile:" in outcome.out
        assert "\\x1b[2Jwipe" in outcome.out
    if has_table or name == "convert":
        with (tmp_path / "out.csv" if has_table else tmp_path.cwd() / "out.csv").open() as file:
            cells = [cell for row in csv.reader(file) for cell in row]
        assert cells
        if has_table:  # Whatever its name, a later run may replace it.
            check_output((tmp_path / "out.csv").rename(tmp_path / "out"), Output.TABLE)
        assert [cell for cell in cells if cell.startswith(("=", "@"))] == []


def test_a_table_shortens_names_and_never_formulas():
    formula = "0.5 + 2 * log2(p) + 3 * side(p) / p + 4 * log2(p)^2"
    with redirect_stdout(Terminal()) as screen:
        table(("Site", "Formula"), [("ns::Grid<double>::exchange(int)", formula)], "<=")
        table(("Site", "Source"), [("名" * 50, "b" * 70)], "<<")
    lines = screen.getvalue().splitlines()
    assert lines[1] == f"ns::Grid<double>::exchange   {formula}"
    assert len(lines[3]) + lines[3].count("名") <= 80


def test_a_table_overruns_a_terminal_rather_than_cut_a_figure():
    figures = [f"{n}.25 ms" for n in range(100, 112)]
    with redirect_stdout(Terminal()) as screen:
        table(("Site", *"abcdefghijkl"), [("x" * 40, *figures)], "<" + ">" * 12)
    assert screen.getvalue().splitlines()[1] == "  ".join(["xxx…xxxxxxxx", *figures])


def test_a_pipe_gets_a_huge_name_whole_and_other_rows_stay_narrow(capsys):
    table(("Site", "Time"), [("x" * 500, "1 s"), ("名", "2 s")], "<>")
    assert capsys.readouterr().out.splitlines()[1:] == [f"{'x' * 500}   1 s", f"{'名':79}   2 s"]


def test_running_out_of_memory_gets_advice(cli, monkeypatch):
    monkeypatch.delenv("SIMSPT_DEBUG")
    monkeypatch.setattr(simspt, "info", lambda run: bytearray(2**62))
    outcome = cli("info", "model:halo")
    assert outcome.status == 1
    assert outcome.err.startswith("error: Out of memory. Choose a part of the run with --window")


def test_a_change_of_regime_counts_all_the_parts(cli, tmp_path):
    sizes = [2**power for power in range(1, 11)]
    data = "".join(f"DATA {size if size <= 32 else 100 * size}\n" for size in sizes)
    regions = "".join(f"REGION r{number}\nMETRIC time\n{data}" for number in range(9))
    path = tmp_path / "jump.txt"
    path.write_text(f"PARAMETER p\nPOINTS {' '.join(map(str, sizes))}\n{regions}")
    assert "r0, r1, r2 and 6 more changes" in cli("scale", path).out


def test_any_slow_step_shows_progress_in_a_terminal(cli, monkeypatch):
    monkeypatch.setattr(terminal, "_PATIENCE_S", 0)
    screen, info = Terminal(), simspt.info

    def slow_and_silent(run):
        assert screen.written.wait(60)
        return info(run)

    monkeypatch.setattr(simspt, "info", slow_and_silent)
    with redirect_stderr(screen):
        assert cli("info", "model:halo", "--json").json["ranks"] == 16
    assert "Working" in screen.getvalue()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_a_whole_summary_and_an_example_that_parses(cli, name):
    overview, page = cli("--help").out, cli(name, "--help").out
    summary = page.split("\n\n")[1].strip()
    assert re.search(rf"^  {name} +{re.escape(summary)}$", overview, re.MULTILINE)
    assert max(map(len, (overview + page).splitlines())) <= 80
    example = re.search(rf"Example:\n +simspt {name}([^>\n]*)", page)
    COMMANDS[name].make_parser(COMMANDS[name].context_class(COMMANDS[name])).parse_args(
        shlex.split(example[1])
    )


@pytest.mark.parametrize(
    "words",
    [
        *(f"{name} --nonsense" for name in COMMANDS),
        *("predikt", "predict", "sweep run.sspt", "screen run.sspt --top x", "sites x --kind"),
        "info '\x1b[2J' extra",
    ],
)
def test_bad_usage_is_one_line_and_status_2(cli, words):
    outcome = cli(*shlex.split(words))
    assert (outcome.status, outcome.out) == (2, "")
    assert re.fullmatch(r"error: [^\x1b\n]* See simspt.* --help\.\n", outcome.err)


def test_a_forgotten_double_dash_is_named(cli):
    assert "put -- before" in cli("record", "mpirun", "-np", "2", "./app").err


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("s", "sites screen sweep stability scale"),
        ("screen run.sspt --tr", "--treatment"),
        ("screen run.sspt --by f", "function"),
        ("predict run.sspt --csv /nowhere/x.csv --machine ethernet-1g", "ethernet-1g"),
    ],
)
def test_the_shell_completes_commands_options_and_values(typed, offered):
    script = f"""
        PATH={shlex.quote(sysconfig.get_path("scripts"))}:$PATH
        eval "$(_SIMSPT_COMPLETE=source_bash simspt)"
        COMP_WORDS=(simspt {typed}) COMP_CWORD={len(typed.split())}
        _simspt_completion simspt
        echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout.strip(), done.stderr) == (offered, "")


@pytest.mark.parametrize("words", ["--help", "header", "machines"])
def test_a_closed_pipe_is_quiet(words):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*SIMSPT, *words.split()], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *SIMSPT[1:], "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not {"numpy", "numba", "pandas", "scipy", "matplotlib"} & set(imports.split())

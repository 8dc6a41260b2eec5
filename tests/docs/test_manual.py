"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from typer.main import get_command

from simspt.cli.app import build_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TABLE_HEADING = re.compile(r"^ *[A-Za-z]+( [a-z]+)?(  +[A-Za-z]+( [a-z]+)?)+$", re.MULTILINE)


def run_line(cli, line):
    """What a line of shell prints. simspt runs in this process, which spares its imports."""
    if not line.startswith("simspt "):
        return subprocess.check_output(["bash", "-ec", line], text=True)
    line = re.sub(r"--max-runs \d+", "--max-runs 4", line)  # A verdict would be a timed test.
    outcome = cli(*shlex.split(line, comments=True)[1:])
    assert outcome.status == 0, f"{line}\n{outcome.err}"
    return " ".join(outcome.out.split())


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/python.md"])
def test_the_examples_run(page, cli, need, tmp_path, monkeypatch):
    text = (ROOT / page).read_text()
    if " lmp " in text:
        need("lmp")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMPI_MCA_rmaps_base_oversubscribe", "1")
    monkeypatch.setenv("OMPI_MCA_pml", "ob1")  # MPI_Init then looks for no networks.
    variables, blocks = {}, BLOCK.findall(text)
    assert {"sh", "python"} & {language for language, _ in blocks}
    for language, code in blocks:
        if language == "python":
            exec(code, variables)
        elif language == "sh":
            for line in [code] if "<<" in code else code.splitlines():
                run_line(cli, line)
        elif language == "console":
            for exchange in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]:
                line, _, shown = exchange.partition("\n")
                printed = run_line(cli, line)
                for heading in TABLE_HEADING.finditer(shown):
                    assert " ".join(heading[0].split()) in printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.is_file()
        assert not anchor or anchor in anchors(path)


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_the_manual_names_every_command_and_only_real_options():
    commands = get_command(build_app()).commands
    listing = (ROOT / "docs" / "commands.md").read_text()
    assert set(commands) == set(re.findall(r"^\| `([a-z]+)\b", listing, re.MULTILINE))
    for page in PAGES:
        uses = re.findall(r"(?:^ *|\$ |`)simspt (\w+)( [^`\n]*)", page.read_text(), re.MULTILINE)
        for name, words in uses:
            if name in commands:
                known = {flag for p in commands[name].params for flag in p.opts + p.secondary_opts}
                assert set(re.findall(r" (--[a-z-]+)", words.split(" -- ")[0])) <= known, page

"""A run names any path that its maker likes. Only the recorded loop may reach the report."""

import os
import socket
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from simspt.analysis.report.source import SourceFinder
from simspt.graph.sites import Site
from tests.views.looking import text
from tests.views.runs import FREE, sampled

KERNEL = """\
static const char *key = "above";
void solve(int n) {
    for (int i = 0; i < n; i++) {
        a[i] = b[i] < c[i]; /* </code></script><b>x {{7*7}} */
        a[i] += slow(i);
    }
    log_in("below");
}
"""
FORTRAN = """\
      SUBROUTINE SOLVE(N)
      DO 10 J = 1, N
      DO 10 I = 1, N
C comment
         A(I,J) = 0
   10 CONTINUE
      CALL OTHER
"""


def here(**changes):
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return {"host": socket.gethostname(), "date": date} | changes


def found(file, line=3, function="solve", **provenance):
    loop = Site("l0", "loop", "loop", function=function, file=str(file), line=line)
    source = SourceFinder(here(**provenance), None).loop(loop)
    return source and list(source.lines)


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """It lies outside the current folder."""
    for folder in ("src", "work"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (tmp_path / "src/kernel.c").write_text(KERNEL)
    return tmp_path / "src/kernel.c"


def test_the_page_shows_the_loop_as_text_with_the_time_of_each_line(kernel, show, browser):
    stacks = {"solve:@3 solve:4": 1, "solve:@3 solve:5 slow": 2, "solve:@3 solve:7": 1, "main": 4}
    run = sampled([stacks], solve={"file": str(kernel)})
    result = show(replace(run, notes=replace(run.notes, provenance=here())), 360, **FREE)
    assert browser.on_all(".source tr", "[...e.cells].map((cell) => cell.textContent)") == [
        ["", "3", "for (int i = 0; i < n; i++) {"],
        ["25.0%", "4", "    a[i] = b[i] < c[i]; /* </code></script><b>x {{7*7}} */"],
        ["50.0%", "5", "    a[i] += slow(i);"],
        ["", "6", "}"],
        ["25.0%", "7", ""],  # The run says that this line is in the loop, and the file does not.
    ]
    assert result.sources == [str(kernel)]
    assert str(kernel.parent) not in text(browser, "html")
    assert browser.on_all("b", "e.outerHTML") == []
    assert browser.evaluate("document.documentElement.scrollWidth") == 360


def test_a_long_loop_gives_only_a_few_short_lines(kernel, tmp_path, cli):
    body = "".join(f"        step({n}); // {'x' * 500}\n" for n in range(300))
    kernel.write_text(f"void solve() {{\n    while (1) {{\n{body}    }}\n}}\n")
    stacks = {f"solve:@2 solve:{line}": 1 for line in range(3, 300, 5)}
    run = sampled([stacks], steps=1, solve={"file": str(kernel)})
    replace(run, notes=replace(run.notes, provenance=here())).save(tmp_path / "run.sspt")
    outcome = cli("report", tmp_path / "run.sspt", "-o", tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert 0 < page.count("); // xx") < 20
    assert "x" * 161 not in page
    assert str(kernel) in outcome.out


@pytest.mark.parametrize(
    ("name", "content", "line", "function", "lines"),
    [
        ("a.c", KERNEL, 3, "solve [omp region 1]", [3, 4, 5, 6]),
        ("a.cpp", KERNEL, 3, "ns::Grid<float>::solve(int) const", [3, 4, 5, 6]),
        ("a.c", KERNEL.replace("    for", "#pragma omp for\n    for"), 3, "solve", [3, 4, 5, 6, 7]),
        ("a.cpp", KERNEL, 3, "solve(int)::{lambda(int)#1}::operator()(int) const", [3, 4, 5, 6]),
        ("a.F", FORTRAN, 2, "solve", [2, 3, 4, 5, 6]),
        ("a.py", "def solve():\n\tfor x in y:\n\t\tf(x)\n\treturn 1\n", 2, "solve", [2, 3]),
        ("a.c", KERNEL, 1, "solve", None),  # No loop begins there.
        ("a.c", KERNEL, 7, "solve", None),
        ("a.c", KERNEL, 99, "solve", None),
        ("a.c", KERNEL, 3, "other", None),
        ("a.c", KERNEL, 3, "for", None),
        ("a.c", KERNEL, 3, "solve or any other guess", None),
        ("a.c", KERNEL, 3, ".*", None),
        ("a.c", KERNEL + "\0", 3, "solve", None),
        ("a.c", KERNEL + " " * 2**22, 3, "solve", None),
        ("a.py", "def solve():\n    key = 'kept for a while'\n", 2, "solve", None),
        ("notes.txt", KERNEL, 3, "solve", None),
        ("credentials", KERNEL, 3, "solve", None),
        (".private/a.c", KERNEL, 3, "solve", None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_must_be_source_with_that_loop(name, content, line, function, lines, kernel):
    path = kernel.parent / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    assert found(path, line, function) == lines


def test_links_pipes_folders_and_odd_paths_give_nothing(kernel):
    folder = kernel.parent
    (folder / "notes.txt").write_text(KERNEL)
    (folder / "link.c").symlink_to("notes.txt")
    (folder / "circle.c").symlink_to("circle.c")
    (folder / "folder.c").mkdir()
    os.mkfifo(folder / "pipe.c")
    for name in (
        "link.c",
        "circle.c",
        "folder.c",
        "pipe.c",
        "a\0.c",
        "a" * 5000 + ".c",
        "absent.c",
    ):
        assert found(folder / name) is None, name


def test_a_file_that_was_edited_after_the_run_is_not_the_recorded_one(kernel):
    assert found(kernel, date=(datetime.now(UTC) - timedelta(hours=1)).isoformat()) is None


def test_another_host_s_paths_lead_only_below_the_current_folder(kernel, monkeypatch):
    (kernel.parent.parent / "work/out").symlink_to(kernel.parent)
    for path in (kernel, "../src/kernel.c", "/x/out/kernel.c"):
        assert found(path, host="elsewhere") is None
    monkeypatch.chdir(kernel.parent.parent)
    assert found("/home/them/app/src/kernel.c", host="elsewhere", date="2001") == [3, 4, 5, 6]
    monkeypatch.setenv("HOME", str(kernel.parent.parent))
    assert found("/home/them/app/src/kernel.c", host="elsewhere") is None

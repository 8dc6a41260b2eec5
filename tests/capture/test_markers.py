import subprocess
import sys

import pytest

import simspt

SCRIPT = """
import time, simspt

@simspt.region("step é")
def step():
    with simspt.region("inner"):
        time.sleep(0.01)
    simspt.point("done")

for _ in range(3):
    step()
simspt.region("never begun").__exit__()
"""


def regions(graph):
    table = simspt.sites(graph).sites
    return table[table.kind == "region"].set_index("name")


@pytest.fixture
def header(cli, tmp_path):
    (tmp_path / "simspt.h").write_text(cli("header").out)
    return tmp_path / "simspt.h"


def test_python_markers(recorded):
    graph = recorded(sys.executable, "-c", SCRIPT)
    found = regions(graph)
    assert found.visits[["step é", "inner", "done"]].tolist() == [3, 3, 3]
    assert found.time_s["step é"] >= found.time_s["inner"] > 0.0299
    assert simspt.predict(graph, delay={"done": "1s"}).effect_s == pytest.approx(3)
    assert "never begun" in graph.notes.repairs[0]


def test_python_markers_import_nothing_heavy():
    check = "import sys; assert not {'ctypes', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", SCRIPT + check], check=True)


def test_a_decorator_without_a_name_is_refused():
    with pytest.raises(TypeError, match="takes a name"):
        simspt.region(print)


@pytest.mark.parametrize("flags", ["-std=c89 -no-pie -fno-pie", "-static", "-DSIMSPT_OFF"])
def test_the_header_needs_no_library(header, need, recorded, flags):
    source, program = header.with_name("main.c"), header.with_name("main")
    source.write_text('#include "simspt.h"\nint main(void) { simspt_point("a"); return 0; }\n')
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror", *flags.split()]
    subprocess.run([need("gcc"), *strict, source, "-o", program], check=True)
    subprocess.run([program], check=True)
    if "c89" in flags:
        assert regions(recorded(program)).visits["a"] == 1


def test_fortran_markers(header, need, programs, recorded, capfd):
    markers, program = header.with_suffix(".o"), header.with_name("marked")
    subprocess.run(
        [need("gcc"), "-DSIMSPT_FORTRAN", "-xc", "-c", header, "-o", markers], check=True
    )
    sources = [programs / "marked.f90", markers]
    subprocess.run([need("gfortran"), "-g", "-fopenmp", *sources, "-o", program], check=True)
    graph = recorded(program)
    assert capfd.readouterr().out == "2\n"
    assert regions(graph).visits[["solve", "added"]].tolist() == [1, 2]
    assert not graph.notes.repairs
    assert len(graph.holds) == 2


def test_the_headers_folder(cli, header):
    folder = cli("header", "--folder").out.strip()
    assert (header.parent / folder / "simspt.h").read_text() == header.read_text()

"""Loops found in machine code, against the source that it was compiled from."""

import platform
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from simspt.capture.control_flow import head_places, loops_of
from simspt.capture.elf import build_id
from simspt.capture.machine_code import MachineCode
from simspt.capture.symbols import Symbols

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="It reads x86 code.")
PROGRAMS = Path(__file__).parent / "programs"


def depths_by_line(path):
    code, symbols = (kind(str(path), build_id(path)) for kind in (MachineCode, Symbols))
    functions, pieces = symbols.functions, defaultdict(list)
    for index, span in enumerate(
        zip(functions.start.tolist(), functions.end.tolist(), strict=True)
    ):
        if name := functions.name(index):
            pieces[name.removesuffix(".cold")] += span
    found = set()
    for each in pieces.values():
        loops, around = loops_of(code, each), []
        for loop, place in zip(loops, head_places(symbols, loops), strict=True):
            assert loop.holds(loop.head)
            around.append({place.line} | (around[loop.parent] if loop.parent >= 0 else set()))
            found.add((place.line, len(around[-1])))
    return found


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        *(
            (name, level)
            for name in ("gcc", "clang", "gfortran")
            for level in ("-O0", "-O2", "-O3")
        ),
        ("gcc", "-Os"),
        ("gcc", "-O2 -fno-pie -no-pie"),
        ("gcc", "-O3 -funroll-loops -mavx2 -fno-plt -fcf-protection"),
    ],
)
def test_each_loop_has_the_line_and_depth_of_its_source(need, tmp_path, compiler, flags):
    source = PROGRAMS / ("nests.f90" if compiler == "gfortran" else "nests.c")
    built = tmp_path / "nests"
    subprocess.run([need(compiler), "-g", *flags.split(), source, "-o", built], check=True)
    marks = (re.search(r"depth (\d)", text) for text in source.read_text().splitlines())
    assert depths_by_line(built) == {(n, int(m[1])) for n, m in enumerate(marks, 1) if m}

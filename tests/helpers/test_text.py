import csv
import math

import pandas as pd

from simspt.support.outputs import write_csv
from simspt.support.text import counted, percent, printable, shorten

NAME = "LAMMPS_NS::PairLJCut::compute<std::pair<int, int>>(int, void (*)(int)) const"


def test_a_name_cannot_drive_a_terminal():
    assert printable("é\x1b[2J\n\u202e") == "é\\x1b[2J\\n\\u202e"


def test_a_name_loses_its_least_useful_parts_first():
    assert shorten(NAME, 100) == NAME
    assert shorten(NAME, 30) == "LAMMPS_NS::PairLJCut::compute"
    assert shorten(NAME, 20) == "PairLJCut::compute"
    assert shorten("ns::CommBrick::reverse_comm:MPI_Irecv", 25) == "reverse_comm:MPI_Irecv"
    assert shorten("void ns::Grid<T>::swap(int) [with T = double]", 15) == "ns::Grid::swap"
    assert shorten("Kernel::operator()(int, int) const", 20) == "Kernel::operator()"
    assert all(len(shorten(NAME, width)) <= width for width in range(1, 80))


def test_numbers_in_sentences():
    assert [counted(1, "rank"), counted(1024, "rank")] == ["1 rank", "1,024 ranks"]
    shares = [percent(1, 8), percent(-1e-9), percent(1, 0), percent(math.nan)]
    assert shares == ["12.5%", "0.0%", "-", "-"]


def test_a_spreadsheet_gets_no_formula_but_keeps_its_numbers(tmp_path):
    names = ["=1+1", " @SUM(A1)", 'a,"b"\nc', "λ"]
    frame = pd.DataFrame({"=name": names, "kind": pd.Categorical(names), "time_s": [-1.5, 0, 1, 2]})
    write_csv(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert rows[:2] == [["'=name", "kind", "time_s"], ["'=1+1", "'=1+1", "-1.5"]]
    assert [row[0] for row in rows[2:]] == ["' @SUM(A1)", 'a,"b"\nc', "λ"]

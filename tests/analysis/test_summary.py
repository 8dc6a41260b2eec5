"""`info` and `sites`."""

import csv
from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.graph.tables import OpKind, Receives
from tests.graph.examples import every_table, ping


def test_info_describes_the_whole_file(tmp_path, cli):
    ping().save(tmp_path / "run.sspt")
    found = cli("info", tmp_path / "run.sspt", "--json").json
    expected = {"schema": 1, "ranks": 2, "threads": 2, "operations": 11, "messages": 3}
    expected |= {"bytes": 192, "collectives": 0, "span_s": 600e-9, "unmatched": 0, "unmodelled": []}
    assert {key: found[key] for key in expected} == expected


def test_info_counts_what_is_unmatched_or_unmodelled():
    graph = ping()
    kind = graph.ops.kind.copy()
    kind[graph.receives.post] = OpKind.UNMODELLED
    summary = simspt.info(
        replace(graph, ops=replace(graph.ops, kind=kind), receives=Receives.empty())
    )
    assert summary.unmatched == 3
    assert summary.to_dict()["unmodelled"] == [
        {"call": "MPI_Recv", "count": 3, "time_s": pytest.approx(30e-9)}
    ]


def test_info_tells_people_of_repairs_and_warnings(tmp_path, cli):
    every_table().save(tmp_path / "run.sspt")
    outcome = cli("info", tmp_path / "run.sspt")
    for fact in ("2 (3 threads)", "mpirun ./app", "Closed 1 region.", "METRIC (4)"):
        assert fact in outcome.out
    assert outcome.err == "warning: The binary is stripped.\n"


def test_sites_sums_over_ranks_inside_the_window():
    table = simspt.sites(ping()).sites.set_index("name")
    assert table.index[0] == "MPI_Send"
    columns = ["visits", "time_s", "call_time_s"]
    np.testing.assert_allclose(table.loc["MPI_Send", columns].tolist(), [3, 30e-9, 3e-9])
    np.testing.assert_allclose(table.loc["MPI_Finalize", columns].tolist(), [2, 7e-9, 0])


def test_sites_prints_every_kind_and_writes_its_table(tmp_path, cli):
    every_table().save(tmp_path / "run.sspt")
    outcome = cli("sites", tmp_path / "run.sspt", "--csv", tmp_path / "sites.csv")
    for text in ("a.c:3", "naïve λ", "solve:MPI_Ssend", "queue"):
        assert text in outcome.out
    with (tmp_path / "sites.csv").open(encoding="utf-8") as file:
        regions = {
            row["name"]: row["time_s"] for row in csv.DictReader(file) if row["kind"] == "region"
        }
    assert regions == {"solve": "2e-06", "naïve λ": "2e-06"}
    assert cli("sites", tmp_path / "run.sspt", "--kind", "loop").status == 2

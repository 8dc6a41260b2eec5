"""The tables, their integrity check, their assembly and their views."""

import hashlib
from dataclasses import FrozenInstanceError, replace

import networkx as nx
import numpy as np
import pytest

import simspt
from simspt import GraphBuilder
from simspt.analysis.pooling import aligned
from simspt.engine import lower
from simspt.graph.columns import Tier
from simspt.graph.draft import assemble
from simspt.graph.recording import TABLES
from simspt.graph.sites import SiteTable
from simspt.graph.tables import OpKind, Ops, Receives, Sends, Threads
from simspt.support.arrays import NONE
from simspt.support.errors import InputError
from tests.graph.examples import every_column, every_table, ping


def test_a_graph_cannot_be_changed():
    graph = ping()
    with pytest.raises(ValueError, match="read-only"):
        graph.ops.work[0] = 1
    with pytest.raises(FrozenInstanceError):
        graph.ordered = False
    frame = graph.to_pandas()
    frame.loc[0, "visits"] = 9
    assert graph.ops.visits[0] == 1


@pytest.mark.parametrize(
    ("table", "column", "value", "message"),
    [
        ("threads", "rank", 1, "skips a rank"),
        ("ops", "site", 99, "not among the sites"),
        ("ops", "kind", 99, "unknown kind"),
        ("ops", "thread", 1, "not sorted by thread"),
        ("ops", "work", -1, "solve on rank 0 .line 1. has a negative"),
        ("ops", "end", -1, "ends before it starts"),
        ("ops", "end", 2500, "starts before the previous call ends"),
        ("contexts", "parent", 1, "before its parent"),
        ("sends", "dest", 2, "rank that does not exist"),
        ("sends", "dest", 0, "meant for another rank"),
        ("sends", "done", 0, "completed before it is posted"),
        ("receives", "send", 1, "not among the sends"),
        ("members", "kind", 0, "another kind of collective"),
        ("edges", "target", NONE, "not among the ops"),
        ("holds", "release", 0, "not released later"),
        ("samples", "count", 0, "counts nothing"),
        ("threads", "kind", 2, "unknown kind"),
        ("threads", "process", -1, "negative process"),
        ("ops", "job", 2, "not among the jobs"),
        ("ops", "job", -2, "not among the jobs"),
        ("cpu_times", "runnable", np.nan, "negative or missing time"),
        ("cpu_times", "system", 1201, "for longer than it runs"),
        ("counters", "cycles", -1, "negative or infinite cycles"),
        ("paths", "parent", 0, "before its parent"),
        ("workers", "thread", 1, "no worker of that pool"),
        ("jobs", "pool", 1, "not among the pools"),
        ("communicators", "comm", 9, "not sorted by comm"),
        ("communicators", "rank", 2, "names no rank"),
        ("communicators", "rank", 0, "repeats a rank"),
        ("axes", "extent", 3, "does not fit its ranks"),
        ("axes", "extent", 0, "has no extent"),
        ("member_sizes", "dest", 2, "names no rank"),
        ("member_sizes", "size", -1, "negative size"),
        ("accesses", "target", NONE, "does not fit its access"),
        ("accesses", "kind", 3, "does not fit its access"),
        ("accesses", "size", -1, "negative size"),
        ("accesses", "done", 7, "completed on another rank"),
        ("stretches", "weight", 0, "no positive weight"),
        ("stretches", "mean", 2, "outside its shortest and longest"),
    ],
)
def test_a_broken_row_is_refused(table, column, value, message):
    graph = every_column()
    values = getattr(getattr(graph, table), column).copy()
    values[0] = value
    with pytest.raises(InputError, match=message):
        replace(graph, **{table: replace(getattr(graph, table), **{column: values})})


def test_an_unused_column_takes_no_memory_and_is_not_passed_on():
    ops = ping().ops
    for table in (ops, ops.take(ops.thread == 0), Ops.concatenate([ops, ops])):
        assert (table.job.strides, "job" in table.columns()) == ((0,), False)
    joined = Ops.concatenate([ops.take([0]), replace(ops, job=4).take([0])])
    assert joined.job.tolist() == [NONE, 4]


def test_the_digest_of_a_run_without_optional_parts_is_that_of_its_core_columns():
    graph, expected = every_table(), hashlib.sha256(b"study")
    for name, table in TABLES.items():
        for column, spec in table.specs().items():
            if table.tier is spec.tier is Tier.CORE:
                expected.update(getattr(getattr(graph, name), column).tobytes())
    assert graph.digest(b"study") == expected.hexdigest()


def test_the_digest_tells_optional_columns_apart():
    graph = ping()
    threads = [replace(graph.threads, **{name: [1, 1]}) for name in ("process", "device")]
    assert len({graph.digest(), *(replace(graph, threads=each).digest() for each in threads)}) == 3


def test_a_graph_names_what_a_replay_may_not_ignore():
    assert every_table().essentials == []
    assert set(every_column().essentials) == {
        *(
            "threads.kind",
            "ops.job",
            "ops.stretch",
            "ops.under_gil",
            "holds.room",
            "cpu_times",
            "pools",
            "workers",
            "jobs",
        ),
        *("member_sizes", "accesses", "stretches", "ops.in_call", "members.only_waits"),
        *("device_work", "group_transfers", "edges.lag", "edges.in_doubt", "edges.is_likely"),
        *("ops.least_work", "ops.most_work", "ops.least_size", "ops.most_size"),
        *("ops.least_turns", "ops.most_turns", "edges.is_deadline", "workers.polls"),
    }


def test_pooling_keeps_what_each_reference_to_a_site_means():
    def meanings(graph):
        return {
            (name, column): [graph.sites[i].id for i in getattr(table, column) if i != NONE]
            for name, table in graph.filled().items()
            for column, target in table.references().items()
            if target == "sites"
        }

    rich = every_column().recordings[0]
    plain = ping()  # It is shorter, so its sites come first and all others move.
    _, pooled = aligned(replace(rich, repeats=(plain,)))
    assert pooled.sites[: len(plain.sites)] == plain.sites
    assert meanings(pooled) == meanings(rich)
    assert pooled.essentials == rich.essentials


@pytest.mark.parametrize("seed", range(5))
def test_matching_equals_a_queue_for_each_channel(seed):
    random = np.random.default_rng(seed)
    rank, peer, tag, sending = random.integers(0, [[3], [3], [2], [2]], (4, 200))
    send, receive = np.flatnonzero(sending), np.flatnonzero(sending == 0)
    graph = assemble(
        Threads([0, 1, 2]),
        Ops(rank, OpKind.MPI, work=0),
        sites=(),
        sends=Sends(send, send, peer[send], 0, tag[send]),
        receives=Receives(receive, receive, peer[receive], tag[receive]),
    )
    pending = {row: (rank[op], peer[op], tag[op]) for row, op in enumerate(send)}
    expected = []
    for op in receive:
        fitting = (row for row, key in pending.items() if key == (peer[op], rank[op], tag[op]))
        expected.append(next(fitting, NONE))
        pending.pop(expected[-1], None)
    assert graph.receives.send.tolist() == expected
    assert graph.unmatched == len(pending) + expected.count(NONE)


def test_site_ids_do_not_depend_on_the_order_of_discovery():
    def ids(names):
        table = SiteTable()
        for name in names:
            table.add("region", name)
        return {site.name: site.id for site in table.freeze()}

    assert ids(["a", "b", "a"]) == ids(["b", "a"])


def test_the_frames_tell_who_sent_what_when():
    graph = every_table()
    message = graph.to_pandas("messages").iloc[0]
    assert message[["source", "dest", "bytes", "tag"]].tolist() == [0, 1, 4096, 7]
    assert message[["sent_s", "received_s"]].tolist() == [3e-6, 10e-6]
    assert graph.to_pandas("collectives")["is_root"].tolist() == [False, True]
    assert graph.to_pandas("operations")["thread"].tolist() == [0] * 8 + [1] * 5
    assert graph.to_pandas("sites").iloc[-1][["file", "line"]].tolist() == ["a.c", 3]
    with pytest.raises(InputError, match="Did you mean messages"):
        graph.to_pandas("message")


def test_the_longest_path_of_the_digraph_crosses_messages_and_collectives():
    b = GraphBuilder(3)
    b.compute(0, "5s")
    b.send(0, 1, 100)
    b.recv(1, 0)
    b.collective("barrier", [1, 2])
    b.compute(2, "2s")
    digraph = b.build().to_networkx()
    assert nx.dag_longest_path(digraph) == [0, 1, 2, 3, ("collective", 0), 5]
    assert digraph.edges[1, 2] == {"kind": "message", "bytes": 100}
    assert digraph.nodes[5]["work_s"] == 2


def test_a_run_with_a_table_that_replay_would_ignore_is_refused(monkeypatch):
    monkeypatch.setattr(lower, "_MODELLED", set(lower._MODELLED) - {"device_work"})
    with pytest.raises(InputError, match="cannot replay device_work"):
        simspt.predict(every_column(), window="all")

"""Graphs for the tests of this layer."""

from dataclasses import replace

import numpy as np

from simspt.graph.builder import GraphBuilder
from simspt.graph.draft import assemble
from simspt.graph.graph import TABLES, Notes
from simspt.graph.sites import SiteTable
from simspt.graph.tables import OpKind, Ops, Origins, Receives, Samples, Sends, Threads


def every_table():
    """A timed graph with a row in each table, and a repeat. version-1.sspt was saved from it."""
    b = GraphBuilder(2)
    with b.region(0, "solve"):
        b.compute(0, "2us", name="naïve λ")
        b.send(0, 1, 4096, tag=7, comm=3, synchronous=True)
    worker = b.thread(1)
    with b.lock(worker, "queue", shared=True):
        b.compute(worker, "1us")
    b.join(1, worker)
    b.recv(1, None, tag=None, comm=3)
    b.collective("bcast", size=8, root=1)
    graph = b.build()

    extra = SiteTable()
    extra.add(
        "function", "f(int)", function="f", file="a.c", line=3, module="app", addresses=(16, 32)
    )
    start = np.array([0, 2, 3, 12, 0, 7, 8, 11, 1, 2, 4, 5, 6]) * 1e3
    graph = replace(
        graph,
        ops=replace(
            graph.ops, start=start, end=np.array([0, 2, 9, 13, 0, 7, 10, 12, 1, 3, 4, 5, 6]) * 1e3
        ),
        sites=graph.sites + extra.freeze(),
        samples=Samples([1], [len(graph.sites)], [5]),
        origins=Origins(np.arange(1, 14), 1, 2),
        notes=Notes(
            provenance={"command": ["mpirun", "./app"], "host": "node1"},
            repairs=("Closed 1 region.",),
            warnings=("The binary is stripped.",),
            ignored={"METRIC": 4},
            span_ns=14e3,
            probe_ns=30.0,
            sample_period_ns=1e6,
        ),
    )
    return replace(graph, repeats=(graph,))


def ping(rounds=3):
    """Rank 0 computes 10 ns and sends for 1; rank 1 waits for it. Start-up takes 100 and 102 ns."""
    sites = SiteTable()
    init, send, recv, finalize = (
        sites.call(f"MPI_{call}") for call in ("Init", "Send", "Recv", "Finalize")
    )
    last = 100 + 11 * rounds
    rows = [(0, OpKind.INIT, init, 5, 100)]
    rows += [(0, OpKind.MPI, send, 110 + 11 * i, 111 + 11 * i) for i in range(rounds)]
    rows += [(0, OpKind.FINALIZE, finalize, last + 2, 500), (0, OpKind.COMPUTE, -1, 600, 600)]
    rows += [(1, OpKind.INIT, init, 0, 102)]
    rows += [(1, OpKind.MPI, recv, 103 + 11 * i, 113 + 11 * i) for i in range(rounds)]
    rows += [(1, OpKind.FINALIZE, finalize, last + 7, 500)]
    thread, kind, site, start, end = map(np.array, zip(*rows, strict=True))
    sends, receives = np.flatnonzero(site == send), np.flatnonzero(site == recv)
    return assemble(
        Threads([0, 1]),
        Ops(thread, kind, site, start=start, end=end),
        sites=sites.freeze(),
        sends=Sends(sends, sends, 1, 64),
        receives=Receives(receives, receives, 0),
    )


def assert_same_graph(first, second):
    for table in TABLES:
        for name, values in getattr(first, table).columns().items():
            other = getattr(getattr(second, table), name)
            np.testing.assert_array_equal(values, other, err_msg=f"{table}.{name}", strict=True)
    assert (first.sites, first.ordered, first.notes) == (second.sites, second.ordered, second.notes)
    for one, other in zip(first.repeats, second.repeats, strict=True):
        assert_same_graph(one, other)

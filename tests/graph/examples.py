"""Graphs for the tests of this layer."""

from dataclasses import replace

import numpy as np

from simspt.graph import gpu_tables, profile_tables, tables
from simspt.graph.builder import GraphBuilder
from simspt.graph.draft import assemble
from simspt.graph.profile_tables import Samples
from simspt.graph.recording import TABLES, Notes
from simspt.graph.sites import SiteTable
from simspt.graph.tables import OpKind, Ops, Origins, Receives, Sends, Threads


def every_table():
    """A timed graph with a row in each core table, and a repeat. It is in version-1.sspt."""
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


def every_column():
    """`every_table`, with something in all that is optional. version-2.sspt was saved from it."""
    graph, kind = every_table().recordings[0], tables.AccessKind
    op, function = np.arange(len(graph.ops)), len(graph.sites) - 1
    graph = replace(
        graph,
        threads=replace(graph.threads, kind=[0, 0, 1], process=[0, 0, 1], device=[-1, -1, 2]),
        ops=replace(
            graph.ops,
            path=np.where(op == 2, 0, -1),
            job=np.select([op == 1, op == 10], [0, 1], -1),
            stretch=np.select([op == 1, op == 7], [0, 1], -1),
            under_gil=op == 2,
            core=op % 2,
            in_call=40.0 * (op == 3),
            **{name: 0.5 if name.startswith("least") else 2.0 for name in tables.LEEWAYS},
        ),
        members=replace(graph.members, comm=3, only_waits=True),
        holds=replace(graph.holds, room=2),
        samples=replace(graph.samples, path=2, in_system=True, place=0.25, taken=2),
        cpu_times=profile_tables.CpuTimes(
            op=[1, 2],
            in_call=[False, True],
            running=[1200, 600],
            system=[200, 0],
            runnable=[800, 0],
            blocked=[0, 5400],
            sampling=[0, 40],
            before_end=[0, 300],
        ),
        counters=profile_tables.Counters(
            op=[1, 10],
            instructions=[4000, np.nan],
            cycles=[2000, 900],
            page_faults=[2, 0],
            memory_bytes=[64, 128],
            flops=[10, 20],
            site=[-1, function],
        ),
        paths=profile_tables.CallPaths(
            site=[0, function, function],
            parent=[-1, 0, 1],
            line=[-1, 4, 5],
            address=[-1, 16, 2**40],
            is_loop=[False, True, False],
        ),
        pools=tables.Pools(kind=tables.PoolKind.TASKS, site=[1], in_doubt=True, is_likely=False),
        workers=tables.Workers(pool=0, thread=[0, 2], resumes=[2, -1], polls=[2, 0]),
        jobs=tables.Jobs(pool=[0, 0]),
        communicators=tables.CommunicatorRanks(
            comm=[3, 3, 4, 4], rank=[1, 0, 0, 1], second_group=[False, False, False, True]
        ),
        axes=tables.CartesianAxes(comm=3, extent=[2, 1], periodic=[True, False]),
        member_sizes=tables.MemberSizes(member=[0, 1], dest=[1, tables.ANY], size=[0, 8]),
        accesses=tables.Accesses(
            post=[2, 6],
            done=[3, 6],
            kind=[kind.PUT, kind.WRITE],
            size=[64, 2**33],
            target=[1, -1],
            handle=[0, 5],
        ),
        stretches=tables.Stretches(
            weight=[20, 3], shortest=0.9, mean=1.1, longest=[1.5, 2], since=[0, 5], until=[4, 9]
        ),
        edges=replace(
            graph.edges,
            lag=[np.nan, 5],
            in_doubt=[False, True],
            is_likely=[True, False],
            is_deadline=[False, True],
        ),
        device_work=gpu_tables.DeviceWork(
            op=[10], kind=gpu_tables.DeviceWorkKind.COPY, launch=6, bytes=64, flops=8, precision=2
        ),
        group_transfers=gpu_tables.GroupTransfers(
            op=[11],
            kind=tables.CollectiveKind.ALLREDUCE,
            size=64,
            ranks=8,
            recorded=2,
            nodes=2,
            awaits_absent=True,
        ),
    )
    return replace(graph, repeats=(every_table().recordings[0],))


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
        for name in TABLES[table].specs():
            values, other = (getattr(getattr(each, table), name) for each in (first, second))
            np.testing.assert_array_equal(values, other, err_msg=f"{table}.{name}", strict=True)
    assert (first.sites, first.kind, first.notes) == (second.sites, second.kind, second.notes)
    for one, other in zip(first.repeats, second.repeats, strict=True):
        assert_same_graph(one, other)

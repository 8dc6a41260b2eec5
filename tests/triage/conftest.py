"""Recordings with planted causes. Their timestamps come from the rules here, not from replay."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import simspt
from simspt.graph.profile_tables import Counters
from simspt.graph.recording import Notes
from simspt.graph.tables import OpKind, Threads

STEPS = 8
SITES = {"flux": 3e6, "update": 2e6, "solve": 1e6}


def _recording(
    seed,
    *,
    nodes=4,
    per_node=2,
    first_host=0,
    program="app",
    sites=SITES,
    more_work=None,  # By site, a factor for each rank.
    clock=1.0,  # By rank, how many times as long a cycle takes.
    counted=False,
    size=100_000,
    link=1.0,  # By rank, how many times as long its messages take.
    written=0,
    disk=1.0,
    command=True,
):
    """Each step computes, passes a message round a ring, may write, and meets the others."""
    ranks, random = nodes * per_node, np.random.default_rng(seed)
    mpi, node = simspt.Program(ranks), np.arange(ranks) // per_node
    source, clock = np.roll(mpi.rank, 1), np.broadcast_to(clock, ranks)
    for _ in range(STEPS):
        for name, time in sites.items():
            work = time * (more_work or {}).get(name, 1.0) * random.normal(1, 0.01, ranks)
            mpi.compute("1ns", work * clock, name=name)
        mpi.collective("barrier", name=program)
        mpi.sendrecv(np.roll(mpi.rank, -1), source, size, name=program)
        if written:
            mpi.write(written, name=program)
        mpi.collective("barrier", name=program)
    graph = mpi.build()
    link = np.broadcast_to(link, ranks)
    wire = np.where(node == node[source], 0.1, np.maximum(link, link[source])) * (2000 + size)
    work, now = graph.ops.work.reshape(ranks, -1), np.zeros(ranks)
    start, end = np.zeros((2, *work.shape))
    for step in range(work.shape[1]):
        start[:, step] = now = now + work[:, step]
        call = graph.sites[graph.ops.site[step]].call
        if call == "MPI_Barrier":
            now = np.full(ranks, now.max() + 3000)
        elif call == "MPI_Sendrecv":
            now = np.maximum(now, now[source]) + wire
        elif graph.ops.kind[step] != OpKind.COMPUTE:
            now = now + written * disk
        end[:, step] = now
    facts = {"format": "recording", "executable": program}
    facts["hosts"] = [f"cn{first_host + number:02}" for number in range(nodes)]
    facts["command"] = ["mpirun", program] * command
    cycles = (work / clock[:, None]).ravel() * 2
    counters = Counters(np.arange(len(cycles)), instructions=cycles * 1.5, cycles=cycles)
    return replace(
        graph,
        ops=replace(graph.ops, start=start.ravel(), end=end.ravel()),
        threads=Threads(rank=np.arange(ranks), node=node),
        counters=counters if counted else Counters.empty(),
        notes=Notes(provenance=facts),
    )


@pytest.fixture
def planted():
    seeds = itertools.count()
    return lambda **causes: _recording(next(seeds), **causes)

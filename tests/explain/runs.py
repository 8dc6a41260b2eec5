"""Runs with known answers."""

from dataclasses import replace

import numpy as np

import simspt
from simspt.engine.scenario import Change
from tests.engine.programs import replay_of

FREE = {"source_machine": "ideal"}
# Whole microseconds on links that never queue: the order is fixed, and paths often tie.
PLAIN = simspt.Machine(latency="1us", bandwidth="1GB/s", eager_limit="2000B", links="unlimited")


def random_program(seed, threads=False):
    """Every call is written in one global order, so that nothing can deadlock."""
    random = np.random.default_rng(seed)
    ranks = int(random.integers(2, 6))
    b = simspt.GraphBuilder(ranks)

    def compute(actor):
        b.compute(actor, f"{random.integers(1, 4)}us", name=f"work{random.integers(3)}")

    for _ in range(14):
        one, two = (int(rank) for rank in random.choice(ranks, 2, replace=False))
        for rank in np.flatnonzero(random.random(ranks) < 0.7):
            compute(int(rank))
        size, choice = int(random.choice([0, 1000, 3000])), random.integers(5 if threads else 4)
        if choice == 0:
            b.send(one, two, size)
            b.recv(two, one)
        elif choice == 1:
            requests = b.irecv(one, two), b.isend(one, two, size)
            with b.region(one, "overlap"):
                compute(one)
            b.wait(two, b.isend(two, one, size), b.irecv(two, one))
            b.wait(one, *requests)
        elif choice == 4:
            team = b.thread(one), b.thread(one)
            for actor in (*team, one):
                compute(actor)
                with b.lock(actor, "queue"):
                    compute(actor)
            b.join(one, *team)
        else:
            kind = str(random.choice(["barrier", "allreduce", "bcast", "reduce"]))
            b.collective(kind, None if choice == 2 else [one, two])
    return b.build()


def as_recorded(graph, machine=PLAIN):
    timeline = replay_of(graph, machine, order="recorded").timeline(Change())
    return replace(graph, ops=replace(graph.ops, start=timeline.call_start, end=timeline.call_end))


def steps(works, rounds=1):
    """Rank i runs the named times of works[i], and then all meet."""
    b = simspt.GraphBuilder(len(works))
    for _ in range(rounds):
        for rank, work in enumerate(works):
            for name, time in work.items():
                b.compute(rank, time, name=name)
        b.collective("barrier")
    return b.build()

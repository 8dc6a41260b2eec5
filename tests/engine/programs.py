"""Seeded random programs that cannot deadlock, and timestamps for them."""

from dataclasses import replace

import numpy as np

import simspt
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change

COLLECTIVES = ["barrier", "bcast", "reduce", "allreduce", "gather", "alltoall", "scan"]
SIZES = [0, 8, 4_000, 300_000]
NETWORK = simspt.Machine(latency="2us", bandwidth="1GB/s", overhead="300ns", eager_limit="8KiB")


def replay_of(graph, source_machine=None, **options):
    return Replay.of(graph, ReplayOptions(source_machine, **options))


def random_program(seed, ranks=4, steps=25, races=False):
    rng, builder = np.random.default_rng(seed), simspt.GraphBuilder(ranks)

    def compute(actor):
        builder.compute(actor, f"{rng.integers(1, 400)}us", f"work{rng.integers(4)}")

    for step in range(steps):
        one, other = map(int, rng.choice(ranks, 2, replace=False))
        size, choice = int(rng.choice(SIZES)), rng.integers(6 if races else 4)
        compute(one)
        if choice == 0:
            builder.send(one, other, size, synchronous=rng.random() < 0.2)
            builder.recv(other, one)
        elif choice == 1:
            pairs = [(one, other), (other, one)]
            posted = [[builder.irecv(a, b), builder.isend(a, b, size)] for a, b in pairs]
            compute(other)
            for (rank, _), requests in zip(pairs, posted, strict=True):
                builder.wait(rank, *requests)
        elif choice == 2:
            members = rng.choice(ranks, rng.integers(2, ranks + 1), replace=False).tolist()
            builder.collective(rng.choice(COLLECTIVES), members, size)
        elif choice == 4:
            for sender in set(range(ranks)) - {one}:
                compute(sender)
                builder.send(sender, one, size, tag=step + 1)
                builder.recv(one, None, tag=step + 1)
        elif choice == 5:
            threads = [builder.thread(one) for _ in range(3)]
            for thread in threads:
                compute(thread)
                with builder.lock(thread, "table", shared=rng.random() < 0.4):
                    compute(thread)
            builder.join(one, *threads)
    builder.collective("barrier")
    return builder.build()


def with_timestamps(graph, machine=NETWORK):
    """`graph` as if it had been recorded on `machine`."""
    timeline = replay_of(graph, machine, order="recorded").timeline(Change())
    ops = replace(graph.ops, start=timeline.call_start, end=timeline.call_end)
    return replace(graph, ops=ops)

"""A ring exchange of any size that is replayed as a recording is."""

import math
from dataclasses import replace
from pathlib import Path

import simspt


def save_ring(path: Path, operations: int, ranks: int, sites: int) -> int:
    """Returns how many operations the whole iterations came to. Call it in a worker."""
    from simspt.engine.options import ReplayOptions
    from simspt.engine.replay import Replay
    from simspt.engine.scenario import Change

    # The model gets the timestamps of its own replay.
    graph = _model(operations, ranks, sites)
    timeline = Replay.of(graph, ReplayOptions()).timeline(Change())
    timed = replace(graph.ops, start=timeline.call_start, end=timeline.call_end)
    replace(graph, ops=timed).save(path)
    return len(timed)


def _model(operations: int, ranks: int, sites: int):
    """Uneven work at every site, each followed by an exchange, so that no site can be dropped."""
    import numpy as np

    mpi, random = simspt.Program(ranks), np.random.default_rng(0)
    weights = random.uniform(0.2, 2, sites)
    for _ in range(math.ceil(operations / (2 * sites * ranks))):
        for site, weight in enumerate(weights):
            mpi.compute("100us", weight * random.uniform(0.7, 1.3, ranks), name=f"site{site}")
            step = 1 if site % 2 else -1
            mpi.sendrecv((mpi.rank + step) % ranks, (mpi.rank - step) % ranks, "4KiB")
        mpi.collective("allreduce", 8)
    return mpi.build()

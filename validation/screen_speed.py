"""Time `simspt screen` of 100 sites on a million operations, as a whole process.

python validation/screen_speed.py [SITES [OPERATIONS]]
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import simspt
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change

RANKS = 64
REPEATS = 3
TARGET_S = 10


def ring(sites, operations, ranks=RANKS):
    """Uneven work at every site, each followed by an exchange, so that no site can be dropped."""
    mpi, random = simspt.Program(ranks), np.random.default_rng(0)
    weights = random.uniform(0.2, 2, sites)
    for _ in range(math.ceil(operations / (2 * sites * ranks))):
        for site, weight in enumerate(weights):
            mpi.compute("100us", weight * random.uniform(0.7, 1.3, ranks), name=f"site{site}")
            step = 1 if site % 2 else -1
            mpi.sendrecv((mpi.rank + step) % ranks, (mpi.rank - step) % ranks, "4KiB")
        mpi.collective("allreduce", 8)
    return mpi.build()


def as_recorded(graph):
    """Give a model the timestamps of its own replay, so that it is screened like a recording."""
    timeline = Replay.of(graph, ReplayOptions()).timeline(Change())
    return replace(graph, ops=replace(graph.ops, start=timeline.call_start, end=timeline.call_end))


def screen(path):
    began = time.perf_counter()
    command = [sys.executable, "-m", "simspt", "screen", str(path), "--json"]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return time.perf_counter() - began, json.loads(output)


def main(sites=100, operations=1_000_000):
    graph = as_recorded(ring(sites, operations))
    with tempfile.TemporaryDirectory() as folder:
        graph.save(path := Path(folder, "ring.sspt"))
        _, result = screen(path)  # Warms the caches.
        times = [screen(path)[0] for _ in range(REPEATS)]
    print(f"{len(graph.ops):,} operations, {len(result['factors'])} sites: {result['design']}")
    print(f"{result['scenarios']} scenarios ({result['method']}), {len(result['dropped'])} dropped")
    print(
        f"whole process: median {statistics.median(times):.1f} s of {REPEATS} "
        f"({min(times):.1f} to {max(times):.1f} s); the target is {TARGET_S} s"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Runs with planted samples, whose shares of time and whose gains have a closed form."""

from dataclasses import replace

import numpy as np

import simspt
from simspt.graph.profile_tables import CallPaths, Samples
from simspt.graph.sites import SiteTable
from simspt.support.arrays import NONE

FREE = {"source_machine": "ideal"}
SAMPLES_A_MS = 10


def sampled(ranks, steps=10, *, paths=True, **details):
    """In each step, a rank spends so many ms at each of its stacks, and then all meet.

    A stack reads `main:30 solve:@210 solve:219`, where `@` marks a loop. `details` are those of
    the functions that they name.
    """
    builder = simspt.GraphBuilder(len(ranks))
    for _ in range(steps):
        for rank, stacks in enumerate(ranks):
            builder.compute(rank, f"{sum(stacks.values())}ms")
        builder.collective("allreduce")
    graph, table, frames, samples = builder.build(), SiteTable(), {}, []
    for site in graph.sites:
        table.add(site.kind, site.name, call=site.call)
    for rank, stacks in enumerate(ranks):
        bursts = np.flatnonzero((graph.op_rank == rank) & (graph.ops.work > 0))
        for stack, ms in stacks.items():
            path = NONE
            for name, _, line in (frame.partition(":") for frame in stack.split()):
                site = table.add("function", name, function=name, **details.get(name, {}))
                frame = site, path, int(line.lstrip("@") or NONE), line.startswith("@")
                path = frames.setdefault(frame, len(frames))
            row = {"site": site, "count": round(ms * SAMPLES_A_MS), "path": path if paths else NONE}
            samples += [row | {"op": op} for op in bursts]
    names = ("site", "parent", "line", "is_loop")
    rows = [dict(zip(names, frame, strict=True)) for frame in frames if paths]
    samples.sort(key=lambda row: row["op"])
    return replace(
        graph,
        sites=table.freeze(),
        samples=Samples.from_rows(samples),
        paths=CallPaths.from_rows(rows),
    )

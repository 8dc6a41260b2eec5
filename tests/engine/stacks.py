"""Runs whose samples have call paths, written as text such as `main:3 > @5 solve:7`."""

from dataclasses import replace

import numpy as np

from simspt.graph.draft import assemble
from simspt.graph.profile_tables import CallPaths, Samples
from simspt.graph.sites import SiteTable
from simspt.graph.tables import CollectiveKind, Members, OpKind, Ops, Threads

PERIOD = 1e6


def call_paths(table, texts):
    """The table, and each text's row and function. `@5` is a loop in the frame after it."""
    rows, innermost, functions = {}, [], []
    for text in texts:
        row = -1
        for frame in text.split(" > "):
            *loops, place = frame.split()
            name, _, line = place.partition(":")
            module = "libm.so" if name.startswith("lib_") else "app"
            site = table.add("function", name, function=name, file=f"/src/{name}.c", module=module)
            for number, is_loop in [*((loop[1:], True) for loop in loops), (line or -1, False)]:
                row = rows.setdefault((site, row, int(number), -1, is_loop), len(rows))
        innermost.append(row)
        functions.append(site)
    return CallPaths(*zip(*rows, strict=True)), np.array(innermost), np.array(functions)


def placed(run, **details):
    """With other details for the functions of these names."""
    return replace(run, sites=tuple(replace(s, **details.get(s.name, {})) for s in run.sites))


def sampled(times, seed=0, in_order=True):
    """Ranks meet after each burst. `times` gives each path's nanoseconds, by rank and step."""
    parts = np.stack(np.broadcast_arrays(*times.values()), axis=-1).astype(float)
    (ranks, steps, kinds), rng, table = parts.shape, np.random.default_rng(seed), SiteTable()
    call = table.call("MPI_Barrier")
    paths, path, function = call_paths(table, times)
    work, ends = parts.sum(axis=-1).ravel(), np.cumsum(parts)
    taken = round(ends[-1] / PERIOD)
    time = ((np.arange(taken) + rng.random(taken)) * PERIOD).clip(max=ends[-1] - 1)
    op = np.searchsorted(ends, time) // kinds
    begins = (np.cumsum(work) - work)[op]
    place = (time - begins) / work[op]
    cell = np.searchsorted(ends, time if in_order else begins + rng.random(taken) * work[op])
    cells, row, count = np.unique(cell, return_inverse=True, return_counts=True)
    which, place = cells % kinds, np.bincount(row, place) / count
    post = np.arange(len(work)).reshape(ranks, steps).T.ravel()
    return assemble(
        Threads(np.arange(ranks)),
        Ops(np.repeat(np.arange(ranks), steps), np.array(OpKind.MPI), call, work),
        sites=table.freeze(),
        paths=paths,
        samples=Samples(cells // kinds, function[which], count, path[which], place=place),
        members=Members(np.repeat(np.arange(steps), ranks), CollectiveKind.BARRIER, post, post),
    )

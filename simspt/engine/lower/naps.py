"""A loop that sleeps between polls. Its naps hold a lock, which the end of its wait has to take."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.naps import Naps
from simspt.engine.lower.builder import NapTasks
from simspt.engine.lower.links import MpiLayout
from simspt.kernels.dag import FIXED, Locks
from simspt.support.arrays import NONE, lookup, starts_run


def lay_naps(layout: MpiLayout, naps: Naps) -> tuple[MpiLayout, NapTasks]:
    """Returns a layout in which other tasks take what those calls await."""
    builder, loops, turns = layout.builder, len(naps.op), len(naps.loop)
    ready, notices, noticed = (builder.tasks(loops) for _ in range(3))
    sleeps, wakes = builder.tasks(turns, naps.length, FIXED), builder.tasks(turns)
    entry, polls_first = layout.work[naps.op], starts_run(naps.loop)
    # The first poll takes no lock, so that a call which need not wait passes at once.
    builder.after_end(entry, sleeps[polls_first])
    builder.after_end(sleeps, wakes)
    builder.after_end(np.where(polls_first, NONE, wakes - 1), sleeps)
    builder.after_end(entry, ready)
    builder.after_end(lookup(layout.call, naps.helper), ready)
    builder.after_start(
        sleeps[np.flatnonzero(polls_first) + naps.fewest], np.where(naps.fewest, ready, NONE)
    )
    builder.after_end(ready, notices)
    builder.after_end(notices, noticed)
    builder.after_end(notices, layout.call[naps.op])
    lock = np.append(np.arange(loops), naps.loop[~polls_first])
    builder.add_locks(
        np.append(notices, sleeps[~polls_first]),
        np.append(noticed, wakes[~polls_first]),
        Locks(lock, np.ones(len(lock)), np.ones(loops)),
    )
    call = layout.call.copy()
    call[naps.op] = ready
    return replace(layout, call=call), NapTasks(ready, notices, sleeps)

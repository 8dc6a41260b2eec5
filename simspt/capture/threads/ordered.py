"""The token of an ordered loop, which goes from chunk to chunk in the order of their iterations."""

from dataclasses import replace

import numpy as np

from simspt.capture.threads.events import Detail, ThreadEvents
from simspt.graph.draft import Pairs
from simspt.graph.tables import Ops
from simspt.support.arrays import Array, group_ids, starts_run


def turn_links(events: ThreadEvents) -> Pairs:
    """A chunk's wait follows the last pass of the chunk before it."""
    op, passes, loop = _chain(events)
    is_link = passes[:-1] & ~passes[1:] & (np.diff(loop) == 0)
    return op[:-1][is_link], op[1:][is_link]


def with_timely_passes(events: ThreadEvents, ops: Ops) -> Ops:
    """A pass that is noted after its call was no later than any turn that followed from it."""
    op, passes, loop = _chain(events)
    if not len(op):
        return ops
    seen = np.where(passes, ops.start[op], ops.end[op])
    # One running minimum serves all loops, once later ones lie wholly above earlier ones.
    times, place = np.unique(seen, return_inverse=True)
    latest = times[np.minimum.accumulate((loop * len(times) + place)[::-1])[::-1] % len(times)]
    start, end = ops.start.copy(), ops.end.copy()
    end[op[~passes]] = np.maximum(latest[~passes], start[op[~passes]])
    passing = op[passes]
    start[passing] = np.maximum(latest[passes], end[passing - 1])
    work = ops.work.copy()
    work[passing] = np.minimum(work[passing], start[passing] - end[passing - 1])
    return replace(ops, start=start, end=end, work=work)


def _chain(events: ThreadEvents) -> tuple[Array, Array, Array]:
    """The waits and passes in their logical order: operations, which of them pass, and loops."""
    turns = events.details(Detail.TURN)
    loop, _ = group_ids(turns.rank, turns.key, turns.second, turns.third)
    order = np.lexsort((turns.op, turns.fourth, loop))
    op, passes, loop = turns.op[order], turns.kind[order] != 0, loop[order]
    is_last = np.roll(starts_run(loop) | starts_run(turns.fourth[order]), -1)
    kept = ~passes | is_last
    return op[kept], passes[kept], loop[kept]

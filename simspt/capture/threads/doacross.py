"""Iterations of an OpenMP loop that wait for earlier ones, and tasks that wait for an event."""

from dataclasses import replace

import numpy as np

from simspt.capture.threads.events import Detail, ThreadEvents
from simspt.capture.threads.links import key_matches
from simspt.graph.draft import Pairs
from simspt.graph.tables import Ops
from simspt.support.arrays import NONE, among, group_ids, lookup, position_in_group


def doacross_links(events: ThreadEvents, ops: Ops) -> tuple[Ops, Pairs]:
    """A wait follows the post of its iteration, or if that was left out, the last before it.

    Such a wait also stands for others, so none of its time is a cost of its own in the `ops`
    that are returned.
    """
    found, calls = events.details(Detail.DOACROSS), events.calls
    if not len(found.op):
        return ops, (found.op, found.op)
    loop, _ = group_ids(found.rank, found.key, found.second)
    order = np.lexsort((found.kind == 0, found.fourth, found.third, loop))
    op, posts, loop = found.op[order], found.kind[order] != 0, loop[order]
    outer, inner = found.third[order], found.fourth[order]
    post = np.maximum.accumulate(np.where(posts, np.arange(len(op)), NONE))
    is_link = ~posts & (lookup(loop, post) == loop) & (inner >= 0)
    is_link &= calls.start[op[post]] <= calls.end[op]
    # The end of another row is nothing that the start of this one needed.
    has_rows = np.bincount(loop, inner != 0)[loop] > 0
    is_link &= (outer[post] == outer) | ~has_rows
    stands_in = is_link & has_rows & ((inner[post] != inner) | (found.fifth[order] > 0))
    if stands_in.any():
        ops = replace(ops, start=np.where(among(len(ops), op[stands_in]), ops.end, ops.start))
    return ops, (op[post[is_link]], op[is_link])


def with_fulfilments(events: ThreadEvents, links: Pairs) -> Pairs:
    """Whatever follows a detached task by `links`, or at a barrier, also follows its event.

    An event's handle is used again only once its task is complete.
    """
    found = events.details(Detail.DETACH)
    if not len(found.op):
        return links
    handle, _ = group_ids(found.rank, found.key)
    order = np.lexsort((events.calls.start[found.op], found.kind, handle))
    turn = position_in_group(group_ids(handle, found.kind)[0][order])
    is_end, handle = found.kind[order] == 0, handle[order]
    task, event = key_matches(*((handle[each], turn[each]) for each in (is_end, ~is_end)))
    ends, fulfils = order[is_end][task], found.op[order[~is_end][event]]
    own, link = key_matches((0 * ends, found.op[ends]), (0 * links[0], links[0]))

    barriers = events.details(Detail.BARRIER)
    team, _ = group_ids(
        np.append(found.rank[ends], barriers.rank), np.append(found.second[ends], barriers.key)
    )
    before, met = key_matches(
        (team[: len(ends)], found.third[ends]), (team[len(ends) :], barriers.second)
    )
    return (
        np.concatenate([links[0], fulfils[own], fulfils[before]]),
        np.concatenate([links[1], links[1][link], barriers.op[met]]),
    )

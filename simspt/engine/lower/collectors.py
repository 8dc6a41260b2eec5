"""A thread that takes whichever result comes first finds them in a mailbox."""

import numpy as np

from simspt.engine.lower.links import MpiLayout
from simspt.kernels.dag import MatchSide, Role
from simspt.support.arrays import NONE, Array


def lay_collectors(layout: MpiLayout, woken: Array) -> Array:
    """`woken` is the task that each edge leads to. Returns it with offers in place of some."""
    builder, edges = layout.builder, layout.graph.edges
    rows = np.flatnonzero(edges.mailbox != NONE)
    if not layout.free_order or not len(rows):
        return woken
    offers, takes, matched = (builder.tasks(len(rows)) for _ in range(3))
    builder.after_end(layout.work[edges.target[rows]], takes)
    builder.after_end(matched, woken[rows])
    queue = (builder.queues(int(edges.mailbox.max()) + 1) + edges.mailbox[rows])[:, None]
    none = np.full(len(rows), NONE)
    builder.add_to_mailboxes(Role.OFFER, MatchSide(offers, none, queue), none, (NONE, NONE))
    builder.add_to_mailboxes(Role.TAKE, MatchSide(takes, matched, queue), none, (NONE, NONE))
    woken = woken.copy()
    woken[rows] = offers
    return woken

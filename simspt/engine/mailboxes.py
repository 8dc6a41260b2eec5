"""Matching offers with takes in the event loop, oldest first and without scanning."""

from typing import NamedTuple

import numpy as np

from simspt.arrays import Array
from simspt.compiled import step
from simspt.engine.network import Letters, Network
from simspt.engine.queues import HEAD, Lines, join, leave
from simspt.graph.tables import NONE


class Mailboxes(NamedTuple):
    posted: Lines
    unexpected: Lines  # An offer stands in each of its queues, as item `row * width + column`.
    posted_at: Array
    taken: Array
    partner: Array

    @classmethod
    def empty(cls, network: Network) -> "Mailboxes":
        offers, takes = len(network.offers.task), len(network.takes.task)
        return cls(
            Lines.empty(network.queues, takes),
            Lines.empty(network.queues, network.offers.queues.size),
            np.empty(takes, np.int32),
            np.zeros(offers, bool),
            np.full(takes, NONE, np.int32),
        )


@step
def offer(boxes: Mailboxes, offers: Letters, row: int) -> int:
    """The oldest posted take that fits, or NONE after leaving the offer for a later one."""
    width = offers.queues.shape[1]
    oldest = oldest_queue = NONE
    for column in range(width):
        queue = offers.queues[row, column]
        take = boxes.posted.ends[queue, HEAD] if queue != NONE else NONE
        if take != NONE and (oldest == NONE or boxes.posted_at[take] < boxes.posted_at[oldest]):
            oldest, oldest_queue = take, queue
    if oldest != NONE:
        leave(boxes.posted, oldest_queue)
        boxes.partner[oldest] = row
        return oldest
    for column in range(width):
        if offers.queues[row, column] != NONE:
            join(boxes.unexpected, offers.queues[row, column], row * width + column)
    return NONE


@step
def take(boxes: Mailboxes, takes: Letters, row: int, width: int, turn: int) -> int:
    """The oldest waiting offer that fits, or NONE after posting the take."""
    queue = takes.queues[row, 0]
    while boxes.unexpected.ends[queue, HEAD] != NONE:
        item = boxes.unexpected.ends[queue, HEAD]
        leave(boxes.unexpected, queue)
        found: int = item // width if width > 1 else item
        if not boxes.taken[found]:  # It may have left through another of its queues.
            boxes.taken[found], boxes.partner[row] = True, found
            return found
    boxes.posted_at[row] = turn
    join(boxes.posted, queue, row)
    return NONE

"""Matching offers with takes in the event loops, oldest first and without scanning."""

from typing import NamedTuple

import numpy as np

from simspt.kernels.jit import step
from simspt.kernels.queues import Lines, join, leave
from simspt.support.arrays import NONE, Array


class Mailboxes(NamedTuple):
    width: int
    offer_queues: Array  # `width` items for each offer, which stands in all of its queues.
    take_queue: Array
    posted: Lines
    unexpected: Lines
    posted_at: Array
    taken: Array
    partner: Array

    @classmethod
    def empty(cls, queues: int, offer_queues: Array, take_queues: Array) -> "Mailboxes":
        (offers, width), takes = offer_queues.shape, len(take_queues)
        return cls(
            *(width, offer_queues.ravel(), take_queues.ravel()),
            Lines.empty(queues, takes),
            Lines.empty(queues, offers * width),
            np.empty(takes, np.int32),
            np.zeros(offers, np.uint8),
            np.full(takes, NONE, np.int32),
        )


@step
def offer(boxes: Mailboxes, row: int) -> int:
    """The oldest posted take that fits, or NONE after leaving the offer for a later one."""
    items = range(row * boxes.width, (row + 1) * boxes.width)
    oldest = oldest_queue = NONE
    for item in items:
        queue = boxes.offer_queues[item]
        take = boxes.posted.head[queue] if queue != NONE else NONE
        if take != NONE and (oldest == NONE or boxes.posted_at[take] < boxes.posted_at[oldest]):
            oldest, oldest_queue = take, queue
    if oldest != NONE:
        leave(boxes.posted, oldest_queue)
        boxes.partner[oldest] = row
        return oldest
    for item in items:
        if boxes.offer_queues[item] != NONE:
            join(boxes.unexpected, boxes.offer_queues[item], item)
    return NONE


@step
def take(boxes: Mailboxes, row: int, turn: int) -> int:
    """The oldest waiting offer that fits, or NONE after posting the take."""
    queue = boxes.take_queue[row]
    while boxes.unexpected.head[queue] != NONE:
        found: int = boxes.unexpected.head[queue]
        leave(boxes.unexpected, queue)
        if boxes.width > 1:  # The offer may have left through another of its queues.
            found //= boxes.width
            if boxes.taken[found]:
                continue
            boxes.taken[found] = 1
        boxes.partner[row] = found
        return found
    if boxes.width > 1:
        boxes.posted_at[row] = turn
    join(boxes.posted, queue, row)
    return NONE

"""Mailbox queues for MPI's matching rule: one queue for each pattern that a receive asks for."""

from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, group_ids
from simspt.engine.lower.builder import Column, DagBuilder
from simspt.graph.tables import NONE, Receives, Sends
from simspt.kernels.dag import MatchSide, Role


def open_to_wildcards(receives: Receives, rank: Array) -> Array:
    """For matched receives: whether some receive from any source could take the same message."""
    if not receives.any_source.any():
        return np.zeros(len(receives), bool)
    box, _ = group_ids(rank, receives.comm)
    tagged, _ = group_ids(box, receives.tag)
    takes_all = np.bincount(box, receives.any_source & receives.any_tag) > 0
    return np.asarray(takes_all[box] | (np.bincount(tagged, receives.any_source) > 0)[tagged])


class Posts(NamedTuple):
    """Some sends or some receives, on their way into the mailboxes."""

    rank: Array
    task: Array
    relay: Array
    row: Array  # In the graph's table, or NONE.
    needs: tuple[Column, Column] = (NONE, NONE)


def lay_mailboxes(
    builder: DagBuilder, sends: Sends, offers: Posts, receives: Receives, takes: Posts
) -> None:
    count, *by_side = mail_queues(offers.rank, sends, takes.rank, receives)
    first = builder.queues(count)
    for role, posts, queues in zip((Role.OFFER, Role.TAKE), (offers, takes), by_side, strict=True):
        np.add(queues, first, out=queues, where=queues != NONE)
        side = MatchSide(posts.task, posts.relay, queues)
        builder.add_to_mailboxes(role, side, posts.row, posts.needs)


def mail_queues(
    source: Array, sends: Sends, dest: Array, receives: Receives
) -> tuple[int, Array, Array]:
    """How many queues there are, those of each send, and that of each receive."""
    pattern = receives.any_source + 2 * receives.any_tag.astype(np.uint8)
    patterns = [wild for wild in range(4) if (pattern == wild).any()] or [0]
    offer_queues = np.empty((len(sends), len(patterns)), np.int32)
    take_queues, queues = np.empty((len(receives), 1), np.int32), 0
    for column, wild in enumerate(patterns):
        rows = pattern == wild if len(patterns) > 1 else slice(None)
        fields = [(dest, sends.dest), (receives.comm, sends.comm)]
        fields += [] if wild & 1 else [(receives.source, source)]
        fields += [] if wild & 2 else [(receives.tag, sends.tag)]
        queue, first = group_ids(*(np.concatenate([asked[rows], has]) for asked, has in fields))
        asking = len(queue) - len(sends)
        number = np.where(
            first < asking, queues + np.cumsum(first < asking, dtype=np.int32) - 1, NONE
        )
        take_queues[rows, 0], offer_queues[:, column] = np.split(number[queue], [asking])
        queues += int((first < asking).sum())
    return queues, offer_queues, take_queues

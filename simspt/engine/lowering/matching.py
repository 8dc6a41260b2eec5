"""Mailbox queues for MPI's matching rule: one queue for each pattern that a receive asks for."""

import numpy as np

from simspt.arrays import Array, group_ids
from simspt.engine.draft import Column, Draft
from simspt.engine.network import Letters, Role
from simspt.graph.tables import NONE, Receives, Sends


def open_to_wildcards(receives: Receives, rank: Array) -> Array:
    """For matched receives: whether some receive from any source could take the same message."""
    if not receives.any_source.any():
        return np.zeros(len(receives), bool)
    box, _ = group_ids(rank, receives.comm)
    tagged, _ = group_ids(box, receives.tag)
    takes_all = np.bincount(box, receives.any_source & receives.any_tag) > 0
    return np.asarray(takes_all[box] | (np.bincount(tagged, receives.any_source) > 0)[tagged])


def lay_mailboxes(
    draft: Draft,
    offering: tuple[Array, Sends, Array, Array],
    taking: tuple[Array, Receives, Array, Array],
    offer_needs: tuple[Column, Column] = (NONE, NONE),
    take_needs: Column = NONE,
) -> None:
    """Each side is (its ranks, its table, its tasks, their relays)."""
    (source, sends, offers, offer_relays), (dest, receives, takes, take_relays) = offering, taking
    queues, offer_queues, take_queues = mail_queues(source, sends, dest, receives)
    draft.claim(offers, Role.OFFER, *offer_needs, np.arange(len(offers), dtype=np.int32))
    draft.claim(takes, Role.TAKE, take_needs, row=np.arange(len(takes), dtype=np.int32))
    draft.parts.update(
        queues=queues,
        offers=Letters(offers, offer_relays.astype(np.int32, copy=False), offer_queues),
        takes=Letters(takes, take_relays, take_queues),
    )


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

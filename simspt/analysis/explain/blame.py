"""Charging each wait to what made the latecomer late, after Scalasca's delay analysis.

The waiter and the latecomer are compared from the last time that they were in step. The wait is
shared among the sites in which the latecomer spent longer, and what falls to the latecomer's own
waiting is passed on to the causes of that. So costs add up to the total waiting.
"""

from dataclasses import dataclass

import numpy as np

from simspt.analysis.explain.ledger import Ledger
from simspt.graph.tables import NONE
from simspt.kernels import excess
from simspt.kernels.excess import FAN, Blocks, Books, Charges, Loss, Queue, Steps, Tally
from simspt.support.arrays import Array, group_ids, lookup


@dataclass(frozen=True)
class Blame:
    """Waiting by cause. An account is the computation, or the calls, of one site on one rank."""

    rank: Array
    site: Array
    in_call: Array
    direct: Array  # By account: waiting by those who waited for it.
    indirect: Array  # By account: waiting further down the chains.
    by_step: Array  # The waiting that each step's computation caused.


class Waits:
    """The steps that wait, causes before effects, and how long each does."""

    def __init__(self, steps: Steps, ledger: Ledger) -> None:
        self._steps = steps
        waited = steps.ready > steps.called
        self.step = _in_causal_order(steps, np.flatnonzero(waited).astype(np.int32))
        self.time = steps.ready[self.step] - steps.called[self.step]
        self._queue = Queue(self.step, np.empty(len(self.step)), np.zeros(len(waited), np.int32))
        self._queue.number[self.step] = np.arange(len(self.step))
        is_landmark = waited | (steps.meeting != NONE)
        is_landmark[steps.first[:-1]] = True
        excess.find_starts(steps, self._queue, _latest(is_landmark))
        self._books, self._accounts = _open_books(steps, ledger, self._queue)
        excess.fill_blocks(steps, self._books, self._tally())

    def losses(self) -> Array:
        """For each wait, the share of it that is each kind of Loss."""
        steps, books = self._steps, self._books
        of_call = np.full(books.slots, Loss.COMMUNICATION, np.uint8)
        call_rows = books.bounds[books.page[steps.synchronises] + 1] - 1
        of_call[books.slot[call_rows]] = Loss.SYNCHRONISATION
        losses = np.zeros((len(self.step) + 1, len(Loss)))
        excess.classify(steps, books, self._queue, self._tally(), self._tally(), of_call, losses)
        return losses[:-1]

    def blame(self) -> Blame:
        (rank, slot), steps, books = self._accounts, self._steps, self._books
        shapes = (len(rank), 2), len(steps.op), len(self.step), (books.slots, 2)
        out = Charges(*(np.zeros(shape) for shape in shapes))
        books.blocks.rate[:] = books.blocks.passing[:] = 0
        excess.charge(steps, books, self._queue, self._tally(), self._tally(), out)
        excess.settle_blocks(steps, books, self._queue, out)
        direct, indirect = out.by_account.T
        return Blame(rank, slot // 2, slot % 2 == 1, direct, indirect, out.by_step)

    def _tally(self) -> Tally:
        return Tally(np.zeros(self._books.slots), np.zeros(self._books.slots + 1, np.int32))


def _latest(marked: Array) -> Array:
    """For each step, the last marked one up to it."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked), dtype=np.int32), NONE))


def _in_causal_order(steps: Steps, waits: Array) -> Array:
    """By time. Where messages are free a chain's waits end together, so then by place in it."""
    cause, ready = steps.cause[waits], steps.ready[waits]
    ahead = np.searchsorted(waits, cause + (steps.called[cause] < ready)) - 1
    chained = (
        (ahead >= 0) & (ready[ahead] == ready) & (steps.lane[waits[ahead]] == steps.lane[cause])
    )
    ahead, depth = np.where(chained, ahead, NONE), chained.astype(np.int64)
    for _ in range(len(waits).bit_length()):
        if not len(open_ := np.flatnonzero(ahead != NONE)):
            break
        depth[open_], ahead[open_] = depth[open_] + depth[ahead[open_]], ahead[ahead[open_]]
    return np.asarray(waits[np.lexsort((cause, depth, ready))])


def _empty_blocks(steps: Steps, waits: Queue, slots: int, longest_page: int) -> Blocks:
    size_at = np.zeros(2 * len(steps.op) // FAN + 1, np.int64)
    excess.find_blocks(steps, waits, size_at)
    middle = np.flatnonzero(size_at)
    number, size = np.full(len(size_at), NONE, np.int32), size_at[middle]
    number[middle] = np.arange(len(middle))
    rows = int(np.minimum(size * longest_page + 1, slots).sum())
    return Blocks(
        number,
        (middle * FAN + size) // 2 - 1,
        size,
        np.zeros(len(middle) + 1, np.int64),
        np.empty(rows, np.int32),
        np.empty(rows),
        np.zeros((rows, 2)),
        np.zeros(len(middle)),
        np.full((len(middle), len(Loss)), np.nan),
    )


def _open_books(steps: Steps, ledger: Ledger, waits: Queue) -> tuple[Books, tuple[Array, Array]]:
    rank, group = steps.rank[steps.lane], lookup(ledger.group, steps.op)
    page, example = group_ids(rank, group)
    rank, group = rank[example], group[example]
    rows, count = ledger.rows_of(np.maximum(group, 0))  # A step without an operation has no work.
    ends = np.cumsum(count)
    call_slot = 2 * lookup(ledger.call_site, group, ledger.unnamed) + 1
    slot = np.insert(2 * ledger.site[rows], ends, call_slot).astype(np.int32)
    row_rank = np.repeat(rank, count + 1)
    account, first = group_ids(row_rank, slot)
    slots = 2 * ledger.unnamed + 3
    books = Books(
        page.astype(np.int32),
        np.append(0, np.cumsum(count + 1)),
        slot,
        np.insert(ledger.share[rows], ends, 1.0),
        account,
        slots,
        _empty_blocks(steps, waits, slots, int(count.max(initial=0)) + 1),
    )
    return books, (row_rank[first], slot[first])

"""What the probe says about processes. probe/tree.h defines it: change the two together."""

from enum import IntEnum

import numpy as np

from simspt.capture.threads.events import Details, ThreadEvents
from simspt.graph.draft import Pairs
from simspt.support.arrays import Array

SOCKET, TCP = 1 << 62, 1 << 61  # In a channel's key.


class Deed(IntEnum):
    SPAWN = 48
    REAP = 49
    EXEC = 50
    EXIT = 51
    KILL = 52
    CHANNEL = 53
    FILE = 54
    READY = 55
    LOCK = 110


class ChannelUse(IntEnum):
    READ = 0
    WRITE = 1
    CLOSE = 2
    OPEN = 3
    PAIR = 4
    CONNECT = 5
    ACCEPT = 6
    GIVE = 7
    DRAW = 8
    PIECE = 9  # Added in pieces.py: the work that follows needs the first `second` bytes.
    NAP = 10  # Added in naps.py: it waits until the first `second` bytes have been read.


class TreeEvents(ThreadEvents):
    """A `rank` here is an index into the trace's processes."""

    def deeds(self, *types: Deed) -> Details:
        return self.details(*types)  # type: ignore[arg-type]

    def uses(self, *uses: ChannelUse) -> Details:
        found = self.deeds(Deed.CHANNEL)
        return rows_of(found, np.isin(found.kind, uses))


def rows_of(details: Details, rows: Array) -> Details:
    return Details(*(column[rows] for column in details))


def joined(*pairs: Pairs) -> Pairs:
    source, target = (
        np.concatenate([np.zeros(0, np.int64), *(np.asarray(p[side], np.int64) for p in pairs)])
        for side in (0, 1)
    )
    return source, target


def as_pairs(links: list[tuple[int, int]]) -> Pairs:
    source, target = np.array(links, np.int64).reshape(-1, 2).T
    return source, target

"""What is known of a stretch in which a thread repeats one loop."""

from enum import IntEnum
from typing import NamedTuple


class LoopExit(IntEnum):
    """What the code of a loop says about its end."""

    OWN = 0  # Its own count, its own data or the clock ends it.
    UNKNOWN = 1
    CAPPED = 2  # It computes until its count runs out, unless a flag stops it first.
    ASKS = 3  # It tests something that another thread may change, but so may the loop itself.
    WATCHES = 4  # Only somebody else can end it, unless its time runs out.


class Repeat(NamedTuple):
    thread: int
    place: int  # Equal for the same loop in the code.
    address: int  # Of some code in it.
    exit: LoopExit
    turns: int
    began: float
    last_turn: float  # When that began. Whatever ended the loop came later.
    ended: float
    first: int  # The operations that it begins and ends in.
    last: int
    in_calls: bool = False  # It passes its time in calls that time out.
    computes: bool = False
    has_peers: bool = False  # Other threads run the same loop.

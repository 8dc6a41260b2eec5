"""A lock that is passed on in turns, as Python's global lock is."""

from simspt.kernels.dag import LINGER
from simspt.kernels.jit import step
from simspt.kernels.queues import Lines
from simspt.support.arrays import NONE, Array


@step
def go_on_or_switch(
    lines: Lines, lock: int, asked: Array, switched: Array, turn: float, now: float
) -> None:
    """At a release: the holder goes first, if it has just asked again and its turn is not over.

    It asks before any whom it woke.
    """
    first = lines.head[lock]
    if first == NONE:
        return
    ahead, holder = NONE, first
    while holder != NONE and now - asked[holder] >= 2 * LINGER:
        ahead, holder = holder, lines.behind[holder]
    if holder == NONE or now - max(asked[first], switched[lock]) >= turn:
        switched[lock] = now
    elif holder != first:
        if lines.tail[lock] == holder:
            lines.tail[lock] = ahead
        lines.behind[ahead] = lines.behind[holder]
        lines.behind[holder], lines.head[lock] = first, holder

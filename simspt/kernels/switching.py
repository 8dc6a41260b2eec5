"""A lock that is passed on in turns, as Python's global lock is."""

from simspt.kernels.dag import LINGER
from simspt.kernels.jit import step
from simspt.kernels.queues import Lines
from simspt.support.arrays import NONE, Array


@step
def go_on_or_switch(
    lines: Lines, lock: int, asked: Array, switched: Array, turn: float, now: float
) -> None:
    """At a release: the last in line goes first, if that is the holder and its turn is not over."""
    first, last = lines.head[lock], lines.tail[lock]
    if first == NONE:
        return
    if now - asked[last] >= 2 * LINGER or now - max(asked[first], switched[lock]) >= turn:
        switched[lock] = now
    elif first != last:
        ahead = first
        while lines.behind[ahead] != last:
            ahead = lines.behind[ahead]
        lines.behind[ahead], lines.tail[lock] = NONE, ahead
        lines.behind[last], lines.head[lock] = first, last

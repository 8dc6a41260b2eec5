"""What the probe says about threads. probe/threads.h defines it: change the two together."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from simspt.capture.records import RecordType
from simspt.capture.trace import Trace
from simspt.support.arrays import NONE, Array, group_ids, starts_run

ACT_SHIFT, _EXTRA_SHIFT = 48, 52
PYTHON_LOCK = 2047  # In place of what is left in a semaphore.
SHARED_OBJECT = 3
_AT_ONCE_NS = 200_000
_DETAIL = np.dtype(
    {
        "names": ["type", "kind", "key", "second", "third", "fourth", "fifth"],
        "formats": ["u1", "u1", "i8", "i8", "i8", "i8", "i8"],
        "offsets": [0, 1, 8, 16, 24, 32, 40],
        "itemsize": 48,
    }
)


class Act(IntEnum):
    TAKE = 1
    SHARE = 2
    RELEASE = 3
    WAIT = 4
    SIGNAL = 5
    GIVE = 6
    DRAW = 7
    MEET = 8
    BEGIN = 9
    JOIN = 10
    END = 11


class Detail(IntEnum):
    POST = RecordType.THREADS
    AWAIT = 33
    BARRIER = 34
    DEPEND = 35
    CONDITION = 36
    OPEN = 37
    CLOSE = 38
    RESUME = 39
    SPIN = 40
    TEAM = 41
    PIECE = 42
    CHUNK = 43
    TURN = 44

    GIL = 56
    PYTHON_CALL = 57

    FRAMES = 59

    DOACROSS = 111
    DETACH = 112


class PythonCall(IntEnum):
    PUT = 0
    GET = 1
    TASK_DONE = 2
    JOIN = 3
    SET = 4  # An event, or a future's outcome.
    WAIT = 5


class Sighting(IntEnum):
    """What a sample found, in a search for spins."""

    STILL = 1
    MOVING = 2


class RegionSort(IntEnum):
    MARKED = 0
    PARALLEL = 1
    TASK = 2


class Details(NamedTuple):
    op: Array
    rank: Array
    type: Array
    kind: Array
    key: Array
    second: Array
    third: Array
    fourth: Array
    fifth: Array


class ThreadEvents:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.calls, self.rank = trace, trace.calls, trace.op_rank
        self._types = trace.detail_type

    @cached_property
    def act(self) -> Array:
        """By operation; 0 where it acts on no object."""
        return np.asarray(self.calls.object >> ACT_SHIFT & 15, np.uint8)

    def doing(self, *acts: Act) -> Array:
        return _rows_with(self.act, acts)

    def change(self, ops: Array, acts: Array) -> None:
        self.calls.object[ops] = self.address(ops) | acts << ACT_SHIFT
        self.act[ops] = acts

    def address(self, ops: Array) -> Array:
        return np.asarray(self.calls.object[ops] & (1 << ACT_SHIFT) - 1)

    def extra(self, ops: Array) -> Array:
        return np.asarray(self.calls.object[ops] >> _EXTRA_SHIFT)

    def objects(self, ops: Array) -> Array:
        """A number for what each operation acts on, from 0."""
        address = self.address(ops)
        return group_ids(owners(self.rank[ops], address), address)[0]

    def details(self, *types: Detail) -> Details:
        """In program order."""
        rows = _rows_with(self._types, types)
        records, op = self.trace.details.take(rows).view(_DETAIL), self.trace.detail_op[rows]
        return Details(op, self.rank[op], *(records[name] for name in Details._fields[2:]))

    def logged(self, fact: str) -> list[list[str]]:
        """What follows `fact` in the logs of all processes."""
        lines = (line for process in self.trace.processes for line in process.other)
        return [line[1:] for line in lines if line[0] == fact]


def owners(rank: Array, address: Array) -> Array:
    """The process in which each address means something, or NONE if processes share the object."""
    return np.where(address & SHARED_OBJECT == SHARED_OBJECT, NONE, rank)


def _rows_with(codes: Array, wanted: Sequence[int]) -> Array:
    return np.flatnonzero(reduce(np.logical_or, (codes == int(each) for each in wanted)))


def tidy(trace: Trace) -> Trace:
    """Corrections to the operations of threads, before anything refers to them."""
    if len(trace.thread_rank) == len(trace.processes) and not len(trace.details):
        return trace
    events = ThreadEvents(trace)
    trace.calls.visits[events.details(Detail.RESUME).op] = 0
    _take_out_probe_cost(events)
    _gather_doacross_waits(events)
    return _with_one_wait_a_loop(events)


def _gather_doacross_waits(events: ThreadEvents) -> None:
    """Those that were too quick to record lie in the work, and the next says how long they took."""
    calls, found = events.calls, events.details(Detail.DOACROSS)
    op, waited = found.op[found.fifth > 0], found.fifth[found.fifth > 0].astype(float)
    # The work that they lie in may be that of the recorded post before.
    follows_post = np.isin(op - 1, found.op[found.kind != 0])
    own = np.minimum(waited, calls.work[op])
    earlier = np.minimum(waited - own, calls.work[op - 1]) * follows_post
    calls.work[op] -= own
    calls.start[op] -= own + earlier
    for times in (calls.work, calls.start, calls.end):
        times[op - 1] -= earlier


def _take_out_probe_cost(events: ThreadEvents) -> None:
    """Where holds were merged, all but one of their calls lie within the work."""
    calls, ops = events.calls, events.doing(Act.TAKE, Act.SHARE, Act.RELEASE)
    cost = np.array([p.cost_inside_ns + p.cost_between_ns for p in events.trace.processes])
    surplus = (calls.visits[ops] - 1) * cost[events.rank[ops]]
    calls.work[ops] = np.maximum(calls.work[ops] - surplus, 0)


def _with_one_wait_a_loop(events: ThreadEvents) -> Trace:
    """A thread that wakes and at once waits again was woken for nothing that it needed."""
    calls, waits = events.calls, events.details(Detail.CONDITION)
    again = (np.diff(waits.op) == 1) & (np.diff(waits.key) == 0)
    again &= np.diff(calls.caller[waits.op]) == 0
    again &= np.diff(calls.thread[waits.op]) == 0
    again &= (waits.kind[:-1] == 0) | (calls.work[waits.op[1:]] < _AT_ONCE_NS)  # Or it keeps time.
    if not again.any():
        return events.trace
    loop = np.cumsum(np.append(True, ~again))
    first, last = waits.op[starts_run(loop)], waits.op[np.append(~again, True)]
    calls.start[last] = calls.start[first]
    dropped = np.zeros(len(calls.kind), bool)
    dropped[waits.op[:-1][again]] = True
    return events.trace.without(dropped)

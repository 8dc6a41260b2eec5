"""The records from one cut to some way past the next, read just far enough to place that cut."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simspt.capture.records import (
    MESSAGE,
    OP_FLAG_SHIFT,
    OPERATION,
    Flag,
    Process,
    RecordType,
    chained,
)
from simspt.capture.slices.ranges import ThreadRange, UncuttableError
from simspt.capture.threads.events import Act, Detail, ThreadEvents
from simspt.capture.trace import Calls, Trace
from simspt.capture.trees.events import Deed
from simspt.graph.tables import OpKind
from simspt.support.arrays import Array

NEVER = np.iinfo(np.int64).max
_NOTES_ON_BURSTS = (
    45,
    46,
    47,
    58,
    66,
    67,
    68,
    74,
    90,
    91,
    92,
)  # Of cores, files, timers and so on.
_CUTTABLE = {
    *range(RecordType.LOCK),
    RecordType.PATH,
    RecordType.CALL_PATH,
    *Detail,
    *Deed,
    *_NOTES_ON_BURSTS,
}
_NAMES: dict[int, str] = {
    RecordType.LOCK: "locks on windows",
    RecordType.PARTITION: "partitioned messages",
    Deed.LOCK: "locks on files",
    Detail.CONDITION: "condition variables",
    Detail.GIL: "Python's threads",
    Detail.PYTHON_CALL: "Python's threads",
    Detail.DOACROSS: "OpenMP's doacross loops",
    Detail.DETACH: "detached OpenMP tasks",
}


class CutCost(IntEnum):
    """What a replay loses where a cut breaks a link. The cheapest are broken first."""

    NOTHING = 0
    DETAIL = 1  # One call keeps its recorded time, of which hardly any was waiting.
    WAIT = 2  # One call keeps its recorded time, waiting included.
    TRUTH = 3  # Such a link is never broken.


class CutLinks(NamedTuple):
    """If `op` is before a cut, then `needs` should be too. NONE is a call beyond the window."""

    op: Array
    needs: Array
    loss: Array | CutCost = CutCost.TRUTH


class RecordWindow:
    """Its `trace` has all details, but of the calls only what they say themselves."""

    def __init__(self, processes: Sequence[Process], threads: Sequence[ThreadRange]) -> None:
        self.threads = threads
        pieces = [[each.earlier(), *each.file.mapped(each.first, each.end)] for each in threads]
        self.bounds = np.cumsum([0, *(sum(map(len, own)) for own in pieces)])
        self.records = chained([piece for own in pieces for piece in own])
        for each, row in zip(threads, self.bounds, strict=False):
            each.patch_own(self.records[row + len(each.carried) :])
        self.type = self.records["type"].copy()
        is_op = self.type == RecordType.OP.value
        self.op_row, self.detail_row = np.flatnonzero(is_op), np.flatnonzero(~is_op)
        self.first_op = self.op_row.searchsorted(self.bounds)
        self.first_own = self.op_row.searchsorted(
            self.bounds[:-1] + [len(each.carried) for each in threads]
        )
        self.trace = self._trace(processes)
        self.events = ThreadEvents(self.trace)

    def _trace(self, processes: Sequence[Process]) -> Trace:
        ops, counts = self.records.take(self.op_row).view(OPERATION), np.diff(self.first_op)
        rank = np.array([each.rank for each in self.threads], np.int32)
        shift, flags, kind = clock_shifts(processes)[rank], ops["flags"].copy(), ops["kind"].copy()
        unread, lead = np.broadcast_to(0, len(ops)), shift.repeat(counts) if shift.any() else 0
        calls = Calls(
            thread=np.arange(len(rank), dtype=np.int32).repeat(counts),
            kind=kind,
            name=flags & (1 << OP_FLAG_SHIFT) - 1,  # As its process numbers them.
            outcome=flags >> OP_FLAG_SHIFT,
            caller=ops["caller"],
            object=ops["object"] * (kind != OpKind.MPI.value),
            visits=unread,
            work=unread,
            start=ops["start"] + lead,
            end=ops["end"] + lead,
            path=unread,
        )
        none = np.zeros(0, np.int64)
        return Trace(
            processes=processes,
            thread_rank=rank,
            names=[],
            calls=calls,
            details=self.records.take(self.detail_row),
            detail_op=self.detail_row - np.arange(len(self.detail_row)),
            samples=np.zeros(0, MESSAGE),
            sample_op=none,
            sample_at=none,
            sampling_ns=0,
            thread_shift=shift,
        )

    def positions(self, rows: Array) -> list[Array]:
        """For each thread, where those of the sorted `rows` that are its own lie in its file."""
        own = np.split(rows, rows.searchsorted(self.bounds[1:-1]))
        found = zip(self.threads, own, self.bounds, strict=False)
        return [each.position(some - first) if len(some) else some for each, some, first in found]

    def place_of(self, detail: int) -> tuple[int, int]:
        """The thread and the position of one detail."""
        row = self.detail_row[detail]
        thread = int(self.bounds.searchsorted(row, "right")) - 1
        return thread, int(self.threads[thread].position(row - self.bounds[thread]))

    def check_cuttable(self) -> None:
        """The rules for these count or weigh over the whole run."""
        types = self.trace.detail_type
        for kind in set(np.flatnonzero(np.bincount(types)).tolist()) - (_CUTTABLE - _NAMES.keys()):
            raise UncuttableError(_NAMES.get(kind, "stretches that were left out"))
        if len(self.events.doing(Act.WAIT, Act.SIGNAL, Act.GIVE, Act.DRAW)):
            raise UncuttableError("condition variables, semaphores or futexes")
        flags = self.trace.details["flags"]
        if (flags[types == RecordType.RECEIVE.value] & Flag.EPOCH.value).any():
            raise UncuttableError("epochs of MPI_Win_start")


def clock_shifts(processes: Sequence[Process]) -> Array:
    """By process, what takes its clock to that of the first, as far as their calendars agree."""
    to_calendar = {process.clock: process.to_calendar_ns for process in processes}
    shifts = np.array([to_calendar[process.clock] for process in processes])
    return np.asarray(shifts - shifts[0])

"""The columns of an execution graph. docs/sspt.md describes them in prose.

Rows refer to each other by index, and NONE marks a missing reference. The numbers of the
enumerations are stored in files: add to them, never renumber.
"""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from enum import IntEnum
from typing import Any, Self

import numpy as np

from simspt.support.arrays import Array, flat
from simspt.support.errors import InputError

NONE = -1
ANY = -1
_LONG_COLUMN = 1 << 20


class RunKind(IntEnum):
    PROGRAM = 0  # Each thread's operations follow each other.
    SCHEDULE = 1  # Only edges order them, and they compete for CPUs and NICs, as in GOAL.
    TASKS = 2  # Only edges order them, and they compete for workers.


class OpKind(IntEnum):
    """What follows an operation's computation."""

    COMPUTE = 0  # Nothing: a task, a calc, or the last work before a region or thread ends.
    ENTER = 1  # The entry into the region `site`.
    MPI = 2  # An MPI call that posts, completes or polls messages and collectives.
    LOCAL = 3  # An MPI call that involves nobody else.
    UNMODELLED = 4  # A communication call that keeps its recorded time.
    INIT = 5
    FINALIZE = 6
    SYNC = 7  # A call between threads: fork, join, lock, signal, barrier or idling.
    BEGIN = 8  # A thread's first operation, which a WAKES edge may hold back.
    PAUSE = 9  # Time that is neither work nor waiting, such as a tracer flushing its buffer.


class SendMode(IntEnum):
    STANDARD = 0
    SYNCHRONOUS = 1  # Always waits for the receiver.
    BUFFERED = 2  # Never does.


class CollectiveKind(IntEnum):
    BARRIER = 0  # Also MPI_Init, MPI_Finalize and the calls that make communicators.
    BCAST = 1
    REDUCE = 2
    ALLREDUCE = 3
    GATHER = 4
    SCATTER = 5
    ALLGATHER = 6
    ALLTOALL = 7
    REDUCE_SCATTER = 8
    SCAN = 9
    THREAD_BARRIER = 10  # Uses no network.


class EdgeKind(IntEnum):
    AFTER_END = 0  # The target's computation begins after the source ends.
    AFTER_START = 1  # The target's computation begins after the source's does.
    WAKES = 2  # The target's call returns after the source's call is entered.


def column(dtype: type, default: Any = MISSING, refers_to: str | None = None) -> Any:
    """Declare a column. A scalar given for it, or its default, fills every row."""
    return field(default=default, metadata={"dtype": dtype, "refers_to": refers_to})


def _stored(values: Array, rows: int, dtype: type) -> Array:
    """A long column that holds one value throughout takes no memory."""
    if rows >= _LONG_COLUMN and (not any(values.strides) or values.min() == values.max()):
        return np.broadcast_to(values.flat[0].astype(dtype), rows)
    return flat(values if values.ndim else np.full(rows, values, dtype), dtype)


@dataclass(frozen=True, eq=False)
class Table:
    """Read-only columns of one length. It takes over the arrays that it is given."""

    def __post_init__(self) -> None:
        given = {name: np.asarray(values) for name, values in self.columns().items()}
        lengths = {len(values) for values in given.values() if values.ndim}
        if len(lengths) != 1:
            raise InputError(f"The columns of {type(self).__name__} differ in length.")
        (rows,) = lengths
        for spec in fields(self):
            stored = _stored(given[spec.name], rows, spec.metadata["dtype"])
            object.__setattr__(self, spec.name, stored)

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def columns(self) -> dict[str, Array]:
        return {spec.name: getattr(self, spec.name) for spec in fields(self)}

    def take(self, rows: Array) -> Self:
        """The rows chosen by an index or a mask."""
        return type(self)(**{name: values[rows] for name, values in self.columns().items()})

    @classmethod
    def references(cls) -> dict[str, str]:
        """For each column of indices, the part of the graph that it points into."""
        return {f.name: f.metadata["refers_to"] for f in fields(cls) if f.metadata["refers_to"]}

    @classmethod
    def empty(cls) -> Self:
        return cls.from_rows([])

    @classmethod
    def from_rows(cls, rows: Sequence[dict[str, Any]]) -> Self:
        return cls(**{f.name: [row.get(f.name, f.default) for row in rows] for f in fields(cls)})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        parts = parts or [cls.empty()]
        names = [spec.name for spec in fields(cls)]
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})


@dataclass(frozen=True, eq=False)
class Threads(Table):
    """Sorted by rank, the main thread first. Every rank has at least one."""

    rank: Array = column(np.int32)
    node: Array = column(np.int32, NONE)


@dataclass(frozen=True, eq=False)
class Ops(Table):
    """Some computation and then a call. Sorted by thread, each thread's in program order."""

    thread: Array = column(np.int32, refers_to="threads")
    kind: Array = column(np.uint8)
    site: Array = column(np.int32, NONE, "sites")  # What the operation visits.
    work: Array = column(np.float64, np.nan)  # Without the probe's cost. NaN: see `assemble`.
    start: Array = column(np.float64, np.nan)  # Of the call, as measured. NaN in an untimed graph.
    end: Array = column(np.float64, np.nan)
    context: Array = column(np.int32, NONE, "contexts")  # The regions open during the work.
    visits: Array = column(np.int32, 1)  # More than one where polls were merged.


@dataclass(frozen=True, eq=False)
class Contexts(Table):
    """The tree of regions. A parent comes before its children."""

    site: Array = column(np.int32, refers_to="sites")
    parent: Array = column(np.int32, NONE, "contexts")


@dataclass(frozen=True, eq=False)
class Sends(Table):
    """`post` and `done` are one operation in a blocking call; `done` is NONE if never awaited."""

    post: Array = column(np.int32, refers_to="ops")
    done: Array = column(np.int32, refers_to="ops")
    dest: Array = column(np.int32)  # Peers are always ranks of the whole run.
    size: Array = column(np.int64)
    tag: Array = column(np.int32, 0)
    comm: Array = column(np.int32, 0)  # Any number that all ranks agree on.
    mode: Array = column(np.uint8, SendMode.STANDARD)


@dataclass(frozen=True, eq=False)
class Receives(Table):
    """`source` and `tag` are those of the message that came, or ANY where that is unknown."""

    post: Array = column(np.int32, refers_to="ops")
    done: Array = column(np.int32, refers_to="ops")
    source: Array = column(np.int32)
    tag: Array = column(np.int32, 0)
    comm: Array = column(np.int32, 0)
    any_source: Array = column(np.bool_, False)
    any_tag: Array = column(np.bool_, False)
    probe: Array = column(np.int32, NONE, "ops")  # The first probe that saw the message.
    send: Array = column(np.int32, NONE, "sends")  # The recorded match.


@dataclass(frozen=True, eq=False)
class Members(Table):
    """One row for each participant of a collective, by collective and then communicator rank.

    `size` is the buffer of a broadcast, reduction or scan, and otherwise the (mean) block that
    goes to or comes from one other rank.
    """

    collective: Array = column(np.int32)  # Counts up from 0.
    kind: Array = column(np.uint8)
    post: Array = column(np.int32, refers_to="ops")
    done: Array = column(np.int32, refers_to="ops")
    size: Array = column(np.int64, 0)
    is_root: Array = column(np.bool_, False)


@dataclass(frozen=True, eq=False)
class Edges(Table):
    """Dependencies other than program order, messages and locks."""

    source: Array = column(np.int32, refers_to="ops")
    target: Array = column(np.int32, refers_to="ops")
    kind: Array = column(np.uint8, EdgeKind.AFTER_END)
    size: Array = column(np.int64, 0)  # Bytes that one task hands to the next.


@dataclass(frozen=True, eq=False)
class Holds(Table):
    """A lock held from the return of `acquire` to the entry into `release`, on one thread."""

    lock: Array = column(np.int32)  # Counts up from 0 over the whole run.
    acquire: Array = column(np.int32, refers_to="ops")
    release: Array = column(np.int32, refers_to="ops")
    site: Array = column(np.int32, NONE, "sites")
    shared: Array = column(np.bool_, False)


@dataclass(frozen=True, eq=False)
class Samples(Table):
    """How often the function `site` was found running in the computation of `op`."""

    op: Array = column(np.int32, refers_to="ops")
    site: Array = column(np.int32, refers_to="sites")
    count: Array = column(np.int32, 1)


@dataclass(frozen=True, eq=False)
class Origins(Table):
    """For a schedule read from text: one row an operation. Otherwise empty."""

    line: Array = column(np.int32, 0)
    cpu: Array = column(np.int16, 0)
    nic: Array = column(np.int16, 0)

"""The tables of an execution graph. docs/sspt.md says how to add to them.

Rows refer to each other by index, and NONE marks a missing reference. Files rely on the names,
types and defaults of the columns, and on the numbers of the enumerations: never change one.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from simspt.graph.columns import Table, Tier, column
from simspt.support.arrays import NONE, Array, ColumnCode

ANY = -1
# Columns of `Ops`.
LEEWAYS = ("least_work", "most_work", "least_size", "most_size", "least_turns", "most_turns")


class RunKind(IntEnum):
    PROGRAM = 0  # Each thread's operations follow each other.
    SCHEDULE = 1  # Only edges order them, and they compete for CPUs and NICs, as in GOAL.
    TASKS = 2  # Only edges order them, and they compete for workers.


class ThreadKind(IntEnum):
    CPU = 0
    GPU_STREAM = 1


class OpKind(ColumnCode):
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


class SendMode(ColumnCode):
    STANDARD = 0
    SYNCHRONOUS = 1  # Always waits for the receiver.
    BUFFERED = 2  # Never does.


class CollectiveKind(ColumnCode):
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


SLICES_A_TURN = 5  # Operations that work under the global lock is cut into, each switch interval.


class EdgeKind(ColumnCode):
    AFTER_END = 0  # The target's computation begins after the source ends.
    AFTER_START = 1  # The target's computation begins after the source's does.
    WAKES = 2  # The target's call returns after the source's call is entered.


class AccessKind(ColumnCode):
    PUT = 0
    GET = 1
    ACCUMULATE = 2
    READ = 3  # Of a file.
    WRITE = 4


class PoolKind(IntEnum):
    QUEUE = (
        0  # Its jobs start in the order of their rows. A worker may wait inside one for its input.
    )
    TASKS = 1  # A job is available once the edges and messages of its first operation allow.
    EVENTS = 2  # Likewise, but one thread serves them all, however many there are.


@dataclass(frozen=True, eq=False)
class Threads(Table):
    """Sorted by rank, the main thread first. Every rank has at least one."""

    rank: Array = column(np.int32)
    node: Array = column(np.int32, NONE)
    kind: Array = column(ThreadKind, ThreadKind.CPU, tier=Tier.ESSENTIAL)
    process: Array = column(np.int32, 0, tier=Tier.ADVISORY)  # Counts from 0 within the rank.
    device: Array = column(np.int32, NONE, tier=Tier.ADVISORY)  # A stream's GPU, within its node.


@dataclass(frozen=True, eq=False)
class Ops(Table):
    """Some computation and then a call. Sorted by thread, each thread's in program order."""

    thread: Array = column(np.int32, refers_to="threads")
    kind: Array = column(OpKind)
    site: Array = column(np.int32, NONE, "sites")  # What the operation visits.
    work: Array = column(np.float64, np.nan)  # Without the probe's cost. NaN: see `assemble`.
    start: Array = column(np.float64, np.nan)  # Of the call, as measured. NaN in an untimed graph.
    end: Array = column(np.float64, np.nan)
    context: Array = column(np.int32, NONE, "contexts")  # The regions open during the work.
    visits: Array = column(np.int32, 1)  # More than one where polls were merged.
    path: Array = column(np.int32, NONE, "paths", tier=Tier.ADVISORY)  # Where the call was made.
    job: Array = column(np.int32, NONE, "jobs", tier=Tier.ESSENTIAL)
    stretch: Array = column(np.int32, NONE, "stretches", tier=Tier.ESSENTIAL)
    # The work needs its process's global lock, as Python code does.
    under_gil: Array = column(np.bool_, False, tier=Tier.ESSENTIAL)
    core: Array = column(np.int32, NONE, tier=Tier.ADVISORY)  # Of its node, where the work ended.
    # Without timestamps: what the call took on the run's machine once its waiting was over.
    in_call: Array = column(np.float32, 0.0, tier=Tier.ESSENTIAL)
    # In a grown run: the bounds of the work, and of the sizes that the call posts, as multiples.
    least_work: Array = column(np.float32, 1.0, tier=Tier.ESSENTIAL)
    most_work: Array = column(np.float32, 1.0, tier=Tier.ESSENTIAL)
    least_size: Array = column(np.float32, 1.0, tier=Tier.ESSENTIAL)
    most_size: Array = column(np.float32, 1.0, tier=Tier.ESSENTIAL)
    # Likewise of how often the call is made. In another reading, replay sets `turns` to either.
    least_turns: Array = column(np.float32, 1.0, tier=Tier.ESSENTIAL)
    most_turns: Array = column(np.float32, 1.0, tier=Tier.ESSENTIAL)
    turns: Array = column(np.float32, 1.0, tier=Tier.ADVISORY)
    # In a part of a long run: it only repeats an earlier part's call, the n-th of its thread.
    echo: Array = column(np.int64, NONE, tier=Tier.ESSENTIAL)
    # Replay sets it, likewise, for each call that a later part echoes.
    echoed: Array = column(np.int64, NONE, tier=Tier.ADVISORY)
    stored: Array = column(np.int32, NONE, tier=Tier.ADVISORY)  # And this, to the row in its part.


@dataclass(frozen=True, eq=False)
class Contexts(Table):
    """The tree of regions. A parent comes before its children."""

    site: Array = column(np.int32, refers_to="sites")
    parent: Array = column(np.int32, NONE, "contexts")


@dataclass(frozen=True, eq=False)
class Sends(Table):
    """`post` and `done` are one operation in a blocking call; `done` is NONE if never awaited."""

    post: Array = column(np.int32, refers_to="ops")
    done: Array = column(np.int32, refers_to="ops", or_none=True)
    dest: Array = column(np.int32)  # Peers are always ranks of the whole run.
    size: Array = column(np.int64)
    tag: Array = column(np.int32, 0)
    comm: Array = column(np.int32, 0)  # Any number that all ranks agree on.
    mode: Array = column(SendMode, SendMode.STANDARD)
    # In a part of a long run: a later part awaits it, in the n-th operation of its thread.
    done_later: Array = column(np.int64, NONE, tier=Tier.ADVISORY)


@dataclass(frozen=True, eq=False)
class Receives(Table):
    """`source` and `tag` are those of the message that came, or ANY where that is unknown."""

    post: Array = column(np.int32, refers_to="ops")
    done: Array = column(np.int32, refers_to="ops", or_none=True)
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
    kind: Array = column(CollectiveKind)
    post: Array = column(np.int32, refers_to="ops")
    done: Array = column(np.int32, refers_to="ops", or_none=True)
    size: Array = column(np.int64, 0)
    is_root: Array = column(np.bool_, False)
    comm: Array = column(np.int32, NONE, tier=Tier.ADVISORY)
    # It costs nothing on any machine, as its transfer is the work of the next operation.
    only_waits: Array = column(np.bool_, False, tier=Tier.ESSENTIAL)


@dataclass(frozen=True, eq=False)
class Edges(Table):
    """Dependencies other than program order, messages and locks."""

    source: Array = column(np.int32, refers_to="ops")
    target: Array = column(np.int32, refers_to="ops")
    kind: Array = column(EdgeKind, EdgeKind.AFTER_END)
    size: Array = column(np.int64, 0)  # Bytes that one task hands to the next.
    # How long after that the call returns at the soonest. NaN: the timestamps have to tell.
    lag: Array = column(np.float64, np.nan, tier=Tier.ESSENTIAL)
    in_doubt: Array = column(np.bool_, False, tier=Tier.ESSENTIAL)  # A reader inferred it.
    is_likely: Array = column(np.bool_, True, tier=Tier.ESSENTIAL)  # Or else only for the bounds.
    # The call waits for a time of day, which was worked out as the source was entered.
    is_deadline: Array = column(np.bool_, False, tier=Tier.ESSENTIAL)
    # Replay sets it where the target takes whichever source with that number comes next.
    mailbox: Array = column(np.int32, NONE, tier=Tier.ADVISORY)


@dataclass(frozen=True, eq=False)
class Holds(Table):
    """A lock held from the return of `acquire` to the entry into `release`, on one thread."""

    lock: Array = column(np.int32)  # Counts up from 0 over the whole run.
    acquire: Array = column(np.int32, refers_to="ops")
    release: Array = column(np.int32, refers_to="ops")
    site: Array = column(np.int32, NONE, "sites")
    shared: Array = column(np.bool_, False)
    # How many can share it at once, as with a semaphore. 0 means any number.
    room: Array = column(np.int32, 0, tier=Tier.ESSENTIAL)


@dataclass(frozen=True, eq=False)
class Origins(Table):
    """For a schedule read from text: one row an operation. Otherwise empty."""

    line: Array = column(np.int32, 0)
    cpu: Array = column(np.int16, 0)
    nic: Array = column(np.int16, 0)


@dataclass(frozen=True, eq=False)
class Pools(Table):
    """Workers that take the next job whenever they are free."""

    tier = Tier.ESSENTIAL
    kind: Array = column(PoolKind)
    site: Array = column(np.int32, NONE, "sites")
    in_doubt: Array = column(np.bool_, False)  # The jobs may have been dealt out beforehand.
    is_likely: Array = column(np.bool_, True)  # Otherwise only the bounds read it as a pool.


@dataclass(frozen=True, eq=False)
class Workers(Table):
    """The threads of each pool, also those that got no job."""

    tier = Tier.ESSENTIAL
    pool: Array = column(np.int32, refers_to="pools")
    thread: Array = column(np.int32, refers_to="threads")
    resumes: Array = column(np.int32, NONE, "ops")  # Its first operation after the pool.
    # Above 0 for a master: between its own jobs, it answers a request after so many polls.
    polls: Array = column(np.uint8, 0, tier=Tier.ESSENTIAL)


@dataclass(frozen=True, eq=False)
class Jobs(Table):
    """In the order in which they were handed out. A job is a run of operations that name it."""

    tier = Tier.ESSENTIAL
    pool: Array = column(np.int32, refers_to="pools")


@dataclass(frozen=True, eq=False)
class CommunicatorRanks(Table):
    """One row for each rank of a communicator, by `comm` and then by the rank within it."""

    tier = Tier.ADVISORY
    comm: Array = column(np.int32)
    rank: Array = column(np.int32)
    second_group: Array = column(np.bool_, False)  # Of an intercommunicator.


@dataclass(frozen=True, eq=False)
class CartesianAxes(Table):
    """One row for each dimension of a communicator, by `comm`. The last varies fastest."""

    tier = Tier.ADVISORY
    comm: Array = column(np.int32)
    extent: Array = column(np.int32)
    periodic: Array = column(np.bool_, False)


@dataclass(frozen=True, eq=False)
class MemberSizes(Table):
    """Where the counts of a collective vary: what `member` sends to `dest`, or with ANY to each."""

    tier = Tier.ESSENTIAL
    member: Array = column(np.int32, refers_to="members")
    dest: Array = column(np.int32)
    size: Array = column(np.int64)


@dataclass(frozen=True, eq=False)
class Accesses(Table):
    """Bytes that move without a matching call: to or from another rank's memory, or a file."""

    tier = Tier.ESSENTIAL
    post: Array = column(np.int32, refers_to="ops")
    done: Array = column(np.int32, refers_to="ops", or_none=True)  # Such as a fence or a flush.
    kind: Array = column(AccessKind)
    size: Array = column(np.int64)
    target: Array = column(np.int32, NONE)  # The other rank. A file has none.
    handle: Array = column(np.int32, 0)  # Any number for the window or file that ranks agree on.


@dataclass(frozen=True, eq=False)
class Stretches(Table):
    """A part of the run that stands for `weight` like it. It is the operations that name it."""

    tier = Tier.ESSENTIAL
    weight: Array = column(np.float64)
    # The lengths of those that it stands for, as multiples of its own.
    shortest: Array = column(np.float64, 1.0)
    mean: Array = column(np.float64, 1.0)
    longest: Array = column(np.float64, 1.0)
    # Its times, unless it lies between two global collectives.
    since: Array = column(np.float64, np.nan)
    until: Array = column(np.float64, np.nan)

"""What a recording cannot tell. Each rule takes the likely reading, and names the others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from simspt.graph.graph import Graph
from simspt.support.arrays import Array

_NOTABLE = 0.005  # Of the busiest thread's computation.

Finding = TypeVar("Finding")


class Doubt(Enum):
    """The values complete the sentence "The recording does not show ..."."""

    POLLS = "whether the work between polls has to be done anyway"
    NAPS = "after which nap a loop that sleeps between polls would notice its message"
    POOLS = "whether work goes to whichever worker is free"
    TASK_ORDER = "which of several available tasks would start first"
    TEAMS = "which work of an OpenMP team more threads would share"
    CORES = "whether a wait that spins gives up its core to a thread that has work"
    BALANCING = "whether threads that share cores would move to one that falls idle"
    JOBS = "whether a long stretch of work is one job or many"
    SPINS = "who ended a spin on shared memory"
    SHORT_SPINS = "who waited for whom in spins that are shorter than the sampling period"
    SPIN_LOCKS = "whether threads that spin for a lock of their own making all take the same one"
    SPIN_HOLDS = "exactly how long a hand-made spin lock is held"
    SPIN_CYCLES = "how evenly threads come to a hand-made spin lock"
    WAIT_LOOPS = "whether a loop that sleeps, times out or tests a flag waits for another thread"
    LOOP_ENDS = "who ended a loop that sleeps, times out or tests a flag"
    DEADLINES = "whether a sleep lasts until a deadline or for a fixed time"
    CHILDREN = "whether a script waits for a background job that had already ended"
    FUTEXES = "who needed a latch, a semaphore or an atomic flag that was ready in time"
    LOOKS = "which change a thread needed that looked under a mutex and did not have to wait"
    WAKING = "how long threads would take to wake, once they wait more or less often"
    PROGRESS = "whether a message needs its partner's next MPI call"
    OVERLAP = "how far the library would move data during computation"
    INTERRUPTS = "how much the packets of its slow network lengthened computation"
    COLLECTIVES = "whom each member of a collective has to wait for"
    ONE_SIDED = "whether a one-sided call needs its target's next MPI call"
    STORAGE = "whether non-blocking I/O goes on during computation"
    SHARED_STORAGE = "whether reads and writes that overlap slow each other"
    STORAGE_LIMIT = "whether the file system or the rank limits its reads and writes"
    PAGE_CACHE = "whether reads and writes have to reach the disk or only the page cache"
    MEMORY = "how much of its computation is limited by memory bandwidth"
    UNMODELLED = "what the calls that are not modelled waited for"
    BLOCKING = "whether a thread that was blocked in the system waited for another"
    STREAM_WAITS = "all that its threads and GPU streams waited for"
    WORKERS = "how much a loader's workers would slow the thread that they feed"
    LOADER = "how fast the workers of its data loader can deliver"
    OTHER_GPU = "how well its kernels would run on another GPU"
    UNTRACED = "whether queued work that stood still was held up by kernels"
    TRANSFERS = "how much of its collectives' time their data needed on each kind of link"
    ABSENT_RANKS = "when the ranks that have no trace came to each collective"
    JITTER = "whether times that vary from visit to visit are uneven work or noise"
    TURNS = "whether sampled functions take turns or share each burst"
    GROWTH = "how work and sizes change on so many more ranks"
    # No rule asks about this. It stands for what GROWTH does to whole run times, not to effects.
    GROWN_TIME = "how long work and messages take on so many more ranks"
    NEW_NETWORK = "the network between the nodes that more ranks would need"
    NEW_NETWORK_TIME = "how long transfers between those nodes take"  # Likewise for NEW_NETWORK.
    OTHER_PARTS = "that a remedy gains as much in all parts of the run as in those it was tried on"
    DRIFT = "who meets whom at a lock or a core once threads drift far apart"
    DRIFTED_TIME = "how long threads take that drift far apart"  # Likewise for DRIFT.
    STRETCHES = "the stretches that its budget left out"
    SAMPLED_TIME = "how long the stretches take that its budget left out"  # Likewise for STRETCHES.
    SHARES = "the exact shares of sampled functions"


class Reading(NamedTuple):
    """All that is open about one doubt is decided one way."""

    doubt: Doubt
    verdict: bool
    case: int = 0  # Where a doubt can be settled in more than two ways.


class Judge:
    """Decides by the evidence, except about the doubt that its `reading` settles."""

    def __init__(self, reading: Reading | None = None, likely: Judge | None = None) -> None:
        self._reading = reading
        self.others: dict[Reading, None] = {}  # Those that would have decided something otherwise.
        self._steps: dict[Hashable, tuple[Any, dict[Reading, None]]] = {}
        self._likely_steps = likely._steps if likely else {}

    def once(self, step: Callable[..., Finding], *inputs: Hashable) -> Finding:
        """`step(*inputs, judge)`. The `likely` finding serves, unless the reading alters it.

        Findings are shared, so they must never be changed.
        """
        finding, others = self._likely_steps.get((step, *inputs), (None, None))
        if others is None or any(self._settles(other.doubt) for other in others):
            judge = Judge(self._reading)
            finding, others = self._steps[step, *inputs] = step(*inputs, judge), judge.others
        self.others |= others
        return cast(Finding, finding)

    def once_in(self, known: dict[Hashable, Any], step: Callable[[Judge], Finding]) -> Finding:
        """`step(judge)`, for many judges. `known` keeps the finding of each reading."""
        if self._reading not in known:
            known[self._reading] = step(judge := Judge(self._reading)), judge.others
        finding, others = known[self._reading]
        self.others |= others
        return cast(Finding, finding)

    def _settles(self, doubt: Doubt) -> bool:
        return self._reading is not None and self._reading.doubt is doubt

    def decide(self, doubt: Doubt, likely: Array, is_open: Array) -> Array:
        """`likely`, except that another reading overrules it wherever it `is_open`."""
        for verdict in (False, True):
            if (is_open & (likely != verdict)).any():
                self.others[Reading(doubt, verdict)] = None
        if self._reading and self._settles(doubt):
            return np.where(is_open, self._reading.verdict, likely)
        return likely

    def choose(self, doubt: Doubt, cases: Iterable[int]) -> int:
        """0, and in the other readings each of `cases`."""
        self.others |= dict.fromkeys(Reading(doubt, True, case) for case in cases)
        return self._reading.case if self._reading and self._settles(doubt) else 0

    def lean(self, doubt: Doubt) -> int:
        """For a figure that may be too low or too high: 0, and in the other readings -1 and 1."""
        return int(self.decide(doubt, np.array([True, False]), np.ones(2, bool)).sum()) - 1


def is_notable(graph: Graph, time: Array) -> Array:
    """Whether a doubt about so much time is worth another replay."""
    return np.asarray(time > _NOTABLE * np.bincount(graph.ops.thread, graph.ops.work).max())

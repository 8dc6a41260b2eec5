"""What each call means. A reader that brings new calls adds rows here."""

import re
from collections.abc import Callable, Iterable, Sequence
from enum import Flag, auto
from functools import cache, lru_cache

import numpy as np

from simspt.graph.sites import Site
from simspt.graph.tables import CollectiveKind as Kind
from simspt.support.arrays import Array


class Trait(Flag):
    POLLS = auto()  # It returns at once, whether or not its message has come.
    RETRIES = auto()  # Timing decides how often a program makes it.
    TAKES_FIRST = auto()  # Of several requests, it completes whichever is done first.
    TAKES_ANY = auto()  # Likewise of the results of jobs, in Python.
    RELAYS = auto()  # A library's thread makes it for a result that it has just received.
    MAY_NOT_WAIT = auto()  # A collective whose kind and size do not say whom each member needs.
    WAITS_IN_PART = auto()  # A barrier in which some members may wait though others do not.
    USES_STORAGE = auto()  # Whatever of its time is not waiting belongs to the file system.
    SYNCS_FILE = auto()  # It returns once earlier writes have reached the disk.
    SPINS = auto()  # No call, but a loop that watched memory.
    SPINS_FOR_LOCK = auto()  # Likewise, to take a lock that the program made itself.
    STORES = auto()  # No call, but the moment at which a thread ended such a loop.
    SLEEPS = auto()  # It gives up its core at once when it has to wait.
    LOOKS_AT_MEMORY = auto()  # A poll whose success only the program sees.
    DRAWS = auto()  # It waits for one unit of a semaphore.
    ENDS_PHASE = auto()  # It starts or joins threads, so no pool of the caller's goes on past it.
    MEETS_TEAM = auto()  # An OpenMP barrier.
    ONLY_MEETS = auto()  # A barrier that the program could leave out, unlike the end of a region.
    SHARES_WORK = auto()  # The work after it is the thread's share of a loop.
    FITS_TEAM = auto()  # The size of the chunk that it gets depends on the number of threads.
    WORKS_ALONE = auto()  # One thread of a team does the work after it.
    RUNS_SECTIONS = auto()  # The work after it could go to another thread, but not be divided.
    TAKES_TURN = auto()  # The work after it holds the token of an ordered loop.
    ENDS_WORK = auto()  # It ends a block that one thread runs.
    OF_SYSTEM = auto()  # It starts or awaits a process, or uses a pipe, a socket or a file's lock.
    FETCHES = auto()  # An accumulate that brings data back.
    COUNTS = auto()  # It can draw the next number from a counter in a window.
    LOCKS_WINDOW = auto()  # It asks one target for its lock.
    FLUSHES = auto()  # It returns once one-sided calls have taken effect at their targets.
    ASKS_EVERY_TARGET = auto()
    COMPLETES_LOCALLY = auto()  # It returns once their buffers can be used again.
    FLUSHES_LOCALLY = auto()  # Likewise, for all that came before it.


# By a pattern for the call's name. Fortran's names come in either case, and with an underscore.
_CALLS = {
    "mpi_(test(all|any|some)?|im?probe|request_get_status|win_(test|sync)|parrived)": Trait.POLLS
    | Trait.RETRIES,
    "mpi_(wait|test)(any|some)": Trait.TAKES_FIRST,
    "mpi_(?!i?barrier)(.*[vw]|i?reduce_scatter|.*(comm|cart|graph)_.*)": Trait.MAY_NOT_WAIT,
    "mpi_file_.*": Trait.USES_STORAGE | Trait.MAY_NOT_WAIT | Trait.WAITS_IN_PART,
    "mpi_file_sync|f(data)?sync": Trait.SYNCS_FILE,
    "mpi_win_.*": Trait.MAY_NOT_WAIT | Trait.WAITS_IN_PART,
    "mpi_(r?get_accumulate|fetch_and_op|compare_and_swap)": Trait.FETCHES,
    "mpi_(r?get_accumulate|fetch_and_op)": Trait.COUNTS,
    "mpi_win_lock": Trait.LOCKS_WINDOW,
    "mpi_win_(flush|unlock)(_all)?": Trait.FLUSHES,
    "mpi_win_(flush|unlock)_all": Trait.ASKS_EVERY_TARGET,
    "mpi_win_flush_local(_all)?": Trait.COMPLETES_LOCALLY | Trait.FLUSHES_LOCALLY,
    "mpi_(win_complete|(wait|test)(all|any|some)?)": Trait.COMPLETES_LOCALLY,
    "mpi_win_sync": Trait.LOOKS_AT_MEMORY,
    "pthread_(?!spin).*|(sem|futex|mtx|cnd|thrd)_.*|.*(wait loop|deadline)": Trait.SLEEPS,
    "sem_(timed|clock)?wait": Trait.DRAWS,
    "gomp_parallel.*|(pthread|thrd)_(create|.*join.*)|(omp_)?(fork|join)": Trait.ENDS_PHASE,
    "g?omp_barrier.*|gomp_(loop|sections)_end.*|gomp_single_copy_.*": Trait.MEETS_TEAM,
    "(mpi_|pthread_|g?omp_|__kmpc_)?barrier(_wait|_cancel)?|gomp_(loop|sections)_end(_cancel)?": (
        Trait.ONLY_MEETS
    ),
    r"!\$omp barrier.*|openmp barrier": Trait.ONLY_MEETS,
    "omp_(static|dynamic|guided)|__kmpc_end_ordered": Trait.SHARES_WORK,
    "omp_guided": Trait.FITS_TEAM,
    "omp_(single|masked)": Trait.WORKS_ALONE,
    "omp_sections": Trait.RUNS_SECTIONS,
    "gomp_ordered_start|__kmpc_ordered": Trait.TAKES_TURN,
    "omp_end_work": Trait.ENDS_WORK,
    r"as_completed|wait for first|imap_unordered|(simple)?queue\.get|semaphore\.acquire"
    "|epoll_p?wait|poll|read": Trait.TAKES_ANY,
    r"future\.set_(result|exception)|imap(unordered)?iterator\._set": Trait.RELAYS,
    "spin": Trait.SPINS,
    ".*spin lock": Trait.SPINS_FOR_LOCK,
    "store": Trait.STORES,
    "(pthread_cond|cnd)_(timed|clock)?wait|futex_.*": Trait.RETRIES,
    "(sem|mtx|pthread_(mutex|rwlock|spin))_try.*|omp_test_.*": Trait.RETRIES,
    "v?fork|exec|posix_spawn|system|popen|pclose|kill|background job": Trait.OF_SYSTEM,
    "wait(pid|id|3|4)|f?(read|write|close)v?|(send|recv)(to|from|msg|file)?|splice|dup[23]|open"
    "|eventfd_.*|shutdown|socketpair|connect|accept4?|p?(poll|select)|epoll_p?wait|sigsuspend"
    "|pause|flock|lockf|fcntl": Trait.OF_SYSTEM | Trait.RETRIES,
}
INCIDENTAL_WAIT = "background job"  # What a shell's wait is called if it may have been for another.
# No calls, but loops that went on until another thread had done something.
WAIT_LOOP = "wait loop"
LIKELY_WAIT_LOOP, POSSIBLE_WAIT_LOOP = f"likely {WAIT_LOOP}", f"possible {WAIT_LOOP}"
# No calls either, but sleeps until a set time.
DEADLINE, POSSIBLE_DEADLINE = "deadline", "possible deadline"
# Nor are these calls, but the two ends of a hold of a hand-made lock.
SPIN_LOCK, SPIN_UNLOCK = "spin lock", "spin unlock"
LIKELY_SPIN_LOCK, POSSIBLE_SPIN_LOCK = f"likely {SPIN_LOCK}", f"possible {SPIN_LOCK}"
READY_FLAG = "ready flag"  # A look at a latch or a flag that was already set.

BARRIERS = (Kind.BARRIER, Kind.THREAD_BARRIER)
FROM_ROOT = (Kind.BCAST, Kind.SCATTER)
TO_ROOT = (Kind.REDUCE, Kind.GATHER)
ROOTED = (*FROM_ROOT, *TO_ROOT)
# Every member needs every other, so the last to enter has all steps ahead of it.
SYMMETRIC = (Kind.BARRIER, Kind.ALLREDUCE, Kind.ALLGATHER, Kind.ALLTOALL)
# Nobody leaves one of these before everybody has entered it.
ALL_TO_ALL = (*SYMMETRIC, Kind.REDUCE_SCATTER, Kind.THREAD_BARRIER)
# Nor do empty blocks let anybody leave these early.
BARRIER_LIKE = (Kind.BARRIER, Kind.ALLREDUCE, Kind.ALLGATHER, Kind.REDUCE_SCATTER)
# Members leave these at about the same moment, in no particular order.
DEAD_HEATS = (*BARRIERS, Kind.ALLREDUCE)


def calls_that(trait: Trait) -> str:
    """A pattern that matches their whole names, in any case."""
    return f"(?i:{'|'.join(name for name, traits in _CALLS.items() if trait in traits)})_?"


def names_that(trait: Trait, names: Iterable[str]) -> Array:
    """True for each name of a call that has `trait`."""
    return np.fromiter(map(_has_trait(trait), names), bool)


@cache
def _has_trait(trait: Trait) -> Callable[[str], bool]:
    """Thousands of sites share a few names, and are asked about again and again."""
    pattern = re.compile(calls_that(trait))
    return lru_cache(1024)(lambda name: bool(pattern.fullmatch(name)))


def sites_that(trait: Trait, sites: Sequence[Site]) -> Array:
    """True for each site whose call has `trait`."""
    return names_that(trait, (site.call or "" for site in sites))

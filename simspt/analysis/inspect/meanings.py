"""What a call into a runtime means, going by the name of its symbol."""

import re
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from simspt.capture.building import PROBE_FOLDER
from simspt.capture.threads.locks import LOCK_SORTS
from simspt.graph.calls import Trait, calls_that


class Purpose(Enum):
    MEETS = auto()  # It communicates, or may wait for another rank or thread.
    SETS_UP = auto()  # So does this, but it starts or ends something and marks no step of the work.
    LOCKS = auto()
    UNLOCKS = auto()
    FORKS = auto()  # A team runs the function that it is given.
    SPAWNS = auto()  # A new thread does.
    DEFERS = auto()  # It makes a task of it.
    STORES_RANK = auto()
    GIVES_THREAD = auto()  # It returns the thread's number.
    CHOOSES_ONE = auto()  # It returns true in one thread.
    CHORE = auto()  # It reads, writes or parses text, which a program seldom does in its kernels.


class Meaning(NamedTuple):
    purpose: Purpose
    call: str = ""  # Its name in a recording, if it synchronises.
    argument: str = ""  # The register that holds the function to run.


_PTHREAD_LOCK = r"pthread_(mutex|rwlock|spin)_"
_ROWS = {
    rf"{_PTHREAD_LOCK}(try|timed|clock)?(rd|wr)?lock|omp_(set|test)_(nest_)?lock_?"
    r"|GOMP_(critical(_name)?|atomic|ordered)_start|__kmpc_(critical(_with_hint)?|ordered)": (
        Purpose.LOCKS,
        "",
    ),
    rf"{_PTHREAD_LOCK}unlock|omp_unset_(nest_)?lock_?|GOMP_(critical(_name)?|atomic|ordered)_end"
    r"|__kmpc_end_(critical|ordered)": (Purpose.UNLOCKS, ""),
    r"GOMP_parallel(?!_end)\w*": (Purpose.FORKS, "di"),
    r"__kmpc_fork_(call|teams)": (Purpose.FORKS, "d"),
    r"pthread_create": (Purpose.SPAWNS, "d"),
    r"GOMP_task(loop(_ull)?)?": (Purpose.DEFERS, "di"),
    r"pthread_(try|timed|clock)?join(_np)?": (Purpose.SETS_UP, ""),
    r"pthread_(barrier_wait|cond_((timed|clock)?wait|signal|broadcast))"
    r"|sem_((try|timed|clock)?wait|post)|GOMP_task(wait(_depend)?|group_end)"
    r"|GOMP_(barrier|(loop|sections)_end)(_cancel)?|GOMP_single_copy_(start|end)"
    r"|omp_(barrier|taskwait|taskgroup)": (Purpose.MEETS, ""),
}
# Those that a recording knows by what they call in turn.
_RECORDED_AS = {
    r"_ZNSt(3__1)?18condition_variable4wait.*": "pthread_cond_wait",
    r"_ZNSt(3__1)?18condition_variable10notify_one.*": "pthread_cond_signal",
    r"_ZNSt(3__1)?18condition_variable10notify_all.*": "pthread_cond_broadcast",
    r"_ZNSt(3__1)?6thread4join.*": "pthread_join",
    r"_ZNSt3__15mutex4lock.*": "pthread_mutex_lock",
    r"_ZNSt3__15mutex6unlock.*": "pthread_mutex_unlock",
    r"_ZNSt6thread15_M_start_thread.*": "pthread_create",
    r"__kmpc_barrier": "omp_barrier",
    r"__kmpc_omp_taskwait": "omp_taskwait",
    r"__kmpc_end_taskgroup": "omp_taskgroup",
}
_UNRECORDED = {
    r"omp_get_thread_num_?": Meaning(Purpose.GIVES_THREAD),
    r"GOMP_single_start|__kmpc_(single|master|masked)": Meaning(Purpose.CHOOSES_ONE),
    r"__kmpc_omp_task_alloc": Meaning(Purpose.DEFERS, argument="r9"),
    r"(__(isoc\d\d_)?)?(v?(f|s|sn|as)?(printf|scanf)|f?(puts|gets|putc|getc)|putchar|f?open|fflush"
    r"|str(n?(case)?cmp|n?cpy|n?cat|len|r?chr|str|tok|to\w+|dup)|ato[ifl]|getenv|getopt\w*|perror)"
    r"(_chk|64)?|_gfortran_(st_|transfer_|string_|compare_string|concat_)\w+"
    r"|_ZNK?S[oi].*|_ZSt(16__ostream_insert|7getline|ls|rs).*|_ZNK?St7__cxx1112basic_string.*": (
        Meaning(Purpose.CHORE)
    ),
}
# As C and each Fortran binding spell it.
_MPI = re.compile(r"P?MPI_(\w+?)|(?i:mpi_(\w+?)(?:_f08(?:ts)?)?_{1,2})")
_MPI_SETUP = re.compile(r"MPI_(Init\w*|Finalize|Session_\w+|(\w*[cC]omm|Cart|\w*[gG]raph)_\w+)")
_WRAPPED = re.compile(r"\b(?:CALL|SIZED)\(([A-Z]\w+), \d+, (?!LOCAL)")


@cache
def meaning_of(symbol: str) -> Meaning | None:
    symbol = symbol.partition("@")[0]
    if found := _MPI.fullmatch(symbol.rstrip("_") if symbol[:1].isupper() else symbol):
        return _mpi_meaning((found[1] or found[2]).capitalize())
    call = next((as_ for name, as_ in _RECORDED_AS.items() if re.fullmatch(name, symbol)), symbol)
    for names, (purpose, argument) in _ROWS.items():
        if re.fullmatch(names, call):
            shown = "omp_fork" if call.startswith("__kmpc_fork") else call
            return Meaning(purpose, shown, argument * (call == symbol))
    return next((each for name, each in _UNRECORDED.items() if re.fullmatch(name, symbol)), None)


def _mpi_meaning(name: str) -> Meaning | None:
    if name == "Comm_rank":
        return Meaning(Purpose.STORES_RANK)
    if name.removesuffix("_c") not in _wrapped_mpi_calls():
        return None
    call = f"MPI_{name}"
    is_setup = _MPI_SETUP.fullmatch(call) or re.fullmatch(calls_that(Trait.USES_STORAGE), call)
    return Meaning(Purpose.SETS_UP if is_setup else Purpose.MEETS, call)


@cache
def _wrapped_mpi_calls() -> frozenset[str]:
    """The probe's own list, without the calls that concern no other rank."""
    return frozenset(_WRAPPED.findall((PROBE_FOLDER / "mpi_calls.h").read_text()))


def lock_sort(call: str) -> str:
    """What a recording calls the lock that this call takes."""
    return next((sort for sort in LOCK_SORTS if sort in call), "")

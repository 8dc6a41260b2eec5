"""OTF2 archives of any size, and the speed of the library's own Python reader on them."""

import ctypes
import itertools
import time
from ctypes import c_uint64
from pathlib import Path

import _otf2
import otf2
from otf2.enums import GroupType, Paradigm

RANKS, EVENTS_A_STEP = 8, 17
RAW = (
    "Enter",
    "Leave",
    "MpiIrecvRequest",
    "MpiIrecv",
    "MpiSend",
    "MpiCollectiveBegin",
    "MpiCollectiveEnd",
)


def write_ring(folder: Path, events: int) -> None:
    steps = events // (RANKS * EVENTS_A_STEP)
    with otf2.writer.open(str(folder), timer_resolution=10**9) as trace:
        define = trace.definitions
        node = define.system_tree_node("node")
        groups = [define.location_group(str(r), system_tree_parent=node) for r in range(RANKS)]
        threads = [define.location("main", group=group) for group in groups]
        mpi = {"paradigm": Paradigm.MPI}
        define.group("threads", group_type=GroupType.COMM_LOCATIONS, members=threads, **mpi)
        ranks = define.group("ranks", group_type=GroupType.COMM_GROUP, members=threads, **mpi)
        define.comm("world", group=ranks)
        for name in ("step", "solve", "MPI_Irecv", "MPI_Send", "MPI_Wait", "MPI_Allreduce"):
            define.region(name)
        for rank, thread in enumerate(threads):
            write_rank(trace.event_writer_from_location(thread).handle, rank, steps)
            thread._number_of_events_written = steps * EVENTS_A_STEP
        for ticks in (0, steps * EVENTS_A_STEP * 1000):
            trace._update_timestamps(ticks)


def write_rank(writer: ctypes.c_void_p, rank: int, steps: int) -> None:
    """Calls the library directly, as its Python wrappers would take minutes."""
    functions = [_otf2.Config.conf.lib[f"OTF2_EvtWriter_{name}"] for name in RAW]
    enter, leave, post, receive, send, begin, end = functions
    request, size, total = c_uint64(1), c_uint64(4096), c_uint64(8 * RANKS)
    step = [
        (enter, 0),
        *[(enter, 2), (post, request), (leave, 2)],
        *[(enter, 1), (leave, 1)],
        *[(enter, 3), (send, (rank + 1) % RANKS, 0, 0, size), (leave, 3)],
        *[(enter, 4), (receive, (rank - 1) % RANKS, 0, 0, size, request), (leave, 4)],
        *[
            (enter, 5),
            (begin,),
            (end, _otf2.CollectiveOp.ALLREDUCE, 0, -1, total, total),
            (leave, 5),
        ],
        (leave, 0),
    ]
    for number, (function, *fields) in enumerate(step * steps):
        function(writer, None, c_uint64(1000 * number), *fields)


def python_reader_rate(folder: Path, events: int = 50_000) -> float:
    with otf2.reader.open(str(folder / "traces.otf2")) as trace:
        start = time.perf_counter()
        read = sum(1 for _ in itertools.islice(trace.events, events))
        return read / (time.perf_counter() - start)

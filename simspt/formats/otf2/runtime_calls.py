"""The hosts' calls of CUDA, HIP and OpenCL."""

import re
from dataclasses import dataclass

import numpy as np

from simspt.formats.gpu import runtime
from simspt.formats.otf2.calls import Otf2Calls
from simspt.formats.otf2.gpu_definitions import TRACER_SYNCS, LabelKind
from simspt.formats.otf2.stream_work import label_of
from simspt.graph.columns import Table, column
from simspt.graph.draft import closed_pairs
from simspt.kernels.traces import Nesting
from simspt.support.arrays import NONE, Array, lookup, offsets

# Libraries such as cuBLAS and the user's own functions may be named alike, so each is listed.
LAUNCHES = (
    r"(cuda|cu|hip)(Ext|Hcc)?(Module)?Launch((Cooperative|Multi)?Kernel\w*|Grid\w*|ByPtr|_\w+)?"
    "|clEnqueue(NDRangeKernel|Task)"
)
COPIES = r"(cuda|cu|hip)Memcpy\w*|clEnqueue(Read|Write|Copy)(Buffer|Image)\w*"
CAPTURES = r"(cuda|cu|hip)Stream(Begin|End)Capture\w*"
_TELLING = re.compile(
    "|".join(
        (
            *(LAUNCHES, COPIES, CAPTURES, *TRACER_SYNCS),
            *(runtime.DEVICE_SYNCS, runtime.STREAM_SYNCS, runtime.EVENT_SYNCS, runtime.FREES),
            *(runtime.RECORDS, runtime.STREAM_WAITS, runtime.POLLS, runtime.GRAPH_LAUNCHES),
        )
    )
)


@dataclass(frozen=True, eq=False)
class RuntimeCalls(Table):
    """By start. A runtime's call includes the driver's calls inside it, and has their labels."""

    thread: Array = column(np.int32)
    start: Array = column(np.float64)
    end: Array = column(np.float64)
    # The operations that enter and leave it. One that MPI makes inside its own call has none.
    enter: Array = column(np.int64)
    leave: Array = column(np.int64)
    region: Array = column(np.int32, NONE)
    stream: Array = column(np.int64, NONE)
    event: Array = column(np.int64, NONE)
    key: Array = column(np.int64, NONE)


def find_runtime_calls(calls: Otf2Calls) -> RuntimeCalls:
    archive = calls.archive
    is_telling = np.array([bool(_TELLING.fullmatch(region.name)) for region in calls.regions])
    crosses = (calls.step == Nesting.ENTER) | (calls.step == Nesting.LEAVE)
    event = np.flatnonzero(crosses & lookup(is_telling, calls.entered, False))
    enters, thread = calls.step[event] == Nesting.ENTER, archive.thread[event]
    depth = np.zeros(len(event), np.int64)
    bounds = offsets(thread, len(archive.definitions.threads))
    for rows in map(slice, bounds[:-1], bounds[1:]):
        level = np.cumsum(np.where(enters[rows], 1, -1))
        depth[rows] = level - np.minimum.accumulate(np.minimum(level, 0))
    opens, closes = (
        event[rows] for rows in closed_pairs(np.flatnonzero(depth == enters), enters, thread)
    )
    labels = np.full((len(LabelKind), len(opens)), NONE)
    first_event = offsets(archive.thread, len(archive.definitions.threads))
    for own in np.unique(thread).tolist():
        for kind in LabelKind:
            record, value = label_of(archive, own, kind)
            call = np.searchsorted(opens, record + first_event[own], "right") - 1
            is_inside = record + first_event[own] <= lookup(closes, call)
            labels[kind, call[is_inside]] = value[is_inside]
    is_hidden = (calls.op[opens] == NONE) | (calls.op[closes] == NONE)
    found = RuntimeCalls(
        thread=archive.thread[opens],
        start=archive.time[opens],
        end=archive.time[closes],
        enter=np.where(is_hidden, NONE, calls.op[opens]),
        leave=np.where(is_hidden, NONE, calls.op[closes]),
        region=calls.entered[opens],
        stream=labels[LabelKind.STREAM],
        event=labels[LabelKind.EVENT],
        key=labels[LabelKind.KEY],
    )
    return found.take(np.argsort(found.start, kind="stable"))

"""The kernels and copies in the records of GPU streams."""

import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from simspt.formats.otf2.archive import Archive, StreamRecords
from simspt.formats.otf2.calls import definition_rows
from simspt.formats.otf2.gpu_definitions import LabelKind
from simspt.formats.otf2.library import KIND
from simspt.graph.columns import Table, column
from simspt.graph.draft import Draft, closed_pairs
from simspt.support.arrays import NONE, Array, group_ids, is_one_of, lookup

_IGNORED = "GPU stream events"
_OPENMP = 3
_IDLING = re.compile(r"(?i)(gpu|compute)[ _]idle")
_ENTERS = [KIND["Enter"], KIND["CallingContextEnter"]]
_LEAVES = [KIND["Leave"], KIND["CallingContextLeave"]]


class WorkKind(IntEnum):
    KERNEL = 0
    UPLOAD = 1
    DOWNLOAD = 2
    LOCAL_COPY = 3
    PEER_COPY = 4


@dataclass(frozen=True, eq=False)
class StreamWork(Table):
    location: Array = column(np.int64)  # Its id.
    kind: Array = column(WorkKind)
    start: Array = column(np.float64)
    end: Array = column(np.float64)
    region: Array = column(np.int32, NONE)  # A kernel's, as a place among the definitions.
    size: Array = column(np.int64, NONE)
    key: Array = column(np.int64, NONE)  # Its launch has the same label.


def find_stream_work(archive: Archive, draft: Draft) -> StreamWork:
    """In the order of its starts. What OpenMP offloads has no launches, and is left out."""
    regions, found, is_offloaded = list(archive.definitions.regions.values()), [], False
    of_openmp = np.array([it.paradigm == _OPENMP or it.name.startswith("!$omp") for it in regions])
    is_idling = np.array([bool(_IDLING.fullmatch(it.name)) for it in regions])
    for stream in archive.streams:
        crossing = np.flatnonzero(is_one_of(stream.kind, _ENTERS + _LEAVES))
        region = definition_rows(
            archive.definitions, stream.kind[crossing], stream.first_field[crossing]
        )
        if lookup(of_openmp, region, False).any():
            is_offloaded = True
            continue
        works = ~lookup(is_idling, region, True)
        found += [
            _kernels(archive, stream, crossing[works], region[works]),
            _copies(archive, stream),
        ]
        draft.ignored[_IGNORED] -= len(stream.kind)
    if is_offloaded:
        draft.warnings.append(
            "OpenMP's target regions are not modelled: waiting for them is the host's own time."
        )
    work = StreamWork.concatenate(found)
    return work.take(np.argsort(work.start, kind="stable"))


def label_of(archive: Archive, location: int, kind: LabelKind) -> tuple[Array, Array]:
    """The location's records that have such a label, and its values."""
    record, kinds, value = archive.labels.get(location, np.zeros((0, 3), np.int64)).T
    return record[kinds == kind], value[kinds == kind]


def _kernels(archive: Archive, stream: StreamRecords, event: Array, region: Array) -> StreamWork:
    """The outermost regions. One that the trace leaves open is dropped."""
    enters = is_one_of(stream.kind[event], _ENTERS)
    depth = np.cumsum(np.where(enters, 1, -1))
    depth -= np.minimum.accumulate(np.minimum(depth, 0))  # A stray leave closes nothing.
    opens, closes = closed_pairs(np.flatnonzero(depth == enters), enters, np.zeros(len(event)))
    record, value = label_of(archive, stream.location, LabelKind.KEY)
    key = np.full(len(opens), NONE)
    inside = np.searchsorted(event[opens], record, "right") - 1
    is_inside = record <= lookup(event[closes], inside)
    key[inside[is_inside]] = value[is_inside]
    start = stream.time[event[opens]]
    return StreamWork(
        location=np.array(archive.definitions.locations[stream.location].id),
        kind=np.array(WorkKind.KERNEL),
        start=start,
        end=np.maximum(stream.time[event[closes]], start),
        region=region[opens],
        key=key,
    )


def _copies(archive: Archive, stream: StreamRecords) -> StreamWork:
    """A stream gets from the host and puts to it, in one-sided records."""
    ends = ("RmaOpCompleteBlocking", "RmaOpCompleteNonBlocking")
    records = stream.details.take(stream.details.are("RmaPut", "RmaGet", *ends))
    begins, fields = ~records.are(*ends), records.fields
    group, _ = group_ids(fields[0], np.where(begins, fields[3], fields[1]))
    opens, closes = closed_pairs(np.argsort(group, kind="stable"), begins, group)
    own, known = archive.definitions.locations[stream.location].id, archive.definitions.gpus
    pairs = map(tuple, fields[:2, opens].T.tolist())
    other = np.array([known.streams_in_windows.get(pair, NONE) for pair in pairs], np.int64)
    start = stream.time[records.event[opens]]
    return StreamWork(
        location=np.array(own),
        kind=np.select(
            [other == own, other != NONE, records.are("RmaPut")[opens]],
            [WorkKind.LOCAL_COPY, WorkKind.PEER_COPY, WorkKind.DOWNLOAD],
            WorkKind.UPLOAD,
        ),
        start=start,
        end=np.maximum(stream.time[records.event[closes]], start),
        size=fields[2, opens].clip(0),
    )

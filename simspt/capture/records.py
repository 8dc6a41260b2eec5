"""The records that each thread writes. probe/records.h defines them: change the two together."""

from enum import IntEnum, IntFlag
from pathlib import Path

import numpy as np

from simspt.support.arrays import Array

VERSION = 1
OP_FLAG_SHIFT = 14
ADDRESS_SYSTEM = 1
SAMPLE_SLEEP = 1
PYTHON_ADDRESS = 1 << 63

_BUFFER_RECORDS = 4095


class RecordType(IntEnum):
    OP = 1
    SAMPLE = 2
    SEND = 3
    RECEIVE = 4
    COLLECTIVE = 5
    START = 6
    CANCEL = 7
    COMPLETE = 8
    PROBE = 9
    COLLECT = 10
    COMM = 11
    GROUP = 12
    THREADS = 32


class OpFlag(IntEnum):
    PLAIN = 0
    POLL_FAILED = 1
    POLL_SUCCEEDED = 2
    ENDS_SPIN = 3


class Flag(IntFlag):
    NONBLOCKING = 1
    PERSISTENT = 2
    ANY_SOURCE = 4
    ANY_TAG = 8
    CANCELLED = 16
    FREED = 32
    NEIGHBOURLY = 64
    REMOTE = 128
    MATCHED = 256


def _layout(*words: str) -> np.dtype[np.void]:
    head = [("type", "u1"), ("kind", "u1"), ("flags", "u2"), ("count", "u4")]
    return np.dtype(head + [(word, "i8") for word in words])


# Three views of the same bytes.
MESSAGE = _layout("request", "comm", "peer", "tag", "size")
OPERATION = _layout("caller", "start", "end", "cpu_work", "object")
SAMPLE = _layout("address", "time", "weight", "unused", "spare")


def has(records: Array, flag: Flag) -> Array:
    return np.asarray(records["flags"] & int(flag) != 0)


def read_records(path: Path) -> tuple[int, Array]:
    """When a thread began, and its records as far as they are whole."""
    size = MESSAGE.itemsize
    content = np.fromfile(path, np.uint8)
    if len(content) < size:
        return 0, np.zeros(0, MESSAGE)
    _, flushed, total, began = content[:32].view(np.int64).tolist()
    records = content[size : len(content) // size * size].view(MESSAGE)
    buffered, body = records[:_BUFFER_RECORDS], records[_BUFFER_RECORDS:]
    if len(body) < flushed:  # The host died before its last writes reached the disk.
        return began, _until_hole(body)
    return began, _until_hole(np.concatenate([body[:flushed], buffered[: total - flushed]]))


def _until_hole(records: Array) -> Array:
    holes = np.flatnonzero(records["type"] == 0)
    return records[: holes[0]] if len(holes) else records

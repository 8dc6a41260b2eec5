"""What a profiler saw of a job's host threads and GPU streams, in the words of no file format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simspt.graph.columns import Table, column
from simspt.support.arrays import NONE, Array, is_one_of


class Category(IntEnum):
    PYTHON = 0
    ANNOTATION = 1
    OPERATOR = 2
    RUNTIME = 3  # A call of CUDA, HIP or OpenCL, or of their drivers.
    KERNEL = 4
    COPY = 5
    MEMSET = 6
    UNTRACED = 7  # No profiler gives these. See formats/gpu/stalls.py.


# Which of the two a range of PyTorch's is depends on its version.
HOST_CODE = Category.OPERATOR, Category.ANNOTATION


@dataclass(frozen=True, eq=False)
class Lanes(Table):
    """Host threads and streams, in any order. Each has an activity."""

    rank: Array = column(np.int32)  # A row of `GpuTrace.ranks`.
    number: Array = column(np.int64)  # The profiler's, for the thread or the stream.
    device: Array = column(np.int32, NONE)  # A host thread has none.
    process: Array = column(np.int64, NONE)  # A host thread's.


@dataclass(frozen=True, eq=False)
class Activities(Table):
    """In any order. Times are nanoseconds since the job's first activity, by each host's clock."""

    lane: Array = column(np.int32)
    category: Array = column(Category)
    name: Array = column(np.int32)  # A row of `GpuTrace.names`.
    start: Array = column(np.float64)
    end: Array = column(np.float64)
    # Within a rank, a runtime call shares it with the work that it launched.
    correlation: Array = column(np.int64, NONE)
    size: Array = column(np.int64, NONE)  # Bytes, of a copy or a memset.
    arguments: Array = column(np.int32, NONE)  # A row of `GpuTrace.arguments`.


class Tensor(NamedTuple):
    dims: tuple[int, ...]
    dtype: str  # As PyTorch writes it, such as float or c10::BFloat16.


class Communication(NamedTuple):
    """What PyTorch says of a collective, a send or a receive. Ranks are the job's."""

    name: str | None = None
    group: str | None = None
    group_size: int | None = None
    members: tuple[int, ...] = ()
    sequence: int | None = None
    dtype: str | None = None
    elements_in: int | None = None
    elements_out: int | None = None
    source: int | None = None  # Of a receive, and the next of a send.
    destination: int | None = None


class Arguments(NamedTuple):
    """Those of an activity that replay can use."""

    inputs: tuple[tuple[Tensor, ...], ...] = ()  # By argument: none, one or a list of tensors.
    values: tuple[str, ...] = ()  # By argument, for those that are no tensors.
    communication: Communication | None = None
    blocks: int | None = None  # Of a kernel's grid.


@dataclass(frozen=True, eq=False)
class SyncRecords(Table):
    """What a runtime call awaited, or made a stream await, where the profiler says so."""

    rank: Array = column(np.int32)
    correlation: Array = column(np.int64)  # Of that call.
    device: Array = column(np.int32)
    stream: Array = column(np.int64, NONE)  # The one that is synchronised, or is made to wait.
    event_stream: Array = column(np.int64, NONE)  # Where the awaited event was recorded.
    event_record: Array = column(np.int64, NONE)  # The correlation of the call that recorded it.


class RankFacts(NamedTuple):
    number: int  # Within the job, of which some ranks may be missing.
    file: str  # For messages only.
    host: int | None = None  # Equal for the ranks of one host. Its name is not kept.


@dataclass(frozen=True, eq=False)
class GpuTrace:
    lanes: Lanes
    activities: Activities
    names: Sequence[str]
    ranks: Sequence[RankFacts]  # By rising number.
    arguments: Sequence[Arguments] = ()
    sync_records: SyncRecords = field(default_factory=SyncRecords.empty)
    world_size: int | None = None
    backend: str | None = None
    gpu: str | None = None  # The name of the devices.
    multiprocessors: int | None = None
    ignored: Mapping[str, int] = field(default_factory=dict)
    repairs: tuple[str, ...] = ()

    @cached_property
    def rank(self) -> Array:
        """By activity."""
        return np.asarray(self.lanes.rank[self.activities.lane])

    @cached_property
    def on_device(self) -> Array:
        return np.asarray(self.activities.category >= Category.KERNEL)

    def named(self, pattern: str, *categories: Category) -> Array:
        """True for the activities of these categories whose whole name matches."""
        matches = np.array([*map(bool, map(re.compile(pattern).fullmatch, self.names))], bool)
        if not matches.any():
            return np.zeros(len(self.activities), bool)
        each = self.activities
        return np.asarray(matches.take(each.name) & is_one_of(each.category, categories))

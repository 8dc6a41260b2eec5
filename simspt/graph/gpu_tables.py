"""The tables of runs that a GPU profiler recorded. The rules of graph/tables.py hold here too."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from simspt.graph.columns import Table, Tier, column
from simspt.graph.tables import CollectiveKind
from simspt.support.arrays import NONE, Array

BUFFERED_BYTES = 4 << 20  # NCCL's buffer. Beyond it, a sender needs its receiver.
CLOCK_SKEW_NS = 50e3  # The clocks of one host's GPUs differ by less.


class DeviceWorkKind(IntEnum):
    KERNEL = 0
    COPY = 1  # Within one GPU's memory.
    MEMSET = 2
    HOST_COPY = 3  # To or from the host.
    PEER_COPY = 4
    COMMUNICATION = 5  # A kernel of a collective, a send or a receive.
    UNTRACED = 6  # Kernels that the profiler missed, and that show only by the stall they caused.


class Precision(IntEnum):
    """Which of a GPU's peak rates a kernel can reach."""

    UNKNOWN = 0
    FP64 = 1
    FP32 = 2
    TF32 = 3
    HALF = 4  # FP16 or BF16.
    BYTE = 5  # FP8 or INT8.


@dataclass(frozen=True, eq=False)
class DeviceWork(Table):
    """A kernel, a copy or a memset, which is the work of `op`. Sorted by that.

    One that is awaited part of the way through has a row for each part. Only the last is a visit.
    """

    tier = Tier.ESSENTIAL
    op: Array = column(np.int32, refers_to="ops")
    kind: Array = column(DeviceWorkKind)
    launch: Array = column(np.int32, NONE, "ops")  # Its work is the time of the launching call.
    # Of a copy, or else from the shapes of the operator. NaN where they are not known.
    bytes: Array = column(np.float64, np.nan)
    flops: Array = column(np.float64, np.nan)
    precision: Array = column(Precision, Precision.UNKNOWN)


@dataclass(frozen=True, eq=False)
class GroupTransfers(Table):
    """The work of `op` is a transfer by NCCL, gloo or their like, without any waiting.

    The waiting is the call of the operation before. Where partners were recorded, that is a member
    of a collective or has edges from them, and costs nothing of its own.
    """

    tier = Tier.ESSENTIAL
    op: Array = column(np.int32, refers_to="ops")
    kind: Array = column(CollectiveKind)  # A send or a receive is a broadcast between two.
    size: Array = column(np.int64, NONE)  # Bytes in the full buffer.
    ranks: Array = column(np.int32, NONE)  # In its group.
    recorded: Array = column(np.int32, 1)  # With fewer, the work holds waiting for the others.
    nodes: Array = column(np.int32, NONE)  # That its group spans.
    awaits_absent: Array = column(np.bool_, False)  # Its group has ranks that have no trace at all.

"""Extrae's readings of hardware counters. Each is what was added since the one before."""

import numpy as np

from simspt.formats.counters import Counts, counters_of
from simspt.formats.paraver.calls import in_order
from simspt.formats.paraver.records import Events
from simspt.formats.paraver.vocabulary import Labels, Type
from simspt.graph.profile_tables import Counters
from simspt.graph.tables import Ops
from simspt.support.arrays import starts_run


def find_counters(ops: Ops, readings: Events, labels: Labels) -> Counters:
    is_old = "cycles" in labels.types.get(Type.OLD_CYCLES, "").lower()
    readings = readings.take(in_order(readings.thread, readings.time))
    misses = Type.L3_MISSES if readings.of(Type.L3_MISSES).any() else Type.L3_DATA_MISSES
    kinds = Type.INSTRUCTIONS, Type.OLD_CYCLES if is_old else Type.CYCLES, misses
    return counters_of(ops, *(_counts(readings, kind) for kind in kinds))


def _counts(readings: Events, kind: Type) -> Counts:
    """A counter starts anew where its set takes over from another."""
    rows = readings.take(readings.of(kind, Type.COUNTER_SET))
    is_new = starts_run(rows.thread) | starts_run(rows.time)
    moment, times = np.cumsum(is_new) - 1, rows.time[is_new]
    since = np.where(starts_run(rows.thread[is_new]), times, np.roll(times, 1))
    value = np.bincount(moment, rows.value * rows.of(kind))
    is_read = np.bincount(moment, rows.of(kind)) > 0
    return Counts(*(each[is_read] for each in (rows.thread[is_new], since, times, value)))

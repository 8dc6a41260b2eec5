"""Putting EZTrace's OpenMP records in the order that Score-P writes them."""

import numpy as np

from simspt.formats.otf2.records import KIND, Records
from simspt.graph.tables import Threads
from simspt.support.arrays import starts_run


def tidy(records: Records, threads: Threads) -> None:
    """Changes `records` in place."""
    _end_teams_after_their_regions(records)
    _end_workers_with_their_last_team(records, threads)


def _end_teams_after_their_regions(records: Records) -> None:
    """EZTrace ends a team just before it leaves the parallel region. Swap the two in place."""
    details = records.details
    rows = np.flatnonzero(details.are("ThreadTeamEnd") & (details.event + 1 < len(records.kind)))
    rows = rows[records.kind[details.event[rows] + 1] == KIND["Leave"]]
    event = details.event[rows]
    for column in (records.kind, records.first_field):
        column[event], column[event + 1] = column[event + 1], column[event]
    details.event[rows] += 1


def _end_workers_with_their_last_team(records: Records, threads: Threads) -> None:
    """A worker stays in the region "Working" until the process exits, but it is idle."""
    is_main = starts_run(threads.rank)
    ends = records.select("ThreadTeamEnd").event[::-1]
    for last in ends[starts_run(records.thread[ends]) & ~is_main[records.thread[ends]]]:
        rest = slice(last + 1, np.searchsorted(records.thread, records.thread[last], "right"))
        if np.isin(records.kind[rest], (KIND["Leave"], KIND["ThreadEnd"])).all():
            records.time[rest] = records.time[last]

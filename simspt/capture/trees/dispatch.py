"""A parent that sends the next job to whichever of its workers has answered runs a pool.

Each job is like a child that its message starts and its answer ends, so slots.py frees the parent.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from simspt.capture.trees.channels import Stream
from simspt.capture.trees.events import Deed, TreeEvents
from simspt.capture.trees.lives import Life, Lives
from simspt.capture.trees.slots import SlotFinder
from simspt.capture.trees.wiring import ProcessCrew
from simspt.support.arrays import Array


class _Servant(NamedTuple):
    jobs: list[Life]
    leaves: int  # The call with which it asks for a job and gets none.


def dispatched_crews(
    events: TreeEvents,
    lives: Lives,
    streams: list[Stream],
    slots: SlotFinder,
    claimed: Array,
) -> Iterator[ProcessCrew]:
    polls = events.deeds(Deed.READY).op
    for servants in _teams(events, streams):
        jobs = sorted((job for one in servants for job in one.jobs), key=lambda job: job.spawn)
        spans = [slice(one.jobs[0].first, one.leaves + 1) for one in servants]
        if len(servants) < 2 or any(claimed[span].any() for span in spans):
            continue
        before, during = np.searchsorted(polls, [jobs[0].spawn, jobs[-1].spawn])
        for job in jobs:
            job.any_would_do = bool(during > before)
        parent = lives.all.index(lives.of_program[events.rank[jobs[0].spawn]])
        if crew := slots.crew_of(parent, jobs, claimed):
            for span in spans:
                claimed[span] = True
            takes = [*(job.first for job in jobs), *(one.leaves for one in servants)]
            yield from (crew, ProcessCrew(takes, crew.site, crew.in_doubt))


def _teams(events: TreeEvents, streams: list[Stream]) -> Iterator[list[_Servant]]:
    """The workers that one thread kept busy at the same time."""
    thread = events.calls.thread
    between: defaultdict[tuple[int, int], list[Stream]] = defaultdict(list)
    for stream in streams:
        writers, readers = (np.unique(thread[side.op]) for side in (stream.writes, stream.reads))
        if len(writers) == len(readers) == 1 and stream.taken[-1] <= stream.written[-1]:
            between[writers.item(), readers.item()].append(stream)
    served: defaultdict[int, list[_Servant]] = defaultdict(list)
    for (parent, worker), sent in between.items():
        answers = between.get((worker, parent), [])
        if len(sent) == len(answers) == 1 and (one := _servant(events, *sent, *answers)):
            served[parent].append(one)
    for servants in served.values():
        team: list[_Servant] = []
        for one in sorted(servants, key=lambda one: one.jobs[0].spawn):
            if team and one.jobs[0].spawn > max(other.jobs[-1].reap for other in team):
                yield team
                team = []
            team.append(one)
        yield team


def _servant(events: TreeEvents, sent: Stream, answers: Stream) -> _Servant | None:
    """None unless messages and answers take turns."""
    reads, writes = sent.reads.op, answers.writes.op
    turn = np.searchsorted(writes, reads)  # How many writes came before each read.
    first = np.flatnonzero(np.diff(turn, prepend=-1))
    if turn[0] or answers.taken[-1] < answers.written[-1]:
        return None
    # The last bytes of each message, and of its answer.
    ends = np.append(first, len(reads))[1:] - 1
    answer = np.append(turn[first], len(writes))[1:] - 1
    count = len(first) - int(turn[-1] == len(writes))
    ends, answer = ends[:count], answer[:count]
    spawn = sent.writes.op[np.searchsorted(sent.written, sent.taken[ends])]
    reap = answers.reads.op[np.searchsorted(answers.taken, answers.written[answer])]
    if not count or (np.diff(np.column_stack([spawn, reap]).ravel()) <= 0).any():
        return None
    program, thread = int(sent.reads.rank[0]), events.calls.thread
    rows = np.column_stack([spawn, reads[first[:count]], writes[answer], reap]).tolist()
    jobs = [Life(0, [program], None, a, b, c, d, exited=True) for a, b, c, d in rows]
    last = np.searchsorted(thread, thread[reads[0]], "right") - 1
    leaves = int(reads[first[-1]] if count < len(first) else last)
    return _Servant(jobs, leaves) if leaves > jobs[-1].last else None

"""The choices in a run that timing decides: wildcard matches, `MPI_Waitany` and lock grants.

Each race is decided from a timeline's own arrival times. That works even where the replay had to
keep the recorded order, as it does after a stall.
"""

import numpy as np

from simspt.engine.timeline import Timeline
from simspt.graph.calls import Trait, sites_that
from simspt.graph.draft import any_in
from simspt.graph.graph import Graph
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, starts_run

_RIVALS = 26  # How many later receives may overtake one: all the neighbours of a cube.


class Races:
    """One row for each receive of `graph`, and then one for each lock grant."""

    def __init__(self, graph: Graph, *, deals: bool = False) -> None:
        self._graph = graph
        receives, ops = graph.receives, graph.ops
        self.is_dealt = _decided_by_pools(graph) & deals
        takes_first = sites_that(Trait.TAKES_FIRST, graph.sites)
        done_at = lookup(ops.site, receives.done)
        self._picked = _in_order(np.flatnonzero(lookup(takes_first, done_at, False)), receives.done)
        self._steers = _steers_a_send(graph, self._picked)
        chosen_at = ops.site[receives.post]
        chosen_at[self._picked] = done_at[self._picked]
        self.site = np.concatenate([chosen_at, graph.holds.site])

    @property
    def exist(self) -> bool:
        """False if no timing at all could change the order."""
        graph, holds = self._graph, self._graph.holds
        takers = group_ids(holds.lock, graph.ops.thread[holds.acquire])[1]
        shares_a_lock = len(takers) > len(np.unique(holds.lock))
        return bool(graph.receives.any_source.any() or self._steers.any() or shares_a_lock)

    @property
    def has_picks(self) -> bool:
        """Whether some call takes whichever receive completes first."""
        return len(self._picked) > 1

    def needless_waits(self, timeline: Timeline) -> tuple[Array, Array]:
        """Calls that await their recorded message though another open one has been sent.

        With each comes the time that the program would have used, on the work that follows.
        """
        graph, picked = self._graph, self._picked
        post, done = graph.receives.post[picked], graph.receives.done[picked]
        send_op = lookup(graph.sends.post, timeline.matches[picked])
        sent = lookup(timeline.call_start, send_op, np.inf)
        worked = np.cumsum(timeline.work_end - timeline.work_start)
        wasted = np.zeros(len(picked))
        for ahead in range(1, min(len(picked), _RIVALS + 1)):
            call, rival = done[:-ahead], done[ahead:]
            is_open = (post[ahead:] < call) & (graph.ops.thread[call] == graph.ops.thread[rival])
            idle = sent[:-ahead] - np.maximum(sent[ahead:], timeline.call_start[call])
            usable = np.minimum(idle, (worked[rival] - worked[call]) / ahead)
            wasted[:-ahead] = np.fmax(wasted[:-ahead], np.where(is_open, usable, 0))
        return done, wasted * ~self.is_dealt[picked]

    def outcomes(self, timeline: Timeline) -> Array:
        """By row, numbers that are the same in two timelines unless the race ends otherwise."""
        graph, receives = self._graph, self._graph.receives
        send_op = lookup(graph.sends.post, timeline.matches)
        sender, sent = lookup(graph.op_rank, send_op), lookup(timeline.call_start, send_op, np.inf)
        by_receive = np.column_stack([sender] * 3)

        rank, posted = graph.op_rank[receives.post], timeline.call_start[receives.post]
        tag = lookup(graph.sends.tag, timeline.matches)
        for any_tag, keys in ((True, [receives.comm]), (False, [receives.comm, tag])):
            if (is_wild := receives.any_source & (receives.any_tag == any_tag)).any():
                mailbox = group_ids(rank, *keys)[0]
                rivals = np.flatnonzero(np.isin(mailbox, mailbox[is_wild]))
                rivals = _in_order(rivals, posted, mailbox)
                wild = rivals[is_wild[rivals]]
                by_receive[wild, 1] = sender[_in_order(wild, sent, mailbox)]
                by_receive[wild, 2] = sender[_earliest_left(rivals, sent, mailbox)[is_wild[rivals]]]

        arrived = _in_order(self._picked, sent, graph.ops.thread[receives.post])
        by_receive[self._picked[self._steers], 1] = sender[arrived[self._steers]]

        asked = timeline.call_start[graph.holds.acquire]
        after = [previous_holder(graph, time) for time in (timeline.grant_time, asked, asked)]
        return np.concatenate([by_receive, np.column_stack(after)])


def previous_holder(graph: Graph, time: Array) -> Array:
    """For each hold, the thread that last held its lock exclusively, going by `time`."""
    holds = graph.holds
    order = _in_order(np.arange(len(holds)), time, holds.lock)
    position = np.arange(len(order))
    last_exclusive = np.maximum.accumulate(np.where(holds.shared[order], NONE, position))
    before = lookup(order, lookup(last_exclusive, position - 1))
    holder = np.empty(len(order), np.int64)
    same_lock = lookup(holds.lock, before) == holds.lock[order]
    holder[order] = np.where(same_lock, lookup(graph.ops.thread[holds.acquire], before), NONE)
    return holder


def _decided_by_pools(graph: Graph) -> Array:
    """The races for jobs. Replay follows what their outcome changes, which is who does the work."""
    job, receives, holds = graph.ops.job, graph.receives, graph.holds
    from_a_job = lookup(job[graph.sends.post], receives.send) != NONE
    place, _ = group_ids(graph.op_rank[receives.post], receives.comm)
    is_request = any_in(place, from_a_job & receives.any_source) & receives.any_source
    takes = among(len(job), graph.job_ops[0])
    is_take = lookup(takes, receives.done, False)
    return np.append(is_request | is_take, any_in(holds.lock, takes[holds.acquire]))


def _in_order(rows: Array, time: Array, group: Array | None = None) -> Array:
    """`rows` by group and then by time. Ties keep their order."""
    return rows[np.lexsort([time[rows]] if group is None else [time[rows], group[rows]])]


def _earliest_left(rows: Array, time: Array, group: Array) -> Array:
    """For each of `rows`, which are sorted by group: the earliest of its group from it onwards."""
    by_time = np.lexsort([time[rows], group[rows]])
    return rows[by_time[np.minimum.accumulate(np.argsort(by_time)[::-1])[::-1]]]


def _steers_a_send(graph: Graph, picked: Array) -> Array:
    """Whether a thread sends after each picked receive while another is still open.

    A halo exchange that merely unpacks in order of arrival does not; a master that replies does.
    """
    post, done = graph.receives.post[picked], graph.receives.done[picked]
    has_next = ~np.roll(starts_run(graph.ops.thread[done]), -1)
    another_is_open = np.roll(np.minimum.accumulate(post[::-1])[::-1], -1) < done
    sends = np.sort(graph.sends.post) if len(picked) else picked
    sends_between = np.searchsorted(sends, np.roll(done, -1)) > np.searchsorted(sends, done)
    return np.asarray(has_next & another_is_open & sends_between)

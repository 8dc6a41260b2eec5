"""An MPI master that takes jobs itself, and polls for its workers' requests between them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from simspt.engine.anchor.asks import Asks, answered_asks
from simspt.engine.anchor.polls import with_equal_turns
from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.pools import Takes, with_pools, without_pools
from simspt.graph.profile_tables import Samples
from simspt.graph.tables import PoolKind, Pools
from simspt.support.arrays import NONE, Array, among, distinct, lookup, starts_run

_SHORTEST_JOB_NS = 5_000.0
_MOST_JOBS = 500_000  # That merged polls are taken apart into.
_FEWEST_ANSWERS = 2
_OWN_JOBS = 0.1  # Of the work that its busiest worker does in their pool.
_SAME_CODE = 0.2  # Of the master's samples, in functions that its workers run too.
_OTHER_WORK = 0.5  # Of a mean job. So much after an answer is no part of the loop.


class _Serving:
    """The calls with which threads poll for requests and answer them."""

    def __init__(self, graph: Graph) -> None:
        self.graph, ops, sends, receives = graph, graph.ops, graph.sends, graph.receives
        self.polls = polls = lookup(sites_that(Trait.POLLS, graph.sites), ops.site, False)
        self.seen = np.where(receives.probe == NONE, receives.done, receives.probe)
        self.is_request = lookup(polls, self.seen, False) & (receives.send != NONE)
        ended = self.seen, sends.done, graph.members.done, graph.accesses.done
        self.failed = polls & ~among(len(ops), *(each[each != NONE] for each in ended))
        self.asks: Asks = answered_asks(graph, self.is_request)
        self.answer = self.asks.turn.astype(int)

    @property
    def masters(self) -> Array:
        """Ranks that all serve each other have no common queue."""
        thread = self.graph.ops.thread
        return np.setdiff1d(thread[self.answer], thread[self.asks.op])

    def loops(self, master: int) -> Iterator[Array]:
        """For each stretch in which it only works and serves: the calls that begin and end jobs."""
        graph, ops = self.graph, self.graph.ops
        calls = np.flatnonzero(graph.is_call & (ops.thread == master))
        after = np.diff(np.cumsum(ops.work)[calls], append=np.nan)
        takes = self.failed[calls] & (after > _SHORTEST_JOB_NS)
        if not takes.any():
            return
        requests = graph.receives.take(self.is_request & (graph.receives.done != NONE))
        answers = graph.sends.take(among(len(ops), self.answer)[graph.sends.post])
        serving = requests.post, requests.done, answers.post, answers.done[answers.done != NONE]
        goes_on = (self.polls | among(len(ops), *serving))[calls]
        goes_on &= takes | (after < _OTHER_WORK * after[takes].mean())
        stretch, rows = np.cumsum(~goes_on), np.flatnonzero(takes)
        for own in np.split(rows, np.flatnonzero(starts_run(stretch[rows]))[1:]):
            over = np.searchsorted(stretch, stretch[own[-1]], "right")
            yield np.append(calls[own], self._end(calls[own[-1] + 1], calls[over]))

    def _end(self, after_last_job: int, after_loop: int) -> int:
        """The last jobs may go to others. Those ask again, unlike one that is told to stop."""
        asks_again = np.diff(self.asks.phase[self.asks.op], append=NONE) == 0
        last = self.answer[asks_again & (self.answer < after_loop)].max(initial=NONE)
        return max(after_last_job, int(last) + 1)

    def workers_rows(self, takes: Array) -> Array | None:
        """The asks that such a loop answered, and each worker's next. None if one left before."""
        rows = np.flatnonzero((takes[0] < self.answer) & (self.answer < takes[-1]))
        if len(rows) < _FEWEST_ANSWERS:
            return None
        asks, thread = self.asks, self.graph.ops.thread
        last = rows[np.roll(starts_run(thread[asks.op[rows]]), -1)]
        if last[-1] + 1 == len(asks.op):
            return None
        stays = asks.phase[asks.op[last + 1]] == asks.phase[asks.op[last]]
        stays &= asks.queue[last + 1] == asks.queue[last]
        return np.sort(np.append(rows, last + 1)) if stays.all() else None

    def polls_to_answer(self, takes: Array) -> int:
        """Some libraries take a message in at one poll, and report it only at the next."""
        graph, ops = self.graph, self.graph.ops
        rows = self.is_request & (takes[0] < self.seen) & (self.seen < takes[-1])
        sent = ops.end[graph.sends.post[graph.receives.send[rows]]]
        in_vain = np.searchsorted(takes, self.seen[rows]) - np.searchsorted(ops.start[takes], sent)
        return 1 + int(2 * np.count_nonzero(in_vain > 0) > len(in_vain))


def with_working_masters(graph: Graph) -> Graph:
    if not graph.timed or not len(graph.receives) or not sites_that(Trait.POLLS, graph.sites).any():
        return graph
    serving, ops = _Serving(graph), graph.ops
    if not len(masters := serving.masters):
        return graph
    merged = serving.failed & np.isin(ops.thread, masters) & (ops.visits > 1)
    shortest = max(_SHORTEST_JOB_NS, ops.work[merged].sum() / _MOST_JOBS)
    turns = np.where(ops.work > _SHORTEST_JOB_NS * ops.visits, ops.work // shortest, 1)
    single = with_equal_turns(graph, np.where(merged, np.clip(turns, 1, ops.visits), 1).astype(int))
    serving = serving if single is graph else _Serving(single)

    samples = single.samples.take(np.argsort(single.samples.op, kind="stable"))
    claimed, worked, found = single.ops.job != NONE, np.cumsum(single.ops.work), []
    for takes in (loop for master in masters for loop in serving.loops(master)):
        if (rows := serving.workers_rows(takes)) is None:
            continue
        asks = serving.asks.op[rows]
        own = np.split(asks, np.flatnonzero(starts_run(single.ops.thread[asks]))[1:])
        spans = [slice(each[0], each[-1] + 1) for each in (takes, *own)]
        work = [worked[each.stop - 1] - worked[each.start] for each in spans]
        is_free = not any(claimed[each].any() for each in spans)
        if is_free and work[0] > _OWN_JOBS * max(work) and _run_the_same_code(samples, spans):
            claimed[np.r_[tuple(spans)]] = True
            in_turn = np.append(takes, asks)[np.argsort(np.append(takes, serving.answer[rows]))]
            found.append((in_turn, serving.polls_to_answer(takes)))
    return _marked(single, *zip(*found, strict=True)) if found else graph


def _run_the_same_code(samples: Samples, spans: list[slice]) -> bool:
    """Work that only the master does, whose span comes first, is its own."""
    own, *others = (slice(*np.searchsorted(samples.op, [s.start + 1, s.stop])) for s in spans)
    theirs = distinct(np.concatenate([samples.site[each] for each in others]))
    count = samples.count[own]
    return bool(count[np.isin(samples.site[own], theirs)].sum() >= _SAME_CODE * count.sum())


def _marked(graph: Graph, takes: tuple[Array, ...], polls: tuple[int, ...]) -> Graph:
    """Each pool's first take is its master's."""
    first, before = np.array([each[0] for each in takes]), len(graph.pools)
    master = np.append(np.full(before, NONE), graph.ops.thread[first])
    pools = Pools(np.array(PoolKind.QUEUE), graph.ops.site[first], in_doubt=np.array(True))
    pool = np.repeat(np.arange(len(takes)), [*map(len, takes)])
    graph = with_pools(graph, pools, Takes(pool, np.concatenate(takes)))
    workers, lag = graph.workers, np.append(np.zeros(before, int), polls)
    is_master = workers.thread == master[workers.pool]
    lags = np.where(is_master, lag[workers.pool], workers.polls)
    return replace(graph, workers=replace(workers, polls=lags))


def with_settled_masters(graph: Graph, judge: Judge) -> Graph:
    """The work between a master's polls may only have passed the time."""
    workers = graph.workers
    if not workers.polls.any():
        return graph
    has_master = among(len(graph.pools), workers.pool[workers.polls > 0])
    return without_pools(graph, judge.decide(Doubt.POLLS, np.zeros_like(has_master), has_master))

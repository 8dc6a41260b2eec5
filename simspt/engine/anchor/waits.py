"""Waiting that a recording shows as something else: as work between polls, or as a call's cost."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.messages import NOTICEABLE_NS
from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import EdgeKind, Edges, OpKind
from simspt.support.arrays import NONE, Array, group_ids, lookup, ranges, starts_run

_NO_COMMUNICATION = (OpKind.COMPUTE, OpKind.ENTER, OpKind.LOCAL, OpKind.PAUSE)
_NOTABLE = 0.005  # Of the busiest thread's time. Less is not worth another replay.
_GOES_ON = 0.05  # Of a loop's samples: so many after its end show that its work was not over.
_RAN_OUT = 0.25  # Of a loop's mean turn: a last turn so short had no work left.
_LONGEST_LAG = 2  # Turns. One poll takes a message in, and with some libraries the next reports it.


def with_waits_as_waits(graph: Graph, judge: Judge) -> Graph:
    """`graph` with the same operations, where all that is waiting lies inside some call."""
    for rule in (_with_settled_polls, _with_settled_spins, _without_unmodelled_time):
        graph = rule(graph, judge)
    return graph


class _PollingLoops:
    """Each runs from a `first` failed poll to the `last`, which succeeds at the same site."""

    def __init__(self, graph: Graph, polls: Array) -> None:
        ops = graph.ops
        self.graph, self.polls = graph, polls
        self.failed = polls & ~_is_any_of(graph, *_completions(graph), graph.receives.probe)
        # A stretch is some failed polls, and the next call that does anything else.
        self.passes = self.failed | np.isin(ops.kind, _NO_COMMUNICATION)
        begins = graph.opens_thread | ~np.roll(self.passes, 1)
        self.stretch = np.cumsum(begins) - 1
        self.ending = (np.append(np.flatnonzero(begins)[1:], len(ops)) - 1)[self.stretch]
        failed = np.flatnonzero(self.failed)
        ending = self.ending[failed]
        succeeds = polls[ending] & ~self.failed[ending]
        self.given_up = failed[~succeeds & ~np.roll(graph.opens_thread, -1)[ending]]
        failed, ending = failed[succeeds], ending[succeeds]
        retried = ops.site[failed] == ops.site[ending]
        place, _ = group_ids(ending, ops.site[failed])
        tries = np.bincount(place, ops.visits[failed])[place]
        turns = np.bincount(ending, ops.visits[failed] * retried, len(ops))[ending]
        # Other polls of the same loop are made as often, give or take the last turn.
        inside = (turns > 0) & (retried | ((np.abs(tries - turns) <= 1) & (tries > 1)))
        opens = np.flatnonzero(inside)[starts_run(ending[inside])]
        self.first, self.last, self.turns = failed[opens], ending[opens], turns[opens]
        self.inner = ranges(self.first + 1, self.last - self.first)
        self.loop = np.repeat(np.arange(len(self.last)), self.last - self.first)
        self.place, example = group_ids(ops.site[self.last], ops.thread[self.last])
        self.site, self.thread = ops.site[self.last[example]], ops.thread[self.last[example]]
        # Where the first poll was merged with later ones, its work includes theirs.
        later = (ops.visits[self.first] - 1).clip(0) * ops.work[self.last]
        self.merged = np.minimum(later, ops.work[self.first])
        self.work = np.bincount(self.loop, ops.work[self.inner]) + self.merged

    def by_place(self, values: Array) -> Array:
        """Sums over the loops of each site and thread."""
        return np.bincount(self.place, values, len(self.site))


def _with_settled_polls(graph: Graph, judge: Judge) -> Graph:
    """A loop that polls until it succeeds is waiting, unless its work has to be done anyway."""
    polls = lookup(sites_that(Trait.POLLS, graph.sites), graph.ops.site, False)
    if not graph.ordered or not polls.any():
        return graph
    loops = _PollingLoops(graph, polls)
    if not len(loops.last):
        return graph
    goes_on, runs_elsewhere = _work_outside(loops)
    varies_alone = _varies_alone(loops)
    is_needed = _gives_up(loops) | _runs_out(loops)
    is_open = ~is_needed & runs_elsewhere & _is_notable(graph, loops.by_place(loops.work))
    waits = judge.decide(Doubt.POLLS, ~is_needed & (~goes_on | varies_alone), is_open)
    graph = _completed_later(loops, ~waits, goes_on)
    return _as_waits(graph, loops, waits[loops.place])


def _gives_up(loops: _PollingLoops) -> Array:
    """The program goes on from some polls at this site without their success."""
    ops, polls = loops.graph.ops, loops.given_up
    _, first = group_ids(loops.ending[polls], ops.site[polls])
    repeated = np.isin(np.arange(len(polls)), first, invert=True) | (ops.visits[polls] > 1)
    return np.isin(loops.site, ops.site[polls[repeated]])


def _runs_out(loops: _PollingLoops) -> Array:
    """The loops compute at first, and only spin by the time that they succeed."""
    is_idle = loops.graph.ops.work[loops.last] < _RAN_OUT * loops.work / loops.turns
    return np.asarray(loops.by_place(is_idle) > loops.by_place(~is_idle))


def _work_outside(loops: _PollingLoops) -> tuple[Array, Array]:
    """Whether the loops' main function goes on just after them, and whether it runs outside."""
    graph, places = loops.graph, len(loops.site)
    samples, within, after = graph.samples, *np.full((2, len(graph.ops) + 1), NONE)
    if not len(samples):
        return np.zeros(places, bool), np.ones(places, bool)
    after[_next_burst(loops)] = loops.place
    within[loops.inner] = loops.place[loops.loop]
    within[loops.first[loops.merged > 0]] = loops.place[loops.merged > 0]
    within, after = within[samples.op], np.where(within == NONE, after, NONE)[samples.op]
    rows = np.flatnonzero(within != NONE)
    pair, first = group_ids(within[rows], samples.site[rows])
    count = np.bincount(pair, samples.count[rows])
    rising = np.argsort(count, kind="stable")
    function, most = np.full(places, NONE), np.full(places, np.inf)
    function[within[rows[first[rising]]]] = samples.site[rows[first[rising]]]
    most[within[rows[first[rising]]]] = count[rising]
    follows = samples.site == lookup(function, after)
    going_on = np.bincount(after[follows], samples.count[follows], places)
    key, _ = group_ids(
        np.concatenate([loops.thread, graph.ops.thread[samples.op]]),
        np.concatenate([function, samples.site]),
    )
    outside = np.bincount(key[places:], samples.count * (within == NONE), key.max() + 1)
    enough = np.maximum(_GOES_ON * most, 2)
    return going_on >= enough, outside[key[:places]] >= enough


def _next_burst(loops: _PollingLoops) -> Array:
    """By loop: the operation with the work that follows it, and its receive if it probed."""
    graph, following = loops.graph, loops.last + 1
    probed = graph.receives.done[graph.receives.probe != NONE]
    following += np.isin(following, probed)
    return np.where(following < len(graph.ops), following, NONE)


def _varies_alone(loops: _PollingLoops) -> Array:
    """Longer loops leave no less to do afterwards, so they did no part of a fixed amount."""
    inside, after = loops.work, lookup(loops.graph.ops.work, _next_burst(loops), 0.0)
    count = loops.by_place(np.ones(len(inside)))
    mean_inside, mean_after = (loops.by_place(work) / count for work in (inside, after))
    longer, more = inside - mean_inside[loops.place], after - mean_after[loops.place]
    spread = loops.by_place(np.abs(longer))
    varies = (count >= 8) & (spread > 0.15 * count * mean_inside)
    return np.asarray(varies & (loops.by_place(np.sign(longer) * more) > -0.3 * spread))


def _as_waits(graph: Graph, loops: _PollingLoops, waits: Array) -> Graph:
    """The first poll waits. Of the work, only what kept the loop from noticing success is left."""
    if not waits.any():
        return graph
    ops, receives, samples = graph.ops, graph.receives, graph.samples
    cause = _last_causes(graph)[loops.last]
    caused, succeeded = lookup(ops.start, cause, -np.inf), ops.start[loops.last]
    lag = np.minimum(succeeded - caused, _LONGEST_LAG * loops.work / loops.turns)
    lag = np.where((lag > NOTICEABLE_NS) & (cause != NONE), np.minimum(lag, loops.work), 0)
    began = ops.start[loops.first] - loops.merged
    resumed = np.where(lag > 0, succeeded - lag, began)

    inner, loop = loops.inner[waits[loops.loop]], loops.loop[waits[loops.loop]]
    first, last = loops.first[waits], loops.last[waits]
    work, start, end, visits = (each.copy() for each in (ops.work, ops.start, ops.end, ops.visits))
    work[inner], work[first] = 0, work[first] - loops.merged[waits]
    start[inner] = end[inner] = resumed[loop]
    start[first], end[first] = began[waits], resumed[waits]
    start[last], end[last] = np.where(lag > 0, succeeded, began)[waits], ops.end[last]
    visits[inner] = visits[first] = 0
    work[last], visits[last] = lag[waits], loops.turns[waits] + 1

    waiter, heir = np.full(len(ops) + 1, NONE), np.arange(len(ops))
    waiter[last] = np.where(lag[waits] > 0, first, NONE)
    heir[inner] = loops.last[loop]
    noticing = np.where(receives.probe == NONE, receives.done, receives.probe)
    probe = np.where(waiter[noticing] != NONE, waiter[noticing], receives.probe)
    woken = waits & (lag > 0) & ~np.isin(loops.last, noticing)
    wakes = Edges(cause[woken], loops.first[woken], np.array(EdgeKind.WAKES))
    place = np.where(np.isin(samples.op, inner), np.nan, samples.place)
    return replace(
        graph,
        ops=replace(ops, work=work, start=start, end=end, visits=visits),
        receives=replace(receives, probe=probe),
        edges=Edges.concatenate([graph.edges, wakes]),
        samples=replace(samples, op=heir[samples.op], place=place),
    )


def _last_causes(graph: Graph) -> Array:
    """By operation: the latest call of a partner that it may have needed, or NONE."""
    ops, members = graph.ops, graph.members
    receives = graph.receives.take(graph.receives.send != NONE)
    sends = graph.sends.take(receives.send)
    by_entry = np.lexsort((ops.start[members.post], members.collective))
    last_post = members.post[by_entry[np.cumsum(np.bincount(members.collective)) - 1]]
    pairs = (
        (receives.done, sends.post),
        (receives.probe, sends.post),
        (sends.done, receives.post),
        (sends.done, receives.done),
        (members.done, last_post[members.collective]),
    )
    op, call = map(np.concatenate, zip(*pairs, strict=True))
    counts = (op != NONE) & (call != NONE) & (ops.start[call] <= ops.end[op])
    rising = np.flatnonzero(counts)[np.argsort(ops.start[call[counts]], kind="stable")]
    cause = np.full(len(ops), NONE)
    cause[op[rising]] = call[rising]
    return cause


def _completed_later(loops: _PollingLoops, works: Array, goes_on: Array) -> Graph:
    """Polls amid work that is done anyway hold nothing up. The call after that work does."""
    graph, ops, receives = loops.graph, loops.graph.ops, loops.graph.receives
    pokes = loops.polls & np.isin(ops.site, loops.site[works])
    is_probed = lookup(pokes, receives.probe, False)
    takes = _is_any_of(graph, receives.done[is_probed])
    closes = ~(loops.passes & ~loops.polls | pokes | takes) | np.roll(graph.opens_thread, -1)
    closing = np.flatnonzero(closes)[np.cumsum(closes) - closes]
    # Work goes on if the same function does, or if the polls do.
    more_polls = np.cumsum(pokes & loops.failed)
    pokes = pokes | takes
    pokes &= (more_polls[closing] > more_polls) | takes
    pokes[loops.last[(works & goes_on)[loops.place]]] = True
    pokes &= ops.kind[closing] == OpKind.MPI
    if not pokes.any():
        return graph

    def later(done: Array) -> Array:
        return np.where(lookup(pokes, done, False), closing[done], done)

    probe = np.where(lookup(pokes, receives.probe, False), NONE, receives.probe)
    done = np.where(is_probed & (probe != NONE), receives.done, later(receives.done))
    return replace(
        graph,
        sends=replace(graph.sends, done=later(graph.sends.done)),
        receives=replace(receives, done=done, probe=probe),
        members=replace(graph.members, done=later(graph.members.done)),
    )


def _with_settled_spins(graph: Graph, judge: Judge) -> Graph:
    """Among several ranks, a spin's waker is a guess. It may wait for nothing, or keep its time."""
    ops, edges = graph.ops, graph.edges
    spins = lookup(sites_that(Trait.SPINS, graph.sites), ops.site, False)
    if not graph.timed or not spins.any():
        return graph
    node, _ = group_ids(graph.threads.node)
    is_guessed = (np.bincount(node) > 2)[node[ops.thread]] | ~_is_any_of(graph, edges.target)
    doubtful = spins & is_guessed
    time = np.bincount(ops.thread[doubtful], (ops.end - ops.start)[doubtful])
    # One reading takes the edges away, and the other the time as well.
    is_open = np.full(2, _is_notable(graph, time).any())
    is_tied, is_free = judge.decide(Doubt.SPINS, np.array([True, False]), is_open)
    if is_tied and not is_free:
        return graph
    ops = replace(ops, start=np.where(doubtful & is_free, ops.end, ops.start))
    return replace(graph, ops=ops, edges=edges.take(~doubtful[edges.target]))


def _without_unmodelled_time(graph: Graph, judge: Judge) -> Graph:
    """A call with no known partner keeps its time. In another reading, all of that was waiting."""
    ops, receives = graph.ops, graph.receives
    if not graph.timed:
        return graph
    unreceived = ~_among(len(graph.sends), receives.send)
    alone = _is_any_of(graph, graph.sends.done[unreceived], receives.done[receives.send == NONE])
    alone |= ops.kind == OpKind.UNMODELLED
    if graph.ranks == 1 or not alone.any():
        return graph
    time = np.bincount(ops.thread[alone], (ops.end - ops.start)[alone])
    is_open = np.array(_is_notable(graph, time).any())
    if not judge.decide(Doubt.UNMODELLED, np.array(False), is_open):
        return graph
    # Their ends stay, as do the calls that also await a known partner.
    known = graph.sends.done[~unreceived], receives.done[receives.send != NONE], graph.members.done
    alone &= ~_is_any_of(graph, *known, graph.sends.post[~unreceived], graph.members.post)
    return replace(graph, ops=replace(ops, start=np.where(alone, ops.end, ops.start)))


def _completions(graph: Graph) -> list[Array]:
    return [table.done for table in (graph.sends, graph.receives, graph.members, graph.accesses)]


def _is_any_of(graph: Graph, *ops: Array) -> Array:
    return _among(len(graph.ops), np.concatenate(ops))


def _among(count: int, rows: Array) -> Array:
    found = np.zeros(count + 1, bool)
    found[rows] = True
    return found[:-1]


def _is_notable(graph: Graph, time: Array) -> Array:
    return np.asarray(time > _NOTABLE * np.bincount(graph.ops.thread, graph.ops.work).max())

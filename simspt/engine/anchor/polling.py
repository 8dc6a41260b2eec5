"""A loop that polls until it succeeds is waiting, unless its work has to be done anyway."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.loops import PollingLoops
from simspt.engine.anchor.readings import Doubt, Judge, is_notable
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.pools import in_masters_job
from simspt.graph.tables import EdgeKind, Edges, OpKind
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, median_by, starts_run

_GOES_ON = 0.05  # Of a loop's samples: so many after its end show that its work was not over.
_RAN_OUT = 0.25  # Of a loop's mean turn: a last turn so short had no work left.
_SPIN_POLLS = 16
_NO_TIME_NS = 2_000.0  # A turn or a lag this short is only the polling itself.
_LONGEST_LAG = 2  # Turns. One poll takes a message in, and with some libraries the next reports it.


def with_settled_polls(graph: Graph, judge: Judge) -> Graph:
    polls = lookup(sites_that(Trait.POLLS, graph.sites), graph.ops.site, False)
    if graph.workers.polls.any():
        polls &= ~in_masters_job(graph)
    if not graph.ordered or not polls.any():
        return graph
    loops = PollingLoops(graph, polls)
    if not len(loops.last):
        return graph
    goes_on, runs_elsewhere = _work_outside(loops)
    is_needed = np.isin(loops.site, graph.ops.site[loops.stray]) | _runs_out(loops)
    # A loop that sends at every turn is producing something.
    produces = 2 * loops.by_place(loops.sends) > loops.by_place(loops.turns)
    never_rests, ends_unasked = _chains(loops)
    # In a chain, what follows a loop is only the next one's first turn.
    is_filler = ~goes_on | (_varies_alone(loops) & ~never_rests)
    likely = ~is_needed & ~produces & ~ends_unasked & _stops_at_success(loops) & is_filler
    is_unclear = loops.by_place(loops.timed_out | (loops.sends > 0)) > 0
    is_open = (~is_needed & (runs_elsewhere | is_unclear)) | never_rests
    waits = judge.decide(
        Doubt.POLLS, likely, is_open & is_notable(graph, loops.by_place(loops.work))
    )
    graph = _completed_later(loops, ~waits, goes_on, produces)
    is_plain = ~loops.timed_out & (loops.sends == 0)
    graph = _without_work(graph, loops, waits[loops.place] & ~is_plain)
    return _as_waits(graph, loops, waits[loops.place] & is_plain)


def _stops_at_success(loops: PollingLoops) -> Array:
    """With what follows them, loops that succeed do less than those that give up."""
    ops = loops.graph.ops
    work = loops.work + ops.work[loops.last] * loops.timed_out
    following = _next_burst(loops)
    # The call with which loops give up may be made after a success too, and then ends at once.
    blocks = np.isin(lookup(ops.site, following), ops.site[loops.last[loops.timed_out]])
    beyond = np.where(blocks & ~loops.timed_out & (following + 1 < len(ops)), following + 1, NONE)
    work = work + lookup(ops.work, following, 0.0) + lookup(ops.work, beyond, 0.0)
    stops, limits = (loops.by_place(each) for each in (~loops.timed_out, loops.timed_out))
    stopped, spent = np.zeros((2, len(loops.site)))
    for typical, each in ((stopped, ~loops.timed_out), (spent, loops.timed_out)):
        typical[loops.place] = median_by(loops.place, work, each)
    return np.asarray((limits == 0) | ((stops > limits / 4) & (stopped < 0.9 * spent)))


def _runs_out(loops: PollingLoops) -> Array:
    """Work that fills a wait is always there. Other work runs out, and the loop then spins."""
    ops, succeeds = loops.graph.ops, ~loops.timed_out
    is_idle = ops.work[loops.last] < _RAN_OUT * loops.work / loops.turns
    is_idle &= ~loops.polls_twice
    ends_idle = loops.by_place(is_idle & succeeds) > loops.by_place(~is_idle & succeeds)
    spins = np.flatnonzero(loops.polls & ~loops.failed & (ops.visits >= _SPIN_POLLS))
    time = np.nan_to_num(ops.end - ops.start)[spins]
    place = loops.place_of(spins)
    turn = loops.by_place(loops.work) / loops.by_place(loops.turns)
    is_spin = time < _RAN_OUT * ops.visits[spins] * lookup(turn, place, 0.0)
    spinning = np.bincount(place[is_spin], time[is_spin], len(turn))
    computes = turn > 2 * _NO_TIME_NS
    return np.asarray(ends_idle | (computes & (spinning > _GOES_ON * loops.by_place(loops.work))))


def _chains(loops: PollingLoops) -> tuple[Array, Array]:
    """Whether one loop of probes follows another, as when a rank serves others between its tasks.

    Also whether such chains mostly end with a poll that fails, so that no message stopped the work.
    """
    graph, ops = loops.graph, loops.graph.ops
    is_probe = np.isin(loops.last, graph.receives.probe)
    probes = loops.polls[graph.receives.probe] & (graph.receives.probe != NONE)
    taken = among(len(ops), graph.receives.done[probes])
    chain = np.cumsum(np.roll(~(loops.passes | loops.polls | taken), 1) | graph.opens_thread)
    follows = (np.diff(chain[loops.last]) == 0) & is_probe[1:]
    never_rests = 2 * loops.by_place(np.append(False, follows)) > np.bincount(loops.place)
    if not never_rests.any():
        return never_rests, never_rests
    polls = np.flatnonzero(loops.polls & np.isin(chain, chain[loops.last]))
    last = polls[np.roll(starts_run(chain[polls]), -1)]
    is_cut = ops.kind[np.minimum(last + 1, len(ops) - 1)] == OpKind.COMPUTE  # By a window.
    last = last[~is_cut & (loops.place_of(last) != NONE)]
    place = loops.place_of(last)
    failures = np.bincount(place, loops.failed[last], len(loops.site))
    return never_rests, never_rests & (2 * failures > np.bincount(place, None, len(loops.site)))


def _work_outside(loops: PollingLoops) -> tuple[Array, Array]:
    """Whether the loops' main function goes on just after them, and whether it runs outside."""
    graph, places = loops.graph, len(loops.site)
    samples, within, after = graph.samples, *np.full((2, len(graph.ops) + 1), NONE)
    if not len(samples):
        return np.zeros(places, bool), np.ones(places, bool)
    after[_next_burst(loops)[~loops.timed_out]] = loops.place[~loops.timed_out]
    within[loops.inner] = loops.place[loops.loop]
    within[loops.last[loops.timed_out]] = NONE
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


def _next_burst(loops: PollingLoops) -> Array:
    """By loop: the operation with the work that follows it, and its receive if it probed."""
    graph, following = loops.graph, loops.last + 1
    probed = graph.receives.done[graph.receives.probe != NONE]
    following += np.isin(following, probed)
    return np.where(following < len(graph.ops), following, NONE)


def _varies_alone(loops: PollingLoops) -> Array:
    """Longer loops leave no less to do afterwards, so they did no part of a fixed amount."""
    inside, after = loops.work, lookup(loops.graph.ops.work, _next_burst(loops), 0.0)
    count = loops.by_place(np.ones(len(inside)))
    mean_inside, mean_after = (loops.by_place(work) / count for work in (inside, after))
    longer, more = inside - mean_inside[loops.place], after - mean_after[loops.place]
    spread = loops.by_place(np.abs(longer))
    varies = (count >= 8) & (spread > 0.15 * count * mean_inside)
    return np.asarray(varies & (loops.by_place(np.sign(longer) * more) > -0.3 * spread))


def _without_work(graph: Graph, loops: PollingLoops, chosen: Array) -> Graph:
    """The calls in these loops keep their times, since messages or a blocking call go by them."""
    if not chosen.any():
        return graph
    ops, inner = graph.ops, among(len(graph.ops), loops.inner[chosen[loops.loop]])
    inner[loops.last[loops.timed_out]] = False
    start = np.where(inner & loops.failed, ops.end, ops.start)
    ops = replace(ops, work=np.where(inner, 0, ops.work), start=start)
    return replace(graph, ops=ops, samples=graph.samples.take(~inner[graph.samples.op]))


def _as_waits(graph: Graph, loops: PollingLoops, waits: Array) -> Graph:
    """The first poll waits. Of the work, only what kept the loop from noticing success is left."""
    if not waits.any():
        return graph
    ops, receives, samples = graph.ops, graph.receives, graph.samples
    cause = _last_causes(graph)[loops.last]
    caused, succeeded = lookup(ops.start, cause, -np.inf), ops.start[loops.last]
    lag = np.minimum(succeeded - caused, _LONGEST_LAG * loops.work / loops.turns)
    lag = np.where((lag > _NO_TIME_NS) & (cause != NONE), np.minimum(lag, loops.work), 0)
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


def _completed_later(loops: PollingLoops, works: Array, goes_on: Array, produces: Array) -> Graph:
    """Polls amid work that is done anyway hold nothing up. The call after that work does."""
    graph, ops, receives = loops.graph, loops.graph.ops, loops.graph.receives
    pokes = loops.polls & np.isin(ops.site, loops.site[works])
    is_probed = lookup(pokes, receives.probe, False)
    takes = among(len(ops), receives.done[is_probed])
    # What a loop sends in a turn that found nothing depends on no message.
    last_call = np.maximum.accumulate(
        np.where(loops.passes & ~loops.failed, 0, np.arange(len(ops)))
    )
    is_unasked = (
        loops.passes & (loops.failed & np.isin(ops.site, loops.site[works & produces]))[last_call]
    )
    closes = ~(loops.is_local | pokes | takes | is_unasked) | np.roll(graph.opens_thread, -1)
    closing = np.flatnonzero(closes)[np.cumsum(closes) - closes]
    # Work goes on if the same function does, or if the polls do.
    more_polls = np.cumsum(pokes & loops.failed)
    pokes = pokes | takes
    pokes &= (more_polls[closing] > more_polls) | takes
    pokes[loops.last[(works & goes_on)[loops.place] & ~loops.timed_out]] = True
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

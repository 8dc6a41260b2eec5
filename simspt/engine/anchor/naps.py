"""Loops that sleep between polls, and so notice a message only when they next wake."""

from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.support.arrays import (
    NONE,
    Array,
    Column,
    among,
    group_ids,
    lookup,
    median_by,
    offsets,
    position_in_group,
    ranges,
    starts_run,
)

_COARSE = 0.02  # Of the run: one nap in each of a thread's loops, together.
_MORE_TURNS, _SPARE_TURNS = 3, 8  # Naps are laid for a wait so many times as long, and then some.
_OWN_ROUNDS = 2
_OVERSLEPT = 1.5  # Times the usual nap. The rest of a longer one was a wait for a core.
_BACKS_OFF, _MOST_GROWTH = 1.3, 4.0  # From one nap to the next.


class Naps(NamedTuple):
    """Each loop is one call, in which turns follow each other from its entry. The first only polls.

    The turns go on beyond the recorded ones, for a message that now comes later.
    """

    op: Array
    lag: Array  # From when the call had what it awaited to the end of that turn, as recorded.
    helper: Array  # Another such call, whose last poll moved the message on, or NONE.
    fewest: Array  # Naps that it takes in any case.
    # By turn.
    loop: Array
    length: Array


def find_naps(graph: Graph, own: Column, judge: Judge) -> Naps | None:
    """None where naps are too short to matter, and in the reading that keeps each recorded lag."""
    ops, sleeps = graph.ops, _Sleeps.of(graph)
    if not len(sleeps.op) or not len(op := _coarse_loops(graph, sleeps)):
        return None
    if not judge.decide(Doubt.NAPS, np.array(True), np.array(True)):
        return None
    everywhere = sleeps
    sleeps = _Sleeps(*(column[np.isin(sleeps.op, op)] for column in sleeps))
    napper, lasted = np.searchsorted(op, sleeps.op), ops.end[op] - ops.start[op]
    count, last_woke = np.bincount(napper, minlength=len(op)), np.zeros(len(op))
    last_woke[napper] = sleeps.woke
    turns = _MORE_TURNS * count + _SPARE_TURNS
    loop, first = np.repeat(np.arange(len(op)), turns), np.cumsum(turns) - turns
    usual = _usual_naps(graph, everywhere, ops.site[op][loop], ranges(0 * turns, turns) - 1)
    usual = np.minimum(usual, np.ptp(ops.end))
    # Every poll could take as long as the one that succeeded.
    usual[first] = np.maximum(lasted - last_woke, 1)
    length = usual.copy()
    length[ranges(first + 1, count)] = sleeps.length

    ends = np.cumsum(length)
    ends -= (ends - length)[first][loop]
    left = np.broadcast_to(own, len(ops))[op]
    ready = lasted - left - graph.notes.probe_ns
    missed = np.bincount(loop, ends < ready[loop]).astype(int).clip(max=count)
    lag = np.clip(ends[first + missed] - ready, 0, left) * (missed > 0)
    woke = ops.start[op] + last_woke
    helper = _helpers(graph, op, np.maximum(woke - length[first + count], ops.start[op]), woke)
    helper[(missed == count) | (count == 0)] = NONE  # It needed no further poll.
    lag = np.where(helper == NONE, lag, np.maximum(left - (lasted - last_woke), lag))
    # The rounds of its own may have needed some of the naps in which it seemed only to wait.
    is_open = np.array((helper != NONE).any())
    fewest = (helper != NONE) * np.minimum(count, _OWN_ROUNDS)
    fewest *= judge.decide(Doubt.NAPS, np.array(False), is_open)
    return Naps(op, lag, helper, fewest, loop, np.where(length > _OVERSLEPT * usual, usual, length))


def _helpers(graph: Graph, op: Array, slept: Array, woke: Array) -> Array:
    """By loop: a partner's loop that napped too, and ended during this one's last nap."""
    ops, members = graph.ops, graph.members
    receives = graph.receives.take(graph.receives.send != NONE)
    pairs = len(members) + np.arange(len(receives))
    call = np.concatenate([members.done, receives.done, graph.sends.done[receives.send]])
    exchange = np.concatenate([members.collective, pairs, pairs])
    is_loop = lookup(among(len(ops), op) & (ops.visits > 1), call, False)
    call, exchange = call[is_loop], exchange[is_loop]
    order = np.lexsort((ops.end[call], exchange))
    call, exchange = call[order], exchange[order]
    loop = np.searchsorted(op, call)
    last = np.searchsorted(exchange + 1j * ops.end[call], exchange + 1j * woke[loop]) - 1
    helps = (lookup(exchange, last) == exchange) & (ops.end[call[last]] > slept[loop])
    helps &= ops.thread[call[last]] != ops.thread[call]
    helper = np.full(len(op), NONE)
    helper[loop[helps]] = call[last[helps]]
    return helper


class _Sleeps(NamedTuple):
    """Those inside polls, into which the recorder has folded their loops."""

    op: Array
    woke: Array  # Since the call's entry.
    length: Array  # With the poll before it.

    @classmethod
    def of(cls, graph: Graph) -> "_Sleeps":
        ops, times = graph.ops, graph.cpu_times
        times = times.take(times.in_call & (ops.visits[times.op] > 1))
        polls = lookup(sites_that(Trait.POLLS, graph.sites), ops.site[times.op], False)
        times = times.take(polls & (ops.kind[times.op] == OpKind.MPI))
        call = np.cumsum(starts_run(times.op)) - 1
        whole = np.bincount(call, times.running + times.runnable + times.blocked)[call]
        op, woke = (each[times.blocked > 0] for each in (times.op, whole - times.before_end))
        woke = np.clip(woke, 0, ops.end[op] - ops.start[op])
        return cls(op, woke, (woke - np.where(starts_run(op), 0, np.roll(woke, 1))).clip(0))


def _coarse_loops(graph: Graph, sleeps: _Sleeps) -> Array:
    """With those that needed no nap, though they poll where others did."""
    ops, receives, count = graph.ops, graph.receives, len(graph.ops)
    awaits = among(count, receives.probe, receives.done, graph.sends.done, graph.members.done)
    awaits &= np.isin(ops.site, ops.site[sleeps.op]) & ~among(count, graph.edges.target)
    naps = np.bincount(sleeps.op, minlength=count)
    polling = np.bincount(ops.site[awaits], (ops.end - ops.start)[awaits], len(graph.sites))
    dozes = 2 * np.bincount(ops.site[sleeps.op], sleeps.length, len(graph.sites)) > polling
    op = np.flatnonzero(awaits & dozes[ops.site] & ((naps > 0) | (ops.visits <= 1)))
    last = np.roll(starts_run(sleeps.op), -1)
    site, longest = ops.site[sleeps.op[last]], np.zeros(len(graph.sites))
    longest[site] = median_by(group_ids(site)[0], sleeps.length[last], np.ones(len(site), bool))
    at_stake = np.bincount(ops.thread[op], longest[ops.site[op]])[ops.thread[op]]
    is_coarse = at_stake > _COARSE * (ops.end.max() - graph.began)
    return np.asarray(op[is_coarse])


def _usual_naps(graph: Graph, sleeps: _Sleeps, site: Array, number: Array) -> Array:
    """How long each site's nap of that `number` lasts. Those that backed off go on doing so."""
    sites, place = np.unique(graph.ops.site[sleeps.op], return_inverse=True)
    like, first = group_ids(place, position_in_group(sleeps.op))
    usual = median_by(like, sleeps.length, np.ones(len(like), bool))[first].clip(1)
    bounds = offsets(place[first], len(sites))
    known, last = np.diff(bounds), bounds[1:] - 1
    follows = ~starts_run(sleeps.op)
    ratio = np.where(follows, sleeps.length / np.roll(sleeps.length, 1).clip(1), 1)
    example = first[last]
    growth = median_by(place, ratio, follows)[example].clip(max=_MOST_GROWTH)
    grows = growth > _BACKS_OFF
    typical = median_by(place, sleeps.length, np.ones(len(place), bool))[first]
    usual = np.where(~grows[place[first]] & (usual > _OVERSLEPT * typical), typical, usual)
    at = np.searchsorted(sites, site)
    beyond = (number + 1 - known[at]).clip(0, 64)
    factor = np.where(grows, growth, 1.0)[at] ** beyond
    return np.asarray(usual[np.minimum(bounds[at] + number.clip(0), last[at])] * factor)

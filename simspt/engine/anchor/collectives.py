"""What each member of a collective waited for, and what its transfer took.

The meaning of a call says whom it may wait for. Libraries differ in the rest, so the calls that
could show it vote for all the others from their site.
"""

from dataclasses import dataclass

import numpy as np

from simspt.engine.anchor.groups import EVERYONE, NEVER, NOBODY, ROOT, CollectiveGroups
from simspt.engine.anchor.messages import (
    CLEARLY_NS,
    NOTICEABLE_NS,
    SURELY_EAGER,
    awaits_answer,
    raise_to,
    uses,
)
from simspt.engine.anchor.progress import ProgressCalls, vote
from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.calls import BARRIER_LIKE, ROOTED, Trait, sites_that
from simspt.graph.gpu_tables import CLOCK_SKEW_NS
from simspt.graph.graph import Graph
from simspt.graph.tables import ANY, CollectiveKind
from simspt.kernels.searching import search_by_group
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, Column, among, is_one_of, lookup, offsets, starts_run

# Below this size, whether a sender needs its receiver depends on the library's algorithm.
_SURELY_LARGE = 64 * 1024


@dataclass(frozen=True, eq=False)
class CollectiveWaits:
    """By member, what the recording adds to the meaning of its call."""

    holds_sender: Array  # It only sends, and yet waits for its receivers.
    holds_branch: Array  # As part of a tree or a queue, it waits for everyone.
    driver: Array  # The call in which its non-blocking collective moves on, or else its post.
    driven: Array  # It waits for the drivers of those that it awaits, not just for their posts.
    # Further calls that members waited for, in pairs.
    holder: Array
    held: Array


@dataclass(frozen=True, eq=False)
class MatchedCollectives:
    groups: CollectiveGroups
    awaits: Array
    transfer: Column = 0.0
    seen: CollectiveWaits | None = None


def anchor_collectives(
    graph: Graph, machine: Machine, ready: Array, judge: Judge
) -> MatchedCollectives:
    """Measure the collectives, and raise `ready` to when each member had what it awaited."""
    groups = CollectiveGroups(graph, by_ranks=not Fabric(machine, graph.ranks).is_flat)
    members, start = graph.members, graph.ops.start
    seen = _Entries(graph, groups, machine)
    awaits = np.where(_waits_as_meant(seen, judge), groups.awaited, NOBODY)
    holds_sender = _waits_for_receivers(seen, judge)
    waits_for = np.where(holds_sender, groups.awaited_by_senders, awaits)
    holds_branch = _waits_in_tree(seen, waits_for, judge) | _waits_in_scan(seen, judge)
    waits_for = np.where(holds_branch, EVERYONE, waits_for)
    driver = _driving_calls(seen)
    driven = _waits_for_drivers(seen, waits_for, driver, judge)

    begin = groups.latest(waits_for, seen.entered)
    if driven.any():
        begin = np.where(driven, groups.latest(waits_for, start[driver]), begin)
    # Large data moves only once its receiver has come.
    begin = np.maximum(begin, np.where(seen.is_large | (waits_for == NOBODY), seen.entered, NEVER))
    holder, held = _senders_to(seen, (awaits == NOBODY) & (groups.awaited == EVERYONE))
    raise_to(begin, held, start[holder])
    latecomer, late = _latecomers_that_held(seen, driver, begin + seen.model)
    holder, held = np.append(holder, latecomer), np.append(held, late)
    begin[late] = start[latecomer]
    waits = waits_for != NOBODY
    waits[held] = True
    idle = np.flatnonzero(waits & _moved_when_awaited(seen, begin, driver, ready))
    holder, held = np.append(holder, members.done[idle]), np.append(held, idle)
    begin[idle] = seen.awaited[idle]
    transfer = np.clip(seen.left - begin, 0, seen.model) * waits
    raise_to(ready, np.where(waits, members.done, NONE), begin + transfer)
    found = CollectiveWaits(holds_sender, holds_branch, driver, driven, holder, held)
    return MatchedCollectives(groups, awaits, transfer, found)


class _Entries:
    """By member: its timestamps, and what the source machine says that it should take."""

    def __init__(self, graph: Graph, groups: CollectiveGroups, machine: Machine) -> None:
        ops, members = graph.ops, graph.members
        self.graph, self.groups, self.members = graph, groups, members
        self.entered, self.left = ops.start[members.post], lookup(ops.end, members.done, np.inf)
        self.awaited = lookup(ops.start, members.done, np.inf)
        self.model = groups.member_time(machine)[groups.member_class]
        self.is_large = groups.is_large(machine)
        is_local = np.ptp(graph.threads.node) == 0 and machine.latency_ns < CLEARLY_NS / 2
        self.is_answered = is_local & awaits_answer(graph, members.size)
        self.site, self.rank = ops.site[members.post], graph.op_rank[members.post]
        self.octave = np.frexp(members.size)[1]

    def shows(self, time: Array, earliest: Array) -> Array:
        """Whether a call that needs nothing after `earliest` would clearly end before `time`."""
        return np.asarray(time > np.maximum(self.awaited, earliest) + 2 * self.model + CLEARLY_NS)


def _waits_as_meant(seen: _Entries, judge: Judge) -> Array:
    """A member that left before its partners came, as with empty blocks, did not need them."""
    graph, meant = seen.graph, seen.groups.awaited
    last_entry = seen.groups.latest(meant, seen.entered)
    stayed = seen.left >= last_entry
    if seen.members.only_waits.any():  # The clocks of GPUs are never quite aligned.
        must = seen.members.only_waits & is_one_of(seen.members.kind, BARRIER_LIKE)
        stayed |= must & (seen.left + CLOCK_SKEW_NS >= last_entry)
    may_not = lookup(sites_that(Trait.MAY_NOT_WAIT, graph.sites), seen.site, False)
    if not (may_not := may_not & (meant != NOBODY)).any():
        return np.asarray(stayed)
    witness = may_not & (seen.shows(last_entry, seen.entered) | ~stayed)
    own, is_known = vote(witness, stayed, seen.site, seen.rank)
    at_site, any_known = vote(witness, stayed, seen.site)
    likely = np.where(is_known, own, at_site | ~any_known) | ~may_not | witness
    is_open = may_not & ~is_known & ~at_site
    return np.asarray(stayed & judge.decide(Doubt.COLLECTIVES, likely & stayed, is_open & stayed))


def _waits_for_receivers(seen: _Entries, judge: Judge) -> Array:
    """The senders of a rooted collective wait for their receivers, if the data is large."""
    members, receivers = seen.members, seen.groups.awaited_by_senders
    if not (sends := is_one_of(members.kind, ROOTED) & (receivers != NOBODY)).any():
        return np.asarray(sends)
    last_entry = seen.groups.latest(receivers, seen.entered)
    stayed = seen.left >= last_entry
    witness = sends & seen.shows(last_entry, seen.entered)
    waits, is_known = vote(witness, stayed, members.kind, seen.octave, members.post == members.done)
    likely = np.where(is_known, waits, seen.is_large | seen.is_answered) & sends & stayed
    is_open = ~is_known & (members.size > SURELY_EAGER) & (members.size < _SURELY_LARGE)
    # In a tree, a sender needs only some of the others, and not always the root.
    is_open |= likely & (seen.groups.count > 2)[members.collective] & ~witness
    return judge.decide(Doubt.COLLECTIVES, likely, is_open & sends & stayed)


def _waits_in_tree(seen: _Entries, awaits: Array, judge: Judge) -> Array:
    """Large data passes through other members, or queues behind theirs at the root."""
    if not (may := _may_wait_in_tree(seen.groups, awaits, seen.is_large)).any():
        return may
    everyone = seen.groups.largest(seen.entered)[seen.members.collective]
    stayed = seen.left >= everyone
    witness = may & seen.shows(everyone, seen.groups.latest(awaits, seen.entered))
    waits, is_known = vote(witness, stayed, seen.site, seen.rank)
    # Those that were seen waited for one member, and need not wait for all.
    return judge.decide(
        Doubt.COLLECTIVES, may & stayed & (waits | ~is_known), may & stayed & ~witness
    )


def _waits_in_scan(seen: _Entries, judge: Judge) -> Array:
    """A member sends to the higher ranks, and some libraries keep it until they take that.

    In MPICH the members swap their sums, so even the first waits for all, whatever the size.
    """
    members = seen.members
    if not (may := members.kind == CollectiveKind.SCAN).any():
        return np.asarray(may)
    everyone = seen.groups.largest(seen.entered)[members.collective]
    stayed = seen.left >= everyone
    witness = may & seen.shows(everyone, seen.groups.latest(seen.groups.awaited, seen.entered))
    waits, is_known = vote(witness, stayed, seen.site, seen.rank)
    may &= stayed & (np.diff(members.collective, append=NONE) == 0)  # The last sends nothing.
    is_pair = (seen.groups.count == 2)[members.collective]
    swaps = uses(seen.graph, "MPICH")
    likely = np.where(is_known, waits, swaps | (is_pair & (seen.is_large | seen.is_answered)))
    is_open = ~is_known & (swaps | (members.size > SURELY_EAGER))
    return judge.decide(Doubt.COLLECTIVES, may & likely, may & is_open)


def _may_wait_in_tree(groups: CollectiveGroups, awaits: Array, is_large: Array) -> Array:
    return np.asarray((awaits == ROOT) & is_large & (groups.count > 2)[groups.members.collective])


def untimed_collectives(graph: Graph, machine: Machine, judge: Judge) -> MatchedCollectives:
    """By the meaning of the calls. In another reading, large data makes all wait for all."""
    groups = CollectiveGroups(graph)
    awaits = groups.awaited
    is_large = groups.is_large(machine) & is_one_of(graph.members.kind, ROOTED)
    may = _may_wait_in_tree(groups, np.maximum(awaits, groups.awaited_by_senders), is_large)
    holds_branch = judge.decide(Doubt.COLLECTIVES, np.zeros_like(may), may)
    return MatchedCollectives(groups, np.where(holds_branch, EVERYONE, awaits))


def _driving_calls(seen: _Entries) -> Array:
    """Without a progress thread, a non-blocking collective rests until a call waits or polls."""
    ops, members = seen.graph.ops, seen.members
    driver = members.post.copy()
    rows = np.flatnonzero((members.post != members.done) & (members.done != NONE))
    if len(rows):
        post, done = members.post[rows], members.done[rows]
        last_entry = seen.groups.largest(seen.entered)[members.collective[rows]]
        calls = ProgressCalls(seen.graph, waiting=True)
        call = calls.first_after(post, np.maximum(last_entry, ops.end[post]))
        call = np.where((call == NONE) | (ops.start[call] > ops.start[done]), done, call)
        is_poked = (call != done) & (ops.visits[call] > 1)  # All through that burst.
        driver[rows] = np.where(is_poked, post, call)
    return driver


def _waits_for_drivers(seen: _Entries, awaits: Array, driver: Array, judge: Judge) -> Array:
    groups, members, time = seen.groups, seen.members, seen.graph.ops.start[driver]
    could = (awaits != NOBODY) & groups.largest(driver != members.post)[members.collective]
    if not could.any():
        return np.asarray(could)
    could &= seen.left >= groups.latest(awaits, time)
    last_driver = groups.latest(awaits, time, of_others=True)
    witness = (awaits != NOBODY) & seen.shows(last_driver, groups.latest(awaits, seen.entered))
    own, is_known = vote(witness, could, seen.site, seen.rank, seen.octave)
    at_site, any_known = vote(witness, could, seen.site, seen.octave)
    # A rendezvous needs both sides, and each later round of an algorithm needs its sender.
    count = groups.count[members.collective]
    by_size = (seen.is_large & (awaits == EVERYONE)) | (count > 2)
    usual = np.where(any_known, at_site, by_size)
    if uses(seen.graph, "Open MPI"):  # The second sends at once, and the first sends the sum back.
        there_and_back = (members.kind == CollectiveKind.ALLREDUCE) & (count == 2)
        there_and_back &= members.size <= SURELY_EAGER
        usual = np.where(there_and_back, ~starts_run(members.collective), usual)
    likely = np.where(is_known, own, usual)
    is_open = ~is_known & ~(at_site & seen.is_large & (awaits == EVERYONE))
    return judge.decide(Doubt.COLLECTIVES, likely & could, is_open & could)


def _moved_when_awaited(seen: _Entries, begin: Array, driver: Array, ready: Array) -> Array:
    """The data had a head start on the wait, and yet that took as long as without one."""
    members = seen.members
    rows = np.flatnonzero((members.post != members.done) & (driver == members.done))
    head_start = np.minimum(seen.awaited - begin, seen.model)[rows]
    if not (has_one := head_start > NOTICEABLE_NS).any():
        return np.zeros(len(members), bool)
    explained = ready.copy()
    raise_to(explained, members.done, begin + seen.model)
    is_late = seen.left[rows] > explained[members.done[rows]] + head_start / 2
    return among(len(members), rows[has_one & is_late])


def _senders_to(seen: _Entries, chosen: Array) -> tuple[Array, Array]:
    """A member that does not wait for everyone still needs those whose blocks it gets."""
    graph, members = seen.graph, seen.members
    sizes = graph.member_sizes.take(graph.member_sizes.dest != ANY)
    if not len(sizes):
        return members.post[:0], np.zeros(0, int)
    place = members.collective.astype(np.int64) * graph.ranks + seen.rank
    wanted = members.collective[sizes.member].astype(np.int64) * graph.ranks + sizes.dest
    order = np.argsort(place)
    receiver = order[np.searchsorted(place[order], wanted).clip(max=len(order) - 1)]
    needed = chosen[receiver] & (place[receiver] == wanted)
    needed &= seen.entered[sizes.member] <= seen.left[receiver]
    return members.post[sizes.member[needed]], receiver[needed]


def _latecomers_that_held(
    seen: _Entries, driver: Array, modelled_end: Array
) -> tuple[Array, Array]:
    """A call that outlasted the model until a further member made one was waiting for that.

    Returns such further calls, and the members that they held.
    """
    start, members = seen.graph.ops.start, seen.members
    explained = np.maximum(modelled_end, seen.awaited) + NOTICEABLE_NS
    slow = np.flatnonzero(seen.left > explained)
    beside = among(len(seen.groups.first), members.collective[slow])[members.collective]
    later = beside & (members.post != members.done) & (members.done != NONE)
    call = np.concatenate([members.post[beside], driver[later], members.done[later]])
    number = np.concatenate([members.collective[beside], *[members.collective[later]] * 2])
    call, own = call[np.lexsort((start[call], number))], members.collective[slow]
    bounds = offsets(number, len(seen.groups.first))
    place = search_by_group(bounds, start[call], own, seen.left[slow], "right") - 1
    holds = (place >= bounds[own]) & (start[call[place]] > explained[slow])
    return call[place[holds]], slow[holds]

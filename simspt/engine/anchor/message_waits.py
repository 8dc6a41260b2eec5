"""What each recorded message took, and what it waited for, as the timestamps show."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.messages import (
    CLEARLY_NS,
    NOTICEABLE_NS,
    SLOWEST_COPY_NS_PER_BYTE,
    SURELY_EAGER,
    MatchedMessages,
    awaits_answer,
    matched_messages,
    measure_legs,
    raise_to,
)
from simspt.engine.anchor.progress import ProgressCalls, vote
from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.graph import Graph
from simspt.graph.tables import SendMode, Sends
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine, MessageCosts
from simspt.support.arrays import NONE, Array, Column, among, lookup

_FEWEST_WITNESSES = 8


def anchor_messages(graph: Graph, machine: Machine, ready: Array, judge: Judge) -> MatchedMessages:
    """Measure the messages, and raise `ready` to when each call had what it awaited."""
    messages = matched_messages(graph, machine)
    start, calls = graph.ops.start, ProgressCalls(graph)
    seen, costs, end_links, deferred = _evidence(graph, machine, messages, calls)
    rows = np.flatnonzero(seen.rendezvous)
    large, receiver_call = seen.take(rows), _call_that_noticed(seen, start)

    # Where the model leaves a call's length unexplained, look for the call that it waited for.
    begin, explained = seen.sent.copy(), ready.copy()
    begin[rows] = began = np.maximum(large.sent, start[receiver_call[rows]])
    raise_to(explained, seen.receive_done, np.minimum(begin + seen.transfer, seen.received))
    raise_to(explained, large.send_done, np.minimum(began + large.transfer, large.left))
    by_model = lookup(explained, large.receive_done, np.inf)
    late = _moved_inside_the_wait(large, began, by_model, start)
    late = rows[(late | _moved_when_awaited(large, began, calls)) & (large.receive_done != NONE)]
    receiver_call[late] = seen.receive_done[late]
    # A large buffered message is a rendezvous too, though its sender does not wait for it.
    buffered = np.flatnonzero(deferred)
    receiver_call[buffered] = np.maximum(seen.noticed, seen.receive_post)[buffered]
    late = np.append(late, buffered)
    sender_call = _call_that_unbuffered(graph, seen, deferred, judge)
    sender_call[rows] = _call_that_pushed(large, began, by_model, messages.sends.size[rows], calls)
    draining_call = _call_always_needed(graph, seen, messages.sends, judge)
    drained, call = _calls_that_drained(seen, ~seen.rendezvous & ~deferred, explained, calls)
    draining_call[drained] = call

    begin[late] = np.maximum(seen.sent[late], start[receiver_call[late]])
    pushed = np.flatnonzero(sender_call != NONE)
    begin[pushed] = np.maximum(begin[pushed], start[sender_call[pushed]])
    deadline, to_sender = seen.received.copy(), seen.latency.copy()
    deadline[rows] = large.deadline
    legs, crossed = measure_legs(costs, end_links, begin, deadline)
    to_receiver = np.clip(seen.received - crossed, 0, seen.latency)
    to_sender[rows] = returning = np.clip(large.left - crossed[rows], 0, large.latency)
    raise_to(ready, seen.receive_done, np.minimum(crossed + to_receiver, seen.received))
    raise_to(ready, large.send_done, np.minimum(crossed[rows] + returning, large.left))
    drained = np.flatnonzero(draining_call != NONE)
    raise_to(ready, seen.send_done[drained], start[draining_call[drained]])
    to_probe: Column = 0.0
    if ((probe := messages.receives.probe) != NONE).any():
        to_probe = np.clip(graph.ops.end[probe] - seen.sent, 0, seen.overhead + seen.latency)
        raise_to(ready, probe, seen.sent + to_probe)
    return replace(
        messages,
        rendezvous=seen.rendezvous,
        receiver_call=receiver_call,
        sender_call=sender_call,
        draining_call=draining_call,
        legs=legs,
        crossing=crossed - begin,
        to_receiver=to_receiver,
        to_sender=to_sender,
        to_probe=to_probe,
    )


class _Evidence(NamedTuple):
    """By message: its calls and timestamps, and what the source machine says it should take."""

    send_post: Array
    send_done: Array
    receive_post: Array
    receive_done: Array
    noticed: Array  # The receiver's first call after the send.
    rendezvous: Array
    sent: Array
    left: Array
    received: Array
    overhead: Array
    latency: Array
    transfer: Array

    @property
    def deadline(self) -> Array:
        """For a rendezvous."""
        return np.asarray(np.minimum(self.received, self.left))

    def take(self, rows: Array) -> "_Evidence":
        """For rising rows. Most rules concern few messages, or else all."""
        return self if len(rows) == len(self.sent) else _Evidence(*(c[rows] for c in self))


def _evidence(
    graph: Graph, machine: Machine, messages: MatchedMessages, calls: ProgressCalls
) -> tuple[_Evidence, MessageCosts, tuple[Array, Array], Array]:
    """Also by message: its costs, its links, and whether it is large and buffered."""
    ops, sends, receives = graph.ops, messages.sends, messages.receives
    fabric, source = Fabric(machine, graph.ranks), graph.op_rank[sends.post]
    costs = fabric.costs(source, sends.dest, sends.size)
    send_post, send_done, receive_post, receive_done = (
        op.astype(np.intp) for op in (sends.post, sends.done, receives.post, receives.done)
    )
    sent, left = ops.start[send_post], lookup(ops.end, send_done, np.inf)
    seen = _Evidence(
        send_post=send_post,
        send_done=send_done,
        receive_post=receive_post,
        receive_done=receive_done,
        noticed=calls.first_after(receive_post, sent),
        # A send that was over before its receive was posted went eagerly, whatever its size.
        rendezvous=messages.rendezvous & (left >= ops.start[receive_post]),
        sent=sent,
        left=left,
        received=lookup(ops.end, receive_done, np.inf),
        overhead=costs.send,
        latency=costs.latency,
        transfer=costs.one_way - costs.receive,
    )
    large = sends.size > fabric.eager_limit(source, sends.dest)
    deferred = large & (sends.mode == SendMode.BUFFERED) & (source != sends.dest)
    return seen, costs, fabric.end_links(source, sends.dest), deferred


def _call_that_noticed(seen: _Evidence, start: Array) -> Array:
    """A rendezvous starts in the receiver's first call after the send, or else at its posting."""
    call = np.maximum(seen.noticed, seen.receive_post)
    too_late = np.flatnonzero(start[call] > seen.deadline)
    call[too_late] = seen.receive_post[too_late]
    return call.astype(np.int32)


def _moved_inside_the_wait(seen: _Evidence, begin: Array, by_model: Array, start: Array) -> Array:
    """The data could have come before the wait, yet that was slow and the sender still blocked."""
    awaited = start[seen.receive_done]
    had_time = (begin + seen.transfer <= awaited) & (awaited <= seen.left)
    noticeably_late = by_model + np.maximum(seen.transfer / 2, NOTICEABLE_NS)
    return np.asarray(had_time & (seen.received >= noticeably_late))


def _moved_when_awaited(seen: _Evidence, begin: Array, calls: ProgressCalls) -> Array:
    """Transfers that could have overlapped computation, in a run where hardly any is seen to.

    A long wait for something else hides when they moved, which matters on a slower network.
    """
    found, awaited = np.zeros(len(begin), bool), calls.ops.start[seen.receive_done]
    head_start = np.minimum(awaited - begin, seen.transfer)
    rows = np.flatnonzero((head_start > NOTICEABLE_NS) & (seen.receive_done != NONE))
    seen, begin, awaited, head_start = seen.take(rows), begin[rows], awaited[rows], head_start[rows]
    could_overlap = awaited - calls.last_end_before(seen.receive_done) > (awaited - begin) / 2
    overlapped = (seen.received - awaited < seen.transfer - head_start / 2) | (seen.left < awaited)
    if 4 * (could_overlap & overlapped).sum() < could_overlap.sum() - _FEWEST_WITNESSES:
        found[rows] = could_overlap & ~overlapped
    return found


def _call_that_pushed(
    seen: _Evidence, begin: Array, by_model: Array, size: Array, calls: ProgressCalls
) -> Array:
    """A rendezvous that outlasted the model until the sender's next call needed that call.

    Only a receiver that fetches the data does without its sender, and that is quick. So a slow
    model explains nothing, and may itself come from these waits. A message that was over before
    its sender's next call shows that it needed none, and both kinds vote for their like.
    """
    ops, deadline = calls.ops, seen.deadline
    heard = begin + seen.overhead + seen.latency
    in_all = np.bincount(seen.receive_done + 1, size)[seen.receive_done + 1]
    fetched = np.maximum(heard, lookup(ops.start, seen.receive_done, np.inf))
    fetched += seen.latency + CLEARLY_NS + SLOWEST_COPY_NS_PER_BYTE * in_all
    explained = np.minimum(by_model, fetched)
    if not (explained + NOTICEABLE_NS < deadline).any():
        return np.full(len(begin), NONE)
    posted = np.where(seen.send_post == seen.send_done, heard, ops.end[seen.send_post])
    call = calls.first_after(seen.send_post, np.maximum(heard, posted))
    entered = lookup(ops.start, call, np.inf)
    needed = _between(explained, entered, deadline)
    alike = ops.site[seen.send_post], ops.thread[seen.receive_post], np.frexp(size)[1]
    stayed = entered <= deadline
    needs, is_known = vote(needed | ~stayed, stayed, *alike)
    return np.where(np.where(is_known, needs & stayed, needed), call, NONE)


def _call_that_unbuffered(graph: Graph, seen: _Evidence, deferred: Array, judge: Judge) -> Array:
    """A large buffered message may stay with its sender until that next waits after the receive."""
    if not deferred.any():
        return np.full(len(deferred), NONE, np.int32)
    start = graph.ops.start
    asked = np.maximum(seen.sent, start[seen.receive_done])
    may = deferred & (seen.receive_done != NONE)
    calls = ProgressCalls(graph, waiting=True, besides=seen.send_post[deferred])
    may &= (call := calls.first_after(seen.send_post, asked)) != NONE
    stayed = seen.received >= start[call]
    witness = may & (start[call] > asked + 2 * seen.transfer + CLEARLY_NS)
    needs, is_known = vote(witness, stayed, seen.latency)
    return np.where(
        judge.decide(Doubt.PROGRESS, needs & may & stayed, may & stayed & ~is_known), call, NONE
    )


def _calls_that_drained(
    seen: _Evidence, is_eager: Array, explained: Array, calls: ProgressCalls
) -> tuple[Array, Array]:
    """The eager sends that had filled the buffers, and the receiver's call that unblocked each."""
    ops, unblocked = calls.ops, lookup(explained, seen.send_done, np.inf) + seen.transfer
    rows = np.flatnonzero(is_eager & (unblocked + NOTICEABLE_NS < seen.left))
    seen, unblocked = seen.take(rows), unblocked[rows]
    # Buffers may be freed in batches, many calls after the one that noticed the message.
    latest = calls.last_entered(seen.receive_post, seen.left)
    latest = np.where(seen.left < ops.end[latest] + CLEARLY_NS, latest, NONE)
    draining = np.full(len(seen.sent), NONE)
    for call in (seen.receive_done, seen.noticed, latest):
        drains = (call != NONE) & _between(unblocked, ops.start[call], seen.left)
        draining[drains] = call[drains]
    return rows[draining != NONE], draining[draining != NONE]


def _call_always_needed(graph: Graph, seen: _Evidence, sends: Sends, judge: Judge) -> Array:
    """Some libraries end an eager send only in a call of its receiver, early or late."""
    ops, found = graph.ops, np.full(len(sends), NONE, np.int32)
    may = ~seen.rendezvous & (sends.size > SURELY_EAGER) & (sends.done != NONE)
    rows = np.flatnonzero(may & (sends.mode == SendMode.STANDARD))
    if not len(rows := rows[graph.op_rank[seen.send_post[rows]] != sends.dest[rows]]):
        return found
    some = seen.take(rows)
    call = ProgressCalls(graph, waiting=True).first_after(some.receive_post, some.sent)
    may, entered = call != NONE, ops.start[call]
    stayed = some.left >= entered
    # A call that also receives, or that is part of a collective, stays for that.
    is_alone = ~among(len(ops), seen.receive_done, graph.members.done)[some.send_done]
    witness, says = np.zeros((2, len(sends)), bool)
    witness[rows] = may & (is_alone | ~stayed) & (entered > ops.start[some.send_done] + CLEARLY_NS)
    says[rows], octave = stayed, np.frexp(sends.size - 1)[1]
    needs, is_known = (each[rows] for each in vote(witness, says, octave, seen.latency))
    node, thread = graph.threads.node, ops.thread
    is_usual = node[thread[some.send_post]] == node[thread[call]]
    is_usual &= awaits_answer(graph, sends.size[rows]) & (some.latency < CLEARLY_NS / 2)
    likely = np.where(is_known, needs, is_usual) & may & stayed
    found[rows] = np.where(judge.decide(Doubt.PROGRESS, likely, likely & ~is_known), call, NONE)
    return found


def _between(explained: Array, entered: Array, ended: Array) -> Array:
    return np.asarray((explained + NOTICEABLE_NS < entered) & (entered <= ended))

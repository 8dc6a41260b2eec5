"""Finding the calls that post and complete each message, from its times."""

from dataclasses import dataclass

import numpy as np

from simspt.formats.paraver import vocabulary as words
from simspt.formats.paraver.calls import Calls
from simspt.formats.paraver.records import Links
from simspt.graph.tables import NONE, OpKind, Receives, SendMode, Sends
from simspt.support.arrays import Array, lookup, position_in_group, starts_run

_NONBLOCKING_SEND = r"i[bsr]?send|isendrecv(_replace)?|start(all)?"


@dataclass(frozen=True)
class Ends:
    """By message, the operations in which it was sent and received, or NONE."""

    sender: Array
    receiver: Array


def find_ends(calls: Calls, links: Links) -> Ends:
    return Ends(
        _call_at(calls, words.SENDS, links.thread, links.sent, latest=True),
        _call_at(calls, words.COMPLETES, links.receiver, links.received, latest=False),
    )


def _call_at(calls: Calls, role: str, thread: Array, time: Array, *, latest: bool) -> Array:
    """Calls that touch share a moment, so one that can play the `role` is preferred."""
    op = calls.around(calls.named(role), thread, time, latest=latest)
    if len(lost := np.flatnonzero(op == NONE)):
        any_call = ~np.isin(calls.ops.kind, (OpKind.COMPUTE, OpKind.ENTER))
        op[lost] = calls.around(any_call, thread[lost], time[lost], latest=latest)
    return op


def message_tables(calls: Calls, links: Links, ends: Ends) -> tuple[Sends, Receives]:
    """Nonblocking sends are left without a completion."""
    order = np.argsort(ends.sender, kind="stable")
    links, sender, done = links.take(order), ends.sender[order], ends.receiver[order]
    mode = np.select(
        [calls.named("i?ssend")[sender], calls.named("i?bsend")[sender]],
        [SendMode.SYNCHRONOUS, SendMode.BUFFERED],
        SendMode.STANDARD,
    )
    send_done = np.where(calls.named(_NONBLOCKING_SEND)[sender], NONE, sender)
    sends = Sends(sender, send_done, calls.rank[done], links.size, links.tag, mode=mode)
    post = calls.around(calls.named(words.POSTS), links.receiver, links.posted, latest=False)
    post = np.where(calls.named(words.WAITS)[done] & (post != NONE) & (post < done), post, done)
    probe = _probes(calls, post, links.sent)
    receives = Receives(
        post, done, calls.rank[sender], links.tag, probe=probe, send=np.arange(len(sends))
    )
    return sends, receives.take(np.argsort(post, kind="stable"))


def _probes(calls: Calls, post: Array, sent: Array) -> Array:
    """A blocking probe just before a receive has waited for that receive's message."""
    communicating = np.flatnonzero(calls.ops.kind == OpKind.MPI)
    before = lookup(communicating, np.searchsorted(communicating, post) - 1)
    fits = (before != NONE) & calls.named("m?probe")[before] & (calls.ops.end[before] >= sent)
    return np.where(fits & (calls.ops.thread[before] == calls.ops.thread[post]), before, NONE)


def likely_waits(calls: Calls, posts: Array, receiving: Array) -> Array:
    """The wait that most likely completed each request, which the trace does not record.

    Requests posted with no wait between them form a batch. The waits before the next batch that
    completed no receive are theirs: one each, or the first if it takes many. Without such a wait,
    the next that takes many requests or completed no receive is taken.
    """
    requests, of_post = np.unique(posts, return_inverse=True)
    is_wait, takes_many = calls.named("wait(all|any|some)?"), calls.named("waitall")
    is_spare = is_wait.copy()
    is_spare[receiving] = False
    spare, able = np.flatnonzero(is_spare), np.flatnonzero(is_spare | takes_many)
    opens_batch = starts_run(np.cumsum(is_wait)[requests])
    opens_batch |= starts_run(calls.ops.thread[requests])
    batch = np.cumsum(opens_batch) - 1
    next_batch = np.append(requests[opens_batch][1:], len(calls.ops))[batch]
    first, stop = np.searchsorted(spare, requests), np.searchsorted(spare, next_batch)
    spare, able = np.append(spare, NONE), np.append(able, NONE)
    turn = np.where(takes_many[spare[first]], 0, position_in_group(batch))
    own = spare[np.minimum(first + turn, stop - 1)]
    wait = np.where(first < stop, own, able[np.searchsorted(able[:-1], requests)])
    same_thread = calls.ops.thread[wait] == calls.ops.thread[requests]
    return np.asarray(np.where(same_thread, wait, NONE)[of_post])

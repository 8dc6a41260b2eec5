"""A few stretches of a long run as one small graph, from which its machine is estimated."""

from dataclasses import replace
from typing import Any

import numpy as np

from simspt.engine.anchor.transfers import seldom_awaited
from simspt.graph.draft import any_in, renumber, without_collectives
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Samples
from simspt.graph.tables import Jobs, MemberSizes, Pools, Stretches, Workers
from simspt.support.arrays import NONE, Array, among, group_ids, lookup

_EXAMPLES = 32  # Of each size of message, and of each size and kind of collective.
_AROUND = 8  # Operations on either side of an example.
_WINDOW = 64  # Operations of each thread, at least.
_FOR_AN_AWAITED = 80  # Operations of the excerpt, for each such message that it adds.
_MOST_WINDOWS = 16  # In a part. The speed of messages varies from moment to moment.


def excerpt(part: Graph, operations: int, *, from_start: bool) -> Graph:
    """So many in a few windows of time, and examples of every kind of transfer beside them."""
    ops, files = part.ops, part.accesses
    operations = max(operations, min(_WINDOW * len(part.threads), 8 * operations))
    moment = ops.end if part.timed else np.arange(len(ops))
    thinned = np.sort(moment[:: max(len(ops) // 4096, 1)])
    count = int(np.clip(operations // (_WINDOW * len(part.threads)), 1, _MOST_WINDOWS))
    length = min(len(thinned) * operations // len(ops), len(thinned) - 1) // count
    first = ((np.arange(count) + 0.5 * (not from_start)) * len(thinned) / count).astype(int)
    last = np.minimum(first + max(length, 1), np.append(first[1:], len(thinned) - 1))
    edges = thinned[np.column_stack([first, last]).ravel()].astype(float)
    edges[0] = -np.inf if from_start else edges[0]
    kept = np.searchsorted(edges, moment) % 2 == 1
    examples = np.concatenate(_examples(part, operations))
    for step in range(-_AROUND, _AROUND + 1):
        kept[(examples + step).clip(0, len(ops) - 1)] = True
    kept |= among(len(ops), files.post[:operations], files.done[:operations])
    kept &= ops.echo == NONE
    kept[np.argmin(ops.echo != NONE)] = True
    return _only(part, kept)


def _examples(part: Graph, operations: int) -> list[Array]:
    sends, receives, members, holds = part.sends, part.receives, part.members, part.holds
    matched = np.flatnonzero(receives.send != NONE)
    kinds = np.frexp(sends.size[receives.send[matched]])[1], receives.any_source[matched]
    awaited = matched[receives.done[matched] != NONE]
    awaited = seldom_awaited(part, awaited, operations // _FOR_AN_AWAITED + 1)
    taken = receives.take(np.append(matched[_first_few(*kinds)], awaited))
    met = any_in(members.collective, among(len(members), _first_few(members.kind)))
    found = [taken.post, taken.done, sends.post[taken.send], sends.done[taken.send]]
    found += [members.post[met], members.done[met], holds.acquire[:1], holds.release[:1]]
    return [op[op != NONE] for op in found]


def _first_few(*keys: Array) -> Array:
    group, first = group_ids(*keys)
    rows = [np.flatnonzero(group == each)[:_EXAMPLES] for each in range(len(first))]
    return np.concatenate([first[:0], *rows])


def _only(part: Graph, kept: Array) -> Graph:
    """Those operations, and the rows that refer to no others."""

    def is_whole(table: Any) -> Array:
        names = (name for name, target in table.references().items() if target == "ops")
        return np.asarray(np.all([lookup(kept, getattr(table, n), True) for n in names], axis=0))

    sent = is_whole(part.sends)
    received = is_whole(part.receives) & lookup(sent, part.receives.send, False)
    sent = among(len(sent), part.receives.send[received])
    tables: dict[str, Any] = {
        name: (table := getattr(part, name)).take(is_whole(table))
        for name in ("edges", "holds", "cpu_times", "counters", "accesses")
    }
    tables["sends"] = replace(part.sends.take(sent), done_later=np.array(NONE))
    tables["receives"] = renumber(part.receives.take(received), np.cumsum(sent) - 1, "sends")
    tables["members"] = without_collectives(part.members, ~is_whole(part.members))
    index, none = np.cumsum(kept, dtype=np.int32) - 1, np.array(NONE)
    return replace(
        part,
        ops=replace(part.ops.take(kept), job=none, stretch=none),
        samples=Samples.empty(),
        member_sizes=MemberSizes.empty(),
        pools=Pools.empty(),
        workers=Workers.empty(),
        jobs=Jobs.empty(),
        stretches=Stretches.empty(),
        **{name: renumber(table, index) for name, table in tables.items()},
    )

"""The call paths that the probe wrote, as one tree. probe/paths.h defines them."""

from typing import NamedTuple, Protocol

import numpy as np

from simspt.capture.records import PATH_HAS_LEAF, PATH_WHOLE
from simspt.support.arrays import NONE, Array, group_ids, lookup

LOST = -2  # The parent of a path's first frame, where the rest could not be found.

_ID_BITS, _ADDRESSES = 48, 4
_PATH = np.dtype([("head", "u4"), ("count", "u4"), ("id", "u8"), ("address", "u8", _ADDRESSES)])


class AddressTree(NamedTuple):
    """A node for each frame, with an address in the process of `rank`."""

    rank: Array
    address: Array
    parent: Array  # A node, NONE or LOST.


class WrittenPaths(Protocol):
    path_records: Array
    path_rank: Array


def address_tree(
    trace: WrittenPaths, rank: Array, path: Array, address: Array
) -> tuple[AddressTree, Array]:
    """With the innermost node of each `path`, as a sample with that `address` holds it."""
    has_leaf, named = path >= PATH_HAS_LEAF, path % PATH_HAS_LEAF
    own, first = group_ids(rank[~has_leaf], named[~has_leaf], address[~has_leaf])
    leaves = np.flatnonzero(~has_leaf)[first]
    written_rank, caller, written, ids = _written(trace)
    ranks, callers = np.append(written_rank, rank[leaves]), np.append(caller, named[leaves])
    found = _nodes(written_rank, ids, np.append(ranks, rank), np.append(callers, named))
    parent, innermost = np.split(found, [len(ranks)])
    innermost[~has_leaf] = len(ids) + own
    return AddressTree(ranks, np.append(written, address[leaves]), parent), innermost


def frames_of(tree: AddressTree, innermost: Array, deepest: int) -> Array:
    """A row for each frame of these paths from the innermost on, with NONE beyond their ends."""
    frames = [np.maximum(innermost, NONE)]
    while len(frames) < deepest and (frames[-1] >= 0).any():
        frames.append(np.maximum(lookup(tree.parent, frames[-1]), NONE))
    return np.array(frames)


def _written(trace: WrittenPaths) -> tuple[Array, ...]:
    """Once for each path: its rank, its caller's id, its last address and its own id."""
    records, parts = trace.path_records.view(_PATH), []
    caller = records["id"]
    for step, address in enumerate(records["address"].T):
        own, used = _id_after(caller, address), records["count"] > step
        words = (each[used].view(np.int64) for each in (caller, address, own))
        parts.append((trace.path_rank[used], *words))
        caller = own
    columns = [*map(np.concatenate, zip(*parts, strict=True))]
    first = group_ids(columns[0], columns[-1])[1]
    return tuple(column[first] for column in columns)


def _id_after(caller: Array, address: Array) -> Array:
    mixed = (caller * np.uint64(0x9E3779B97F4A7C15) ^ address) * np.uint64(0xFF51AFD7ED558CCD)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xC4CEB9FE1A85EC53)
    return np.asarray(mixed >> np.uint64(64 - _ID_BITS))


def _nodes(rank: Array, ids: Array, asked_rank: Array, asked: Array) -> Array:
    """A path is missing if the thread that wrote it could write no more."""
    group, first = group_ids(np.append(rank, asked_rank), np.append(ids, asked))
    node = first[group[len(ids) :]]
    return np.where(asked == PATH_WHOLE, NONE, np.where(node < len(ids), node, LOST))


def merged(parent: Array, label: Array) -> tuple[Array, Array]:
    """Number the nodes so that those with the same labels all the way up are one, callers first.

    Returns each node's number, and a node for each number. In a damaged file, a node may lead to
    no root, and then it gets LOST.
    """
    number, examples = np.full(len(parent), LOST), [np.zeros(0, np.int64)]
    level, waiting, count = np.flatnonzero(parent < 0), np.flatnonzero(parent >= 0), 0
    above = parent[level]
    while len(level):
        group, first = group_ids(above, label[level])
        number[level], count = count + group, count + len(first)
        examples.append(level[first])
        is_next = number[parent[waiting]] >= 0
        level, waiting = waiting[is_next], waiting[~is_next]
        above = number[parent[level]]
    return number, np.concatenate(examples)

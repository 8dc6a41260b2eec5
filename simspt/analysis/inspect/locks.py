"""The code that runs under a lock."""

from collections.abc import Iterable

import networkx as nx

from simspt.analysis.inspect.call_graph import CallGraph
from simspt.analysis.inspect.meanings import Purpose
from simspt.analysis.inspect.routines import Routine, Transfer, Way, blocks_at

_DEEPEST_WRAPPER = 3
_SIDES = (Purpose.LOCKS, Purpose.UNLOCKS)


def mark_locked(graph: CallGraph) -> dict[int, tuple[int, Transfer]]:
    """Fill in each routine's `locked`: the blocks on the way from a lock to an unlock.

    A function that only locks, or only unlocks, does that for its caller. For those that lock,
    this returns the function and the call that really take the lock.
    """
    roles: dict[int, Purpose] = {}
    origins: dict[int, tuple[int, Transfer]] = {}
    users = set(graph.making(*_SIDES))
    for _ in range(_DEEPEST_WRAPPER):
        for start in sorted(users - roles.keys()):
            takes, releases = (_doing(graph.routines[start], side, roles) for side in _SIDES)
            if bool(takes) != bool(releases):
                roles[start] = _SIDES[not takes]
                if takes:
                    origins[start] = origins.get(takes[0].callee or 0, (start, takes[0]))
        users.update(caller for start in roles for caller in graph.direct.predecessors(start))
    for start in users:
        routine = graph.routines[start]
        takes, releases = (_doing(routine, side, roles) for side in _SIDES)
        if takes and releases:
            following = blocks_at(graph.index, start).following
            _mark(routine, following, takes, {each.block for each in releases})
    return origins


def _doing(routine: Routine, side: Purpose, roles: dict[int, Purpose]) -> list[Transfer]:
    return [
        each
        for each in routine.transfers
        if each.way in (Way.CALL, Way.TAIL)
        and (each.meaning.purpose if each.meaning else roles.get(each.callee or 0)) is side
    ]


def _mark(
    routine: Routine, following: list[list[int]], takes: list[Transfer], releases: set[int]
) -> None:
    """Both ends count, as a lock and its unlock may each be under a condition."""
    flow = nx.DiGraph((a, b) for a, ways in enumerate(following) for b in ways if a not in releases)
    flow.add_nodes_from(range(len(following)))
    for take in takes:
        onward = nx.restricted_view(flow, [take.block], [])
        after = _reached(onward, (to for to in following[take.block] if to != take.block))
        before = _reached(onward.reverse(copy=False), releases & after)
        routine.locked.update(dict.fromkeys(after & before, take))


def _reached(flow: nx.DiGraph, starts: Iterable[int]) -> set[int]:
    return {block for layer in nx.bfs_layers(flow, list(starts)) for block in layer}

"""Sites that only hold others. `main` gains the most of any subtree, but that is no advice."""

import re
from collections.abc import Sequence

import numpy as np

from simspt.analysis.pooling import mean
from simspt.analysis.sites import ChangedWork
from simspt.graph.deriving import NEARLY_ALL
from simspt.graph.sites import Site
from simspt.support.arrays import Array

_OWN_SHARE = 0.25
_OWN_SHARE_OF_A_LOOP = 0.75  # Which includes the functions that it calls, up to their loops.
_EVERYTHING = 0.98  # Of the sampled time.
_PASSED_ON = 0.95  # Of a site's time, which another lies in and has nothing beside.
_MOST_COMPARED = 512
_ENTRY = re.compile(
    r"under:(main|MAIN__|_start|__libc_start\w+|_*clone3?|start_thread|gomp_thread_start|<module>)"
)


def wrappers(recordings: Sequence[ChangedWork]) -> Array:
    """True for each site that is no advice, as it only leads to others."""
    graph, kinds = recordings[0].bursts.graph, recordings[0].bursts.kinds
    has_little = _has_little_of_its_own(recordings)
    # What holds tasks is the program that they all run.
    found = has_little & np.isin(kinds, ["region", "line"]) & graph.ordered
    if graph.stacks is not None:
        found |= _holding(recordings, NEARLY_ALL) | (has_little & _passes_on(recordings[0]))
    return np.asarray(found)


def whole_programs(recordings: Sequence[ChangedWork]) -> Array:
    """True for the subtrees and loops that are the whole program, or a whole thread's start."""
    return _holding(recordings, _EVERYTHING)


def _holding(recordings: Sequence[ChangedWork], share: float) -> Array:
    graph, kinds = recordings[0].bursts.graph, recordings[0].bursts.kinds
    whole = mean(each.site_time for each in recordings)
    has_little = _has_little_of_its_own(recordings)
    is_large = np.isin(kinds, ["under", "loop"]) & (
        whole >= share * whole[kinds == "function"].sum()
    )
    return np.asarray(has_little & (is_large | np.array([*map(_is_entry, graph.sites)], bool)))


def _has_little_of_its_own(recordings: Sequence[ChangedWork]) -> Array:
    share = np.where(recordings[0].bursts.kinds == "loop", _OWN_SHARE_OF_A_LOOP, _OWN_SHARE)
    whole = mean(each.site_time for each in recordings)
    return np.asarray(mean(each.own_time for each in recordings) < share * whole)


def _is_entry(site: Site) -> bool:
    return site.kind == "under" and bool(_ENTRY.fullmatch(site.name))


def _passes_on(work: ChangedWork) -> Array:
    """True for a subtree or loop that is hardly more than one further in."""
    stacks, kinds, time = work.bursts.graph.stacks, work.bursts.kinds, work.site_time
    assert stacks is not None
    found, by_stack = np.zeros(len(kinds), bool), work.by_stack(work.work)
    for kind in ("under", "loop"):
        sites = np.flatnonzero(
            (kinds == kind)[: stacks.first_pair] & (time[: stacks.first_pair] > 0)
        )
        sites = sites[np.argsort(-time[sites], kind="stable")[:_MOST_COMPARED]]
        members = stacks.members[:, sites]
        common = (members.T @ members.multiply(by_stack[:, None])).toarray()
        is_same = common >= _PASSED_ON * np.maximum.outer(time[sites], time[sites])
        # Sites are numbered with callers first, and the sort has kept equal ones in that order.
        found[sites] = np.triu(is_same, 1).any(axis=1)
    return found

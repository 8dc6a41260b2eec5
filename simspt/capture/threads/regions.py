"""The regions that are open during each operation's work."""

from typing import NamedTuple

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.threads.events import Detail, Details, Events, RegionSort
from simspt.graph.tables import NONE, Contexts
from simspt.support.arrays import Array, lookup
from simspt.support.text import counted

_OPENMP_NAMES = ("", "omp_parallel", "omp_task")


class Regions(NamedTuple):
    contexts: Contexts
    context: Array  # By operation.
    entries: Array  # Operations that enter a region.
    entered: Array  # Their sites.
    repairs: list[str]


class _Tree:
    """Stacks of regions, each stored once."""

    def __init__(self) -> None:
        self.index: dict[tuple[int, int], int] = {}
        self.nodes: list[tuple[int, int]] = []

    def opened(self, context: int, site: int) -> int:
        if (context, site) not in self.index:
            self.index[context, site] = len(self.nodes)
            self.nodes.append((context, site))
        return self.index[context, site]

    def closed(self, context: int, site: int) -> int | None:
        """Regions that were opened inside it stay open. None if it is not open."""
        inner: list[int] = []
        while context != NONE:
            context, innermost = self.nodes[context]
            if innermost == site:
                for still_open in reversed(inner):
                    context = self.opened(context, still_open)
                return context
            inner.append(innermost)
        return None


def read_regions(events: Events, namer: Namer) -> Regions:
    marks, thread = events.details(Detail.OPEN, Detail.CLOSE), events.calls.thread
    site, opens, tree = _sites(events, namer, marks), marks.type == Detail.OPEN, _Tree()
    after, strays = _follow(events, marks, site, tree)
    last_mark = np.searchsorted(marks.op, np.arange(len(thread))) - 1
    last_mark[lookup(thread[marks.op], last_mark) != thread] = NONE
    parent, innermost = np.array(tree.nodes, np.int32).reshape(-1, 2).T
    repairs = []
    if strays:
        names = ", ".join(sorted({namer.sites.freeze()[stray].name for stray in set(strays)})[:4])
        repairs.append(
            f"Ignored {counted(len(strays), 'end')} of a region that the thread had not begun "
            f"({names})."
        )
    return Regions(
        Contexts(innermost, parent), lookup(after, last_mark), marks.op[opens], site[opens], repairs
    )


def _follow(events: Events, marks: Details, site: Array, tree: _Tree) -> tuple[Array, list[int]]:
    """The context after each mark. A team's workers are inside all that its leader is inside."""
    calls, after, strays = events.calls, np.full(len(site), NONE, np.int32), []
    thread, fork = calls.thread[marks.op], _fork_marks(events, marks)
    context = [NONE] * len(events.trace.thread_rank)
    own_contexts: list[list[int]] = [[] for _ in context]
    columns = (np.arange(len(site)), thread, site, marks.type == Detail.OPEN, marks.kind, fork)
    order = np.argsort(calls.start[marks.op], kind="stable")
    for row, who, region, opens, sort, leader in np.column_stack(columns)[order].tolist():
        if opens and sort != RegionSort.MARKED:
            own_contexts[who].append(context[who])
        if opens:
            inherits = leader != NONE and context[who] == NONE
            context[who] = tree.opened(int(after[leader]) if inherits else context[who], region)
        elif sort != RegionSort.MARKED and own_contexts[who]:
            context[who] = own_contexts[who].pop()
        elif (outer := tree.closed(context[who], region)) is not None:
            context[who] = outer
        else:
            strays.append(region)
        after[row] = context[who]
    return after, strays


def _fork_marks(events: Events, marks: Details) -> Array:
    """For a worker's entry, the last mark of its team's leader before the fork."""
    posts, thread = events.details(Detail.POST), events.calls.thread
    forks = np.isin(posts.key, marks.second)
    columns = (posts.rank[forks], posts.key[forks], posts.op[forks])
    fork_op = {(rank, key): op for rank, key, op in np.column_stack(columns).tolist()}
    keys = zip(marks.rank.tolist(), marks.second.tolist(), strict=True)
    op = np.array([fork_op.get(key, NONE) for key in keys], np.int64)
    mark = np.searchsorted(marks.op, op) - 1
    return np.where(lookup(thread[marks.op], mark) == lookup(thread, op), mark, NONE)


def _sites(events: Events, namer: Namer, marks: Details) -> Array:
    site, marked = np.empty(len(marks.op), np.int32), marks.kind == RegionSort.MARKED
    names = {int(key): "\t".join(name) for key, *name in events.logged("region")}
    keys, which = np.unique(marks.key[marked], return_inverse=True)
    sites = [namer.sites.add("region", names.get(key) or "[unnamed]") for key in keys.tolist()]
    site[marked] = np.array(sites, np.int32)[which]
    site[~marked] = namer.callers(
        "region", marks.rank[~marked], marks.key[~marked], _OPENMP_NAMES, marks.kind[~marked]
    )
    return site

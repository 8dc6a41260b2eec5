"""From the records of threads, locks, OpenMP and markers to edges, holds and regions."""

from dataclasses import replace

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.threads import links
from simspt.capture.threads.caveats import ThreadFigures, thread_figures
from simspt.capture.threads.doacross import doacross_links, with_fulfilments
from simspt.capture.threads.events import Act, Detail, Details, RegionSort, ThreadEvents
from simspt.capture.threads.gil import add_gil
from simspt.capture.threads.locks import condition_links, read_holds
from simspt.capture.threads.openmp import OpenmpPools
from simspt.capture.threads.ordered import turn_links, with_timely_passes
from simspt.capture.threads.python_locks import settle_python_locks
from simspt.capture.threads.semaphores import take_semaphore_holds
from simspt.capture.trace import Trace
from simspt.graph.draft import Draft, wake_edges
from simspt.graph.tables import Contexts, Edges, Holds, Ops
from simspt.support.arrays import NONE, Array, group_ids, lookup, starts_run
from simspt.support.text import counted

_OPENMP_NAMES = ("", "omp_parallel", "omp_task")


def add_threading(
    trace: Trace, namer: Namer, ops: Ops, draft: Draft, deadlines: Edges
) -> tuple[Ops, Array, OpenmpPools, ThreadFigures]:
    """Returns `ops` with their regions, those that left a barrier too soon, and pools to mark."""
    events = ThreadEvents(trace)
    ops = with_timely_passes(events, _add_regions(events, namer, ops, draft))
    ops = add_gil(events, namer, ops, draft)
    draft.add(wake_edges(ops, [settle_python_locks(events, ops, draft.sites.freeze())]))
    held = read_holds(events, namer)
    limited = take_semaphore_holds(events, ops, held.holds.lock.max(initial=NONE) + 1)
    keyed = with_fulfilments(events, links.keyed_links(events))
    ops, across = doacross_links(events, ops)
    turns = turn_links(events)
    stated = keyed, turns, across, links.joins(events), links.semaphores(events)
    edges = wake_edges(ops, [*stated, condition_links(events, held)])
    edges = edges.take(group_ids(edges.target, edges.source)[1])  # Each of them once.
    barriers, stranded = links.barriers(events)
    draft.add(barriers, edges, Holds.concatenate([held.holds, limited]))
    if abandoned := _abandoned(events):
        draft.provenance["abandoned_threads"] = abandoned
    return (
        ops,
        stranded,
        OpenmpPools(events, keyed, turns, across),
        thread_figures(events, edges, deadlines),
    )


def _abandoned(events: ThreadEvents) -> list[int]:
    """Threads that were still running when their process exited, and so did not hold it up."""
    calls, trace = events.calls, events.trace
    ended = calls.thread[events.doing(Act.END)]
    exited = np.array([process.exited for process in trace.processes])[trace.thread_rank]
    running = exited & ~starts_run(trace.thread_rank)
    running[ended] = False
    last_op = np.flatnonzero(np.roll(starts_run(calls.thread), -1))
    running &= ~np.isin(last_op, events.details(Detail.POST).op)  # OpenMP's idle workers.
    return np.flatnonzero(running).tolist()


def _add_regions(events: ThreadEvents, namer: Namer, ops: Ops, draft: Draft) -> Ops:
    """Returns `ops` with the regions that they enter, and those open during their work."""
    marks, thread = events.details(Detail.OPEN, Detail.CLOSE), events.calls.thread
    if not len(marks.op):
        return ops
    site, opens, tree = _sites(events, namer, marks), marks.type == Detail.OPEN, RegionTree()
    after, strays = _follow(events, marks, site, tree)
    last_mark = np.searchsorted(marks.op, np.arange(len(thread))) - 1
    last_mark[lookup(thread[marks.op], last_mark) != thread] = NONE
    parent, innermost = np.array(tree.nodes, np.int32).reshape(-1, 2).T
    draft.add(Contexts(innermost, parent))
    if strays:
        names = ", ".join(sorted({namer.sites.freeze()[stray].name for stray in set(strays)})[:4])
        draft.repairs.append(
            f"Ignored {counted(len(strays), 'end')} of a region that the thread had not begun "
            f"({names})."
        )
    visited = ops.site.copy()
    visited[marks.op[opens]] = site[opens]
    return replace(ops, site=visited, context=lookup(after, last_mark))


class RegionTree:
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


def _follow(
    events: ThreadEvents, marks: Details, site: Array, tree: RegionTree
) -> tuple[Array, list[int]]:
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
        if opens and sort == RegionSort.TASK:
            # Recursion would give each task a context of its own, too brief to have any sample.
            without = tree.closed(context[who], region)
            context[who] = context[who] if without is None else without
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


def _fork_marks(events: ThreadEvents, marks: Details) -> Array:
    """For a worker's entry, the last mark of its team's leader before the fork."""
    posts, thread = events.details(Detail.POST), events.calls.thread
    forks = np.isin(posts.key, marks.second)
    columns = (posts.rank[forks], posts.key[forks], posts.op[forks])
    fork_op = {(rank, key): op for rank, key, op in np.column_stack(columns).tolist()}
    keys = zip(marks.rank.tolist(), marks.second.tolist(), strict=True)
    op = np.array([fork_op.get(key, NONE) for key in keys], np.int64)
    mark = np.searchsorted(marks.op, op) - 1
    return np.where(lookup(thread[marks.op], mark) == lookup(thread, op), mark, NONE)


def _sites(events: ThreadEvents, namer: Namer, marks: Details) -> Array:
    site, marked = np.empty(len(marks.op), np.int32), marks.kind == RegionSort.MARKED
    names = {int(key): "\t".join(name) for key, *name in events.logged("region")}
    keys, which = np.unique(marks.key[marked], return_inverse=True)
    sites = [namer.sites.add("region", names.get(key) or "[unnamed]") for key in keys.tolist()]
    site[marked] = np.array(sites, np.int32)[which]
    site[~marked] = namer.callers(
        "region", marks.rank[~marked], marks.key[~marked], _OPENMP_NAMES, marks.kind[~marked]
    )
    return site

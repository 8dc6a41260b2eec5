"""What threads wait for: forks and joins, barriers, tasks and locks."""

from dataclasses import dataclass

import numpy as np

from simspt.formats.otf2.calls import FORK, JOIN, LOCK, Calls
from simspt.formats.otf2.records import UNDEFINED, Selection
from simspt.graph.sites import SiteTable
from simspt.graph.tables import NONE, CollectiveKind, EdgeKind, Edges, Holds, Members, OpKind
from simspt.kernels.traces import Nesting
from simspt.support.arrays import Array, group_ids, lookup, position_in_group, starts_run


@dataclass(frozen=True)
class Teams:
    """The records that begin and end a thread's part in a team."""

    event: Array
    begins: Array
    team: Array  # The fork, as an operation, of the team that it begins or ends.
    team_after: Array  # The same, for the team that the thread is in afterwards.


def find_teams(calls: Calls) -> Teams:
    found = calls.records.select("ThreadTeamBegin", "ThreadTeamEnd")
    event, begins = found.event, found.are("ThreadTeamBegin")
    op, thread = calls.op[event], calls.records.thread[event]
    # A worker belongs to the latest fork of its team. The fork may return after it has begun.
    forks = begins & (lookup(calls.nested.region, op) == FORK)
    fork_events = calls.records.select("ThreadFork").event
    opened = np.where(forks, lookup(fork_events, np.searchsorted(fork_events, event) - 1), event)
    time = calls.records.time[opened]
    group, _ = group_ids(calls.rank[event], found.fields[0])
    fork = lookup(calls.op[opened], _latest(forks, group, np.lexsort((~forks, time, group))))
    depth = np.cumsum(np.where(begins, 1, -1))

    def open_at(level: Array) -> Array:
        group, _ = group_ids(thread, np.where(begins, depth, level))
        return lookup(fork, _latest(begins, group, np.argsort(group, kind="stable")))

    return Teams(event, begins, open_at(depth + 1), open_at(depth))


def _latest(marked: Array, group: Array, order: Array) -> Array:
    """For each row, the last marked row of its group that is not after it in `order`."""
    place = np.maximum.accumulate(np.where(marked[order], np.arange(len(order)), NONE))
    row = np.empty(len(order), np.int64)
    row[order] = lookup(order, place)
    return np.where(lookup(group, row) == group, row, NONE)


def find_barriers(calls: Calls, teams: Teams) -> Members:
    """A thread arrives when it has run its last task there, which is its last operation there."""
    leaves = np.flatnonzero((calls.step == Nesting.LEAVE) & (calls.op != NONE))
    leaves = leaves[calls.has_role("barrier", "implicit barrier")[calls.op[leaves]]]
    thread = calls.records.thread[leaves]
    last = np.searchsorted(teams.event, leaves) - 1
    same_thread = lookup(calls.records.thread[teams.event], last) == thread
    team = np.where(same_thread, lookup(teams.team_after, last), NONE)
    op, thread, team = calls.op[leaves][team != NONE], thread[team != NONE], team[team != NONE]
    barrier, _ = group_ids(team, position_in_group(group_ids(team, thread)[0]))
    team_size = np.bincount(teams.team[teams.begins & (teams.team != NONE)])[team]
    whole = np.flatnonzero((np.bincount(barrier)[barrier] == team_size) & (team_size > 1))
    whole = whole[np.argsort(barrier[whole], kind="stable")]
    number = np.cumsum(starts_run(barrier[whole])) - 1
    return Members(number, np.array(CollectiveKind.THREAD_BARRIER), op[whole], op[whole])


def find_wakeups(calls: Calls, teams: Teams) -> Edges:
    op, ops = calls.op[teams.event], calls.nested.ops
    known = teams.team != NONE
    joins = known & ~teams.begins & (lookup(calls.nested.region, op) == JOIN)
    join_of = np.full(len(ops), NONE)
    join_of[teams.team[joins]] = op[joins]
    begins, ends = known & teams.begins, known & ~teams.begins
    pairs = [
        (teams.team[begins], op[begins]),
        (op[ends], join_of[teams.team[ends]]),
        _keyed(calls, "ThreadCreate", "ThreadBegin", keys=2),
        _keyed(calls, "ThreadEnd", "ThreadWait", keys=2),
        *_tasks(calls),
    ]
    pairs.append(_unclaimed_threads(calls, np.concatenate([target for _, target in pairs])))
    source, target = np.hstack([np.array(pair, np.int64) for pair in pairs])
    edges = Edges(source, target, np.array(EdgeKind.WAKES))
    edges = edges.take((source != NONE) & (target != NONE))
    # Some OpenMP runtimes report the end of a worker's part only when they next wake it.
    in_time = ops.start[edges.source] <= ops.end[edges.target]
    return edges.take(in_time & (ops.thread[edges.source] != ops.thread[edges.target]))


def _unclaimed_threads(calls: Calls, woken: Array) -> tuple[Array, Array]:
    """EZTrace does not say who starts a thread. Take the last call before it that could have."""
    ops, rank = calls.nested.ops, calls.archive.definitions.threads.rank
    begins = np.setdiff1d(np.flatnonzero(ops.kind == OpKind.BEGIN), woken)
    starters = np.flatnonzero(calls.named("fork|pthread_create") & (ops.visits > 0))
    op = np.concatenate([starters, begins])
    group, starts = rank[ops.thread[op]], np.arange(len(op)) < len(starters)
    starter = _latest(starts, group, np.lexsort((ops.start[op], group)))
    return lookup(op, starter[~starts]), begins


def _partners(calls: Calls, first: str, second: str, keys: int) -> tuple[Array, Array]:
    """Each event of the `first` kind with the next of the `second` that has the same keys."""
    found = calls.records.select(first, second)
    found = found.take(found.fields[0] != UNDEFINED)
    is_first = found.are(first)
    group, _ = group_ids(calls.rank[found.event], *found.fields[:keys])
    order = np.lexsort((~is_first, calls.records.time[found.event], group))
    this, following = order[:-1], order[1:]
    paired = is_first[this] & ~is_first[following] & (group[this] == group[following])
    return found.event[this[paired]], found.event[following[paired]]


def _keyed(calls: Calls, first: str, second: str, keys: int) -> tuple[Array, Array]:
    before, after = _partners(calls, first, second, keys)
    return calls.op[before], calls.op[after]


def _tasks(calls: Calls) -> list[tuple[Array, Array]]:
    """A task starts after its creation, and ends before its creator's next taskwait does."""
    created, completed = _keyed(calls, "ThreadTaskCreate", "ThreadTaskComplete", keys=3)
    ops, awaiting = calls.nested.ops, np.full(len(created), NONE)
    waits = np.flatnonzero(calls.has_role("taskwait"))
    for thread in np.unique(ops.thread[created]):
        rows, own = (
            np.flatnonzero(ops.thread[created] == thread),
            waits[ops.thread[waits] == thread],
        )
        following = np.searchsorted(ops.end[own], ops.start[completed[rows]], side="right")
        awaiting[rows] = np.append(own, NONE)[following]
    return [_keyed(calls, "ThreadTaskCreate", "ThreadTaskSwitch", keys=3), (completed, awaiting)]


def find_holds(calls: Calls, sites: SiteTable) -> tuple[Holds, int]:
    """The locks held, and the number of lock records that make no hold."""
    found = calls.records.select("ThreadAcquireLock", "ThreadReleaseLock")
    outermost = _outermost(calls, found)
    this, following = outermost[:-1], outermost[1:]
    lock, _ = group_ids(calls.rank[found.event], found.fields[0], found.fields[1])
    op, takes = calls.op[found.event], found.are("ThreadAcquireLock")
    thread = calls.records.thread[found.event]
    paired = takes[this] & ~takes[following] & (op[this] < op[following])
    paired &= (lock[this] == lock[following]) & (thread[this] == thread[following])
    acquire, release = op[this[paired]], op[following[paired]]
    call_sites, known = calls.nested.ops.site[acquire], sites.freeze()
    distinct, first, which = np.unique(call_sites, return_index=True, return_inverse=True)
    lock_sites = []
    for site, row in zip(distinct, first, strict=True):
        call, index = known[site], calls.nested.region[acquire[row]]
        region = calls.regions[index]
        name = region.name if "@" in region.name else call.name  # "!$omp critical @file:line"
        lock_sites.append(
            sites.add(
                "lock", name, function=call.function, call=None if index == LOCK else call.call,
                file=region.file, line=region.line,
            )
        )  # fmt: skip
    numbers = np.unique(lock[this[paired]], return_inverse=True)[1]
    holds = Holds(numbers, acquire, release, np.array(lock_sites, np.int32)[which])
    return holds, len(outermost) - 2 * len(holds)


def _outermost(calls: Calls, found: Selection) -> Array:
    """The rows by thread and lock, less those that take a nested lock again or let that go."""
    group, _ = group_ids(calls.records.thread[found.event], found.fields[0], found.fields[1])
    order = np.argsort(group, kind="stable")
    takes, turn = found.are("ThreadAcquireLock")[order], found.fields[2, order]
    # Taking a nested lock again keeps its turn.
    first_of_run = starts_run(group[order]) | starts_run(turn) | starts_run(takes)
    return np.asarray(order[np.where(takes, first_of_run, np.roll(first_of_run, -1))])

"""What threads wait for: forks and joins, barriers, tasks and locks."""

from dataclasses import dataclass

import numpy as np

from simspt.formats.nesting import latest_marked
from simspt.formats.otf2.calls import FORK, JOIN, LOCK, Otf2Calls
from simspt.formats.otf2.library import UNDEFINED
from simspt.graph.draft import Draft, Pairs, closed_pairs, thread_barriers, wake_edges
from simspt.graph.sites import SiteTable
from simspt.graph.tables import Edges, Holds, Members, OpKind
from simspt.kernels.traces import Nesting
from simspt.support.arrays import NONE, Array, group_ids, lookup, position_in_group, starts_run


@dataclass(frozen=True)
class Teams:
    """The records that begin and end a thread's part in a team."""

    event: Array
    begins: Array
    team: Array  # The fork, as an operation, of the team that it begins or ends.
    team_after: Array  # The same, for the team that the thread is in afterwards.


def find_teams(calls: Otf2Calls) -> Teams:
    found = calls.archive.select("ThreadTeamBegin", "ThreadTeamEnd")
    event, begins = found.event, found.are("ThreadTeamBegin")
    op, thread = calls.op[event], calls.archive.thread[event]
    # A worker belongs to the latest fork of its team. The fork may return after it has begun.
    forks = begins & (lookup(calls.region, op) == FORK)
    fork_events = calls.archive.select("ThreadFork").event
    opened = np.where(forks, lookup(fork_events, np.searchsorted(fork_events, event) - 1), event)
    time = calls.archive.time[opened]
    group, _ = group_ids(calls.rank[event], found.fields[0])
    fork = lookup(calls.op[opened], latest_marked(forks, group, np.lexsort((~forks, time, group))))
    depth = np.cumsum(np.where(begins, 1, -1))

    def open_at(level: Array) -> Array:
        group, _ = group_ids(thread, np.where(begins, depth, level))
        return lookup(fork, latest_marked(begins, group, np.argsort(group, kind="stable")))

    return Teams(event, begins, open_at(depth + 1), open_at(depth))


def find_barriers(calls: Otf2Calls, teams: Teams) -> Members:
    """A thread arrives when it has run its last task there, which is its last operation there."""
    leaves = np.flatnonzero((calls.step == Nesting.LEAVE) & (calls.op != NONE))
    leaves = leaves[calls.has_role("barrier", "implicit barrier")[calls.op[leaves]]]
    thread = calls.archive.thread[leaves]
    last = np.searchsorted(teams.event, leaves) - 1
    same_thread = lookup(calls.archive.thread[teams.event], last) == thread
    team = np.where(same_thread, lookup(teams.team_after, last), NONE)
    op, thread, team = calls.op[leaves][team != NONE], thread[team != NONE], team[team != NONE]
    barrier, _ = group_ids(team, position_in_group(group_ids(team, thread)[0]))
    team_size = np.bincount(teams.team[teams.begins & (teams.team != NONE)])[team]
    whole = (np.bincount(barrier)[barrier] == team_size) & (team_size > 1)
    return thread_barriers(barrier[whole], op[whole])


def find_wakeups(calls: Otf2Calls, teams: Teams) -> Edges:
    op, ops = calls.op[teams.event], calls.ops
    known = teams.team != NONE
    joins = known & ~teams.begins & (lookup(calls.region, op) == JOIN)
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
    return wake_edges(ops, pairs)


def _unclaimed_threads(calls: Otf2Calls, woken: Array) -> Pairs:
    """EZTrace does not say who starts a thread. Take the last call before it that could have."""
    ops, rank = calls.ops, calls.archive.definitions.threads.rank
    begins = np.setdiff1d(np.flatnonzero(ops.kind == OpKind.BEGIN), woken)
    starters = np.flatnonzero(calls.named("fork|pthread_create") & (ops.visits > 0))
    op = np.concatenate([starters, begins])
    group, starts = rank[ops.thread[op]], np.arange(len(op)) < len(starters)
    starter = latest_marked(starts, group, np.lexsort((ops.start[op], group)))
    return lookup(op, starter[~starts]), begins


def _keyed(calls: Otf2Calls, first: str, second: str, keys: int) -> Pairs:
    """The call of each record of the `first` kind, and of the next `second` with the same keys."""
    found = calls.archive.select(first, second)
    found = found.take(found.fields[0] != UNDEFINED)
    is_first, op = found.are(first), calls.op[found.event]
    group, _ = group_ids(calls.rank[found.event], *found.fields[:keys])
    order = np.lexsort((~is_first, calls.archive.time[found.event], group))
    before, after = closed_pairs(order, is_first, group)
    return op[before], op[after]


def _tasks(calls: Otf2Calls) -> list[Pairs]:
    """A task starts after its creation, and ends before its creator's next taskwait does."""
    created, completed = _keyed(calls, "ThreadTaskCreate", "ThreadTaskComplete", keys=3)
    ops, awaiting = calls.ops, np.full(len(created), NONE)
    waits = np.flatnonzero(calls.has_role("taskwait"))
    for thread in np.unique(ops.thread[created]):
        rows = np.flatnonzero(ops.thread[created] == thread)
        own = waits[ops.thread[waits] == thread]
        following = np.searchsorted(ops.end[own], ops.start[completed[rows]], side="right")
        awaiting[rows] = np.append(own, NONE)[following]
    return [_keyed(calls, "ThreadTaskCreate", "ThreadTaskSwitch", keys=3), (completed, awaiting)]


def find_holds(calls: Otf2Calls, draft: Draft) -> Holds:
    found = calls.archive.select("ThreadAcquireLock", "ThreadReleaseLock")
    op, takes = calls.op[found.event], found.are("ThreadAcquireLock")
    lock, _ = group_ids(calls.rank[found.event], *found.fields[:2])
    user, _ = group_ids(calls.archive.thread[found.event], lock)
    outermost = _outermost(user, takes, found.fields[2])
    taken, released = closed_pairs(outermost, takes, user)
    is_held = op[taken] < op[released]
    taken, released = taken[is_held], released[is_held]
    draft.ignored["unpaired locks"] = len(outermost) - 2 * len(taken)
    return Holds(
        lock=group_ids(lock[taken])[0],
        acquire=op[taken],
        release=op[released],
        site=_lock_sites(calls, op[taken], draft.sites),
    )


def _lock_sites(calls: Otf2Calls, acquire: Array, sites: SiteTable) -> Array:
    known = sites.freeze()

    def lock_site(op: int) -> int:
        site, region = known[calls.ops.site[op]], calls.regions[calls.region[op]]
        name = region.name if "@" in region.name else site.name  # "!$omp critical @file:line"
        call = None if calls.region[op] == LOCK else site.call
        return sites.add(
            "lock", name, function=site.function, call=call, file=region.file, line=region.line
        )

    which, first = group_ids(calls.ops.site[acquire])
    return np.array([lock_site(op) for op in acquire[first]], np.int32)[which]


def _outermost(user: Array, takes: Array, turn: Array) -> Array:
    """The rows by thread and lock, less those that take a nested lock again or let that go."""
    order = np.argsort(user, kind="stable")
    takes, turn = takes[order], turn[order]
    # Taking a nested lock again keeps its turn.
    first_of_run = starts_run(user[order]) | starts_run(turn) | starts_run(takes)
    return np.asarray(order[np.where(takes, first_of_run, np.roll(first_of_run, -1))])

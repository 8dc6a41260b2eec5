"""Each process from the call that started it to the call that found it ended."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from signal import SIGALRM, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGTERM

import numpy as np

from simspt.capture.records import Process
from simspt.capture.trees.events import ChannelUse, Deed, TreeEvents
from simspt.support.arrays import NONE, offsets

_FROM_OUTSIDE = (SIGHUP, SIGINT, SIGKILL, SIGALRM, SIGTERM)


@dataclass(eq=False)
class Life:
    """Its calls are operations, or NONE where they were not seen."""

    pid: int
    programs: list[int] = field(default_factory=list)  # The trace's processes, one for each exec.
    parent: "Life | None" = None
    spawn: int = NONE
    first: int = NONE
    last: int = NONE  # Its exit, or else its last call.
    reap: int = NONE
    exited: bool = False
    signal: int = 0  # That which killed it.
    in_background: bool = False
    any_would_do: bool = False  # For the call that reaped it.
    unfollowed: str = ""  # The program that it ran out of the probe's sight, after `last`.
    children: list["Life"] = field(default_factory=list)

    def subtree(self) -> Iterator["Life"]:
        waiting = [self]
        while waiting:
            yield (life := waiting.pop())
            waiting += life.children


class Lives:
    """`all` has the root first, and each parent before its children."""

    def __init__(self, events: TreeEvents) -> None:
        self._events, self._calls, trace = events, events.calls, events.trace
        self._processes = trace.processes
        main = offsets(trace.thread_rank, len(trace.processes))[:-1]
        bounds = offsets(events.calls.thread, len(trace.thread_rank))
        self._first: list[int] = bounds[main].tolist()
        self._last: list[int] = (bounds[main + 1] - 1).tolist()
        self._spawns: defaultdict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for op, program, pid, handle, *_ in self._deeds(Deed.SPAWN):
            self._spawns[program, pid].append((op, handle))
        self._execs = {program: op for op, program, *_ in self._deeds(Deed.EXEC)}
        self._exits = {program: (op, kind) for op, program, *_, kind in self._deeds(Deed.EXIT)}
        self._handles: dict[Life, int] = {}
        self.all: list[Life] = []
        self.of_program: list[Life] = []
        self.starts: list[tuple[int, int]] = []  # A call, and the program's first operation.
        index = {process: number for number, process in enumerate(trace.processes)}
        for program, process in enumerate(trace.processes):
            self._add(program, process, index.get(process.parent, NONE))  # type: ignore[arg-type]
        self._add_unfollowed()
        self._find_reaps()
        self._find_jobs_of_deaf_shells()
        self._find_subshells_in_background()

    def _deeds(self, deed: Deed) -> list[list[int]]:
        found = self._events.deeds(deed)
        rows = np.column_stack(
            [found.op, found.rank, found.key, found.second, found.third, found.kind]
        )
        return list(rows[np.argsort(self._calls.start[found.op], kind="stable")].tolist())

    def _add(self, program: int, process: Process, parent: int) -> None:
        first = self._first[program]
        if parent != NONE and self._processes[parent].pid == process.pid:
            life, cause = self.of_program[parent], self._execs.get(parent, self._last[parent])
        else:
            life = self._born(process.pid, parent)
            life.first = first
            cause = life.spawn = self._spawn_of(life, parent, self._calls.start[first])
            if cause == NONE and parent != NONE:
                cause = self._last_call_before(parent, self._calls.start[first])
        if cause != NONE:
            self.starts.append((cause, first))
        life.programs.append(program)
        life.last, in_background = self._exits.get(program, (self._last[program], False))
        life.exited, life.in_background = process.exited, bool(in_background)
        if process.pid in process.unfollowed:
            life.unfollowed = process.unfollowed[process.pid]
            life.last = self._execs.get(program, life.last)
        self.of_program.append(life)

    def _born(self, pid: int, parent: int) -> Life:
        life = Life(pid, parent=None if parent == NONE else self.of_program[parent])
        if life.parent:
            life.parent.children.append(life)
        self.all.append(life)
        return life

    def _spawn_of(self, life: Life, parent: int, began: float) -> int:
        """system and popen do not tell the pid, so their children go to them in turn."""
        start, unnamed = self._calls.start, self._spawns[parent, 0]
        if named := [op for op, _ in self._spawns[parent, life.pid] if start[op] <= began]:
            return named[-1]
        if not unnamed or start[unnamed[0][0]] > began:
            return NONE
        op, self._handles[life] = unnamed.pop(0)
        return op

    def _last_call_before(self, program: int, time: float) -> int:
        first, last = self._first[program], self._last[program]
        return first + max(int(np.searchsorted(self._calls.start[first : last + 1], time)) - 1, 0)

    def _add_unfollowed(self) -> None:
        for program, process in enumerate(self._processes):
            for pid, path in process.unfollowed.items():
                if pid != process.pid and (spawns := self._spawns[program, pid]):
                    life = self._born(pid, program)
                    life.spawn, life.unfollowed = spawns[-1][0], path

    def _find_reaps(self) -> None:
        waiting: defaultdict[tuple[Life | None, int, int], list[Life]] = defaultdict(list)
        for life in self.all:
            waiting[life.parent, life.pid, 0].append(life)
            if life in self._handles:
                waiting[life.parent, 0, self._handles[life]].append(life)
        for op, program, pid, handle, signal, any_would_do in self._deeds(Deed.REAP):
            if found := waiting[self.of_program[program], pid, handle]:
                life = found.pop(0)
                life.reap, life.signal, life.any_would_do = op, signal, bool(any_would_do)

    def _find_jobs_of_deaf_shells(self) -> None:
        """All children of a shell that ignores SIGINT do so too, so other signs must tell its jobs.

        It gives a job no input, and goes on to start more while that runs.
        """
        for parent in [life for life in self.all if life.in_background or not life.exited]:
            children = sorted(parent.children, key=lambda child: child.spawn)
            if not all(child.in_background for child in children if child.exited):
                continue
            for child, following in zip_longest(children, children[1:]):
                facts = (fact for each in child.programs for fact in self._processes[each].other)
                is_overtaken = following is not None and following.spawn < child.reap
                child.in_background = is_overtaken or ["detached"] in facts

    def _find_subshells_in_background(self) -> None:
        """One that runs commands of its own heeds SIGINT again, but still has no input."""
        for parent in (life for life in self.all if len(life.children) > 1):
            children, latest = sorted(parent.children, key=lambda child: child.spawn), NONE
            for child, following in zip_longest(children, children[1:]):
                own = [self._processes[each] for each in child.programs[:1]]
                overlaps = latest > child.spawn or bool(following and following.spawn < child.reap)
                is_detached = any(each.wrapper and ["detached"] in each.other for each in own)
                child.in_background |= is_detached and overlaps
                latest = max(latest, child.reap)

    def endings(self) -> Iterator[tuple[int, int]]:
        """The calls that each wait needed. A process that was killed did not hold it up."""
        kills: defaultdict[int, list[int]] = defaultdict(list)
        for op, _, pid, *_ in self._deeds(Deed.KILL):
            kills[abs(pid)].append(op)
        uses = self._events.uses(ChannelUse.READ, ChannelUse.WRITE)
        for life in self.all:
            if life.reap == NONE or life.unfollowed:
                continue
            since, until = self._calls.start[life.first], self._calls.end[life.reap]
            killers = [op for op in kills[life.pid] if since < self._calls.start[op] <= until]
            if killers:
                yield killers[0], life.reap
            if life.signal not in _FROM_OUTSIDE:
                yield life.last, life.reap
            if life.signal == SIGPIPE:
                written = uses.key[
                    (uses.kind == ChannelUse.WRITE) & (uses.rank == life.programs[-1])
                ]
                readers = np.unique(
                    uses.rank[(uses.kind == ChannelUse.READ) & np.isin(uses.key, written)]
                )
                yield from ((self.of_program[each].last, life.reap) for each in readers.tolist())

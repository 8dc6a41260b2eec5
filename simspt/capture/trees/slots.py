"""A parent that starts a child whenever any other ends, as `make -j` does, runs a pool.

Each of its slots becomes a thread, whose jobs start a child and wait for it. The parent waits only
where it left a slot idle, and so must have needed the very children that it was waiting for.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from simspt.capture.records import OpFlag
from simspt.capture.trees.events import Deed, TreeEvents
from simspt.capture.trees.lives import Life, Lives
from simspt.capture.trees.wiring import ProcessCrew, Wiring
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, among, ranges

_IDLE_NS = 3e6  # A slot that stays free for longer was not about to be filled.
_CALLS_TO_NOTICE = 3  # That a child has ended, such as a poll, before the call that reaps it.
_WITHOUT_DEPENDENCES = ("xargs",)


@dataclass
class _Start:
    child: Life
    since: int  # The parent's first operation after its previous spawn.
    reaped: list[Life]  # From there on.
    running: int  # How many others are, as it starts.
    is_gated: bool = False
    needs: list[Life] = field(default_factory=list)  # Those whose files it names.


class SlotFinder:
    def __init__(self, events: TreeEvents, lives: Lives, wiring: Wiring) -> None:
        self._events, self._lives, self._wiring = events, lives, wiring
        calls = self._calls = events.calls
        polls = self._is_poll = among(len(calls.kind), events.deeds(Deed.READY).op)
        self._polls = np.cumsum(polls | (calls.outcome == OpFlag.POLL_FAILED) | (calls.visits > 1))
        self._named: defaultdict[tuple[Life, bool], set[tuple[int, int]]] = defaultdict(set)
        files = events.deeds(Deed.FILE)
        columns = (column.tolist() for column in (files.rank, files.kind, files.key, files.second))
        for program, at_exit, *version in zip(*columns, strict=True):
            self._named[lives.of_program[program], bool(at_exit)].add(tuple(version))

    def crews(self, claimed: Array) -> Iterator[ProcessCrew]:
        """The operations that are `claimed` belong to other pools."""
        for number, parent in enumerate(self._lives.all):
            by_thread: defaultdict[int, list[Life]] = defaultdict(list)
            for child in parent.children:
                thread = self._calls.thread[child.spawn]
                is_own = (
                    NONE < child.spawn < child.reap and self._calls.thread[child.reap] == thread
                )
                if is_own and self._may_fill_slot(child):
                    by_thread[thread].append(child)
            for children in by_thread.values():
                for spell in self._spells(sorted(children, key=lambda child: child.spawn)):
                    if crew := self.crew_of(number, spell, claimed):
                        yield crew

    def crew_of(self, process: int, children: list[Life], claimed: Array) -> ProcessCrew | None:
        """The pool that ran these children of one thread, if one did. It claims what it uses."""
        starts = self._starts(children)
        span = slice(children[0].spawn, max(child.reap for child in children) + 1)
        if not self._is_pool(starts) or claimed[span].any():
            return None
        claimed[span] = True
        return self._crew(process, starts)

    def _spells(self, children: list[Life]) -> Iterator[list[Life]]:
        """Parted wherever the parent waited until no child was left, and so needed them all.

        One that polls may also find that all have ended at once, and simply fill its slots again.
        """
        starts, first = self._starts(children), 0
        for row, (start, following) in enumerate(zip_longest(starts, starts[1:])):
            if start.running or not start.reaped:
                continue
            has_polled = self._polls[start.child.spawn] > self._polls[start.since - 1]
            goes_on = following and following.running and not self._left_idle(start, was_full=True)
            if not (has_polled and goes_on):
                yield children[first:row]
                first = row
        yield children[first:]

    def _left_idle(self, start: _Start, *, was_full: bool) -> bool:
        """Whether a slot stayed free until the last child before this one ended."""
        calls, last = self._calls, start.reaped[-1]
        free_since = calls.end[start.reaped[0].reap if was_full else start.since - 1]
        ended = calls.start[last.last] if last.exited else calls.end[last.reap]
        return bool(ended > free_since + _IDLE_NS)

    def _may_depend(self, child: Life) -> bool:
        parent = self._events.trace.processes[self._events.rank[child.spawn]]
        return parent.program not in _WITHOUT_DEPENDENCES

    def _may_fill_slot(self, child: Life) -> bool:
        """Of the shells, only bash can wait for any of its background jobs."""
        parent = self._events.trace.processes[self._events.rank[child.spawn]]
        return not parent.wrapper or (parent.program == "bash" and child.in_background)

    def _starts(self, children: list[Life]) -> list[_Start]:
        coming = sorted(children, key=lambda child: -child.reap)
        starts: list[_Start] = []
        for child in children:
            reaped = []
            while coming[-1].reap < child.spawn:
                reaped.append(coming.pop())
            since, running = (starts[-1].child.spawn, starts[-1].running) if starts else (0, -1)
            starts.append(_Start(child, since + 1, reaped, running + 1 - len(reaped)))
        slots = max(start.running for start in starts) + 1
        for start in (start for start in starts if start.reaped):
            was_full = start.running + len(start.reaped) == slots
            start.is_gated = self._left_idle(start, was_full=was_full)
        return starts

    def _is_pool(self, starts: list[_Start]) -> bool:
        """A parent that polls takes any child too, if it ever takes them out of turn."""
        refills = [
            s for s in starts if s.reaped and not s.is_gated and s.running + len(s.reaped) > 1
        ]
        out_of_turn = (np.diff([start.child.reap for start in starts]) < 0).any()
        return any(
            start.reaped[0].any_would_do
            or (out_of_turn and self._polls[start.reaped[0].reap] > self._polls[start.since - 1])
            for start in refills
        )

    def _find_needs(self, starts: list[_Start]) -> None:
        makers: dict[tuple[int, int], Life] = {}
        for start in starts:
            lives = list(start.child.subtree())
            before, after = (
                set().union(*(self._named[life, at_exit] for life in lives))
                for at_exit in (False, True)
            )
            found = {makers[file]: None for file in sorted(before) if file in makers}
            start.needs = [maker for maker in found if maker.reap < start.child.spawn]
            for life in lives:
                for file in (after & self._named[life, True]) - self._named[life, False]:
                    makers.setdefault(file, start.child)

    def _crew(self, process: int, starts: list[_Start]) -> ProcessCrew:
        wiring, calls = self._wiring, self._calls
        self._find_needs(starts)
        first_spawn, slots = starts[0].child.spawn, max(start.running for start in starts) + 1
        threads = [wiring.add_thread(process, first_spawn)[0] for _ in range(slots)]
        slot_of: dict[Life, int] = {}
        begins: list[tuple[int, int]] = []
        free, takes = threads.copy(), []
        for start in starts:
            child, freed = start.child, [slot_of[other] for other in start.reaped]
            # A step that needs the one which just ended goes on in its slot, as one job.
            goes_on = bool(freed) and start.reaped[-1] in start.needs and not start.is_gated
            free += freed
            slot = slot_of[child] = free.pop(-1 if goes_on else 0)
            first = self._add_job(slot, start, begins)
            takes += [first] * (not goes_on)
        last_reap = max(start.child.reap for start in starts)
        for thread in threads:
            takes.append(wiring.add_op(thread, OpKind.SYNC, *[calls.end[last_reap]] * 2))
        wiring.unlink([first for _, first in begins])
        for link in begins:
            wiring.link(*link)
        self._let_parent_run_ahead(starts, last_reap)
        return ProcessCrew(takes, wiring.site[first_spawn], self._may_depend(starts[0].child))

    def _add_job(self, slot: int, start: _Start, begins: list[tuple[int, int]]) -> int:
        """What the parent does from finding the slot free to the spawn is part of the job.

        Where nothing moves, `begins` gets a link from the job to the child.
        """
        wiring, calls, child = self._wiring, self._calls, start.child
        holds = wiring.graph.holds
        before = start.reaped[-1].reap if start.reaped else child.spawn
        moves = before < child.spawn and not any(
            ((holds.acquire <= edge) & (edge < holds.release)).any()
            for edge in (before, child.spawn)
        )
        time = calls.end[before] if moves else calls.start[child.spawn]
        first = wiring.add_op(slot, OpKind.SYNC, time, time)
        wiring.link(before if moves else child.spawn, first)
        for other in start.needs:
            wiring.link(other.last, first)
        if moves:
            wiring.move(before + 1, child.spawn)
            time = calls.end[child.spawn]
        wait = wiring.add_op(
            slot, OpKind.SYNC, time, calls.end[child.reap], wiring.site[child.reap]
        )
        wiring.link(child.last, wait)
        wiring.wait_like(
            wait, range(max(child.reap - _CALLS_TO_NOTICE, child.spawn + 1), child.reap + 1)
        )
        if not moves:
            begins.append((wait, child.first))
        return first

    def _let_parent_run_ahead(self, starts: list[_Start], last_reap: int) -> None:
        wiring, events = self._wiring, self._events
        refills = [start for start in starts if start.reaped and not start.is_gated]
        since, until = np.array([(s.since, s.child.spawn) for s in refills]).T
        below = [p for start in starts for life in start.child.subtree() for p in life.programs]
        theirs = among(len(events.trace.processes), np.array(below, np.int64))[events.rank]
        ops = ranges(since, until - since)
        wiring.cut(wiring.into(ops) & theirs[wiring.source])
        waits = [other.reap for start in refills for other in start.reaped]
        waits += np.setdiff1d(ops[self._is_poll[ops]], wiring.target).tolist()
        wiring.start[waits] = self._calls.end[waits]  # The slots wait instead.
        wiring.unlink(waits)
        for start in starts:
            wiring.link(start.child.last, last_reap)

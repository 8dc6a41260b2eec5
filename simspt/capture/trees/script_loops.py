"""A script that runs `sleep` again and again until another process ends, as in `until [ -f x ]`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from simspt.capture.trees.events import TreeEvents
from simspt.capture.trees.lives import Life, Lives
from simspt.capture.trees.wiring import Wiring
from simspt.graph.calls import LIKELY_WAIT_LOOP
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import CpuTimes
from simspt.graph.sites import SiteTable
from simspt.support.arrays import NONE, Array, among, lookup, ranges

_LOOK_NS = 15e6  # A test may start some processes of its own.
_EXITING_NS = 2e6


class _ScriptLoop(NamedTuple):
    first: int  # The call that starts the first nap, and the one that finds the last ended.
    last: int
    children: list[Life]


class ScriptLoops:
    """Each becomes one wait loop. Its children go on as recorded, and hold nothing up."""

    def __init__(self, events: TreeEvents, lives: Lives, wiring: Wiring, sites: SiteTable) -> None:
        self._calls, self._processes = events.calls, events.trace.processes
        self._loops: list[_ScriptLoop] = []
        naps = {life for life in lives.all if self._program(life) == "sleep"}
        enders = [life for life in lives.all if life.exited]
        ended = self._calls.start[[life.last for life in enders]]
        for parent in (life for life in lives.all if not naps.isdisjoint(life.children)):
            found = []
            for commands in self._turns(parent, naps):
                inner = {life for child in commands for life in child.subtree()}
                since, until = self._last_turn(commands, naps)
                rows = np.flatnonzero((since <= ended) & (ended <= until))
                causes = [enders[row] for row in rows if enders[row] not in inner]
                if causes := [each for each in causes if self._runs_beside(each, parent, commands)]:
                    found.append((commands, max(causes, key=lambda e: self._calls.start[e.last])))
            if sum(child in naps for commands, _ in found for child in commands) < 2:
                continue
            for commands, cause in found:
                loop = _ScriptLoop(commands[0].spawn, commands[-1].reap, commands)
                wiring.drop(wiring.into(np.arange(loop.first + 1, loop.last + 1)))
                wiring.link(cause.last, loop.last)
                wiring.site[loop.last] = sites.call(LIKELY_WAIT_LOOP, self._program(parent))
                self._loops.append(loop)

    @property
    def programs(self) -> list[int]:
        lives = (life for loop in self._loops for one in loop.children for life in one.subtree())
        return [program for life in lives for program in life.programs]

    def covering(self, count: int) -> Array:
        """True for the operations of the loops, among that many."""
        first, last = np.array([each[:2] for each in self._loops], int).reshape(-1, 2).T
        return among(count, ranges(first, last + 1 - first))

    def _program(self, life: Life) -> str:
        return self._processes[life.programs[-1]].program if life.programs else ""

    def _turns(self, parent: Life, naps: set[Life]) -> Iterator[list[Life]]:
        """Commands from one `sleep` to a later one of its length, with only brief tests between."""
        calls, children = self._calls, sorted(parent.children, key=lambda child: child.spawn)
        if not self._processes[parent.programs[-1]].wrapper:
            return
        rows = [
            row
            for row, child in enumerate(children)
            if child in naps and NONE < child.spawn < child.reap and not child.in_background
        ]
        first = rows[0] if rows else NONE
        for row, following in pairwise([*rows, NONE]):
            nap, between = children[row], children[row + 1 : following]
            goes_on = following != NONE and not any(child.in_background for child in between)
            goes_on &= calls.start[children[following].spawn] - calls.end[nap.reap] < _LOOK_NS
            if not goes_on:
                yield children[first : row + 1]
                first = following

    def _last_turn(self, commands: list[Life], naps: set[Life]) -> tuple[float, float]:
        """From the test that last failed."""
        calls, own = self._calls, [child for child in commands if child in naps]
        began = calls.end[own[-2].reap] if len(own) > 1 else calls.start[own[-1].spawn] - _LOOK_NS
        return began - _EXITING_NS, calls.end[own[-1].reap]

    def _runs_beside(self, life: Life, script: Life, commands: list[Life]) -> bool:
        """Whether it is part of something that was started before the loop, and went on."""
        while life.parent and life.spawn != NONE:
            if life.parent is script:
                return life.spawn < commands[0].spawn and life.in_background
            if self._calls.start[life.spawn] < self._calls.start[commands[0].spawn]:
                return True
            life = life.parent
        return False

    def collapsed_in(self, graph: Graph, index: Array) -> Graph:
        """All its time is the work of its last operation. `index` finds the operations."""
        first, last = (
            lookup(index, np.array([each[:2] for each in self._loops], int).ravel())
            .reshape(-1, 2)
            .T
        )
        first, last = (each[(first != NONE) & (last != NONE)] for each in (first, last))
        if not len(first):
            return graph
        ops, inner = graph.ops, ranges(first + 1, last - first)
        start, end, work = ops.start.copy(), ops.end.copy(), ops.work.copy()
        start[inner] = end[inner] = ops.end[first].repeat(last - first)
        work[inner] = 0
        start[last] = end[last] = ops.end[last]
        work[last] = ops.end[last] - ops.end[first]
        is_inner = among(len(ops), inner)
        asleep = CpuTimes(op=last, blocked=work[last])
        times = CpuTimes.concatenate([graph.cpu_times.take(~is_inner[graph.cpu_times.op]), asleep])
        return replace(
            graph,
            ops=replace(ops, start=start, end=end, work=work),
            samples=graph.samples.take(~is_inner[graph.samples.op]),
            cpu_times=times.take(np.argsort(times.op, kind="stable")),
        )

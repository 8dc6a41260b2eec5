"""How often each function is entered, and in what setting, estimated through the call graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy import sparse

from simspt.analysis.inspect import odds
from simspt.analysis.inspect.call_graph import CallGraph
from simspt.analysis.inspect.meanings import Purpose
from simspt.analysis.inspect.routines import Routine, Transfer, Way
from simspt.support.arrays import NONE, Array

_STEP_TURNS = 4.0  # A loop that synchronises is likely to be the program's main loop.
_CHORE_TURNS = 4.0  # One that handles text is not.
_SERIAL_WEIGHT = 4.0  # While one rank or thread works, the others wait.
_THREADS = 4.0
_ODDS = {Way.COLD: 1e-3, Way.ADDRESS: 0.1}
_UNREACHED = 1e-3  # The entries of a function that nothing is seen to call.
_MOST_THROUGH_POINTER = 1e3  # Such calls can close cycles that no run goes round.
# Errors multiply along a chain of guesses, so past this many entries only a power of them counts.
_SURE_ENTRIES, _DAMPING = 1e3, 0.25
_ROUNDS = 80
_OF_ONE_THREAD = ("locked", "one_thread")  # These settings do not pass to code that runs elsewhere.
_ELSEWHERE = (Way.TEAM, Way.THREAD, Way.ADDRESS)


class Setting(NamedTuple):
    """The shares of some code's runs that are of each sort."""

    locked: float
    one_rank: float
    one_thread: float
    in_team: float
    in_thread: float
    in_step: float


@dataclass
class Chain:
    """The likeliest way in which a function is reached."""

    calls: list[tuple[Routine, Transfer]] = field(default_factory=list)  # The outermost first.

    @property
    def depth(self) -> int:
        return sum(routine.depth(call.block) for routine, call in self.calls)


class StaticProfile:
    def __init__(self, graph: CallGraph) -> None:
        self.graph = graph
        self._stepping = {s: self._loops_with_steps(r) for s, r in graph.routines.items()}
        self._runs = {start: self._block_runs(r) for start, r in graph.routines.items()}
        self._node = {start: node for node, start in enumerate(graph.routines)}
        self._pointers: dict[int, int] = {}  # They are nodes too, after the functions.
        self._edges = list(self._all_edges())
        self._solve()
        teams = [r for r in graph.routines.values() if any(t.way is Way.TEAM for t in r.transfers)]
        self.has_teams = any(r.binary is graph.index.binaries[0] for r in teams)

    def _loops_with_steps(self, routine: Routine) -> set[int]:
        steps = filter(self.graph.is_step, routine.transfers)
        return {loop for step in steps for loop in routine.around(step.block)}

    def _block_runs(self, routine: Routine) -> Array:
        """In one call of the function."""
        chores = {
            routine.loop_of[each.block]
            for each in routine.transfers
            if each.meaning and each.meaning.purpose is Purpose.CHORE
            if routine.chances[each.block] > 0.01
        }
        stepping, turns = self._stepping[routine.start], [1.0] * (len(routine.loops) + 1)
        for index, (loop, fixed) in enumerate(zip(routine.loops, routine.turns, strict=True)):
            own = _CHORE_TURNS if index in chores else odds.USUAL_TURNS
            if index in stepping and loop.parent == NONE:
                own = odds.USUAL_TURNS * _STEP_TURNS
            turns[index] = min(turns[loop.parent] * min(own, fixed or own), 1e30)
        return np.asarray(np.array(routine.chances) * np.array(turns)[routine.loop_of])

    def _all_edges(self) -> Iterator[tuple[int, int, float, Routine | None, Transfer | None]]:
        graph, recursive = self.graph, self.graph.recursive_calls()
        for start, routine in graph.routines.items():
            for each in routine.transfers:
                if each.pointer is not None:
                    to = self._pointers.setdefault(
                        each.pointer, len(self._node) + len(self._pointers)
                    )
                elif each.callee in self._node and (start, each.callee) not in recursive:
                    to = self._node[each.callee]
                else:
                    continue
                runs = float(self._runs[start][each.block])
                if each.way is Way.THREAD:  # Threads share the work, however many there are.
                    runs = _THREADS * routine.chances[each.block]
                elif each.way is Way.ADDRESS:
                    runs = routine.chances[each.block]
                yield self._node[start], to, runs * _ODDS.get(each.way, 1.0), routine, each
        for pointer, node in self._pointers.items():
            targets = graph.targets(pointer)
            for start in targets:
                yield node, self._node[start], 1 / len(targets), None, None

    def _own_setting(self, routine: Routine, block: int, way: Way = Way.CALL) -> Setting:
        alone = routine.alone.get(block)
        in_step = any(loop in self._stepping[routine.start] for loop in routine.around(block))
        sorts = alone == "rank", alone == "thread", way is Way.TEAM, way is Way.THREAD
        return Setting(block in routine.locked, *sorts, in_step)

    def _solve(self) -> None:
        size = len(self._node) + len(self._pointers)
        caller, callee, runs = np.array([edge[:3] for edge in self._edges]).reshape(-1, 3).T
        caller, callee = caller.astype(np.int64), callee.astype(np.int64)
        seeds = self._seeds(size, callee)
        calls = sparse.csr_array((runs, (callee, caller)), (size, size))
        most = np.where(np.arange(size) < len(self._node), 1e30, _MOST_THROUGH_POINTER)
        entries = seeds
        for _ in range(_ROUNDS):
            entries = np.minimum(seeds + calls @ entries, most)
        flow = runs * entries[caller]
        inflow = np.maximum(seeds + np.bincount(callee, flow, size), 1e-300)
        share, sorts = flow / inflow[callee], len(Setting._fields)
        own = [
            self._own_setting(routine, call.block, call.way) if routine and call else [0] * sorts
            for *_, routine, call in self._edges
        ]
        stays = np.array([not call or call.way not in _ELSEWHERE for *_, call in self._edges])
        self._entries, self._settings = entries, np.zeros((size, sorts))
        for sort, is_so in enumerate(np.array(own, float).reshape(-1, sorts).T):
            begun = np.bincount(callee, share * is_so, size)
            passes = 1 - is_so
            if Setting._fields[sort] in _OF_ONE_THREAD:
                begun, passes = np.bincount(callee, share * is_so * stays, size), passes * stays
            passed = sparse.csr_array((share * passes, (callee, caller)), (size, size))
            shares = begun
            for _ in range(_ROUNDS):
                shares = begun + passed @ shares
            self._settings[:, sort] = shares
        # What a call costs in all. Pointers are left out, as they would close cycles.
        is_direct = [
            bool(call and call.callee and call.way is not Way.ADDRESS) for *_, call in self._edges
        ]
        callees = sparse.csr_array((runs * is_direct, (caller, callee)), (size, size))
        alone = np.zeros(size)
        alone[: len(self._node)] = [self.runs(r) @ r.costs for r in self.graph.routines.values()]
        self._totals = alone
        for _ in range(_ROUNDS):
            self._totals = np.minimum(alone + callees @ self._totals, 1e30)
        self._find_chains(share, seeds / inflow)

    def _seeds(self, size: int, callee: Array) -> Array:
        """A program starts in `main`, and a library in any function that it offers."""
        graph, seeds = self.graph, np.zeros(size)
        first, is_called = graph.index.binaries[0], np.bincount(callee, minlength=size) > 0
        offered = set(first.code.linkage.exports.values())
        for start, node in self._node.items():
            if graph.index.binary(start) is first:
                is_way_in = start in offered or not (offered or is_called[node])
                seeds[node] = 1.0 if is_way_in and not graph.main else _UNREACHED
        if graph.main:
            seeds[self._node[graph.main]] = 1.0
        return seeds

    def _find_chains(self, share: Array, seed_share: Array) -> None:
        self._likely = nx.DiGraph()
        self._likely.add_node(NONE)
        for node in np.flatnonzero(seed_share).tolist():
            self._likely.add_edge(NONE, node, weight=-np.log(seed_share[node]), edge=None)
        rows = np.flatnonzero(share > 1e-4)
        rows = rows[np.argsort(share[rows], kind="stable")]  # Of several, the last one stays.
        for row, weight in zip(rows.tolist(), np.abs(np.log(share[rows])).tolist(), strict=True):
            self._likely.add_edge(*self._edges[row][:2], weight=weight, edge=self._edges[row])
        self._paths = nx.single_source_dijkstra_path(self._likely, NONE)

    def chain(self, start: int) -> Chain:
        steps = pairwise(self._paths.get(self._node[start], ()))
        edges = filter(None, (self._likely.edges[step]["edge"] for step in steps))
        return Chain([(routine, call) for *_, routine, call in edges if routine])

    def setting(self, routine: Routine, block: int) -> Setting:
        inherited = self._settings[self._node[routine.start]]
        return Setting(*np.maximum(inherited, self._own_setting(routine, block)).tolist())

    def entries(self, start: int) -> float:
        return float(self._entries[self._node[start]])

    def runs(self, routine: Routine) -> Array:
        """Of each block, in one call."""
        return self._runs[routine.start]

    def weights(self, routine: Routine) -> Array:
        """Of each block: its work, with that counted more for which others wait."""
        inherited = Setting(*self._settings[self._node[routine.start]])
        between_teams = self.has_teams * inherited.in_step * (1 - inherited.in_team)
        serial = np.full(len(routine.costs), min(sum(inherited[:3]) + between_teams, 1.0))
        serial[[*routine.locked, *routine.alone]] = 1.0
        entries = self.entries(routine.start)
        entries = min(entries, _SURE_ENTRIES * (entries / _SURE_ENTRIES) ** _DAMPING)
        work = self.runs(routine) * routine.costs * entries
        return np.asarray(work * (1 + (_SERIAL_WEIGHT - 1) * serial))

    def weights_with_callees(self, routine: Routine) -> Array:
        costs = np.array(routine.costs)
        whole = costs.copy()
        for each in routine.transfers:
            if each.callee in self._node and each.way is not Way.ADDRESS:
                whole[each.block] += self._totals[self._node[each.callee]]
        return np.asarray(self.weights(routine) * whole / np.maximum(costs, 1))

"""How often each function is entered, and in what setting, estimated through the call graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy import sparse

from simspt.analysis.inspect.call_graph import CallGraph
from simspt.analysis.inspect.locks import mark_locked
from simspt.analysis.inspect.meanings import Purpose
from simspt.analysis.inspect.odds import USUAL_TURNS
from simspt.analysis.inspect.ranks import mark_alone
from simspt.analysis.inspect.routines import Routine, Transfer, Way
from simspt.support.arrays import NONE, Array

_STEP_TURNS = 4.0  # The outermost loop that synchronises is likely to be the program's main loop.
_CHORE_TURNS = 4.0  # One that handles text is not.
_SERIAL_WEIGHT = 4.0  # While one rank or thread works, the others wait.
_THREADS = 4.0
_ODDS = {Way.COLD: 1e-3, Way.ADDRESS: 0.1}
_UNREACHED = 1e-6  # The entries of a function that nothing is seen to call.
# Errors multiply along a chain of guesses, so past this only a power of a count is believed. That
# also bounds the cycles that calls through pointers close.
_SURE_COUNT, _DAMPING = 4096.0, 0.65
_FEW_TARGETS = 4  # A pointer with more says nothing of the setting in which they run.
_ROUNDS = 80
_RARE = 0.01  # Of a function's entries.
_OF_ONE_THREAD = ("locked", "one_thread")  # These settings do not pass to code that runs elsewhere.
_FRAMED = (Way.CALL, Way.TEAM)
_ELSEWHERE = (Way.TEAM, Way.THREAD, Way.ADDRESS)


class Setting(NamedTuple):
    """The shares of some code's runs that are of each sort."""

    locked: float
    one_rank: float
    one_thread: float
    in_team: float
    in_thread: float
    in_step: float


class _CallEdge(NamedTuple):
    caller: int
    callee: int
    runs: float  # In one call of the caller.
    routine: Routine | None = None  # None from a pointer to one of its targets.
    call: Transfer | None = None


class StaticProfile:
    def __init__(self, graph: CallGraph) -> None:
        self.graph, self.lock_wrappers = graph, mark_locked(graph)
        mark_alone(graph)
        self._stepping = {s: self._loops_with_steps(r) for s, r in graph.routines.items()}
        self._in_steps = self._called_in_steps()
        self._runs = {start: self._block_runs(r) for start, r in graph.routines.items()}
        self._node = {start: node for node, start in enumerate(graph.routines)}
        self._pointers: dict[int, int] = {}  # They are nodes too, after the functions.
        self._edges = list(self._all_edges())
        self._size = len(self._node) + len(self._pointers)
        self._caller = np.array([each.caller for each in self._edges], np.int64)
        self._callee = np.array([each.callee for each in self._edges], np.int64)
        runs, seeds = np.array([each.runs for each in self._edges]), self._seeds()
        self._entries = _settled(seeds, self._matrix(runs), _damped)
        flow = runs * self._entries[self._caller]
        inflow = np.maximum(seeds + np.bincount(self._callee, flow, self._size), 1e-300)
        self._settings = self._settings_by_node(share := flow / inflow[self._callee])
        self._share, self._edges_into = share, defaultdict[int, list[int]](list)
        for row in np.flatnonzero(share > _RARE).tolist():
            self._edges_into[self._edges[row].callee].append(row)
        self._totals = self._costs_with_callees(runs)
        self._likely = self._likely_calls(share, seeds / inflow)
        self._paths = nx.single_source_dijkstra_path(self._likely, NONE)
        teams = [r for r in graph.routines.values() if any(t.way is Way.TEAM for t in r.transfers)]
        self.has_teams = any(r.binary is graph.index.binaries[0] for r in teams)

    def _loops_with_steps(self, routine: Routine) -> set[int]:
        steps = filter(self.graph.is_step, routine.transfers)
        return {loop for step in steps for loop in routine.around(step.block)}

    def _called_in_steps(self) -> set[int]:
        graph = self.graph
        called = {
            each.callee
            for start, routine in graph.routines.items()
            for each in routine.transfers
            if each.callee in graph.routines
            and self._stepping[start] & {*routine.around(each.block)}
        }
        return {start for layer in nx.bfs_layers(graph.direct, list(called)) for start in layer}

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
            own = _CHORE_TURNS if index in chores else USUAL_TURNS
            if index in stepping and loop.parent == NONE and routine.start not in self._in_steps:
                own = USUAL_TURNS * _STEP_TURNS
            if fixed:  # A loop whose count is not stated may well have a large one too.
                own = min(fixed, (own * fixed) ** 0.5)
            turns[index] = min(turns[loop.parent] * own, 1e30)
        return np.asarray(routine.chances * _damped(np.array(turns))[routine.loop_of])

    def _all_edges(self) -> Iterator[_CallEdge]:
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
                yield _CallEdge(
                    self._node[start], to, runs * _ODDS.get(each.way, 1.0), routine, each
                )
        for pointer, node in self._pointers.items():
            targets = graph.targets(pointer)
            for start in targets:
                yield _CallEdge(node, self._node[start], 1 / len(targets))

    def _own_setting(self, routine: Routine, block: int, way: Way = Way.CALL) -> Setting:
        alone = routine.alone.get(block)
        in_step = any(loop in self._stepping[routine.start] for loop in routine.around(block))
        sorts = alone == "rank", alone == "thread", way is Way.TEAM, way is Way.THREAD
        return Setting(block in routine.locked, *sorts, in_step)

    def _settings_by_node(self, share: Array) -> Array:
        """`share` is each edge's part in the entries of its callee."""
        none = Setting(*[0] * len(Setting._fields))
        own = [
            self._own_setting(each.routine, each.call.block, each.call.way)
            if each.routine and each.call
            else none
            for each in self._edges
        ]
        is_sure = np.array(
            [bool(each.call) or each.runs >= 1 / _FEW_TARGETS for each in self._edges]
        )
        is_same_thread = np.array([not e.call or e.call.way not in _ELSEWHERE for e in self._edges])
        passes = {"one_rank": is_sure} | dict.fromkeys(_OF_ONE_THREAD, is_sure * is_same_thread)
        columns = []
        for sort, is_so in zip(none._fields, np.reshape(own, (-1, len(none))).T, strict=True):
            passed = share * passes.get(sort, 1)
            begun = np.bincount(self._callee, passed * is_so, self._size)
            columns.append(_settled(begun, self._matrix(passed * (1 - is_so))))
        return np.column_stack(columns)

    def _costs_with_callees(self, runs: Array) -> Array:
        """Of one call. Pointers are left out, as they would close cycles."""
        calls = (each.call for each in self._edges)
        is_direct = [bool(call and call.callee and call.way is not Way.ADDRESS) for call in calls]
        alone = np.zeros(self._size)
        alone[: len(self._node)] = [self.runs(r) @ r.costs for r in self.graph.routines.values()]
        return _settled(alone, self._matrix(runs * is_direct).T, lambda x: np.minimum(x, 1e30))

    def _matrix(self, by_edge: Array) -> sparse.csr_array:
        return sparse.csr_array((by_edge, (self._callee, self._caller)), (self._size, self._size))

    def _seeds(self) -> Array:
        """A program starts in `main`, and a library in any function that it offers."""
        graph, seeds = self.graph, np.zeros(self._size)
        first, is_called = (
            graph.index.binaries[0],
            np.bincount(self._callee, minlength=self._size) > 0,
        )
        offered = set(first.code.linkage.exports.values())
        for start, node in self._node.items():
            if graph.index.binary(start) is first:
                is_way_in = start in offered or not (offered or is_called[node])
                seeds[node] = 1.0 if is_way_in and not graph.main else _UNREACHED
        if graph.main:
            seeds[self._node[graph.main]] = 1.0
        return seeds

    def _likely_calls(self, share: Array, seed_share: Array) -> nx.DiGraph:
        """In this graph, the shortest path from NONE to a function is the likeliest."""
        likely = nx.DiGraph()
        likely.add_node(NONE)
        for node in np.flatnonzero(seed_share).tolist():
            likely.add_edge(NONE, node, weight=-np.log(seed_share[node]), edge=None)
        rows = np.flatnonzero(share > 1e-4)
        rows = rows[np.argsort(share[rows], kind="stable")]  # Of several, the last one stays.
        for row, weight in zip(rows.tolist(), np.abs(np.log(share[rows])).tolist(), strict=True):
            likely.add_edge(*self._edges[row][:2], weight=weight, edge=self._edges[row])
        return likely

    def chain(self, start: int) -> list[tuple[Routine, Transfer]]:
        """The likeliest calls by which a function is reached, the outermost first."""
        steps = pairwise(self._paths.get(self._node[start], ()))
        edges = filter(None, (self._likely.edges[step]["edge"] for step in steps))
        return [(each.routine, each.call) for each in edges if each.routine]

    def named_callers(self, start: int) -> dict[int | None, float]:
        """The nearest calls in functions with names, and the share of its entries under each.

        A jump leaves no frame, and a new thread has no callers.
        """
        found: defaultdict[int | None, float] = defaultdict(float)
        level = {self._node[start]: 1.0}
        for _ in range(_ROUNDS):
            above: defaultdict[int, float] = defaultdict(float)
            for node, part in level.items():
                found[None] += part * (node not in self._edges_into)
                for row in self._edges_into.get(node, ()):
                    caller, _, _, by, call = self._edges[row]
                    share = part * float(self._share[row])
                    if call and call.way is Way.THREAD:
                        found[None] += share
                    elif by and call and call.way in _FRAMED and by.start in self.graph.index.names:
                        found[by.binary.base + by.addresses[call.block]] += share
                    else:
                        above[caller] += share
            level = {node: part for node, part in above.items() if part > _RARE**2}
        whole = sum(found.values())
        shares = {call: part / whole for call, part in found.items() if part > _RARE * whole}
        return shares or {None: 1.0}

    def depth(self, routine: Routine, block: int) -> int:
        """The loops around a block, with those around the likeliest calls that lead to it."""
        return routine.depth(block) + sum(by.depth(x.block) for by, x in self.chain(routine.start))

    def setting(self, places: Iterable[tuple[Routine, int]]) -> Setting:
        """Of the work of these blocks together."""
        rows, work = [], []
        for routine, block in places:
            inherited = self._settings[self._node[routine.start]]
            rows.append(np.maximum(inherited, self._own_setting(routine, block)))
            runs = self.entries(routine.start) * self.runs(routine)[block]
            work.append(max(runs * routine.costs[block], 1e-300))
        return Setting(*np.average(rows, 0, work).tolist())

    def entries(self, start: int) -> float:
        return float(self._entries[self._node[start]])

    def runs(self, routine: Routine) -> Array:
        """Of each block, in one call."""
        return self._runs[routine.start]

    def weights(self, routine: Routine) -> Array:
        """Of each block: its work, with that counted more for which others wait."""
        inherited = Setting(*self._settings[self._node[routine.start]])
        serial = np.full(len(routine.costs), min(sum(inherited[:3]), 1.0))
        serial[[*routine.locked, *routine.alone]] = 1.0
        work = self.runs(routine) * routine.costs * self.entries(routine.start)
        return np.asarray(work * (1 + (_SERIAL_WEIGHT - 1) * serial))

    def weights_with_callees(self, routine: Routine) -> Array:
        costs = np.array(routine.costs)
        whole = costs.copy()
        for each in routine.transfers:
            if each.callee in self._node and each.way is not Way.ADDRESS:
                whole[each.block] += self._totals[self._node[each.callee]]
        return np.asarray(self.weights(routine) * whole / np.maximum(costs, 1))


def _damped(counts: Array) -> Array:
    return np.asarray(np.minimum(counts, _SURE_COUNT * (counts / _SURE_COUNT) ** _DAMPING))


def _settled(
    start: Array, matrix: sparse.csr_array, limit: Callable[[Array], Array] = np.asarray
) -> Array:
    """Pass values along the edges, as far as chains of calls go."""
    values = start
    for _ in range(_ROUNDS):
        values = limit(start + matrix @ values)
    return values

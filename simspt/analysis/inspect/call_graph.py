"""The functions that a program can reach, and which of them a pointer may stand for."""

from collections import defaultdict
from collections.abc import Iterable

import networkx as nx

from simspt.analysis.inspect.meanings import Purpose
from simspt.analysis.inspect.routines import ANY_POINTER, Routine, Transfer, Way, read_routine
from simspt.analysis.inspect.symbols import FunctionIndex
from simspt.support import progress

_WORD = 8
_FEW_USERS = 8
_LONGEST_CHAIN = 50
_STEPS = (Purpose.MEETS, Purpose.FORKS)


class CallGraph:
    """`direct` has an edge for each call whose callee is known."""

    def __init__(self, index: FunctionIndex) -> None:
        self.index = index
        self.routines: dict[int, Routine] = {}
        self._targets: defaultdict[int, set[int]] = defaultdict(set)
        self._pointer_users: defaultdict[int, list[int]] = defaultdict(list)
        self._targets[ANY_POINTER] |= index.in_data
        for table in index.vtables.values():
            for place, callee in enumerate(table):
                self._targets[place * _WORD] |= {callee} if callee else set()
        first = index.binaries[0]
        own = [start for start in index.ends if index.binary(start) is first]
        with progress.stage("Reading code", sum(each.size for each in index.binaries)) as advance:
            pending, seen = own[:], set(own)
            followed: set[int] = set()
            for start in pending:
                advance(index.ends[start] - start)
                if routine := read_routine(index, start):
                    self.routines[start] = routine
                    new = self._named_by(routine, followed) - seen
                    seen |= new
                    pending += sorted(new)
        self.direct = nx.DiGraph()
        self.direct.add_nodes_from(self.routines)
        self.direct.add_edges_from(
            (start, each.callee)
            for start, routine in self.routines.items()
            for each in routine.transfers
            if each.callee in self.routines and each.way is not Way.ADDRESS
        )
        self.main = self._main()
        self.stepping = self._with_callers(self.making(*_STEPS))

    def _named_by(self, routine: Routine, followed: set[int]) -> set[int]:
        """A library's functions are read only once something can lead to them."""
        for pointer, callee in routine.stores:
            self._targets[pointer].add(callee)
        pointers = {each.pointer for each in routine.transfers if each.pointer is not None}
        new = (pointers | {ANY_POINTER}) - followed if pointers else set()
        followed |= new
        for pointer in pointers:
            self._pointer_users[pointer].append(routine.start)
        callees = {each.callee for each in routine.transfers if each.callee}
        return callees.union(*(self._targets[pointer] for pointer in new))

    def _main(self) -> int | None:
        """A stripped program's entry point hands the C library the address of `main`."""
        first = self.index.binaries[0]
        if not first.entry:
            return None
        for start, name in self.index.names.items():
            if name == "main" and start in self.routines and self.index.binary(start) is first:
                return start
        entry = self.routines.get(first.entry)
        taken = [t.callee for t in (entry.transfers if entry else ()) if t.way is Way.ADDRESS]
        return taken[-1] if taken and taken[-1] in self.routines else None

    def targets(self, pointer: int) -> list[int]:
        """Those in that place of any vtable or record, or else all whose address is taken."""
        found = self._targets.get(pointer) or self._targets[ANY_POINTER]
        callers = self._pointer_users[pointer]
        # A function that leads to every use of the pointer would be calling itself.
        above = [self._with_callers([each]) for each in callers if len(callers) <= _FEW_USERS]
        unlikely = {self.main, *(set.intersection(*above) if above else ())}
        return sorted(start for start in found - unlikely if start in self.routines)

    def making(self, *purposes: Purpose) -> list[int]:
        """The functions that themselves make a call with one of these purposes."""
        return [
            start
            for start, routine in self.routines.items()
            if any(each.meaning and each.meaning.purpose in purposes for each in routine.transfers)
        ]

    def _with_callers(self, starts: Iterable[int]) -> set[int]:
        callers = nx.bfs_layers(self.direct.reverse(copy=False), list(starts))
        return {start for layer in callers for start in layer}

    def is_step(self, transfer: Transfer) -> bool:
        """Whether it synchronises, itself or in its callees."""
        if transfer.meaning:
            return transfer.meaning.purpose in _STEPS and bool(transfer.meaning.call)
        return transfer.way in (Way.CALL, Way.TAIL) and transfer.callee in self.stepping

    def step_call(self, transfer: Transfer, side: int) -> str:
        """The first (0) or last (-1) call by which it does."""
        for _ in range(_LONGEST_CHAIN):  # Calls may be recursive.
            if transfer.meaning or not transfer.callee:
                break
            steps = list(filter(self.is_step, self.routines[transfer.callee].transfers))
            if not steps:
                break
            transfer = steps[side]
        return transfer.meaning.call if transfer.meaning else ""

    def recursive_calls(self) -> set[tuple[int, int]]:
        """Edges without which `direct` has no cycle."""
        starts = [self.main] * bool(self.main) + [n for n, d in self.direct.in_degree if not d]
        searched = nx.DiGraph((0, start) for start in (*starts, *self.direct))
        searched.add_edges_from(self.direct.edges)
        done = {start: at for at, start in enumerate(nx.dfs_postorder_nodes(searched, 0))}
        return {(a, b) for a, b in self.direct.edges if done[a] <= done[b]}

"""Whether each sample was taking a hand-made lock, holding it, or doing neither."""

from collections.abc import Hashable, Iterator
from enum import IntEnum
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from simspt.capture.machine_code import Instruction, MachineCode
from simspt.capture.naming import Namer
from simspt.capture.path_records import address_tree, frames_of
from simspt.capture.spin_locks.sections import CriticalSection, LockingCode
from simspt.capture.trace import Trace
from simspt.support.arrays import NONE, Array, lookup

_DEEPEST = 16  # Frames between a sample and the function that locked.
_MOST_FUNCTIONS = 40  # In one file.
_NOTABLE = 0.01  # Of all that is asked about.

_sections = WeakKeyDictionary[MachineCode, dict[int, list[CriticalSection]]]()  # By function.


class LockRole(IntEnum):
    OUTSIDE = 0
    TAKING = 1
    HOLDING = 2


class SpinLock(NamedTuple):
    is_fixed: bool  # Its address is in the code, or in a global variable.
    is_computed: bool  # As for one of an array.
    is_turn: bool
    taken_at: int
    released_at: int


class LockRoles:
    """`locks` grows as they are found. Pointers with one offset are taken for one lock."""

    def __init__(self, trace: Trace, namer: Namer) -> None:
        self._trace, self._namer = trace, namer
        self._numbers: dict[Hashable, int] = {}
        self.locks: list[SpinLock] = []

    def of_samples(self) -> tuple[Array, Array]:
        """Each one's role and lock, by the innermost frame that has any."""
        trace, samples = self._trace, self._trace.samples
        rank = trace.op_rank[trace.sample_op]
        tree, node = address_tree(trace, rank, samples["path"], samples["address"])
        nodes = frames_of(tree, node, _DEEPEST)
        weight = np.broadcast_to(samples["weight"], nodes.shape)[nodes >= 0]
        shares = np.bincount(nodes[nodes >= 0], weight, len(tree.rank)) / samples["weight"].sum()
        role, lock = self.at(tree.rank, tree.address, shares)
        found = nodes[np.argmax(lookup(role, nodes, 0) != 0, axis=0), np.arange(len(node))]
        return lookup(role, found, 0), lookup(lock, found)

    def at(self, rank: Array, address: Array, share: Array) -> tuple[Array, Array]:
        role, lock = np.zeros(len(rank), int), np.full(len(rank), NONE)
        for code, rows, offset in self._namer.machine_code(rank, address):
            for section in _sections_around(code, offset, share[rows]):
                parts = (LockRole.HOLDING, section.holding), (LockRole.TAKING, section.taking)
                for each, part in parts:
                    inside = _lie_in(part, offset)
                    role[rows[inside]] = each
                    for process in np.unique(rank[rows[inside]]).tolist():
                        own = inside & (rank[rows] == process)
                        base = int((address[rows] - offset)[own][0])
                        lock[rows[own]] = self._number(section, process, base)
        return role, lock

    def _number(self, section: CriticalSection, process: int, base: int) -> int:
        """A process with one thread can share a lock only with others, through a pointer."""
        pointer, trace = section.lock, self._trace
        is_alone = np.count_nonzero(trace.thread_rank == process) == 1
        is_fixed, is_computed = pointer.origins <= {"load"}, "computed" in pointer.origins
        place = trace.processes[process].host if is_alone and pointer.terms else process
        key = place, (base, pointer) if is_fixed else (is_computed, pointer.offset)
        if key not in self._numbers:
            self._numbers[key] = len(self.locks)
            taken, released = base + min(section.taking), base + section.release
            is_fixed &= place == process
            self.locks.append(SpinLock(is_fixed, is_computed, section.is_turn, taken, released))
        return self._numbers[key]


def _sections_around(code: MachineCode, offset: Array, share: Array) -> Iterator[CriticalSection]:
    functions, which = np.unique(code.functions.containing(offset), return_inverse=True)
    total = np.bincount(which, share) * (functions != NONE)
    known, reader = _sections.setdefault(code, {}), LockingCode(code)
    busiest = np.argsort(-total)[:_MOST_FUNCTIONS]
    for function in functions[busiest[total[busiest] > _NOTABLE]].tolist():
        if function not in known:
            known[function] = reader.sections_in(function)
        yield from known[function]


def _lie_in(part: dict[int, Instruction], offset: Array) -> Array:
    start, end = np.array(sorted((each.at, each.end) for each in part.values())).T
    return np.asarray(offset < lookup(end, np.searchsorted(start, offset, "right") - 1))

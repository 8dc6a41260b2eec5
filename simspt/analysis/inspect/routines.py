"""What the analysis keeps of one function: its loops, its blocks' work and what it calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import NamedTuple

from simspt.analysis.inspect.binaries import Binary
from simspt.analysis.inspect.meanings import Meaning, Purpose
from simspt.analysis.inspect.odds import chances, cost_of, fixed_turns, forward_order
from simspt.analysis.inspect.operands import location, register, source_of, stored_in
from simspt.analysis.inspect.symbols import FunctionIndex
from simspt.capture.blocks import CALLS, JUMPS, BasicBlocks, blocks_of, direct_target
from simspt.capture.control_flow import Loop, nested_loops
from simspt.capture.machine_code import Decoded, relative_address
from simspt.support.arrays import NONE

ANY_POINTER = -1  # The pointer of a call that says nothing of where it was kept.
_LARGEST_FIELD = (
    1 << 16
)  # A pointer is a field's offset below this, and a variable's address above.
_THREAD_RUN = 2  # The place of `_M_run` in the vtable of what a std::thread is given.


class Way(Enum):
    CALL = auto()
    TAIL = auto()  # A jump in the function's last place.
    COLD = auto()  # A jump to the piece that the compiler split off as unlikely.
    TEAM = auto()
    THREAD = auto()
    ADDRESS = auto()  # It only takes the address.


class Transfer(NamedTuple):
    block: int
    returns_to: int  # In the function's own file.
    way: Way
    callee: int | None = None
    meaning: Meaning | None = None
    pointer: int | None = None  # Where the address of an unknown callee is kept.


@dataclass
class Routine:
    start: int
    binary: Binary
    loops: list[Loop]
    turns: list[int | None]  # Where the code states them.
    order: list[int]  # The blocks that can be reached.
    # By block:
    addresses: list[int]
    loop_of: list[int]
    costs: list[float]
    chances: list[float]
    transfers: list[Transfer] = field(default_factory=list)  # In the order in which they run.
    stores: list[tuple[int, int]] = field(default_factory=list)  # A pointer, and its function.
    variables: set[int] = field(default_factory=set)  # The addresses that it names.
    locked: dict[int, Transfer] = field(
        default_factory=dict
    )  # BasicBlocks, and what took the lock.
    alone: dict[int, str] = field(
        default_factory=dict
    )  # BasicBlocks of one "rank" or "thread" only.

    def around(self, block: int) -> Iterator[int]:
        """Its loops, from the innermost."""
        loop = self.loop_of[block]
        while loop != NONE:
            yield loop
            loop = self.loops[loop].parent

    def depth(self, block: int) -> int:
        return sum(1 for _ in self.around(block))


def blocks_at(index: FunctionIndex, start: int) -> BasicBlocks:
    binary = index.binary(start)
    return blocks_of(binary.code, (start - binary.base, index.ends[start] - binary.base))


def read_routine(index: FunctionIndex, start: int) -> Routine | None:
    """None if the file has no code there."""
    blocks = blocks_at(index, start)
    if not blocks.entries:
        return None
    nests, loop_of = nested_loops(blocks), [NONE] * len(blocks)
    for loop, (_, members) in enumerate(nests):
        for block in members:
            loop_of[block] = loop
    totals = [0.0, *accumulate(cost_of(each[2]) for each in blocks.instructions)]
    costs = [totals[end] - totals[first] for first, end in pairwise(blocks.bounds)]
    order = forward_order(blocks, blocks.entries[0])
    routine = Routine(
        start=start,
        binary=index.binary(start),
        loops=[loop for loop, _ in nests],
        turns=[fixed_turns(blocks, *nest) for nest in nests],
        order=order,
        addresses=[blocks.last(block)[0] for block in range(len(blocks))],
        loop_of=loop_of,
        costs=costs,
        chances=chances(blocks, order, nests, loop_of, costs),
    )
    _TransferReader(index, routine, blocks).read()
    return routine


class _TransferReader:
    def __init__(self, index: FunctionIndex, routine: Routine, blocks: BasicBlocks) -> None:
        self._index, self._routine, self._blocks = index, routine, blocks
        self._binary = routine.binary
        self._taken: dict[int, int] = {}  # Rows, and the function whose address each takes.
        self._vtables: dict[int, list[int | None]] = {}

    def read(self) -> None:
        blocks, routine = self._blocks, self._routine
        self._find_addresses()
        for block in routine.order:
            routine.transfers += self._leaving(block)
        started = {each.callee for each in routine.transfers if each.meaning}
        for row, callee in self._taken.items():
            if callee not in started:
                routine.transfers.append(Transfer(blocks.holding(row), 0, Way.ADDRESS, callee))
                routine.stores.append((self._pointer(stored_in(blocks.instructions, row)), callee))

    def _find_addresses(self) -> None:
        binary, index = self._binary, self._index
        linkage = binary.code.linkage
        for row, each in enumerate(self._blocks.instructions):
            if "rip" in each[3]:
                address = relative_address(each) or 0
            elif binary.is_fixed and each[2] in ("mov", "push") and each[3][-6:].isalnum():
                number = each[3].rpartition(" ")[2]
                address = int(number, 0) if number.startswith("0x") else 0
            else:
                continue
            if each[2] in CALLS or each[2] in JUMPS:
                continue
            callee = binary.base + address
            if address in linkage.imports:
                callee = index.behind(binary, address)[0] or 0
                address = linkage.pointers.get(address, address)
            if callee in index.ends:
                self._taken[row] = callee
            else:
                self._routine.variables.add(at := binary.base + address)
                if table := index.vtables.get(at) or index.vtables.get(at + 16):
                    self._vtables[row] = table

    def _leaving(self, block: int) -> Iterator[Transfer]:
        at, size, name, _ = last = self._blocks.last(block)
        target, binary = direct_target(last) if name in _TRANSFERS else None, self._binary
        if name in CALLS:
            way = Way.CALL
        elif name not in JUMPS or self._stays(block, target):
            return
        else:
            way = Way.TAIL
        row, slot = self._blocks.bounds[block + 1] - 1, relative_address(last)
        if target is not None:
            callee, meaning = self._index.callee(binary, target)
        elif slot in binary.code.linkage.imports:
            callee, meaning = self._index.behind(binary, slot or 0)
        else:
            yield Transfer(block, at + size, way, pointer=self._called_pointer(last, row))
            return
        if way is Way.TAIL and callee and self._is_cold(last, callee):
            way = Way.COLD
        yield Transfer(block, at + size, way, callee, meaning)
        if meaning and (body := self._started(row, meaning)):
            way = Way.THREAD if meaning.purpose is Purpose.SPAWNS else Way.TEAM
            yield Transfer(block, at + size, way, body, Meaning(meaning.purpose))

    def _stays(self, block: int, target: int | None) -> bool:
        if target is None:
            return bool(self._blocks.following[block])
        start = self._routine.start
        return start <= self._binary.base + target < self._index.ends[start]

    def _is_cold(self, jump: Decoded, callee: int) -> bool:
        name = self._index.names.get(callee)
        return ".cold" in name if name else not jump[2].endswith("jmp")

    def _started(self, row: int, meaning: Meaning) -> int | None:
        """The function that a new thread, a team or a task runs."""
        if meaning.argument:
            source = source_of(self._blocks.instructions, row, meaning.argument)
            return None if source is None else self._taken.get(source)
        if meaning.purpose is not Purpose.SPAWNS:
            return None
        tables = [at for at, table in self._vtables.items() if len(table) == _THREAD_RUN + 1]
        nearest = min(tables, key=lambda at: (at > row, abs(row - at)), default=None)
        return None if nearest is None else self._vtables[nearest][_THREAD_RUN]

    def _called_pointer(self, call: Decoded, row: int) -> int:
        if "[" not in call[3]:
            source = source_of(self._blocks.instructions, row, register(call[3]))
            if source is None or (call := self._blocks.instructions[source])[2] != "mov":
                return ANY_POINTER
        base, offset = location(call) or ("sp", 0)
        if base and not offset:  # Unoptimised code adds the offset first.
            source = source_of(self._blocks.instructions, row - 1, base)
            added = self._blocks.instructions[source] if source is not None else call
            if added[2] == "add" and (number := added[3].partition(", ")[2])[:1].isdigit():
                offset = int(number, 0)
        return self._pointer((base, offset))

    def _pointer(self, place: tuple[str, int] | None) -> int:
        base, offset = place or ("sp", 0)
        if not base:
            return self._binary.base + offset + _LARGEST_FIELD
        return offset if base != "sp" and 0 <= offset < _LARGEST_FIELD else ANY_POINTER


_TRANSFERS = CALLS | JUMPS

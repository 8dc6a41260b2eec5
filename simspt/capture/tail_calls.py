"""Functions that are on no stack, as they ended by jumping to another.

The instruction that called such a function still names it, and it has not yet returned.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from simspt.capture.blocks import JUMPS, direct_target
from simspt.capture.frames import is_runtime
from simspt.capture.machine_code import MachineCode
from simspt.capture.naming import CodePoint, Place
from simspt.capture.source_names import parent_symbol
from simspt.capture.symbols import Symbols
from simspt.support.arrays import NONE, Array, group_ids, lookup

_LONGEST_CHAIN = 4
_CALL, _CALL_THROUGH_SLOT = b"\xe8", b"\xff\x15"

_Function = tuple[Symbols, int]  # With its start.


class TailCalls:
    def __init__(self, code_of: Callable[[Symbols], MachineCode]) -> None:
        self._code_of = code_of
        self._exits, self._left = cache(self._jumps_out), cache(self._chain)

    def restored(
        self, places: Sequence[Place], parent: Array, place: Array
    ) -> tuple[list[_Function], Array, Array, Array]:
        """A tree with a node for each such function, callers first as in the given one.

        Returns the functions, which are numbered after `places`; each node's parent and place; and
        the new number of each given node.
        """
        above = lookup(place, np.maximum(parent, NONE))
        edge, first = group_ids(above, place)
        found: dict[_Function, int] = {}
        between = [
            [
                found.setdefault(function, len(places) + len(found))
                for function in (self._between(places[outer], places[inner]) if outer >= 0 else ())
            ]
            for outer, inner in zip(above[first].tolist(), place[first].tolist(), strict=True)
        ]
        added = np.array([*map(len, between)], np.int64)[edge]
        number = np.cumsum(added + 1) - 1
        new_place = np.zeros(len(place) + added.sum(), np.int64)
        new_parent = np.arange(len(new_place)) - 1
        new_parent[number - added] = np.where(parent < 0, parent, number[parent.clip(0)])
        new_place[number] = place
        for node in np.flatnonzero(added).tolist():
            new_place[number[node] - added[node] : number[node]] = between[edge[node]]
        return list(found), new_parent, new_place, number

    def _between(self, outer: Place, inner: Place) -> list[_Function]:
        if isinstance(outer, CodePoint) or isinstance(inner, CodePoint) or is_runtime(outer[0]):
            return []
        running = inner[0], inner[0].functions.piece_at(inner[1])[0]
        called = self._called(*outer, inner[0])
        return self._left(called, running) if called and called != running else []

    def _called(self, symbols: Symbols, last_byte: int, other: Symbols) -> _Function | None:
        code, end = self._code_of(symbols), last_byte + 1
        call = code.bytes_at(end - 6, 6)
        target = end + int.from_bytes(call[2:], "little", signed=True)
        if call[1:2] == _CALL:
            return self._reached(symbols, target, other)
        return self._imported(symbols, target, other) if call[:2] == _CALL_THROUGH_SLOT else None

    def _reached(self, symbols: Symbols, target: int, other: Symbols) -> _Function | None:
        """The function at a target. Behind a stub, it may be one of the `other` file."""
        slot = self._code_of(symbols).slot_behind(target)
        if slot is not None and not _symbol_at(symbols, target):
            return self._imported(symbols, slot, other)
        return symbols, target

    def _imported(self, symbols: Symbols, slot: int, other: Symbols) -> _Function | None:
        linkage = self._code_of(symbols).linkage
        if slot not in linkage.imports:
            return None
        for file in (symbols, *[other] * (not is_runtime(other))):
            if start := self._code_of(file).linkage.exports.get(linkage.names.get(slot, "")):
                return file, start
        return None

    def _chain(self, called: _Function, running: _Function) -> list[_Function]:
        """`called` if it can have left by a jump, and those after it if only one way leads on."""
        name, own = _symbol_at(*called), _symbol_at(*running)
        # A cold piece, a clone or an outlined body is the same function.
        if not name or parent_symbol(name) == parent_symbol(own or "") or not self._exits(called):
            return []
        ways = list(self._ways([called], running))
        chain = ways[0] if len(ways) == 1 else [called]
        return [function for function in chain if _symbol_at(*function)]

    def _ways(self, chain: list[_Function], running: _Function) -> Iterator[list[_Function]]:
        symbols = chain[-1][0]
        for target in self._exits(chain[-1]) - {None}:
            following = self._reached(symbols, target or 0, running[0])
            if following == running:
                yield chain
            elif following and following not in chain and len(chain) < _LONGEST_CHAIN:
                yield from self._ways([*chain, following], running)

    def _jumps_out(self, function: _Function) -> set[int | None]:
        """Their targets. None stands for those that go through a pointer."""
        symbols, start = function
        first, end = symbols.functions.piece_at(start)
        body = self._code_of(symbols).decoded(start, end) if first == start else []
        targets = {direct_target(each) for each in body if each[2] in JUMPS}
        return {target for target in targets if target is None or not start <= target < end}


def _symbol_at(symbols: Symbols, start: int) -> str | None:
    """That of the function which begins just there."""
    functions = symbols.functions
    index = int(functions.containing(np.array([start]))[0])
    return functions.name(index) if index >= 0 and functions.start[index] == start else None

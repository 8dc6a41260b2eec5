"""Which function an address or a symbol stands for, across the files of a program."""

from collections.abc import Iterator, Sequence

import numpy as np

from simspt.analysis.inspect.binaries import SPAN, Binary
from simspt.analysis.inspect.meanings import Meaning, meaning_of

_WORD = 8


class FunctionIndex:
    """A function is known by its address, to which the base of its file is added."""

    def __init__(self, binaries: Sequence[Binary]) -> None:
        self.binaries = binaries
        self.ends: dict[int, int] = {}
        self.names: dict[int, str] = {}
        self._by_name: dict[str, int] = {}
        for binary in binaries:
            functions = binary.code.functions
            spans = zip(functions.start.tolist(), functions.end.tolist(), strict=True)
            for index, (start, end) in enumerate(spans):
                if 0 < start < end < SPAN and binary.code.slot_behind(start) is None:
                    self.ends[binary.base + start] = binary.base + end
                    if name := functions.name(index):
                        self.names[binary.base + start] = name
            for name, start in binary.code.linkage.exports.items():
                self._by_name.setdefault(name, binary.base + start)
        self._callees: dict[int, tuple[int | None, Meaning | None]] = {}
        self.vtables: dict[int, list[int | None]] = {}  # By the address that objects point to.
        self.in_data: set[int] = set()  # The functions in other tables.
        for binary in binaries:
            self._read_tables(binary)

    def binary(self, address: int) -> Binary:
        return self.binaries[address // SPAN]

    def callee(self, binary: Binary, address: int) -> tuple[int | None, Meaning | None]:
        """Of a call to `address`: the program's own function, or else what the call means."""
        start = binary.base + address
        if start not in self._callees:
            slot = binary.code.slot_behind(address)
            self._callees[start] = (
                self._known(start, self.names.get(start))
                if slot is None
                else self.behind(binary, slot)
            )
        return self._callees[start]

    def behind(self, binary: Binary, slot: int) -> tuple[int | None, Meaning | None]:
        """The same, of a call through a pointer that the dynamic linker fills in."""
        linkage = binary.code.linkage
        name = linkage.names.get(slot)
        start = self._by_name.get(name or "", binary.base + linkage.pointers.get(slot, 0))
        return self._known(start, name)

    def _known(self, start: int, name: str | None) -> tuple[int | None, Meaning | None]:
        meaning = meaning_of(name) if name else None
        return (start if start in self.ends and not meaning else None), meaning

    def _read_tables(self, binary: Binary) -> None:
        """A vtable's functions follow a zero and a pointer to the type's description."""
        linkage = binary.code.linkage
        pointers = {**dict(self._fixed_pointers(binary)), **linkage.pointers}
        slots = (pointers.keys() | linkage.names.keys()) - linkage.imports
        functions = {
            slot: self._by_name.get(
                linkage.names.get(slot, ""), binary.base + pointers.get(slot, 0)
            )
            for slot in slots
        }
        functions = {slot: start for slot, start in functions.items() if start in self.ends}
        others = set(functions)
        for slot in sorted(slots - others):
            before = slot - _WORD
            is_type = linkage.names.get(slot, "_ZTI").startswith("_ZTI")
            if not is_type or before in slots or linkage.pointer(before):
                continue
            at, table = slot + _WORD, []
            while at in functions or self._is_gap(binary, at, functions):
                table.append(functions.get(at))
                others.discard(at)
                at += _WORD
            if any(table):
                self.vtables[binary.base + slot + _WORD] = table
        self.in_data |= {functions[slot] for slot in others}

    @staticmethod
    def _is_gap(binary: Binary, at: int, functions: dict[int, int]) -> bool:
        """A function of another library, or one of an abstract class's two destructors."""
        linkage = binary.code.linkage
        if at in linkage.names:
            return not linkage.names[at].startswith("_ZT")
        if linkage.pointer(at):
            return False
        after = at + _WORD * (1 if linkage.pointer(at + _WORD) else 2)
        after = at + _WORD if at + _WORD in linkage.names else after
        return after in functions or linkage.names.get(after) == "__cxa_pure_virtual"

    @staticmethod
    def _fixed_pointers(binary: Binary) -> Iterator[tuple[int, int]]:
        """A file that is not position-independent has no relocations to show its pointers."""
        segments = binary.code.linkage.segments if binary.is_fixed else []
        for start, content in segments[1:] if len(segments) > 2 else segments:
            skip = -start % _WORD
            words = np.frombuffer(content[skip:], np.int64, max(len(content) - skip, 0) // _WORD)
            low, high = segments[0][0], segments[-1][0] + len(segments[-1][1])
            for row in np.flatnonzero((words >= low) & (words < high)).tolist():
                yield start + skip + row * _WORD, int(words[row])

"""Which memory the instructions of an x86-64 function refer to, in terms that can be compared."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

from simspt.capture.machine_code import Instruction, MachineCode, whole_register

_DEEPEST = 8  # Steps back from an operand.
_TERM = re.compile(r"(?:([+-]) )?(\w+)(\*\d)?")
_ON_STACK = re.compile(r"\[rsp\b")
_IN_FRAME = re.compile(r"\[r[sb]p\b")


class Unknown(NamedTuple):
    """A value that only the run knew."""

    origin: str  # "argument", "load", "result" or "computed"
    of: Hashable  # A register, a Pointer or some instructions.


class Pointer(NamedTuple):
    terms: frozenset[Unknown]
    offset: int = 0

    @classmethod
    def to(cls, origin: str, of: Hashable) -> "Pointer":
        return cls(frozenset([Unknown(origin, of)]))

    def plus(self, other: "Pointer") -> "Pointer":
        return Pointer(self.terms | other.terms, self.offset + other.offset)

    @property
    def origins(self) -> set[str]:
        """Of all that it depends on."""
        inner = (term.of.origins for term in self.terms if isinstance(term.of, Pointer))
        return {term.origin for term in self.terms}.union(*inner)

    def given(self, argument: Callable[[str], "Pointer"]) -> "Pointer":
        """As the function's caller would put it."""
        total = Pointer(frozenset(), self.offset)
        for origin, of in self.terms:
            if origin == "argument":
                total = total.plus(argument(str(of)))
            else:
                inner = of.given(argument) if isinstance(of, Pointer) else of
                total = total.plus(Pointer.to(origin, inner))
        return total


class Pointers:
    def __init__(self, code: MachineCode, body: dict[int, Instruction], entry: int) -> None:
        self._code, self._body, self._entry = code, body, entry
        self._before = defaultdict[int, list[int]](list)
        for each in body.values():
            for at in each.following:
                self._before[at].append(each.at)
        has_frame = any(f"{i.name} {i.operands}" == "mov rbp, rsp" for i in body.values())
        self._local = _IN_FRAME if has_frame else _ON_STACK
        self.value = cache(self._value)

    def is_local(self, each: Instruction) -> bool:
        return bool(self._local.match(each.memory or ""))

    def operand(self, each: Instruction, depth: int = _DEEPEST) -> Pointer:
        """The address in its brackets."""
        total = Pointer(frozenset())
        for sign, word, scale in _TERM.findall(each.operands.partition("[")[2].partition("]")[0]):
            if word[0].isdigit():
                term = Pointer(frozenset(), int(sign + word, 0))
            else:
                term = self.value(whole_register(word), each.at, depth)
            total = total.plus(Pointer.to("computed", term) if scale else term)
        return total

    def _value(self, name: str, at: int, depth: int = _DEEPEST) -> Pointer:
        """Of a register or a local variable, just before an instruction."""
        if name == "sp":
            return Pointer.to("result", self._entry)
        writers, seen = set[int | None](), {at}
        for place in (pending := [at]):
            if place == self._entry:
                writers.add(None)
            for earlier in self._before[place]:
                if self._writes(self._body[earlier], name):
                    writers.add(earlier)
                elif earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)
        values = {self._written(name, writer, depth - 1) for writer in writers if depth}
        return values.pop() if len(values) == 1 else Pointer.to("computed", frozenset(writers))

    def _writes(self, each: Instruction, name: str) -> bool:
        """A compiler reads any other register after a call only if it knows that to be kept."""
        return name == "a" if each.name == "call" else name in self._code.effect(each).writes

    def _written(self, name: str, at: int | None, depth: int) -> Pointer:
        if at is None:
            return Pointer.to("argument", name)
        each = self._body[at]
        source = each.operands.partition(", ")[2]
        if each.name == "lea":
            return self.operand(each, depth)
        if each.name in ("mov", "movabs", "add") and source[0].isdigit():
            before = self.value(name, at, depth) if each.name == "add" else Pointer(frozenset())
            return before.plus(Pointer(frozenset(), int(source, 0)))
        if each.name == "mov" and "[" not in source:
            return self.value(whole_register(source), at, depth)
        if each.name == "mov" and self.is_local(each):
            return self.value(each.memory, at, depth)
        if each.name == "mov":
            return Pointer.to("load", self.operand(each, depth))
        return Pointer.to("result" if each.name == "call" else "computed", at)

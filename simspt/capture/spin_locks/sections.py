"""Hand-made locks in x86-64 code: the loops that take them, and the code that holds them.

Such a loop retries an atomic update, or awaits the ticket that one drew. A store to the word that
it watched then has to come before the next try. An atomic sum and a barrier have no such store.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from simspt.capture.disassembly import AROUND_A_CALL, idle_loops, is_harmless
from simspt.capture.machine_code import Instruction, MachineCode, leading_to
from simspt.capture.spin_locks.pointers import Pointer, Pointers
from simspt.support.arrays import NONE

_LARGEST_FUNCTION, _LARGEST_HELPER = 1 << 14, 512  # In bytes.
_MOST_INSTRUCTIONS, _LONGEST_LOOP = 4000, 150
_DEEPEST_HELPER = 2
_WATCHING_BYTES = 16  # Of a loop that only watches a word.
_SOON = 4  # Instructions from a swap to the test of what it found.
_TO_ITS_LOOP = 24  # And from drawing a ticket.
_TICKET_BYTES = 128  # Between the two counters, at most.
_TRIES, _DRAWS = ("lock cmpxchg", "lock bts"), "lock xadd"
_NEVER_RETURN = (
    *("abort", "exit", "__assert_fail", "__stack_chk_fail", "__cxa_throw", "_Unwind_Resume"),
    "pthread_exit",
)

_Body = dict[int, Instruction]


class CriticalSection(NamedTuple):
    lock: Pointer
    taking: _Body
    holding: _Body  # With the instructions that release it.
    release: int  # NONE if the function returns with the lock.
    is_turn: bool  # Its loop only watches the word, as where threads take turns.

    @property
    def claims(self) -> list[Instruction]:
        """The loads of what it also changes, such as the head of a queue."""
        changed = {each.memory for each in self.holding.values() if each.stores}
        loads = (each for each in self.holding.values() if not each.stores and each.name != "xchg")
        return [each for each in loads if each.memory in changed and "[rsp" not in each.operands]


class _LockingRoutine(NamedTuple):
    sections: list[CriticalSection]
    stores: list[Pointer]  # Of a helper that takes no lock, and so may release one.


class LockingCode:
    def __init__(self, code: MachineCode) -> None:
        self._code, self.routine = code, cache(self._routine)
        self._updates, self.helper = cache(self._has_updates), cache(self._helper)

    def sections_in(self, function: int) -> list[CriticalSection]:
        start, end = self._span(function)
        if end - start > _LARGEST_FUNCTION or not self._updates(function, _DEEPEST_HELPER):
            return []
        return [s for s in self.routine(start, _DEEPEST_HELPER).sections if s.release != NONE]

    def _span(self, function: int) -> tuple[int, int]:
        return int(self._code.functions.start[function]), int(self._code.functions.end[function])

    def _helper(self, address: int) -> int:
        """The function that begins there, if it is small."""
        function = int(self._code.functions.containing(np.array([address]))[0])
        if function == NONE:
            return NONE
        start, end = self._span(function)
        return function if start == address and end - start <= _LARGEST_HELPER else NONE

    def _has_updates(self, function: int, depth: int) -> bool:
        """A quick look, which spares most functions the slow one."""
        swept = self._code.decoded(*self._span(function))
        if any(
            name in (*_TRIES, _DRAWS) or (name == "xchg" and "[" in to) for *_, name, to in swept
        ):
            return True
        jumps = (at for at, _, *text in swept if _jumps_just_back(at, *text))
        if depth == _DEEPEST_HELPER and idle_loops(self._code, jumps, delays=False):
            return True
        targets = {to for *_, name, to in swept if depth and name == "call" and to[0].isdigit()}
        helpers = (self.helper(int(target, 0)) for target in targets)
        return any(each != NONE and self._updates(each, depth - 1) for each in helpers)

    def _routine(self, start: int, depth: int) -> _LockingRoutine:
        return _RoutineReader(self, self._code, start, depth).read()


def _jumps_just_back(at: int, name: str, operands: str) -> bool:
    is_direct = name in ("je", "jne", "jmp") and operands[0].isdigit()
    return is_direct and 0 < at - int(operands, 0) <= _WATCHING_BYTES


class _RoutineReader:
    def __init__(self, owner: LockingCode, code: MachineCode, start: int, depth: int) -> None:
        self._owner, self._code, self._depth = owner, code, depth
        self._body = code.reachable([start], _MOST_INSTRUCTIONS, self._goes_on)
        self._pointers = Pointers(code, self._body, start)

    def _goes_on(self, each: Instruction) -> bool:
        return not self._code.calls_one_of(_NEVER_RETURN, each)

    def read(self) -> _LockingRoutine:
        sections = list(filter(None, (self._section(*each) for each in self._takings())))
        if not sections and self._depth == _DEEPEST_HELPER:
            sections = list(filter(None, (self._section(*each) for each in self._watchings())))
        if sections or self._depth == _DEEPEST_HELPER:
            return _LockingRoutine(sections, [])
        return _LockingRoutine(
            [], [to for each in self._body.values() for to in self._stored_by(each)]
        )

    def _called(self, each: Instruction) -> _LockingRoutine:
        """In the terms of this function."""
        is_direct = each.name == "call" and each.target is not None and self._depth
        if not is_direct or self._owner.helper(each.target) == NONE:
            return _LockingRoutine([], [])

        def argument(register: str) -> Pointer:
            return self._pointers.value(register, each.at)

        sections, stores = self._owner.routine(each.target, self._depth - 1)
        sections = [s._replace(lock=s.lock.given(argument)) for s in sections if s.release == NONE]
        return _LockingRoutine(sections, [pointer.given(argument) for pointer in stores])

    def _is_try(self, each: Instruction) -> bool:
        """A swap is only a store, unless what it found is tested."""
        if each.name != "xchg" or not each.memory:
            return each.name in _TRIES
        found = self._code.effect(each).writes - {each.memory}
        for later in self._code.reachable([each.end], _SOON).values():
            effect = self._code.effect(later)
            if found & effect.reads and "rflags" in effect.writes:
                return True
            found = found | effect.writes if found & effect.reads else found - effect.writes
        return False

    def _stored_by(self, each: Instruction) -> list[Pointer]:
        if each.name == "call":
            return self._called(each).stores
        is_store = each.stores or (each.name == "xchg" and each.memory)
        return [self._pointers.operand(each)] if is_store and not self._is_try(each) else []

    def _only_waits(self, each: Instruction) -> bool:
        if self._is_try(each):
            return True
        if each.name == "call" and each.target and self._owner.helper(each.target) != NONE:
            parts = self._code.reachable([each.target], _LONGEST_LOOP).values()
            if all(is_harmless(self._code, i) or AROUND_A_CALL.fullmatch(i.name) for i in parts):
                return not any(i.stores and "[rsp" not in i.operands for i in parts)
        is_shared_store = each.stores and not self._pointers.is_local(each)
        return is_harmless(self._code, each) and not is_shared_store

    def _loop_around(self, each: Instruction) -> _Body:
        ahead = self._code.reachable([each.at], _LONGEST_LOOP, self._only_waits)
        loop = leading_to([each.at], ahead)
        return loop if each.at in loop and loop.keys() <= self._body.keys() else {}

    def _takings(self) -> Iterator[tuple[Pointer, _Body, int]]:
        """The word that is watched, the code that waits, and the update that begins it."""
        for each in self._body.values():
            if self._is_try(each) and (loop := self._loop_around(each)):
                yield self._pointers.operand(each), loop, each.at
            elif each.name == _DRAWS:
                yield from self._awaiting_ticket(each)
            elif each.name == "call":
                yield from ((s.lock, {each.at: each}, each.at) for s in self._called(each).sections)

    def _watchings(self) -> Iterator[tuple[Pointer, _Body, int]]:
        jumps = [i.at for i in self._body.values() if _jumps_just_back(i.at, i.name, i.operands)]
        heads = idle_loops(self._code, jumps, delays=False)
        for head in set(heads.values()):
            loop = {at: self._body[at] for at in heads if heads[at] == head and at in self._body}
            loads = [each for each in loop.values() if each.memory and not each.stores]
            yield from ((self._pointers.operand(each), loop, NONE) for each in loads)

    def _awaiting_ticket(self, draw: Instruction) -> Iterator[tuple[Pointer, _Body, int]]:
        counter = self._pointers.operand(draw)
        for each in self._code.reachable([draw.end], _TO_ITS_LOOP, self._only_waits).values():
            if each.memory and each.at in self._body and (loop := self._loop_around(each)):
                word = self._pointers.operand(each)
                if (
                    word.terms == counter.terms
                    and abs(word.offset - counter.offset) <= _TICKET_BYTES
                ):
                    yield word, loop, draw.at
                    return

    def _section(self, lock: Pointer, taking: _Body, update: int) -> CriticalSection | None:
        is_turn = update == NONE
        holding: _Body = {}
        releases, returns = [], False
        pending = [at for each in taking.values() for at in each.following if at not in taking]
        for at in pending:
            if at in holding or not (each := self._body.get(at)):
                continue
            if at in taking or at == update:
                return None
            holding[at], returns = each, returns or each.name.startswith("ret")
            if lock in self._stored_by(each):
                releases.append(at)
            else:
                pending += each.following
        if not (releases or (returns and not is_turn)):
            return None
        return CriticalSection(lock, taking, holding, min(releases, default=NONE), is_turn)

"""What ends a loop of x86-64 code, by the values that its exits depend on."""

import re
from functools import cache

import numpy as np

from simspt.capture.control_flow import Loop, loops_of
from simspt.capture.disassembly import SLEEPS, inputs_of, origins_of
from simspt.capture.machine_code import Instruction, MachineCode
from simspt.capture.wait_loops.repeats import LoopExit
from simspt.support.arrays import NONE

_LARGEST_FUNCTION = 1 << 14  # In bytes.
_MOST_INSTRUCTIONS = 300  # Of a loop, and of each function that it calls.
_MOST_CALLEES = 12
_MOST_TO_LOOK = 40  # Instructions of a function that only fetches a flag, or under its lock.
_CLOCKS = (
    *("clock_gettime", "gettimeofday", "time", "clock", "omp_get_wtime", "MPI_Wtime"),
    *(f"_ZNSt6chrono3_V212{kind}_clock3nowEv" for kind in ("steady", "system")),
)
_LOCKS = (
    *("pthread_mutex_lock", "pthread_spin_lock", "mtx_lock"),
    *("GOMP_critical_start", "omp_set_lock"),
)
_UNLOCKS = (
    *("pthread_mutex_unlock", "pthread_spin_unlock", "mtx_unlock"),
    *("GOMP_critical_end", "omp_unset_lock"),
)
_HANDS_OVER = (
    *("pthread_cond_wait", "pthread_cond_signal", "pthread_cond_broadcast", "pthread_barrier_wait"),
    *("cnd_wait", "cnd_signal", "cnd_broadcast"),
    *("sem_wait", "sem_post", "read", "write", "syscall", "GOMP_barrier", "__kmpc_barrier"),
    "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE",
)
_ON_STACK = re.compile(r"\[r[sb]p\b")
_FIXED = re.compile(r"\[\d+\]")
_RESULT = "a"  # The register in which a function returns a truth.
_NARROW = re.compile(r"\b(byte|dword) ptr")

_Body = dict[int, Instruction]


class MachineLoops:
    def __init__(self, code: MachineCode) -> None:
        self._code, self._loops, self._exit = code, cache(self._loops_in), cache(self._exit_of)

    def exit_of(self, address: int, *, naps: bool) -> tuple[int, LoopExit]:
        """With the head of the loop: the innermost for a nap, and else any that watches a flag."""
        function = int(self._code.functions.containing(np.array([address]))[0])
        around = [loop for loop in self._loops(function) if loop.holds(address)]
        for loop in reversed(around):
            found = self._exit(loop, naps)
            if found is not LoopExit.UNKNOWN and (naps or found is not LoopExit.OWN):
                return loop.head, found
        return address, LoopExit.UNKNOWN

    def _loops_in(self, function: int) -> list[Loop]:
        if function == NONE:
            return []
        functions = self._code.functions
        start, end = int(functions.start[function]), int(functions.end[function])
        return loops_of(self._code, (start, end)) if end - start <= _LARGEST_FUNCTION else []

    def _exit_of(self, loop: Loop, naps: bool) -> LoopExit:
        """Unknown for a loop that only resumes an interrupted sleep."""
        code = self._code
        body = code.reachable([loop.head], _MOST_INSTRUCTIONS, lambda each: loop.holds(each.at))
        if len(body) == _MOST_INSTRUCTIONS:
            return LoopExit.UNKNOWN
        called, is_whole = self._called_by(body)
        if any(each.name.startswith("lock") and not _is_on_stack(each) for each in called):
            return LoopExit.OWN  # It takes jobs.
        inputs = inputs_of(code, body)
        origins = {at: origins_of(inputs, at) for at in body}
        carried = {at for at in body if at in origins[at]}
        reads_clock = any(map(self._reads_clock, called))
        flags: set[str] = set()
        counts = asks = resumes = False
        for at in (at for at, each in body.items() if not body.keys() >= set(each.following)):
            causes = [body[by] for by in origins[at]]
            calls = [each for each in causes if each.name == "call"]
            # A compiler keeps a count in any register that it knows a callee to leave alone.
            read = (each for by in (at, *origins[at]) for each in inputs[by])
            results = {by for name, by in read if name == _RESULT}
            is_kept = bool(calls) and results.isdisjoint(each.at for each in calls)
            if any(code.calls_one_of((*SLEEPS, "__errno_location"), each) for each in calls):
                resumes = True
            elif origins[at] & carried or is_kept:
                counts = True
            elif calls and not naps and all(fetched := [*map(self._fetched_by, calls)]):
                flags = flags.union(*fetched)
            elif calls:
                asks |= not any(map(self._reads_clock, self._called_by(_by_address(calls))[0]))
            elif not any("comis" in each.name or each.name == "rdtsc" for each in causes):
                flags |= {str(each.memory) for each in causes if _is_flag(each, reads_clock)}
        flags -= {str(each.memory) for each in body.values() if each.stores}
        stores = {str(each.memory) for each in called if each.stores and not _is_on_stack(each)}
        fixed = set(filter(_FIXED.fullmatch, flags))
        if not (flags or (asks and naps)) or (fixed == flags != set() and fixed <= stores):
            return LoopExit.UNKNOWN if resumes and not counts else LoopExit.OWN
        hands_over = any(code.calls_one_of(_HANDS_OVER, each) for each in called)
        if naps and (counts or asks or hands_over):
            return LoopExit.ASKS
        # Without naps, that is work which comes in jobs, or which can be cancelled.
        locks = [each for each in called if not naps and code.calls_one_of(_LOCKS, each)]
        if asks or hands_over or not all(map(self._only_looks, locks)):
            return LoopExit.OWN
        if counts:
            return LoopExit.CAPPED
        may_set = fixed != flags and not all(map(_FIXED.fullmatch, stores))
        return LoopExit.WATCHES if is_whole and not may_set else LoopExit.ASKS

    def _fetched_by(self, call: Instruction) -> set[str]:
        """What a function loads, if it does nothing else but lock."""
        code = self._code
        body = code.reachable([] if call.target is None else [call.target], _MOST_TO_LOOK).values()
        is_plain = len(body) < _MOST_TO_LOOK and all(
            code.calls_one_of((*_LOCKS, *_UNLOCKS), each) or not (_acts(each) or _leaves(each))
            for each in body
        )
        loads = (each for each in body if is_plain and each.name != "call" and each.memory)
        return {str(each.memory) for each in loads if not _is_on_stack(each)}

    def _only_looks(self, lock: Instruction) -> bool:
        """Whether nothing is changed under the lock that it takes."""
        code = self._code
        held = code.reachable(
            [lock.end], _MOST_TO_LOOK, lambda e: not code.calls_one_of(_UNLOCKS, e)
        )
        return len(held) < _MOST_TO_LOOK and not any(map(_acts, held.values()))

    def _reads_clock(self, each: Instruction) -> bool:
        return each.name == "rdtsc" or self._code.calls_one_of(_CLOCKS, each)

    def _called_by(self, body: _Body) -> tuple[list[Instruction], bool]:
        """Its instructions and those of all that it calls in this file, and whether that is all."""
        found, seen, is_whole = list(body.values()), set[int](), True
        for each in found:
            if each.name != "call" or each.target in seen:
                continue
            if each.target is None or len(seen) == _MOST_CALLEES:
                is_whole &= bool(_FIXED.fullmatch(each.memory or ""))
                continue
            seen.add(each.target)
            callee = self._code.reachable([each.target], _MOST_INSTRUCTIONS)
            is_whole &= len(callee) < _MOST_INSTRUCTIONS
            found += callee.values()
        return found, is_whole


def _by_address(instructions: list[Instruction]) -> _Body:
    return {each.at: each for each in instructions}


def _acts(each: Instruction) -> bool:
    return each.name == "call" or (each.stores and not _is_on_stack(each))


def _leaves(each: Instruction) -> bool:
    """For a function of another file, as a stub does."""
    return "jmp" in each.name and each.target is None


def _is_on_stack(each: Instruction) -> bool:
    """Or else in the thread's own variables."""
    return bool(_ON_STACK.match(each.memory or "")) or "fs:" in each.operands


def _is_flag(each: Instruction, reads_clock: bool) -> bool:
    """A clock leaves whole words on the stack."""
    if not each.memory or each.stores:
        return False
    return not _is_on_stack(each) or not reads_clock or bool(_NARROW.search(each.operands))

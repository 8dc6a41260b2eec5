"""Loops that can do no work, found in x86-64 machine code.

Such a loop watches a fixed place in memory. It may count its turns, pause, yield and sleep, but
computes nothing else. Only a store by somebody else can end it, however soon that comes.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

from simspt.capture.machine_code import Instruction, MachineCode, leading_to

_MOST_INSTRUCTIONS = 150
_WAY_OUT_BYTES = 24
_HARMLESS = re.compile(
    r"cmp|test|bt|v?u?comis[sd]|nop|pause|[lm]fence|j[a-z]+|v?mov(?!s[bwq]?$)\w*|cmov\w+|set\w+"
    r"|lea|add|adc|sub|inc|dec|and|or|xor|not|neg|imul|s[ah][lr]|cdqe"
)
AROUND_A_CALL = re.compile(r"endbr64|push|pop|leave|ret")
_COUNTS = re.compile(r"mov\w*|cmov\w+|set\w+|lea|add|adc|sub|inc|dec|and|shl|cmp|test|cdqe")
_FENCE = re.compile(r"lock (or|add) \w+ ptr \[rsp[^]]*\], 0")

_YIELDS = ("sched_yield", "pthread_yield", "thrd_yield")
SLEEPS = ("sleep", "usleep", "nanosleep", "clock_nanosleep")
_CALLS = (*_YIELDS, *SLEEPS, "__errno_location")

_Loop = dict[int, Instruction]
# Each slice of a long run asks about much the same addresses.
_verdicts = WeakKeyDictionary[MachineCode, dict[tuple[int, bool], tuple[list[int], bool]]]()


def idle_loops(code: MachineCode, addresses: Iterable[int], *, delays: bool) -> dict[int, int]:
    """For each instruction of such a loop around one of `addresses`, the loop's first address.

    With `delays`, also of a loop that only pauses so many times, as its caller backs off.
    """
    found: dict[int, int] = {}
    straight = []
    for address in addresses:
        if address not in found:
            if (address, delays) not in (seen := _verdicts.setdefault(code, {})):
                loops = list(_loops_around(code, address))
                idle = next((each for each in loops if _idles(code, each, delays)), {})
                seen[address, delays] = list(idle), not loops
            loop, is_straight = seen[address, delays]
            found = dict.fromkeys(loop, min(loop, default=0)) | found
            straight += [address] * is_straight
    ends = {at: head for at in straight if found and (head := _loop_beside(code, at, found))}
    return found | ends


def _loop_beside(code: MachineCode, address: int, idle: dict[int, int]) -> int | None:
    """The way into a function that only spins, and the way out, belong to its loop."""
    rest = code.reachable([address], _MOST_INSTRUCTIONS).values()
    if not all(is_harmless(code, each) or AROUND_A_CALL.fullmatch(each.name) for each in rest):
        return None
    near = (*(each.at for each in rest), *range(address - _WAY_OUT_BYTES, address))
    return next((idle[at] for at in near if at in idle), None)


def is_harmless(code: MachineCode, each: Instruction) -> bool:
    is_plain = bool(_HARMLESS.fullmatch(each.name)) or _is_fence(each)
    return is_plain or code.calls_one_of(_CALLS, each)


def _is_fence(each: Instruction) -> bool:
    return bool(_FENCE.fullmatch(f"{each.name} {each.operands}"))


def _loops_around(code: MachineCode, address: int) -> Iterator[_Loop]:
    """Those that do nothing but move and compare integers, from the shortest."""

    def within(admits: Callable[[Instruction], bool]) -> _Loop:
        return leading_to([address], code.reachable([address], _MOST_INSTRUCTIONS, admits))

    widest = within(partial(is_harmless, code))
    spans = [range(at, each.end) for each in widest.values() for at in each.following]
    for span in sorted((each for each in spans if address in each), key=len):
        inside = widest.keys() & span
        if loop := within(lambda each, inside=inside: each.at in inside):  # type: ignore[misc]
            yield loop
    if widest:
        yield widest


def _idles(code: MachineCode, loop: _Loop, delays: bool) -> bool:
    inputs = inputs_of(code, loop)
    origins = {at: origins_of(inputs, at) for at in loop}
    carried = {at for at in loop if at in origins[at]}
    sleeps = {at for at, each in loop.items() if code.calls_one_of(SLEEPS, each)}
    varying = {at for at in loop if origins[at] & (carried | sleeps)}
    if not all(_COUNTS.fullmatch(loop[at].name) for at in carried):
        return False
    for at, each in loop.items():
        if any(name in code.effect(each).addressing and by in varying for name, by in inputs[at]):
            return False
    exits = {at for at, each in loop.items() if not loop.keys() >= set(each.following)}
    watches = any(loop[by].memory for at in exits - varying for by in origins[at])
    pauses = any(each.name == "pause" for each in loop.values())
    relaxes = pauses or any(code.calls_one_of(_YIELDS, each) for each in loop.values())
    if any(len(loop[at].following) > 1 for at in varying):  # It may choose between two values.
        chosen = {at for at in loop if len(inputs[at]) > len(dict(inputs[at]))}
        varying |= {at for at in loop if origins[at] & chosen}
    # A count that can end the loop is that of ordinary work, unless the loop says that it waits.
    return (watches and (relaxes or not exits & varying)) or (delays and pauses)


def inputs_of(code: MachineCode, loop: _Loop) -> dict[int, set[tuple[str, int]]]:
    """By instruction: each value that it reads, and an instruction that may have written it."""
    found: dict[int, set[tuple[str, int]]] = {at: set() for at in loop}
    for writer in (each for each in loop.values() if not _is_fence(each)):
        for name in code.effect(writer).writes:
            seen: set[int] = set()
            for at in (pending := writer.following):
                if at in loop and at not in seen:
                    seen.add(at)
                    effect = code.effect(loop[at])
                    if name in effect.reads:
                        found[at].add((name, writer.at))
                    pending += [] if name in effect.writes else loop[at].following
    return found


def origins_of(inputs: dict[int, set[tuple[str, int]]], at: int) -> set[int]:
    """All the instructions on whose results one depends."""
    found: set[int] = set()
    for reader in (pending := [at]):
        new = {writer for _, writer in inputs[reader]} - found
        found |= new
        pending += new
    return found

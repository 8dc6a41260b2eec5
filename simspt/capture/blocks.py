"""The basic blocks of a function in x86-64 code, and where control goes from each."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np

from simspt.capture.machine_code import Decoded, MachineCode, relative_address

_CALL, _JUMP, _BRANCH, _STOP = range(4)
_CONDITIONS = "a ae b be e ne g ge l le o no p np s ns cxz ecxz rcxz"
_ROLES = {
    prefix + name: role
    for role, names in {
        _CALL: ["call"],
        _JUMP: ["jmp"],
        _BRANCH: [*(f"j{each}" for each in _CONDITIONS.split()), "loop", "loope", "loopne"],
        _STOP: ["ret", "hlt", "ud2", "int3"],
    }.items()
    for name in names
    for prefix in ("", "bnd ", "notrack ", "repz ")
}
CALLS = frozenset(name for name, role in _ROLES.items() if role == _CALL)
JUMPS = frozenset(name for name, role in _ROLES.items() if role in (_JUMP, _BRANCH))

_NEVER_RETURNS = re.compile(
    r"abort|_?_?[eE]xit|quick_exit|(pthread|thrd)_exit|v?errx?|_*(sig)?longjmp(_chk)?"
    r"|__(assert(_perror)?|stack_chk|chk|fortify)_fail|_Unwind_Resume|_ZSt9terminatev"
    r"|__cxa_((re)?throw\w*|bad_\w+|call_\w+|pure_virtual)|_ZN?St\d+__(throw_|glibcxx_assert).*"
    r"|_gfortran_((error_)?stop_\w+|(runtime|os)_error(_at)?)"
)
_USUAL_RETURN = re.compile(rb"[\x5b-\x5f\xc9]\xc3|\x48\x83\xc4.\xc3", re.DOTALL)
_ABSOLUTE_TABLE = re.compile(r"\[\w+\*8 \+ (0x\w+)\]")
_LEAVES_FRAME = re.compile(r"pop .*|leave |add rsp, .*")
_LOOK_BACK = 12  # Instructions between the check of a switch's range and its jump.
_returning: WeakKeyDictionary[MachineCode, dict[int, bool]] = WeakKeyDictionary()


@dataclass(frozen=True)
class BasicBlocks:
    """Numbered in the order of their addresses."""

    instructions: list[Decoded]
    bounds: list[int]  # The first instruction of each, and the number of instructions.
    following: list[list[int]]
    entries: list[int]  # The first block of each piece, from the longest piece.
    dead_ends: set[int]  # They end in a trap, or in a call that never returns.

    def __len__(self) -> int:
        return len(self.following)

    def body(self, block: int) -> list[Decoded]:
        return self.instructions[self.bounds[block] : self.bounds[block + 1]]

    def start(self, block: int) -> int:
        return self.instructions[self.bounds[block]][0]

    def last(self, block: int) -> Decoded:
        return self.instructions[self.bounds[block + 1] - 1]

    def end(self, block: int) -> int:
        return sum(self.last(block)[:2])

    def holding(self, row: int) -> int:
        """The block of an instruction."""
        return bisect_right(self.bounds, row) - 1


def blocks_of(code: MachineCode, pieces: Sequence[int]) -> BasicBlocks:
    """`pieces` has the start and end of each piece of one function. A call ends a block too."""
    spans = sorted(set(zip(pieces[::2], pieces[1::2], strict=True)))
    instructions = [each for span in spans for each in code.decoded(*span)]
    row_at = {each[0]: row for row, each in enumerate(instructions)}
    firsts = [row_at[a] for a, _ in sorted(spans, key=lambda s: s[0] - s[1]) if a in row_at]
    goes: dict[int, list[int]] = {}  # For each instruction that ends a block.
    indirect, fatal = [], []
    for row in [row for row, each in enumerate(instructions) if each[2] in _ROLES]:
        at, size, name, _ = each = instructions[row]
        role = _ROLES[name]
        if role == _STOP or (role == _CALL and not _call_returns(code, each)):
            goes[row] = []
            fatal += [row] * (not name.endswith("ret"))
        elif role == _CALL:
            goes[row] = [row + 1] * (at + size in row_at)
        else:
            target = direct_target(each)
            ways = (target,) if role == _JUMP else (at + size, target)
            goes[row] = [row_at[to] for to in ways if to in row_at]
            indirect += [row] * (target is None)
    if indirect:
        _follow_indirect_jumps(code, instructions, row_at, indirect, goes)
    leaders = {*firsts, *(row + 1 for row in goes), *(to for ways in goes.values() for to in ways)}
    bounds = sorted({*leaders, len(instructions)})
    number = {row: block for block, row in enumerate(bounds)}
    following = []
    for row in bounds[1:]:
        onward = goes.get(row - 1)
        if onward is None:
            onward = [row] * (sum(instructions[row - 1][:2]) in row_at)
        following.append([number[to] for to in dict.fromkeys(onward)])
    entries, dead_ends = [number[row] for row in firsts], {number[row + 1] - 1 for row in fatal}
    return BasicBlocks(instructions, bounds, following, entries, dead_ends)


def direct_target(each: Decoded) -> int | None:
    """Of a call or a jump."""
    return int(each[3], 0) if each[3][:1].isdigit() else None


def _call_returns(code: MachineCode, each: Decoded) -> bool:
    target = direct_target(each)
    if target is not None:
        return _returns(code, target)
    return not _NEVER_RETURNS.fullmatch(code.linkage.names.get(relative_address(each) or 0, ""))


def _returns(code: MachineCode, address: int) -> bool:
    """The code after a call to a function that never returns is another path's."""
    known = _returning.setdefault(code, {})
    if address not in known:
        known[address] = True  # Should it lead back to itself.
        if (slot := code.slot_behind(address)) is None:
            known[address] = _has_way_out(code, address)
        elif _NEVER_RETURNS.fullmatch(code.linkage.names.get(slot, "")):
            known[address] = False
        elif slot in code.linkage.names and slot in code.linkage.pointers:
            known[address] = _returns(code, code.linkage.pointers[slot])
    return known[address]


def _has_way_out(code: MachineCode, start: int) -> bool:
    function = int(code.functions.containing(np.array([start]))[0])
    if function < 0:
        return True
    end = int(code.functions.end[function])
    if _USUAL_RETURN.search(code.linkage.read(start, end - start)):
        return True
    instructions = code.decoded(start, end)
    for each in instructions:
        if each[2].endswith("ret") or each[2] == ".byte":
            return True
        if each[2] in JUMPS and not start <= (target := direct_target(each) or 0) < end:
            # A jump into the midst of other code goes to the function's own cold piece.
            is_call = target in code.functions.start or code.slot_behind(target) is not None
            if not target or (is_call and _returns(code, target)):
                return True
    return not any(each[2] in CALLS or each[2] in ("hlt", "ud2") for each in instructions)


def _follow_indirect_jumps(
    code: MachineCode,
    instructions: list[Decoded],
    row_at: dict[int, int],
    jumps: list[int],
    goes: dict[int, list[int]],
) -> None:
    """Those of a switch go where its table says. Those of a computed goto go to all the code
    that nothing else leads to. The rest are calls in a function's last place."""
    loads = {
        row: table
        for row, each in enumerate(instructions)
        if each[2] == "lea"
        and (table := relative_address(each)) is not None
        and next(_relative_cases(code, table)) in row_at
    }
    computed = []
    for jump in jumps:
        before = instructions[max(jump - _LOOK_BACK, 0) : jump + 1]
        cases = _cases(code, instructions, jump, loads)
        for _, case in zip(range(_case_count(before)), cases, strict=False):
            if case in row_at:
                goes[jump].append(row_at[case])
            elif code.functions.containing(np.array([case]))[0] < 0:  # Else it is in a cold piece.
                break
        is_call = any(_LEAVES_FRAME.fullmatch(f"{each[2]} {each[3]}") for each in before[-4:])
        computed += [jump] * (not goes[jump] and not is_call and "rip" not in before[-1][3])
    if computed:
        reached = {to for ways in goes.values() for to in ways}
        orphans = []
        for row in (row + 1 for row in goes):
            while row < len(instructions) and row not in reached and is_padding(instructions[row]):
                row += 1
            orphans += [row] * (row < len(instructions) and row not in reached)
        goes.update(dict.fromkeys(computed, orphans))


def is_padding(each: Decoded) -> bool:
    return each[2] in ("nop", "int3")


def _cases(
    code: MachineCode, instructions: list[Decoded], jump: int, loads: dict[int, int]
) -> Iterator[int]:
    """The entries of the table that a jump uses. `loads` has the rows that name a table."""
    before = instructions[max(jump - 3, 0) : jump + 1]
    for each in reversed(before):
        if found := _ABSOLUTE_TABLE.search(each[3]):
            return (code.linkage.pointer(at) for at in count(int(found[1], 0), 8))
    sums = [each[3] for each in before if each[2] == "add" and each[3].startswith(before[-1][3])]
    if not sums or not loads:
        return iter(())
    registers = sums[-1].split(", ")

    def remoteness(row: int) -> tuple[bool, bool, int]:
        return instructions[row][3].partition(",")[0] not in registers, row > jump, abs(jump - row)

    table = loads[min(loads, key=remoteness)]
    size = min((other - table for other in loads.values() if other > table), default=1 << 16)
    return (case for _, case in zip(range(size // 4), _relative_cases(code, table), strict=False))


def _relative_cases(code: MachineCode, table: int) -> Iterator[int]:
    for at in count(table, 4):
        yield table + int.from_bytes(code.linkage.read(at, 4), "little", signed=True)


def _case_count(before: list[Decoded]) -> int:
    """From the check of the switch's range, if it has one."""
    is_checked = False
    for _, _, name, operands in reversed(before[:-1]):
        if is_checked and name in ("cmp", "sub"):
            limit = operands.rpartition(", ")[2]
            return int(limit, 0) + 1 if limit[0].isdigit() else 1 << 12
        if name in _ROLES and not (is_checked := name == "ja"):
            break
    return 1 << 12

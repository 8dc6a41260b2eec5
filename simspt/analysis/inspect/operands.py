"""Reading the decoder's operands, and looking a short way around an instruction."""

import re
from functools import cache

from simspt.capture.blocks import CALLS
from simspt.capture.machine_code import Decoded, relative_address, whole_register

_PLACE = re.compile(r"\[(\w+)(?: ([+-]) (0x\w+|\d+))?\]")
_REACH = 60  # Instructions.
KEPT_IN_CALLS = frozenset(["b", "bp", "sp", "r12", "r13", "r14", "r15"])

Location = tuple[str, int]  # A register and an offset from it, or "" and an address.
register = cache(whole_register)


def location(each: Decoded) -> Location | None:
    """Of its operand in memory, unless that has an index."""
    if not (found := _PLACE.search(each[3])):
        return None
    if found[1] == "rip":
        return "", relative_address(each) or 0
    if found[1][0].isdigit():
        return "", int(found[1], 0)
    return register(found[1]), int(found[2] + found[3], 0) if found[2] else 0


def source_of(instructions: list[Decoded], row: int, wanted: str) -> int | None:
    """The row that last set a register before `row`, looking through copies."""
    for earlier in range(row - 1, -1, -1):
        _, _, name, operands = instructions[earlier]
        if wanted not in KEPT_IN_CALLS and (name in CALLS or row - earlier > _REACH):
            break
        first, _, second = operands.partition(", ")
        if second and name not in ("cmp", "test") and register(first) == wanted:
            if name != "mov" or not second.isalnum() or second[0].isdigit():
                return earlier
            wanted, row = register(second), earlier
    return None


def stored_in(instructions: list[Decoded], row: int) -> Location | None:
    """Where the value that `row` makes is put next, if that is in memory."""
    first = instructions[row][3].partition(", ")[0]
    if "[" in first:
        return location(instructions[row])
    for each in instructions[row + 1 : row + 8]:
        to, _, value = each[3].partition(", ")
        if each[2] in CALLS or register(to) == register(first):
            break
        if each[2] == "mov" and "[" in to and register(value) == register(first):
            return location(each)
    return None

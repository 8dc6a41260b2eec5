"""Loops that can do no work, found in x86-64 machine code.

Such a loop stores nothing, calls nothing and carries no register from one turn to the next. Only a
store by somebody else can end it, however soon that comes.
"""

import re
from collections.abc import Iterator
from typing import Any

from simspt.capture.elf import code_around
from simspt.support.arrays import Array

_LONGEST_BYTES = 64
_ONLY_READS = re.compile(r"cmp|test|bt|v?u?comis[sd]|nop|pause|[lm]fence|j[a-z]+")
_SETS_FIRST_OPERAND = re.compile(
    r"v?mov(?!s[bwq]?$)\w*|lea|add|sub|and|or|xor|not|neg|imul|s[ah][lr]|cdqe|set\w+"
)
_PART_OF_REGISTER = re.compile(r"[re]?([abcd])[xlh]|[re]?([sd]i|[sb]p)l?|(r\d+)[dwb]?|[xyz](mm\d+)")


def idle_loops(path: str, build_id: str, addresses: Array) -> set[range]:
    """The addresses of each such loop in the file that holds one of `addresses`."""
    import capstone

    decoder, found = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64), set()
    decoder.detail = True
    for address, code in code_around(path, build_id, addresses, _LONGEST_BYTES):
        if loop := _plain_loop(decoder.disasm_lite(code[_LONGEST_BYTES:], address), address):
            body = code[loop.start - address + _LONGEST_BYTES :][: len(loop)]
            instructions = list(decoder.disasm(body, loop.start))
            is_whole = sum(each.size for each in instructions) == len(loop)
            if is_whole and address in (i.address for i in instructions) and _idles(instructions):
                found.add(loop)
    return found


def _plain_loop(following: Iterator[tuple[int, int, str, str]], address: int) -> range | None:
    """The loop around `address`, unless what follows it does more than read memory."""
    for at, size, name, operands in following:
        if not _leaves_memory_alone(name, operands):
            return None
        if name.startswith("j") and (target := int(operands, 0)) <= at:
            return range(target, at + size) if address - _LONGEST_BYTES <= target else None
        if name == "jmp":
            return None
    return None


def _leaves_memory_alone(name: str, operands: str) -> bool:
    if name.startswith("j"):
        return operands[0].isdigit()
    sets_register = _SETS_FIRST_OPERAND.fullmatch(name) and "[" not in operands.partition(",")[0]
    return bool(sets_register or _ONLY_READS.fullmatch(name))


def _idles(instructions: list[Any]) -> bool:
    inputs: set[str] = set()
    written: set[str] = set()
    for each in instructions:
        jumps_out = each.mnemonic == "jmp" and each is not instructions[-1]
        if jumps_out or not _leaves_memory_alone(each.mnemonic, each.op_str):
            return False
        reads, writes = ({_whole(each.reg_name(r)) for r in some} for some in each.regs_access())
        inputs |= reads - written
        written |= writes
    loads = any("[" in each.op_str and each.mnemonic not in ("lea", "nop") for each in instructions)
    return loads and not inputs & written - {"rip"}


def _whole(register: str) -> str:
    """One name for a register and all its parts."""
    found = _PART_OF_REGISTER.fullmatch(register)
    return next(filter(None, found.groups())) if found else register

"""The instructions of an x86-64 file, where control goes from each, and what each changes."""

import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import NamedTuple

from simspt.capture.elf import Functions, executable_parts, import_slots, read_functions
from simspt.capture.linkage import Linkage, read_linkage

_LONGEST_INSTRUCTION = 15
_STOPS = re.compile(r"ret\w*|hlt|ud2|int3|jmp")
_PART_OF_REGISTER = re.compile(r"[re]?([abcd])[xlh]|[re]?([sd]i|[sb]p)l?|(r\d+)[dwb]?|[xyz](mm\d+)")
_RELATIVE = re.compile(r"\[rip ([+-]) (\w+)\]")
_MEMORY = re.compile(r"\[.*\]")
_ONLY_STORES = re.compile(r"v?mov\w*|set\w+")
_ONLY_READS = re.compile(r"cmp|test|bt|v?u?comis[sd]|push|call|jmp")
_STUB = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?\xf2?\xff\x25(.{4})", re.DOTALL)  # jmp [rip + ...]
_LOST_IN_A_CALL = frozenset(["a", "c", "d", "si", "di", "r8", "r9", "r10", "r11", "rflags"])

# As the decoder gives it: address, size, name and operands. A large library has millions.
Decoded = tuple[int, int, str, str]


class Instruction(NamedTuple):
    at: int
    end: int
    name: str
    operands: str  # An address relative to the instruction is written out.

    @property
    def target(self) -> int | None:
        is_direct = self.name.startswith(("j", "call")) and self.operands[0].isdigit()
        return int(self.operands, 0) if is_direct else None

    @property
    def following(self) -> list[int]:
        """Within its function."""
        jumps = [self.target] if self.name.startswith("j") and self.target is not None else []
        return jumps if _STOPS.fullmatch(self.name) else [self.end, *jumps]

    @property
    def memory(self) -> str | None:
        """The operand that it loads or stores, such as `[rbp - 8]`."""
        found = _MEMORY.search(self.operands)
        return found[0] if found and self.name not in ("lea", "nop") else None

    @property
    def stores(self) -> bool:
        is_first = self.memory is not None and "[" in self.operands.partition(",")[0]
        return is_first and not _ONLY_READS.fullmatch(self.name)


class Effect(NamedTuple):
    """Registers and memory operands, by name."""

    reads: frozenset[str]
    writes: frozenset[str]
    addressing: frozenset[str]


class MachineCode:
    """It has no instructions if the file is of another kind, or has changed since the run."""

    def __init__(self, path: str, build_id: str) -> None:
        import capstone

        self.path, self.build_id, self._parts = path, build_id, executable_parts(path, build_id)
        self._decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
        self._decoder.detail = True
        self._sweeper = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
        self._sweeper.skipdata = True
        self.instruction, self.effect = cache(self._instruction), cache(self._effect)

    @cached_property
    def linkage(self) -> Linkage:
        return read_linkage(self.path if self._parts else "")

    @cached_property
    def functions(self) -> Functions:
        return read_functions(self.path if self._parts else "")

    def decoded(self, start: int, end: int) -> list[Decoded]:
        """Every instruction in a piece of code. A byte that begins none is named `.byte`."""
        content = self.bytes_at(start, end - start)
        return list(self._sweeper.disasm_lite(content, start)) if content else []

    def slot_behind(self, address: int) -> int | None:
        """The pointer through which a stub of the linker's at that address jumps, if it is one."""
        stub = _STUB.match(self.bytes_at(address))
        if not stub:
            return None
        return address + stub.end() + int.from_bytes(stub[1], "little", signed=True)

    def bytes_at(self, at: int, size: int = _LONGEST_INSTRUCTION) -> bytes:
        inside = ((at - start, part) for start, part in self._parts if 0 <= at - start < len(part))
        offset, part = next(inside, (0, b""))
        return part[offset : offset + size]

    def _instruction(self, at: int) -> Instruction | None:
        for _, size, name, operands in self._decoder.disasm_lite(
            self.bytes_at(at) or b"\xcc", at, 1
        ):
            if found := _RELATIVE.search(operands):
                operands = operands.replace(
                    found[0], f"[{at + size + int(found[1] + found[2], 0)}]"
                )
            name = name.removeprefix("bnd ").removeprefix("notrack ")
            return Instruction(at, at + size, name, operands)
        return None

    def _effect(self, each: Instruction) -> Effect:
        if each.name == "call":
            return Effect(frozenset(), _LOST_IN_A_CALL, frozenset())
        full = next(self._decoder.disasm(self.bytes_at(each.at), each.at, 1))
        reads, writes = (
            {whole_register(full.reg_name(r)) for r in some} for some in full.regs_access()
        )
        first, _, second = each.operands.partition(", ")
        if each.name == "nop" or (each.name in ("xor", "sub") and first == second):
            reads = set()
        if each.memory and not (each.stores and _ONLY_STORES.fullmatch(each.name)):
            reads.add(each.memory)
        if each.memory and each.stores:
            writes.add(each.memory)
        addressing = map(whole_register, re.findall(r"\b[a-z]\w+", each.memory or ""))
        return Effect(frozenset(reads - {"rip"}), frozenset(writes), frozenset(addressing))

    def reachable(
        self, starts: Iterable[int], most: int, admits: Callable[[Instruction], bool] = bool
    ) -> dict[int, Instruction]:
        """The nearest instructions that control can come to, by way of those that it `admits`."""
        found: dict[int, Instruction] = {}
        for at in (pending := list(starts)):
            if len(found) == most:
                break
            if at not in found and (each := self.instruction(at)) and admits(each):
                found[at] = each
                pending += each.following
        return found

    def calls_one_of(self, names: tuple[str, ...], each: Instruction) -> bool:
        """Whether it calls one of these functions of another file."""
        if each.name != "call":
            return False
        stub = [each] if each.target is None else self.reachable([each.target], 2).values()
        return any(self._slots.get(part.memory) in names for part in stub)

    @cached_property
    def _slots(self) -> dict[str | None, str]:
        return {f"[{slot}]": name for slot, name in import_slots(self.path).items()}


def relative_address(each: Decoded) -> int | None:
    """What an operand such as `[rip + 0x20]` stands for."""
    found = _RELATIVE.search(each[3])
    return each[0] + each[1] + int(found[1] + found[2], 0) if found else None


def leading_to(goals: Iterable[int], among: dict[int, Instruction]) -> dict[int, Instruction]:
    """Those from which control can come to one of the `goals`, in one step or more."""
    before: dict[int, list[int]] = {}
    for each in among.values():
        for at in each.following:
            before.setdefault(at, []).append(each.at)
    found: dict[int, Instruction] = {}
    for at in (pending := list(goals)):
        new = [earlier for earlier in before.get(at, ()) if earlier not in found]
        found.update((earlier, among[earlier]) for earlier in new)
        pending += new
    return found


def whole_register(register: str) -> str:
    """One name for a register and all its parts."""
    found = _PART_OF_REGISTER.fullmatch(register)
    return next(filter(None, found.groups())) if found else register

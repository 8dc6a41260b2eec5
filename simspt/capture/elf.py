"""Reading a binary or library: what it is linked to, and where its functions lie."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from elftools.common.exceptions import DWARFError, ELFError
from elftools.elf.elffile import ELFFile

from simspt.support.arrays import Array, lookup

_SYMBOL = np.dtype(
    [("name", "u4"), ("info", "u1"), ("other", "u1"), ("in", "u2"), ("at", "i8"), ("size", "i8")]
)
_UNDEFINED = 0  # SHN_UNDEF
_EXECUTABLE = 1  # PF_X
_FUNCTION_TYPES = (2, 10)  # STT_FUNC and STT_GNU_IFUNC
_USUAL_FRAME_INDEX = bytes([1, 0x1B, 0x03, 0x3B])  # Version 1, with 32-bit relative addresses.
_DEBUG_FOLDER = Path("/usr/lib/debug/.build-id")


def build_id(path: Path | str) -> str | None:
    """The linker's hash of the file: empty if it has none, and None if it is not ELF."""
    with opened(path) as elf:
        if not elf:
            return None
        notes = (note for part in elf.iter_segments("PT_NOTE") for note in part.iter_notes())
        return next((str(n["n_desc"]) for n in notes if n["n_type"] == "NT_GNU_BUILD_ID"), "")


def needed_libraries(path: Path | str) -> list[str]:
    return [tag.needed for tag in _dynamic_tags(path, "DT_NEEDED")]


def is_library(path: Path | str) -> bool:
    """Some can be run too, as the dynamic linker can."""
    return bool(_dynamic_tags(path, "DT_SONAME"))


def _dynamic_tags(path: Path | str, kind: str) -> list[Any]:
    with opened(path) as elf:
        dynamic = elf.iter_segments("PT_DYNAMIC") if elf else ()
        return [tag for part in dynamic for tag in part.iter_tags(kind)]


def dynamic_names(path: Path | str) -> bytes:
    """The names that the file offers or asks for, each between two NULs."""
    with opened(path) as elf:
        table = elf.get_section_by_name(".dynstr") if elf else None
        return bytes(table.data()) if table else b""


def interpreter(path: Path | str) -> bytes:
    """The dynamic linker that a program asks for. A statically linked one has none."""
    with opened(path) as elf:
        return b"".join(part.data() for part in (elf.iter_segments("PT_INTERP") if elf else ()))


def executable_parts(path: str, recorded_id: str) -> list[tuple[int, bytes]]:
    """The address and the bytes of each piece of x86-64 code, if the file is unchanged."""
    with opened(path) as elf:
        if not elf or elf["e_machine"] != "EM_X86_64" or build_id(path) != recorded_id:
            return []
        parts = elf.iter_segments("PT_LOAD")
        return [(part["p_vaddr"], part.data()) for part in parts if part["p_flags"] & _EXECUTABLE]


def import_slots(path: str) -> dict[int, str]:
    """Where the dynamic linker puts the addresses of symbols, and their names."""
    with opened(path) as elf:
        symbols, strings = symbol_table(elf and elf.get_section_by_name(".dynsym"))
        tables = b"".join(table.data() for table in (elf.iter_sections("SHT_RELA") if elf else ()))
    slot, info, _ = np.frombuffer(tables, np.int64).reshape(-1, 3).T
    is_named = (info >> 32 > 0) & (info >> 32 < len(symbols))
    starts = symbols["name"][info[is_named] >> 32].tolist()
    names = (strings[at : strings.find(b"\0", at)].decode(errors="replace") for at in starts)
    return dict(zip(slot[is_named].tolist(), names, strict=True))


def exports(path: Path | str, names: Iterable[str]) -> bool:
    """Whether the file defines any of `names` for others."""
    return bool((_dynamic_symbols(path, names)["in"] != _UNDEFINED).any())


def imports(path: Path | str, names: Iterable[str]) -> bool:
    return bool((_dynamic_symbols(path, names)["in"] == _UNDEFINED).any())


def _dynamic_symbols(path: Path | str, names: Iterable[str]) -> Array:
    with opened(path) as elf:
        symbols, strings = symbol_table(elf and elf.get_section_by_name(".dynsym"))
    # A name may be stored as the end of a longer one.
    starts = [at.start() for name in names for at in re.finditer(f"{name}\0".encode(), strings)]
    return symbols[np.isin(symbols["name"], starts)]


def symbol_table(table: Any) -> tuple[Array, bytes]:
    """The symbols as one array, since a library can have a hundred thousand, and their names."""
    if not table or table["sh_type"] == "SHT_NOBITS":
        return np.zeros(0, _SYMBOL), b""
    return np.frombuffer(table.data(), _SYMBOL), table.stringtable.data()


@contextmanager
def opened(path: Path | str) -> Iterator[Any]:
    """The file, or None if it is missing or not 64-bit ELF."""
    with ExitStack() as stack:
        try:
            elf = ELFFile(stack.enter_context(Path(path).open("rb")))
        except (OSError, ELFError):
            elf = None
        yield elf if elf and elf.elfclass == 64 else None


@dataclass(frozen=True)
class Functions:
    """Sorted by address. Those of a stripped file are found by its unwind table, and unnamed."""

    start: Array
    end: Array
    name_at: Array  # Into `strings`, or -1.
    strings: bytes
    has_lines: bool

    def containing(self, address: Array) -> Array:
        """For each address, its function, or -1."""
        index = np.searchsorted(self.start, address, side="right") - 1
        return np.where(address < lookup(self.end, index), index, -1)

    def named(self, pattern: bytes) -> Array:
        """Those whose whole name matches. It may be stored as the end of a longer one."""
        found = re.finditer(b"(?=(?:%s)\0)" % pattern, self.strings)
        return np.flatnonzero(np.isin(self.name_at, [each.start() for each in found]))

    def piece_at(self, address: int) -> tuple[int, int]:
        """The start and end of its function, or of the gap between two where it has none."""
        index = int(np.searchsorted(self.start, address, side="right")) - 1
        if index >= 0 and address < self.end[index]:
            return int(self.start[index]), int(self.end[index])
        end = int(self.start[index + 1]) if index + 1 < len(self.start) else address + 4096
        return int(self.end[index]) if index >= 0 else 0, end

    def name(self, index: int) -> str | None:
        at = int(self.name_at[index]) if index >= 0 else -1
        text = self.strings[at : self.strings.find(b"\0", at)] if at >= 0 else b""
        return text.decode(errors="backslashreplace") or None


def read_functions(path: str) -> Functions:
    identity = build_id(path) or ""
    debug_file = _DEBUG_FOLDER / identity[:2] / f"{identity[2:]}.debug"
    with opened(path) as elf, opened(debug_file) as apart:
        section = (apart or elf).get_section_by_name if elf else lambda _: None
        symbols, strings = symbol_table(section(".symtab") or section(".dynsym"))
        has_lines = bool(section(".debug_line") or section(".zdebug_line"))
        unnamed = _unwound_starts(elf and elf.get_section_by_name(".eh_frame_hdr"))
    symbols = symbols[np.isin(symbols["info"] & 15, _FUNCTION_TYPES) & (symbols["size"] > 0)]
    symbols = symbols[np.unique(symbols["at"], return_index=True)[1]]
    named = Functions(symbols["at"], symbols["at"] + symbols["size"], symbols["name"], b"", False)
    unnamed = unnamed[named.containing(unnamed) < 0]
    start = np.concatenate([named.start, unnamed])
    order = np.argsort(start, kind="stable")
    following = np.append(start[order][1:], start.max(initial=0) + 4096)
    end = np.concatenate([named.end, np.zeros(len(unnamed), np.int64)])[order]
    name_at = np.concatenate([named.name_at, np.full(len(unnamed), -1)])[order]
    return Functions(start[order], np.where(end, end, following), name_at, strings, has_lines)


def _unwound_starts(index: Any) -> Array:
    content = index.data() if index else b""
    if not content.startswith(_USUAL_FRAME_INDEX):
        return np.zeros(0, np.int64)
    count = int(np.frombuffer(content, np.uint32, 1, 8)[0])
    starts = np.frombuffer(content, np.int32, 2 * count, 12)[::2]
    return np.asarray(starts.astype(np.int64) + index["sh_addr"])


def stub_ranges(path: str) -> Array:
    """The starts and ends of the stubs through which other files' functions are called."""
    with opened(path) as elf:
        found = (elf and elf.get_section_by_name(name) for name in (".plt", ".plt.got", ".plt.sec"))
        ranges = [(part["sh_addr"], part["sh_addr"] + part["sh_size"]) for part in found if part]
    return np.sort(np.array(ranges, np.int64).ravel())


def references(path: str, recorded_id: str, targets: Array) -> tuple[Array, Array]:
    """Where x86-64 code calls or takes the address of any of `targets`, and which it is."""
    found = [np.zeros((2, 0), np.int64)]
    for start, content in executable_parts(path, recorded_id):
        code = np.frombuffer(content, np.uint8)[:-4]
        is_lea = (np.roll(code, 1) == 0x8D) & (code & 0xC7 == 5)
        operand = 1 + np.flatnonzero(is_lea | (code & 0xFE == 0xE8) | (code & 0xF8 == 0xB8))
        value = np.ndarray(len(code) + 1, "<i4", content, strides=1)[operand]
        is_absolute = code[operand - 1] & 0xF8 == 0xB8
        target = np.where(is_absolute, value, start + operand + 4 + value)
        found.append(np.stack([start + operand, target])[:, np.isin(target, targets)])
    at, target = np.concatenate(found, axis=1)
    return at, target


def program_name(path: str, addresses: Array) -> str | None:
    """That of the Fortran program in a unit with any of `addresses`, if it was built with -g."""
    with opened(path) as elf, suppress(ELFError, DWARFError, LookupError):
        debug = elf.get_dwarf_info() if elf and elf.has_dwarf_info(strict=True) else None
        if debug and (ranges := debug.get_aranges()):
            for unit in {ranges.cu_offset_at_addr(at) for at in addresses.tolist()} - {None}:
                for entry in debug.get_CU_at(unit).get_top_DIE().iter_children():
                    if "DW_AT_main_subprogram" in entry.attributes:
                        name = entry.attributes["DW_AT_name"].value
                        return str(name.decode(errors="backslashreplace"))
    return None

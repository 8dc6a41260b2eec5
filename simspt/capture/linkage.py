"""What the dynamic linker makes of a file: its memory, and the pointers that it fills in."""

from dataclasses import dataclass, field

import numpy as np

from simspt.capture.elf import opened, symbol_table

_RELATIVE = 8  # R_X86_64_RELATIVE
_IMPORT = (6, 7)  # R_X86_64_GLOB_DAT and R_X86_64_JUMP_SLOT
_BY_SYMBOL = (1, *_IMPORT)  # R_X86_64_64


@dataclass(frozen=True)
class Linkage:
    segments: list[tuple[int, bytes]] = field(default_factory=list)  # By their addresses.
    names: dict[int, str] = field(default_factory=dict)  # The symbol that a slot points to.
    pointers: dict[int, int] = field(default_factory=dict)  # Where, if that is in this file.
    imports: set[int] = field(default_factory=set)  # The slots of the global offset table.
    exports: dict[str, int] = field(default_factory=dict)

    def read(self, at: int, size: int) -> bytes:
        """Fewer bytes where the file has none."""
        for start, content in self.segments:
            if 0 <= at - start < len(content):
                return content[at - start : at - start + size]
        return b""

    def pointer(self, at: int) -> int:
        return self.pointers.get(at) or int.from_bytes(self.read(at, 8), "little")


def read_linkage(path: str) -> Linkage:
    with opened(path) as elf:
        if not elf:
            return Linkage()
        segments = [(part["p_vaddr"], part.data()) for part in elf.iter_segments("PT_LOAD")]
        symbols, strings = symbol_table(elf.get_section_by_name(".dynsym"))
        loaded = (table for table in elf.iter_sections("SHT_RELA") if table["sh_addr"])
        relocations = np.frombuffer(b"".join(table.data() for table in loaded), np.int64)
    slot, info, addend = relocations.reshape(-1, 3).T
    is_relative = info == _RELATIVE
    pointers = dict(zip(slot[is_relative].tolist(), addend[is_relative].tolist(), strict=True))
    rows = np.isin(info & 0xFFFFFFFF, _BY_SYMBOL) & (info >> 32 < len(symbols))
    target, names = symbols[info[rows] >> 32], {}
    columns = slot[rows], target["name"], target["in"], target["at"] + addend[rows]
    for at, name, section, address in np.column_stack(columns).tolist():
        names[at] = _name(strings, name)
        if section:
            pointers[at] = address
    imports = set(slot[np.isin(info & 0xFFFFFFFF, _IMPORT)].tolist())
    defined = symbols[symbols["in"] != 0][["name", "at"]].tolist()
    return Linkage(segments, names, pointers, imports, {_name(strings, n): a for n, a in defined})


def _name(strings: bytes, at: int) -> str:
    return strings[at : strings.find(b"\0", at)].decode(errors="backslashreplace")

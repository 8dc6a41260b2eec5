"""What simspt needs from an ELF file: its identity, its libraries and where its functions lie."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from simspt.support.arrays import Array, lookup

_SYMBOL = np.dtype(
    [("name", "u4"), ("info", "u1"), ("other", "u1"), ("in", "u2"), ("at", "i8"), ("size", "i8")]
)
_UNDEFINED = 0  # SHN_UNDEF
_FUNCTION_TYPES = (2, 10)  # STT_FUNC and STT_GNU_IFUNC
_USUAL_FRAME_INDEX = bytes([1, 0x1B, 0x03, 0x3B])  # Version 1, with 32-bit relative addresses.
_DEBUG_FOLDER = Path("/usr/lib/debug/.build-id")


@contextmanager
def _opened(path: Path | str) -> Iterator[Any]:
    """The file, or None if it is missing or not 64-bit ELF."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError:
        yield None
        return
    with file:
        try:
            elf = ELFFile(file)
        except ELFError:
            elf = None
        yield elf if elf and elf.elfclass == 64 else None


def build_id(path: Path | str) -> str | None:
    """The linker's hash of the file: empty if it has none, and None if it is not ELF."""
    with _opened(path) as elf:
        if not elf:
            return None
        notes = (note for part in elf.iter_segments("PT_NOTE") for note in part.iter_notes())
        return next((str(n["n_desc"]) for n in notes if n["n_type"] == "NT_GNU_BUILD_ID"), "")


def needed_libraries(path: Path | str) -> list[str]:
    with _opened(path) as elf:
        dynamic = elf.iter_segments("PT_DYNAMIC") if elf else ()
        return [tag.needed for part in dynamic for tag in part.iter_tags("DT_NEEDED")]


def dynamic_names(path: Path | str) -> bytes:
    """The names that the file offers or asks for, each between two NULs."""
    with _opened(path) as elf:
        table = elf.get_section_by_name(".dynstr") if elf else None
        return bytes(table.data()) if table else b""


def interpreter(path: Path | str) -> bytes:
    """The dynamic linker that a program asks for. A statically linked one has none."""
    with _opened(path) as elf:
        return b"".join(part.data() for part in (elf.iter_segments("PT_INTERP") if elf else ()))


def exports(path: Path | str, names: Iterable[str]) -> bool:
    """Whether the file defines any of `names` for others."""
    return bool((_dynamic_symbols(path, names)["in"] != _UNDEFINED).any())


def imports(path: Path | str, names: Iterable[str]) -> bool:
    return bool((_dynamic_symbols(path, names)["in"] == _UNDEFINED).any())


def _dynamic_symbols(path: Path | str, names: Iterable[str]) -> Array:
    with _opened(path) as elf:
        table = elf.get_section_by_name(".dynsym") if elf else None
        if not table or table["sh_type"] == "SHT_NOBITS":
            return np.zeros(0, _SYMBOL)
        strings = table.stringtable.data()
        # A name may be stored as the end of a longer one.
        starts = [at.start() for name in names for at in re.finditer(f"{name}\0".encode(), strings)]
        symbols = np.frombuffer(table.data(), _SYMBOL)
        return symbols[np.isin(symbols["name"], starts)]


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

    def name(self, index: int) -> str | None:
        at = int(self.name_at[index]) if index >= 0 else -1
        text = self.strings[at : self.strings.find(b"\0", at)] if at >= 0 else b""
        return text.decode(errors="backslashreplace") or None


def read_functions(path: Path | str | None) -> Functions:
    symbols, strings, has_lines = np.zeros(0, _SYMBOL), b"", False
    unnamed = np.zeros(0, np.int64)
    with _opened(path or "") as elf:
        if elf and path:
            identity = build_id(path) or ""
            with _opened(_DEBUG_FOLDER / identity[:2] / f"{identity[2:]}.debug") as apart:
                symbols, strings = _symbols(apart or elf)
                sections = (".debug_line", ".zdebug_line")
                has_lines = any((apart or elf).get_section_by_name(name) for name in sections)
            unnamed = _unwound_starts(elf)
    named = Functions(symbols["at"], symbols["at"] + symbols["size"], symbols["name"], b"", False)
    unnamed = unnamed[named.containing(unnamed) < 0]
    start = np.concatenate([named.start, unnamed])
    order = np.argsort(start, kind="stable")
    following = np.append(start[order][1:], start.max(initial=0) + 4096)
    end = np.concatenate([named.end, np.zeros(len(unnamed), np.int64)])[order]
    name_at = np.concatenate([named.name_at, np.full(len(unnamed), -1)])[order]
    return Functions(start[order], np.where(end, end, following), name_at, strings, has_lines)


def _symbols(elf: Any) -> tuple[Array, bytes]:
    """Read as one array, since a library can have a hundred thousand."""
    table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
    if not table or table["sh_type"] == "SHT_NOBITS":
        return np.zeros(0, _SYMBOL), b""
    symbols = np.frombuffer(table.data(), _SYMBOL)
    symbols = symbols[np.isin(symbols["info"] & 15, _FUNCTION_TYPES) & (symbols["size"] > 0)]
    _, first = np.unique(symbols["at"], return_index=True)
    return symbols[first], elf.get_section(table["sh_link"]).data()


def _unwound_starts(elf: Any) -> Array:
    index = elf.get_section_by_name(".eh_frame_hdr")
    content = index.data() if index else b""
    if not content.startswith(_USUAL_FRAME_INDEX):
        return np.zeros(0, np.int64)
    count = int(np.frombuffer(content, np.uint32, 1, 8)[0])
    starts = np.frombuffer(content, np.int32, 2 * count, 12)[::2]
    return np.asarray(starts.astype(np.int64) + index["sh_addr"])

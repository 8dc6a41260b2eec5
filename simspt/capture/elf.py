"""Reading a binary or library: what it is linked to, and the function and line at an address."""

import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from simspt.support.arrays import Array, lookup, starts_run
from simspt.support.text import demangled

_SYMBOL = np.dtype(
    [("name", "u4"), ("info", "u1"), ("other", "u1"), ("in", "u2"), ("at", "i8"), ("size", "i8")]
)
_UNDEFINED = 0  # SHN_UNDEF
_EXECUTABLE = 1  # PF_X
_FUNCTION_TYPES = (2, 10)  # STT_FUNC and STT_GNU_IFUNC
_USUAL_FRAME_INDEX = bytes([1, 0x1B, 0x03, 0x3B])  # Version 1, with 32-bit relative addresses.
_DEBUG_FOLDER = Path("/usr/lib/debug/.build-id")

# What a compiler adds to the names of the copies and pieces that it makes of a function.
_CLONE = re.compile(r"(\.(constprop|isra|part|cold|lto_priv|localalias|llvm)(\.\d+)?)+$")
_FORTRAN_MODULE = re.compile(r"__(\w+?)_MOD_(\w+)")
_FORTRAN_FILE = re.compile(r"\.f(or|\d\d)?$", re.IGNORECASE)
_SYSTEM_HEADER = re.compile(r"^/usr/(include|lib)/|/include/c\+\+/|/lib/(gcc|clang)/")
_LINE = re.compile(r"(.*):(\d+)")
_MAIN = ("main", "MAIN__")
_MOST_BYTES_TO_ASK = 400_000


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


def import_slots(path: str, names: Iterable[str]) -> Array:
    """Where the dynamic linker puts the addresses of those functions."""
    with opened(path) as elf:
        symbols, _ = symbol_table(elf and elf.get_section_by_name(".dynsym"))
        tables = b"".join(table.data() for table in (elf.iter_sections("SHT_RELA") if elf else ()))
    wanted = np.flatnonzero(np.isin(symbols["name"], _dynamic_symbols(path, names)["name"]))
    slot, info, _ = np.frombuffer(tables, np.int64).reshape(-1, 3).T
    return np.asarray(slot[np.isin(info >> 32, wanted)])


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


class _Frame(NamedTuple):
    function: str | None
    file: str | None
    line: int | None


@dataclass(frozen=True)
class SourcePlace:
    function: str | None  # None in a stripped file.
    file: str | None
    line: int | None
    symbol: int  # Which of the file's functions holds the code, or -1.
    inlined: bool = False


class Symbols:
    def __init__(self, path: str, recorded_build_id: str) -> None:
        self.name = Path(path).name
        self.is_recorded_file = build_id(path) == recorded_build_id
        self._path = path
        self.functions = read_functions(path if self.is_recorded_file else "")

    def calls(self, addresses: Array) -> list[SourcePlace]:
        """Where each call is written, even if that function was inlined."""
        return self._places(addresses, _written_in)

    def owners(self, addresses: Array) -> list[SourcePlace]:
        """The function whose own time each address counts towards."""
        return self._places(addresses, _counted_in)

    def inlinings(self, addresses: Array) -> list[list[_Frame]]:
        """For each address, the places in the user's source that lead to it, outermost first."""
        stacks = (_frames(stack) for stack in self._stacks(addresses))
        return [frames[_written_in(frames) :][::-1] for frames in stacks]

    def extents(self, sampled: Iterable[SourcePlace]) -> dict[str | int, list[int]]:
        """The start and end of each piece of the sampled functions, by name or else by symbol."""
        places = [place for place in sampled if place.symbol >= 0]
        start, end = self.functions.start, self.functions.end
        mixed = sorted({place.symbol for place in places if place.inlined})
        extents: defaultdict[str | int, list[int]] = defaultdict(list)
        for symbol, name in sorted({(p.symbol, p.function or "") for p in places}):
            if symbol not in mixed:
                extents[name or symbol] += int(start[symbol]), int(end[symbol])
        step = 1 + int((end[mixed] - start[mixed]).sum()) // _MOST_BYTES_TO_ASK
        address = np.array([a for i in mixed for a in range(start[i], end[i], step)], np.int64)
        inside = self.owners(address)
        owner = np.array([f"{place.symbol} {place.function}" for place in inside], object)
        first = np.flatnonzero(starts_run(owner)).tolist()
        for row, following in zip(first, [*first[1:], len(owner)], strict=False):
            piece = int(address[row]), int(address[following - 1]) + step
            extents[inside[row].function or inside[row].symbol] += piece
        return extents

    def _places(self, addresses: Array, choose: Callable[[list[_Frame]], int]) -> list[SourcePlace]:
        symbols, stacks = self.functions.containing(addresses).tolist(), self._stacks(addresses)
        found = {}
        for symbol, stack in set(zip(symbols, stacks, strict=True)):
            *inner, outer = _frames(stack)
            outer = outer._replace(function=self.functions.name(symbol) or outer.function)
            level = choose(frames := [*inner, outer])
            name, file, line = frames[level]
            name = name and _CLONE.sub("", name)
            found[symbol, stack] = SourcePlace(name, file, line, symbol, level < len(inner))
        plain = demangled({place.function for place in found.values() if place.function})
        for key, place in found.items():
            if place.function:
                found[key] = replace(place, function=_as_written(plain[place.function], place.file))
        return [found[key] for key in zip(symbols, stacks, strict=True)]

    def _stacks(self, addresses: Array) -> list[str]:
        """What addr2line says of each address."""
        asked = "".join(f"{address:#x}\n" for address in addresses.tolist())
        answer = _ask_addr2line(self._path, asked) if asked and self.functions.has_lines else ""
        stacks = re.split(r"^0x[0-9a-f]+\n", answer, flags=re.MULTILINE)[1:]
        return stacks if len(stacks) == len(addresses) else [""] * len(addresses)


def _ask_addr2line(path: str, question: str) -> str:
    if not shutil.which("addr2line"):
        return ""
    command = ["addr2line", "-afie", path]
    done = subprocess.run(command, input=question, capture_output=True, errors="backslashreplace")
    return "" if done.returncode else done.stdout


def _frames(stack: str) -> list[_Frame]:
    """From the innermost inlined function outwards; never empty."""
    lines = stack.splitlines()
    places = (_LINE.match(text) for text in lines[1::2])
    frames = [
        _Frame(name, place[1], int(place[2]) or None)
        for name, place in zip(lines[::2], places, strict=False)
        if place and place[1] not in ("??", "")
    ]
    return frames or [_Frame(None, None, None)]


def _written_in(frames: list[_Frame]) -> int:
    own = (i for i, frame in enumerate(frames) if not _SYSTEM_HEADER.search(frame.file or ""))
    return next(own, len(frames) - 1)


def _counted_in(frames: list[_Frame]) -> int:
    """Inlined code counts in the function that holds it. But a compiler inlines much of a small
    program into its main function, so the functions that main calls keep their names."""
    level = len(frames) - 1
    while level > _written_in(frames) and _is_main(frames[level:]):
        level -= 1
    return level


def _is_main(frames: list[_Frame]) -> bool:
    """A Fortran program has a name of the user's, and is all that the generated `main` calls."""
    is_program = [frame.function for frame in frames[1:]] == ["main"]
    return frames[0].function in _MAIN or (
        is_program and bool(_FORTRAN_FILE.search(frames[0].file or ""))
    )


def _as_written(name: str, file: str | None) -> str:
    if in_module := _FORTRAN_MODULE.fullmatch(name):
        return f"{in_module[1]}::{in_module[2]}"
    if file and _FORTRAN_FILE.search(file) and not name.endswith("__"):
        return name.removesuffix("_")
    return name

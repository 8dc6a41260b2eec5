"""From addresses in one binary or library to functions, files and lines."""

import re
import shutil
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simspt.capture import elf
from simspt.support.arrays import Array, starts_run
from simspt.support.text import demangled

# What a compiler adds to the names of the copies and pieces that it makes of a function.
_CLONE = re.compile(r"(\.(constprop|isra|part|cold|lto_priv|localalias|llvm)(\.\d+)?)+$")
_FORTRAN_MODULE = re.compile(r"__(\w+?)_MOD_(\w+)")
_FORTRAN_FILE = re.compile(r"\.f(or|\d\d)?$", re.IGNORECASE)
_SYSTEM_HEADER = re.compile(r"^/usr/(include|lib)/|/include/c\+\+/|/lib/(gcc|clang)/")
_LINE = re.compile(r"(.*):(\d+)")
_MAIN = ("main", "MAIN__")
_MOST_BYTES_TO_ASK = 400_000


class _Frame(NamedTuple):
    function: str | None
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Place:
    function: str | None  # None in a stripped file.
    file: str | None
    line: int | None
    symbol: int  # Which of the file's functions holds the code, or -1.
    inlined: bool = False


class Symbols:
    def __init__(self, path: str, recorded_build_id: str) -> None:
        self.name = Path(path).name
        self.is_recorded_file = elf.build_id(path) == recorded_build_id
        self._path = path
        self.functions = elf.read_functions(path if self.is_recorded_file else None)

    def calls(self, addresses: Array) -> list[Place]:
        """Where each call is written, even if that function was inlined."""
        return self._places(addresses, _written_in)

    def owners(self, addresses: Array) -> list[Place]:
        """The function whose own time each address counts towards."""
        return self._places(addresses, _counted_in)

    def extents(self, sampled: Iterable[Place]) -> dict[str | int, list[int]]:
        """The start and end of each piece of the sampled functions, by name or else by symbol."""
        places = [place for place in sampled if place.symbol >= 0]
        start, end = self.functions.start, self.functions.end
        mixed = sorted({place.symbol for place in places if place.inlined})
        extents: dict[str | int, list[int]] = {}
        for symbol, name in sorted({(p.symbol, p.function or "") for p in places}):
            if symbol not in mixed:
                extents.setdefault(name or symbol, []).extend(
                    (int(start[symbol]), int(end[symbol]))
                )
        step = 1 + int((end[mixed] - start[mixed]).sum()) // _MOST_BYTES_TO_ASK
        address = np.array([a for i in mixed for a in range(start[i], end[i], step)], np.int64)
        inside = self.owners(address)
        owner = np.array([f"{place.symbol} {place.function}" for place in inside], object)
        first = np.flatnonzero(starts_run(owner)).tolist()
        for row, following in zip(first, [*first[1:], len(owner)], strict=False):
            piece = int(address[row]), int(address[following - 1]) + step
            extents.setdefault(inside[row].function or inside[row].symbol, []).extend(piece)
        return extents

    def _places(self, addresses: Array, choose: Callable[[list[_Frame]], int]) -> list[Place]:
        symbols, stacks = self.functions.containing(addresses).tolist(), self._stacks(addresses)
        found = {}
        for symbol, stack in set(zip(symbols, stacks, strict=True)):
            *inner, outer = _frames(stack)
            frames = [
                *inner,
                outer._replace(function=self.functions.name(symbol) or outer.function),
            ]
            level = choose(frames)
            inlined = level < len(frames) - 1
            name, file, line = frames[level]
            found[symbol, stack] = Place(name and _CLONE.sub("", name), file, line, symbol, inlined)
        plain = demangled({place.function for place in found.values() if place.function})
        for key, place in found.items():
            if place.function:
                found[key] = replace(place, function=_as_written(plain[place.function], place.file))
        return [found[key] for key in zip(symbols, stacks, strict=True)]

    def _stacks(self, addresses: Array) -> list[str]:
        """What addr2line says of each address."""
        asked = "".join(f"{address:#x}\n" for address in addresses.tolist())
        answer = self.functions.has_lines and _ask(["addr2line", "-afie", self._path], asked)
        stacks = re.split(r"^0x[0-9a-f]+\n", answer or "", flags=re.MULTILINE)[1:]
        return stacks if len(stacks) == len(addresses) else [""] * len(addresses)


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


def _ask(command: list[str], question: str | None = None) -> str | None:
    if question == "" or not shutil.which(command[0]):
        return None
    done = subprocess.run(
        command, input=question or "", capture_output=True, text=True, errors="backslashreplace"
    )
    return None if done.returncode else done.stdout


def _as_written(name: str, file: str | None) -> str:
    if in_module := _FORTRAN_MODULE.fullmatch(name):
        return f"{in_module[1]}::{in_module[2]}"
    if file and _FORTRAN_FILE.search(file) and not name.endswith("__"):
        return name.removesuffix("_")
    return name

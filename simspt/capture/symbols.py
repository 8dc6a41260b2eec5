"""The function, the inlined calls and the line at an address of a binary or library."""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from simspt.capture.elf import build_id, program_name, read_functions, references, stub_ranges
from simspt.capture.source_names import (
    FORTRAN_FILE,
    FORTRAN_PROGRAMS,
    UNNAMED_OUTLINE,
    SourceName,
    parent_symbol,
    source_names,
)
from simspt.support.arrays import Array, starts_run

_SYSTEM_HEADER = re.compile(r"^/usr/(include|lib)/|/include/c\+\+/|/lib/(gcc|clang)/|^/rustc/")
_LINE = re.compile(r"(.*):(\d+)")
_MAIN = ("main", *FORTRAN_PROGRAMS)
_MOST_BYTES_TO_ASK = 400_000
_ORPHAN = "[OpenMP region]"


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
    aliases: tuple[str, ...] = ()
    is_outlined: bool = False
    is_main: bool = False  # What is inlined into it keeps its own time.


_Levels = Callable[[list[_Frame]], Sequence[int]]


class Symbols:
    def __init__(self, path: str, recorded_build_id: str) -> None:
        self.name = Path(path).name
        self.is_recorded_file = build_id(path) == recorded_build_id
        self.path, self.build_id = path, recorded_build_id
        self.functions = read_functions(path if self.is_recorded_file else "")
        self._answers: dict[int, str] = {}  # Each start of addr2line reads all debug information.
        self._openers: dict[int, str] = {}
        self._program_name = cache(lambda: program_name(path, self._program_starts()))

    def without_lines(self) -> Self:
        brief = copy(self)
        brief.functions = replace(self.functions, has_lines=False)
        return brief

    def calls(self, addresses: Array) -> list[SourcePlace]:
        """Where each call is written, even if that function was inlined."""
        return [place for (place,) in self._places(addresses, lambda f: [_written_in(f)])]

    def owners(self, addresses: Array) -> list[SourcePlace]:
        """The function whose own time each address counts towards."""
        return [place for (place,) in self._places(addresses, lambda f: [_counted_in(f)])]

    def frames(self, addresses: Array) -> list[list[SourcePlace]]:
        """For each address, the function that holds it and then the user's that were inlined."""
        return self._places(addresses, lambda frames: range(_written_in(frames), len(frames))[::-1])

    def inlinings(self, addresses: Array) -> list[list[_Frame]]:
        """The same, but quickly, as addr2line spells them."""
        stacks = (_frames(stack) for stack in self._stacks(addresses))
        return [frames[_written_in(frames) :][::-1] for frames in stacks]

    def is_stub(self, address: int) -> bool:
        return bool(np.searchsorted(self._stubs, address, "right") % 2)

    @cached_property
    def _stubs(self) -> Array:
        return stub_ranges(self.path if self.is_recorded_file else "")

    def look_up(self, addresses: Array) -> None:
        """Ask in one go about addresses that will be needed, and their functions' starts."""
        symbol = self.functions.containing(addresses)
        self._stacks(np.append(addresses, self.functions.start[symbol[symbol >= 0]]))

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

    def _places(self, addresses: Array, choose: _Levels) -> list[list[SourcePlace]]:
        symbols = self.functions.containing(addresses).tolist()
        keys = list(zip(symbols, self._stacks(addresses), strict=True))
        stacks = {}
        for symbol, answer in set(keys):
            *inner, outer = _frames(answer)
            outer = outer._replace(function=self.functions.name(symbol) or outer.function)
            stacks[symbol, answer] = (frames := [*inner, outer]), choose(frames)
        chosen = (frames[level] for frames, levels in stacks.values() for level in levels)
        names = source_names({(each.function, each.file) for each in chosen if each.function})

        def place(symbol: int, frames: list[_Frame], level: int) -> SourcePlace:
            function, file, line = frames[level]
            inlined = level < len(frames) - 1
            if not function:
                return SourcePlace(None, file, line, symbol, inlined)
            name, aliases, is_outlined = self._completed(names[function, file], function, symbol)
            is_main = _is_main(frames[level:])
            return SourcePlace(name, file, line, symbol, inlined, aliases, is_outlined, is_main)

        found = {
            key: [place(key[0], frames, level) for level in levels]
            for key, (frames, levels) in stacks.items()
        }
        return [found[key] for key in keys]

    def _completed(self, found: SourceName, function: str, symbol: int) -> SourceName:
        """Some symbols say nothing of the name in the source."""
        if UNNAMED_OUTLINE.match(function):
            return SourceName(self._opener(symbol), (function,), is_outlined=True)
        if found.name == "main" and parent_symbol(function) in FORTRAN_PROGRAMS:
            return found._replace(name=self._program_name() or found.name)
        return found

    def _program_starts(self) -> Array:
        return self.functions.start[self.functions.named(rb"MAIN_+|_QQmain|main")]

    def _opener(self, symbol: int) -> str:
        """The function that hands an outlined body to the runtime."""
        if symbol not in self._openers:
            self._openers[symbol] = _ORPHAN
            at, target = self._outline_references
            uses = at[(target == symbol) & (self.functions.containing(at) != symbol)]
            names = (place.function for place in self.calls(uses))
            self._openers[symbol] = next(filter(None, names), _ORPHAN)
        return self._openers[symbol]

    @cached_property
    def _outline_references(self) -> tuple[Array, Array]:
        starts = self.functions.start[
            self.functions.named(rb"(?:%s)[^\0]*" % UNNAMED_OUTLINE.pattern.encode())
        ]
        at, target = references(self.path, self.build_id, starts)
        self._stacks(at)
        return at, self.functions.containing(target)

    def _stacks(self, addresses: Array) -> list[str]:
        """What addr2line says of each address."""
        if not self.functions.has_lines:
            return [""] * len(addresses)
        if new := sorted(set(addresses.tolist()) - self._answers.keys()):
            answer = _ask_addr2line(self.path, "".join(f"{address:#x}\n" for address in new))
            stacks = re.split(r"^0x[0-9a-f]+\n", answer, flags=re.MULTILINE)[1:]
            stacks = stacks if len(stacks) == len(new) else [""] * len(new)
            self._answers.update(zip(new, map(sys.intern, stacks), strict=True))
        return [self._answers[address] for address in addresses.tolist()]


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
        is_program and bool(FORTRAN_FILE.search(frames[0].file or ""))
    )

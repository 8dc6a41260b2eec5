"""What the source has at each address of a call path: functions, inlined calls, loops and lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.naming import CodePoint, Namer, Place
from simspt.capture.python_loops import loops_by_file
from simspt.capture.symbols import SourcePlace, Symbols
from simspt.support.arrays import NONE, Array

# Their time is charged to their callers, so nobody asks for their lines.
_RUNTIME = re.compile(
    r"(ld|lib(c|m|mvec|pthread|gcc_s|stdc\+\+|c\+\+|gfortran))(-[\w.-]+)?\.so.*"
    r"|(lib)?python3\.\d+t?(\.so.*)?"
)
# Loops are sought in the functions that most samples lie under, up to so much code in a file.
_MOST_LOOP_BYTES = 400_000


class Level(NamedTuple):
    """A row of CallPaths, before it has a parent."""

    function: CodePoint
    file: str | None  # That of `line`, which an #include may make another than the function's.
    line: int
    address: int
    is_loop: bool = False


class _Nest(NamedTuple):
    inlined: int
    file: str | None
    line: int | None
    head: int


def levels_at(namer: Namer, places: Sequence[Place], weight: Array) -> list[list[Level]]:
    """For each place, outermost first. `weight` is of the samples at it or below it."""
    levels: dict[int, list[Level]] = {}
    by_file: defaultdict[Symbols, dict[int, int]] = defaultdict(dict)
    scripts = Counter[str]()
    for place, samples in zip(places, weight.tolist(), strict=True):
        if isinstance(place, CodePoint) and place.file:
            scripts[place.file] += samples
    loops = loops_by_file(scripts)
    for row, place in enumerate(places):
        if isinstance(place, CodePoint):
            levels[row] = _not_native(place, loops.get(place.file or "", []))
        else:
            by_file[place[0]][row] = place[1]
    for symbols, rows in by_file.items():
        address = np.array(list(rows.values()), np.int64)
        found = _in_file(namer, symbols, address, weight[list(rows)])
        levels.update(zip(rows, found, strict=True))
    return [levels[row] for row in range(len(places))]


def as_left(levels: list[Level]) -> list[Level]:
    """From those at a function's start, the frame that it left by a tail call at some line."""
    return [next(level for level in levels if not level.is_loop)._replace(line=NONE)]


def is_runtime(symbols: Symbols) -> bool:
    return bool(_RUNTIME.fullmatch(symbols.name)) or not symbols.path.startswith("/")


def _not_native(place: CodePoint, loops: list[range]) -> list[Level]:
    """A loop that begins above a function only defines it."""
    function, line = replace(place, offset=None), place.offset or NONE
    heads = [loop.start for loop in loops if line in loop and loop.start >= (place.line or 0)]
    around = [Level(function, place.file, head, NONE, True) for head in heads]
    return [*around, Level(function, place.file, line, NONE)]


def _in_file(namer: Namer, symbols: Symbols, address: Array, weight: Array) -> list[list[Level]]:
    symbols = symbols.without_lines() if is_runtime(symbols) else symbols
    symbols.look_up(address)
    stacks = symbols.frames(address)
    outer = sorted({stack[0].symbol for stack in stacks} - {NONE})
    firsts = dict(zip(outer, symbols.frames(symbols.functions.start[outer]), strict=True))
    nests = _loops_at(namer, symbols, address, weight * (not is_runtime(symbols)))
    found = []
    for at, stack, loops in zip(address.tolist(), stacks, nests, strict=True):
        levels = []
        for depth, place in enumerate(stack):
            function = _function(symbols, at, place, firsts.get(place.symbol, stack)[0])
            for loop in loops:
                # Code that was moved into a loop may not be of the inlined call that holds it.
                if loop.inlined == depth:
                    levels.append(Level(function, loop.file, loop.line or NONE, loop.head, True))
            levels.append(Level(function, place.file, place.line or NONE, at))
        found.append(levels)
    return found


def _function(symbols: Symbols, at: int, place: SourcePlace, first: SourcePlace) -> CodePoint:
    if place.function and place.inlined:
        return CodePoint(
            place.function, symbols.name, place.file, aliases=place.aliases, is_inlined=True
        )
    piece = symbols.functions.piece_at(at) if symbols.is_recorded_file else ()
    if place.function:
        is_shared = place.is_main and symbols.functions.has_lines  # With what was inlined into it.
        details = symbols.name, first.file, first.line, () if is_shared else piece
        return CodePoint(place.function, *details, aliases=place.aliases, is_inlined=is_shared)
    name = f"{symbols.name}+{piece[0]:#x}" if piece else f"[{symbols.name}]"
    return CodePoint(name, symbols.name, addresses=piece, is_nameless=True)


def _loops_at(namer: Namer, symbols: Symbols, address: Array, weight: Array) -> list[list[_Nest]]:
    """Those that hold each address, outermost first."""
    nests: list[list[_Nest]] = [[] for _ in address]
    functions, symbol = symbols.functions, symbols.functions.containing(address)
    total = np.bincount(symbol + 1, weight)[1:]
    chosen = np.argsort(-total, kind="stable")[: np.count_nonzero(total)]
    size = (functions.end - functions.start)[chosen]
    chosen = chosen[np.cumsum(size) - size < _MOST_LOOP_BYTES]
    if not len(chosen):
        return nests
    from simspt.capture.control_flow import head_places, loops_of

    held = []
    for each in chosen.tolist():
        rows = np.flatnonzero(symbol == each)
        piece = int(functions.start[each]), int(functions.end[each])
        for loop in loops_of(namer.code_of(symbols), piece):
            inside = rows[np.searchsorted(loop.pieces, address[rows], "right") % 2 == 1]
            held += [(loop, inside)] * bool(len(inside))
    places = head_places(symbols, [loop for loop, _ in held])
    for (loop, inside), place in zip(held, places, strict=True):
        for row in inside.tolist():
            nests[row].append(_Nest(place.inlined, place.file, place.line, loop.head))
    return nests

"""The loops of a function in x86-64 code, how they nest, and where the source has them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from simspt.capture.blocks import BasicBlocks, blocks_of
from simspt.capture.machine_code import MachineCode
from simspt.capture.symbols import Symbols
from simspt.support.arrays import NONE

_PACKED = re.compile(r"\w+p[sd]|v?movdq[au]\d*|v?p(?!op|ush|refetch|ause)\w+")
_LONGEST_REMAINDER, _SHORT_LOOP = 6, 4  # In blocks.
_MANY_WAYS = 8


@dataclass(frozen=True)
class Loop:
    head: int  # The address at which control comes in.
    parent: int  # An index among the function's loops, or NONE.
    pieces: tuple[int, ...]  # The start and end of each, with those of the loops inside it.
    tests: tuple[int, ...] = ()  # The jumps that leave it or begin its next turn.
    # Only of a vectorised loop: its vector instructions, and the branches that come after it.
    vectors: tuple[int, ...] = ()
    remainder: tuple[int, ...] = ()

    def holds(self, address: int) -> bool:
        return any(
            a <= address < b for a, b in zip(self.pieces[::2], self.pieces[1::2], strict=True)
        )


class LoopPlace(NamedTuple):
    file: str | None
    line: int | None
    inlined: int  # How many inlined calls lie between the function and the loop.
    offset: int  # Of the head, from the start of the symbol that holds it.


def loops_of(code: MachineCode, pieces: Sequence[int]) -> list[Loop]:
    """Of the function with these starts and ends, outer loops first.

    A compiler may make several loops of one, by peeling or vectorising it. `head_places` gives
    them all the same line.
    """
    return [loop for loop, _ in nested_loops(blocks_of(code, pieces))]


def nested_loops(blocks: BasicBlocks) -> list[tuple[Loop, set[int]]]:
    """Each with its blocks.

    A loop is a set of blocks that all lead to each other, and the loops inside it are those that
    remain without its heads. That gives the natural loops, and also those with two ways in.
    """
    found: list[tuple[Loop, set[int]]] = []
    pending = [(NONE, members) for members in _cycles(blocks, _spanned(blocks))]
    ways_in = _ways_in(blocks) if pending else {}
    for parent, members in pending:
        entered = sorted(b for b in members if not members.issuperset(ways_in.get(b, ())))
        head = entered[0] if entered else min(members)
        heads = {head, *(b for b in entered if not _heads_short_loop(b, ways_in))}
        tests = [
            blocks.last(block)[0]
            for block in sorted(members)
            if any(
                to in heads or (to not in members and to not in blocks.dead_ends)
                for to in blocks.following[block]
            )
        ]
        loop = Loop(blocks.start(head), parent, _pieces(blocks, members), tuple(tests))
        if len(members) > 1:
            pending += [(len(found), inner) for inner in _cycles(blocks, members - heads)]
        if pending[-1][0] != len(found):
            loop = _with_remainder(blocks, loop, members, found[parent] if parent >= 0 else None)
        found.append((loop, members))
    return found


def _heads_short_loop(block: int, ways_in: dict[int, list[int]]) -> bool:
    """Control may enter a nest at its inner loop."""
    return any(0 <= before - block < _SHORT_LOOP for before in ways_in[block])


def _with_remainder(
    blocks: BasicBlocks, loop: Loop, members: set[int], outer: tuple[Loop, set[int]] | None
) -> Loop:
    body = (each for block in sorted(members) for each in blocks.body(block))
    if not (vectors := tuple(at for at, _, name, _ in body if _is_packed(name))):
        return loop
    branches = []
    onward = [to for block in members for to in blocks.following[block] if to not in members]
    for _ in range(_LONGEST_REMAINDER):
        if not onward or (outer and onward[0] not in outer[1]):
            break
        at, onward = blocks.last(onward[0])[0], blocks.following[onward[0]]
        if outer and at in outer[0].tests:
            break
        branches += [at] * (len(onward) > 1)
    return replace(loop, vectors=vectors, remainder=tuple(branches))


@cache
def _is_packed(name: str) -> bool:
    return bool(_PACKED.fullmatch(name))


def _spanned(blocks: BasicBlocks) -> set[int]:
    """Every block of a cycle lies within the span of some jump backwards."""
    spanned, lowest = set(), len(blocks)
    for block in reversed(range(len(blocks))):
        lowest = min([lowest, *blocks.following[block]])
        if lowest <= block:
            spanned.add(block)
    return spanned


def _cycles(blocks: BasicBlocks, members: set[int]) -> list[set[int]]:
    """The computed gotos of an interpreter all lead to all its cases, so they share one hub."""
    flow, hubs = nx.DiGraph(), dict[tuple[int, ...], int]()
    for block in members:
        source, ways = block, blocks.following[block]
        if len(ways) > _MANY_WAYS:
            source = hubs.setdefault(tuple(ways), -1 - len(hubs))
            ways = [] if source in flow else ways
            flow.add_edge(block, source)
        flow.add_edges_from([(source, to) for to in ways if to in members])
    groups = nx.strongly_connected_components(flow)
    cycles = (g & members for g in groups if len(g) > 1 or flow.has_edge(min(g), min(g)))
    return sorted(cycles, key=min)


def _ways_in(blocks: BasicBlocks) -> dict[int, list[int]]:
    """For each block, those before it. Padding and handlers of exceptions are none of them."""
    before: dict[int, list[int]] = {}
    for entry in (each for each in blocks.entries if each not in before):
        before[entry] = [NONE]
        for block in (pending := [entry]):
            for to in blocks.following[block]:
                pending += [to] * (to not in before)
                before.setdefault(to, []).append(block)
    return before


def _pieces(blocks: BasicBlocks, members: set[int]) -> tuple[int, ...]:
    starts, ends = set(map(blocks.start, members)), set(map(blocks.end, members))
    return tuple(sorted(starts ^ ends))


def head_places(symbols: Symbols, loops: Sequence[Loop]) -> list[LoopPlace]:
    """Where each loop's `for`, `while` or `do` is written. They may be of many functions.

    A loop is written in the innermost inlined function that holds all its tests. A `break` comes
    after the head, so the head is on the first of their lines.
    """
    asked = sorted({at for loop in loops for at in (*loop.tests, *loop.vectors, *loop.remainder)})
    stacks = dict(zip(asked, symbols.inlinings(np.array(asked, np.int64)), strict=True))
    heads = np.array([loop.head for loop in loops], np.int64)
    symbol = symbols.functions.containing(heads).tolist()
    places = []
    for loop, own in zip(loops, symbol, strict=True):
        offset = loop.head - (int(symbols.functions.start[own]) if own >= 0 else 0)
        places.append(LoopPlace(*_head_line(loop, stacks), offset))
    return places


def _head_line(loop: Loop, stacks: Mapping[int, list[Any]]) -> tuple[str | None, int | None, int]:
    tests = [stacks[at] for at in loop.tests if stacks[at][-1].line]
    level = _shared_levels(tests)
    lines = [(stack[level].line, stack[level].file) for stack in tests if stack[level].line]
    line, file = min(lines, default=(None, None))
    body = [stacks[at] for at in loop.vectors if stacks[at][-1].line]
    if tests and tests[0] in body:
        # GCC gives the test of a vectorised loop no line, so it seems to have that of the body.
        # The tests for the turns that are left over have the right one.
        after = next((stacks[at] for at in loop.remainder if stacks[at] not in body), None)
        if after and after[-1].line and _shared_levels([after, *tests]) == len(after) - 1:
            depth = len(after) - 1
            own = [stack[depth] for stack in body if stack[:depth] == after[:-1]]
            if all(
                after[-1].file == each.file and after[-1].line < (each.line or 0) for each in own
            ):
                return after[-1].file, after[-1].line, depth
    return file, line, level


def _shared_levels(stacks: Sequence[Sequence[object]]) -> int:
    """How many inlined calls all the stacks begin with."""
    calls = zip(*(stack[:-1] for stack in stacks), strict=False)
    return sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, calls))

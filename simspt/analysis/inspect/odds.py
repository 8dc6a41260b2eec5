"""How often each block of a function runs, guessed from its shape.

This follows Wu and Larus, "Static branch frequency and program profile analysis" (1994): each
branch gets odds, and each loop a number of turns.
"""

import re
from collections import defaultdict
from functools import cache

from simspt.analysis.inspect.operands import register, source_of
from simspt.capture.blocks import CALLS, BasicBlocks
from simspt.capture.control_flow import Loop
from simspt.capture.machine_code import Decoded
from simspt.support.arrays import NONE

USUAL_TURNS = 16.0
_CALL_COST = 20.0  # Of a callee, as long as only its caller is known.
_LONGEST_FAILURE = 16  # In blocks, from a failed check to the end of the program.
_FAILURE_ODDS = 1e-3
_COSTS = {r"v?(div|sqrt)[sp][sd]|i?div": 8.0, r"v?(add|sub|mul|fn?m\w+)[sp][sd]": 4.0, "nop": 0.0}
_STEP = re.compile(r"(\w+|\w+ ptr \[[^]]+\]), (0x\w+|\d+)")


@cache
def cost_of(instruction: str) -> float:
    return next((cost for name, cost in _COSTS.items() if re.fullmatch(name, instruction)), 1.0)


def fixed_turns(blocks: BasicBlocks, loop: Loop, members: set[int]) -> int | None:
    """For a loop that counts down from a constant, or up to one from what is taken to be 0."""
    for block in members:
        body = blocks.body(block)
        if body[-1][0] not in loop.tests or members.issuperset(blocks.following[block]):
            continue
        if body[-1][2] == "jne" and (turns := _counted_down(blocks, body, min(members))):
            return turns
        compared = [_STEP.fullmatch(each[3]) for each in body[-4:] if each[2] == "cmp"]
        if not (compared and (limit := compared[-1])) or not 0 < int(limit[2], 0) < 1 << 31:
            continue
        steps = [
            f"{each[3]}, 1" if each[2] == "inc" else each[3]
            for inside in members
            for each in blocks.body(inside)
            if each[2] in ("add", "inc") and each[3][1:].startswith(limit[1][1:3])
        ]
        for step in filter(None, map(_STEP.fullmatch, steps)):
            if step[1][1:].rstrip("d") == limit[1][1:].rstrip("d") and int(step[2], 0):
                is_inclusive = body[-1][2] in ("jle", "jbe", "jg", "ja")
                return max(int(limit[2], 0) // int(step[2], 0) + is_inclusive, 1)
    return None


def _counted_down(blocks: BasicBlocks, latch: list[Decoded], first_block: int) -> int | None:
    _, _, name, operands = next((e for e in latch[-2::-1] if "mov" not in e[2]), latch[-1])
    step = _STEP.fullmatch(f"{operands}, 1" if name == "dec" else operands.replace(", -", ", "))
    if not step or name not in ("dec", "add" if ", -" in operands else "sub"):
        return None
    source = source_of(blocks.instructions, blocks.bounds[first_block], register(step[1]))
    if source is None or blocks.instructions[source][2] != "mov":
        return None
    start = _STEP.fullmatch(blocks.instructions[source][3])
    return int(start[2], 0) // max(int(step[2], 0), 1) if start else None


def forward_order(blocks: BasicBlocks, entry: int) -> list[int]:
    """The blocks that can be reached, each before those that it leads to but for loops."""
    seen, done, stack = {entry}, [], [(entry, iter(blocks.following[entry][::-1]))]
    while stack:
        for to in stack[-1][1]:
            if to not in seen:
                seen.add(to)
                stack.append((to, iter(blocks.following[to][::-1])))
                break
        else:
            done.append(stack.pop()[0])
    return done[::-1]


def chances(
    blocks: BasicBlocks,
    order: list[int],
    nests: list[tuple[Loop, set[int]]],
    loop_of: list[int],
    costs: list[float],
) -> list[float]:
    """That a block runs in one turn of each loop around it, in one call of the function."""
    place = {block: at for at, block in enumerate(order)}
    promise = _promises(blocks, order, place, nests, loop_of, costs)
    exits: defaultdict[int, float] = defaultdict(float)
    left = {}  # For each edge that leaves loops, the outermost of them.
    for block in order:
        for to in blocks.following[block]:
            loop = loop_of[block]
            while loop != NONE and to not in nests[loop][1]:
                left[block, to], loop = loop, nests[loop][0].parent
                exits[left[block, to]] += promise[to]
    chance, entered = [0.0] * len(blocks), {}
    chance[order[0]] = 1.0
    for block in order:
        own = chance[block] = min(chance[block], 1.0)
        loop = loop_of[block]
        while loop != NONE and loop not in entered:
            entered[loop], loop = own, nests[loop][0].parent
        ways = blocks.following[block]
        staying = sum(promise[to] for to in ways if (block, to) not in left)
        for to in ways:
            if place[to] > place[block]:
                loop = left.get((block, to), NONE)
                share = own / staying if loop == NONE else entered[loop] / exits[loop]
                chance[to] += share * promise[to]
    return chance


def _promises(
    blocks: BasicBlocks,
    order: list[int],
    place: dict[int, int],
    nests: list[tuple[Loop, set[int]]],
    loop_of: list[int],
    costs: list[float],
) -> dict[int, float]:
    """The odds of a branch to each block. Control tends to go where more work lies ahead: past a
    check of the arguments, into a loop, and not to an error."""
    weights = {NONE: 1.0}
    for index, (loop, _) in enumerate(nests):
        weights[index] = min(weights[loop.parent] * USUAL_TURNS, 1e9)
    ahead: dict[int, float] = {}
    to_failure: dict[int, int] = {}
    for block in reversed(order):
        ways = blocks.following[block]
        own = 1 + costs[block] + _CALL_COST * (blocks.last(block)[2] in CALLS)
        onward = [ahead[to] for to in ways if place[to] > place[block]]
        ahead[block] = own * weights[loop_of[block]] + max(onward, default=0.0)
        if block in blocks.dead_ends or (ways and all(to in to_failure for to in ways)):
            to_failure[block] = 1 + max((to_failure[to] for to in ways), default=0)
    return {
        block: work**0.5 * (_FAILURE_ODDS if to_failure.get(block, 99) < _LONGEST_FAILURE else 1)
        for block, work in ahead.items()
    }

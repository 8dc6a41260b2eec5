"""Compiled steps of reading a trace: collecting its records, nesting them, and mending times."""

from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir

from simspt.kernels.jit import hot_kernel, inlined, kernel
from simspt.support.arrays import NONE, Array


class Nesting(IntEnum):
    MARK = 0  # Shows only that the thread was alive.
    ENTER = 1
    LEAVE = 2
    NOTE = 3  # Belongs to the open call. Outside any, it is a call of its region, of no length.


_ENTER, _LEAVE, _MARK = int(Nesting.ENTER), int(Nesting.LEAVE), int(Nesting.MARK)
STATE_STEP = len(Nesting)  # One more step: from here on, the thread is in the state `region`.
PAIRED, OPEN_AT_START, STRAY = -1, -2, -3

_WORD, _INT = ir.IntType(64), ir.IntType(32)

Signature = tuple[int, ...]  # The bits of each argument of a C function.


def row_writers(
    signatures: tuple[Signature, ...], kept: tuple[int, ...], cursor: int, width: int
) -> list[int]:
    """The addresses of C callbacks that each append a row of `width` words, and return 0.

    The argument number `cursor` points to the address of the next free row. A row holds the
    callback's index, and those of the arguments `kept` that it has. A call into Python would take
    50 times as long, and `numba.cfunc` would compile each callback by itself.
    """
    engine = _compiled_writers(signatures, kept, cursor, width)
    return [engine.get_function_address(f"write_{index}") for index in range(len(signatures))]


@cache  # Which also keeps the code alive.
def _compiled_writers(
    signatures: tuple[Signature, ...], kept: tuple[int, ...], cursor: int, width: int
) -> Any:
    module = ir.Module()
    module.triple = binding.get_process_triple()
    for index, bits in enumerate(signatures):
        arguments = list(map(ir.IntType, bits))
        arguments[cursor] = _WORD.as_pointer().as_pointer()
        function = ir.Function(module, ir.FunctionType(_INT, arguments), f"write_{index}")
        code, given = ir.IRBuilder(function.append_basic_block()), function.args
        row = code.load(given[cursor])
        for column, value in enumerate([_WORD(index), *(given[n] for n in kept if n < len(bits))]):
            code.store(code.zext(value, _WORD), code.gep(row, [_INT(column)]))
        code.store(code.gep(row, [_INT(width)]), given[cursor])
        code.ret(_INT(0))
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(module.triple).create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine


@kernel
def pair_events(bounds: Array, step: Array, region: Array, is_code: Array) -> Array:
    """Each event's fate. For an enter with no leave, it is the event before which one goes.

    `is_code` tells regions of code from calls.
    """
    fate = np.full(len(step), PAIRED)
    stack = np.empty(len(step), np.int64)
    is_open = np.zeros(len(is_code), np.int64)
    for thread in range(len(bounds) - 1):
        depth, stop, untouched, intact = 0, bounds[thread + 1], True, True
        for event in range(bounds[thread], stop + 1):
            if event < stop and step[event] != Nesting.ENTER and step[event] != Nesting.LEAVE:
                continue
            here = region[event] if event < stop else NONE
            if event < stop and step[event] == Nesting.ENTER:
                stack[depth] = event
                depth += 1
                is_open[here] += 1
            elif event < stop and not is_open[here]:
                was_open = depth == 0 and intact if is_code[here] else untouched
                fate[event] = OPEN_AT_START if was_open else STRAY
            else:
                while depth:
                    depth -= 1
                    enter = stack[depth]
                    is_open[region[enter]] -= 1
                    if region[enter] == here:
                        break
                    # A call that is never left must not swallow what follows it.
                    close = event if is_code[region[enter]] else enter + 1
                    while (
                        close < event
                        and step[close] != Nesting.ENTER
                        and step[close] != Nesting.LEAVE
                    ):
                        close += 1
                    fate[enter] = close
                    intact = False
            untouched = False
    return fate


@kernel
def walk_events(
    thread: Array, time: Array, step: Array, region: Array, is_code: Array, is_sync: Array
) -> tuple[Array, Array, Array, Array]:
    """Rows of (thread, region, context, visits), their times, the tree, and each event's row.

    A call hides what is nested in it, unless it `is_sync`: tasks run inside a barrier.
    """
    events = len(step)
    # An event adds two rows at most. Pages that stay untouched cost no memory.
    rows, times = np.empty((3 * events, 4), np.int32), np.empty((3 * events, 2))
    tree, stack = np.empty((events, 2), np.int32), np.empty(events, np.int32)
    children = {key: key for key in range(0)}  # Empty, but of a type that numba can tell.
    op = np.full(events, NONE, np.int32)
    count, depth, inside, context, call = 0, 0, 0, NONE, NONE
    for event in range(events):
        now, here, what = time[event], region[event], step[event]
        if call != NONE and what == Nesting.ENTER and (inside or not is_sync[rows[call, 1]]):
            inside += 1
        elif inside and what == Nesting.LEAVE:
            inside -= 1
        elif what == Nesting.NOTE and call != NONE:
            op[event] = call
        elif what != Nesting.MARK:
            if call != NONE:
                times[call, 1] = now
                op[event] = call
            if what != Nesting.LEAVE or call == NONE:
                visited = NONE if what == Nesting.LEAVE else here
                op[event] = count
                count = _add(rows, times, count, thread[event], visited, context, 1, now)
            call = NONE
            if what == Nesting.ENTER:
                stack[depth] = here
                depth += 1
                if is_code[here]:
                    key = context * len(is_code) + here
                    if key not in children:
                        tree[len(children), 0], tree[len(children), 1] = here, context
                        children[key] = len(children)
                    context = children[key]
                else:
                    call = count - 1
            elif what == Nesting.LEAVE:
                depth -= 1
                if is_code[stack[depth]]:
                    context = tree[context, 1]
                if depth and is_sync[stack[depth - 1]]:
                    call = count
                    count = _add(
                        rows, times, count, thread[event], stack[depth - 1], context, 0, now
                    )
        is_last = event + 1 == events or thread[event + 1] != thread[event]
        if is_last and (
            not count or rows[count - 1, 0] != thread[event] or times[count - 1, 1] < now
        ):
            count = _add(rows, times, count, thread[event], NONE, NONE, 1, now)
    return rows[:count], times[:count], tree[: len(children)], op


@inlined
def _add(
    rows: Array,
    times: Array,
    row: int,
    thread: int,
    region: int,
    context: int,
    visits: int,
    now: float,
) -> int:
    rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3] = thread, region, context, visits
    times[row, 0] = times[row, 1] = now
    return row + 1


@kernel
def push_later(time: Array, first: Array, target: Array, length: Array, awaited: Array) -> None:
    """Longest paths in place. What lies on or behind a cycle is left with `awaited` above 0."""
    ready, waiting = np.empty(len(time), np.int64), 0
    for node in range(len(time)):
        if not awaited[node]:
            ready[waiting] = node
            waiting += 1
    while waiting:
        waiting -= 1
        node = ready[waiting]
        for link in range(first[node], first[node + 1]):
            other = target[link]
            time[other] = max(time[other], time[node] + length[link])
            awaited[other] -= 1
            if not awaited[other]:
                ready[waiting] = other
                waiting += 1


@hot_kernel
def nest_states(
    thread: Array,
    time: Array,
    step: Array,
    region: Array,
    channel: Array,
    is_call: Array,
    below: Array,
    top: Array,
    out: Array,
) -> tuple[int, int]:
    """Write rows of (item, step, region) in which exits name their region and states are calls.

    Returns the count of rows, and of exits without an entry. `top` and `below` hold a stack of
    open entries for each type.
    """
    count = strays = open_calls = 0
    state = filler = NONE
    for item in range(len(step)):
        first = item == 0 or thread[item] != thread[item - 1]
        last = item + 1 == len(step) or thread[item + 1] != thread[item]
        if first:
            top[:] = NONE
            state, open_calls = NONE, 0
        what, here = step[item], region[item]
        if what == STATE_STEP:
            what, state = _MARK, here
            open_calls = 0 if state == NONE else open_calls
        elif what == _ENTER:
            below[item], top[channel[item]] = top[channel[item]], item
            open_calls += is_call[here]
        elif what == _LEAVE and top[channel[item]] == NONE:
            what, strays = _MARK, strays + 1
        elif what == _LEAVE:
            entry = top[channel[item]]
            here, top[channel[item]] = region[entry], below[entry]
            open_calls = max(open_calls - is_call[here], 0)
        if filler != NONE and (what != _MARK or state != filler or last):
            out[count, 0], out[count, 1], out[count, 2] = item, _LEAVE, filler
            count, filler = count + 1, NONE
        if what != _MARK or first or last:
            out[count, 0], out[count, 1], out[count, 2] = item, what, here
            count += 1
        moment_is_over = not last and time[item + 1] > time[item]
        if moment_is_over and filler == NONE and state != NONE and not open_calls:
            out[count, 0], out[count, 1], out[count, 2] = item, _ENTER, state
            count, filler = count + 1, state
    return count, strays

"""A thread that finds a latch or a flag ready makes no call and no spin, yet it needed the store.

Samples show when a long call returned, and the x86-64 code after it shows whether the thread then
looked at a flag that it would have waited for, or stored to one.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.capture.disassembly import SLEEPS, idle_loops
from simspt.capture.inferred import Likelihood, for_all
from simspt.capture.machine_code import Instruction, MachineCode, leading_to
from simspt.capture.naming import Namer
from simspt.capture.path_records import address_tree, frames_of
from simspt.capture.splitting import BurstClock, UnseenCalls
from simspt.capture.trace import Trace, is_timed
from simspt.graph.calls import READY_FLAG, WAIT_LOOP
from simspt.graph.draft import Pairs
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, group_ids, starts_run

_DEEPEST = 16
_LASTING = 4  # Samples in one call.
_MOST_RETURNS = 4  # Of a thread from one place. More are turns, whose order no flag shows.
_MOST_PLACES = 40  # In one file.
_MOST_INSTRUCTIONS = 100
_HELPER_BYTES, _SHORT_BYTES = 768, 128  # Of a function that waits; of its callees and its loop.
_BRIEF_CALLS = (*SLEEPS, "syscall", "sched_yield", "__errno_location")


class _Sequel(NamedTuple):
    """The words that the code after a call may wait for, and those that it may store to."""

    waits: bool
    reads: frozenset[str]
    stores: frozenset[str]
    counts: bool  # With an atomic update.


class _Return(NamedTuple):
    time: float
    op: int
    thread: int
    address: int
    sequel: _Sequel


def add_ready_flags(
    trace: Trace, namer: Namer, links: Pairs, needs: Array
) -> tuple[Trace, Pairs, Array]:
    """`links` name operations of `trace`. They and their `needs` come back with the new ones."""
    if trace.processes[0].cpu_bursts or len(trace.thread_rank) == len(trace.processes):
        return trace, links, needs
    returns = sorted(_returns(trace, namer), key=lambda each: each[:4])
    found = [
        link for wait in returns if wait.sequel.waits for link in _stores(trace, wait, returns)
    ]
    if not found:
        return trace, links, needs
    sources, targets, new = zip(*found, strict=True)
    time, op, _, address = np.array([each[:4] for each in (*sources, *targets)], np.int64).T
    looks = np.arange(len(op)) >= len(found)
    cut, first = group_ids(op, time, looks)
    trace = replace(trace, names=[*trace.names, READY_FLAG])
    kind, name = np.where(looks, OpKind.SYNC, OpKind.COMPUTE), looks * (len(trace.names) - 1)
    calls = (each[first] for each in (op, kind, name, looks * (address + 1), time, time))
    trace, moved, added = BurstClock(trace).split(UnseenCalls(*calls))
    source, target = map(np.append, (moved[side] for side in links), np.split(added[cut], 2))
    return trace, (source, target), np.append(for_all(needs, links), new)


def _stores(
    trace: Trace, wait: _Return, returns: list[_Return]
) -> Iterator[tuple[_Return, _Return, Likelihood]]:
    """Each other thread's last before the look, if possible to the very word."""
    rank, reads = trace.thread_rank, wait.sequel.reads
    earlier = [r for r in returns if r.time <= wait.time and r.thread != wait.thread]
    earlier = [r for r in earlier if rank[r.thread] == rank[wait.thread]]
    matching = [r for r in earlier if r.sequel.stores & reads]
    # Behind a pointer, only the count of a latch stands out from other stores.
    others = [r for r in earlier if r.sequel.counts]
    others = others or [r for r in earlier if not all(map(_is_fixed, r.sequel.stores))]
    for store in {each.thread: each for each in matching or others}.values():
        is_likely = _is_fixed(min(reads & store.sequel.stores, default="")) or store.sequel.counts
        yield (
            store,
            wait,
            Likelihood.LIKELY if is_likely and not store.sequel.waits else Likelihood.POSSIBLE,
        )


def _is_fixed(operand: str) -> bool:
    return operand[1:-1].isdigit()


def _returns(trace: Trace, namer: Namer) -> Iterator[_Return]:
    """From long calls that are seldom made, unless the thread then really waited."""
    calls, samples, op = trace.calls, trace.samples, trace.sample_op
    thread, period = calls.thread[op], trace.processes[0].sample_period_ns
    tree, leaf = address_tree(trace, trace.op_rank[op], samples["path"], samples["address"])
    callers = frames_of(tree, leaf, _DEEPEST)[1:]
    node, row = callers[callers >= 0], np.nonzero(callers >= 0)[1]
    order = np.lexsort((row, node))
    node, row = node[order], row[order]
    opens = starts_run(node) | starts_run(thread[row]) | (np.diff(row, prepend=0) > 1)
    last, run = np.flatnonzero(np.roll(opens, -1)), np.cumsum(opens) - 1
    lasted = np.bincount(run, samples["weight"][row])
    place, _ = group_ids(node[last], thread[row[last]])
    last = last[(lasted >= _LASTING * period) & (np.bincount(place)[place] <= _MOST_RETURNS)]
    node, row = node[last], row[last]
    time = samples["time"][row] + period / 2 * ~is_timed(samples[row])
    time = np.minimum(time, calls.start[op[row]])
    is_wait = [n in ("spin", "futex_wait") or n.endswith(WAIT_LOOP) for n in trace.names]
    waited = np.zeros(len(row), bool)
    for step in (0, 1):  # A loop's work may have been cut off before it.
        call = np.minimum(op[row] + step, len(calls.kind) - 1)
        began = np.where(step, trace.burst_start[call], calls.start[call])
        waited |= np.array(is_wait)[calls.name[call]] & (began < time + 2 * period)
    node, row, time = node[~waited], row[~waited], time[~waited]
    for code, rows, offset in namer.machine_code(tree.rank[node], tree.address[node]):
        for at in np.unique(offset)[:_MOST_PLACES].tolist():
            sequel = _sequel_of(code, at)
            for each in rows[offset == at] if sequel.waits or sequel.stores else ():
                when, own = time[each], row[each]
                yield _Return(when, op[own], thread[own], tree.address[node[each]], sequel)


def _called(code: MachineCode, each: Instruction, most_bytes: int) -> list[Instruction]:
    """The function that it calls, if that is so small."""
    if each.name != "call" or each.target is None:
        return []
    functions = code.functions
    row = functions.containing(np.array([each.target]))[0]
    is_small = row != NONE and functions.end[row] - each.target <= most_bytes
    return list(code.reachable([each.target], most_bytes // 3).values()) if is_small else []


def _sequel_of(code: MachineCode, call: int) -> _Sequel:
    """`call` is its last byte. What follows ends at the next call that may take long."""
    helpers: list[Instruction] = []

    def admits(each: Instruction) -> bool:
        if each.name != "call" or code.calls_one_of(_BRIEF_CALLS, each):
            return True
        body = _called(code, each, _HELPER_BYTES)
        body += [part for outer in body for part in _called(code, outer, _SHORT_BYTES)]
        if is_wait := any(code.calls_one_of(("syscall",), part) for part in body):
            helpers.extend(body)
        return is_wait

    ahead = code.reachable([call + 1], _MOST_INSTRUCTIONS, admits)
    near = ahead.values()
    every = [*near, *helpers]
    loads = [i for i in every if i.memory and not i.stores]
    jumps = [i.at for i in every if i.name != "call" and 0 <= i.at - (i.target or 0) < _SHORT_BYTES]
    heads = idle_loops(code, jumps, delays=False)
    # A futex that is awaited lies in a loop that first yields or pauses, unlike one that is woken.
    sleeps = any(code.calls_one_of(("syscall",), i) for i in every) and any(
        i.name == "pause" or code.calls_one_of(("sched_yield",), i) for i in every
    )
    reads = {str(i.memory) for i in loads if i.at in heads or sleeps}
    # A state machine loops over a word that it has just set itself.
    reads -= {str(i.memory) for i in leading_to(heads, ahead).values() if i.stores}
    updates = [i for i in near if i.name.startswith("lock") and "[rsp]" not in i.operands]
    stored = [i for i in near if (i.stores or i.name == "xchg") and i.memory]
    stores = {str(i.memory) for i in stored if "[rsp" not in i.operands}
    return _Sequel(bool(reads) or sleeps, frozenset(reads), frozenset(stores), bool(updates))

"""Loops of x86-64 code that only lock, read and unlock, so that another thread has to end them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from simspt.capture.disassembly import AROUND_A_CALL, inputs_of, is_harmless, origins_of
from simspt.capture.machine_code import Instruction, MachineCode, leading_to
from simspt.capture.naming import Namer
from simspt.capture.path_records import address_tree
from simspt.capture.trace import Trace
from simspt.support.arrays import NONE, Array

_MOST_PLACES, _MOST_CALLERS = 100, 30  # In one file.
_MOST_INSTRUCTIONS = 80
_LARGEST_CALLER = 1 << 14  # In bytes.
_TAKES = (
    *("pthread_mutex_lock", "pthread_spin_lock", "mtx_lock", "pthread_rwlock_rdlock"),
    *("omp_set_lock", "GOMP_critical_start", "__kmpc_critical"),
)
_RELEASES = (
    *("pthread_mutex_unlock", "pthread_spin_unlock", "mtx_unlock", "pthread_rwlock_unlock"),
    *("omp_unset_lock", "GOMP_critical_end", "__kmpc_end_critical"),
)


def looking_loops(trace: Trace, namer: Namer, takes: Array) -> Array:
    """For each of these calls, an address of the loop that it looks for, or else 0."""
    found, address = np.zeros(len(takes), np.int64), trace.calls.caller[takes]
    for code, rows, offset in namer.machine_code(trace.op_rank[takes], address):
        for at in np.unique(offset)[:_MOST_PLACES].tolist():
            head = _loop_from(code, at, NONE)
            if not head and (getter := _getter_around(code, at)) != NONE:
                calls = _calls_of(getter, code, trace, namer)
                head = at * any(_loop_from(code, call, getter) for call in calls)
            found[rows[offset == at]] = (address[rows[offset == at]] - at + head) * bool(head)
    return found


def _only_looks(code: MachineCode, getter: int, each: Instruction) -> bool:
    if each.name == "call" and (
        each.target == getter or code.calls_one_of(_TAKES + _RELEASES, each)
    ):
        return True
    return is_harmless(code, each) and (not each.stores or "[rsp" in each.operands)


def _loop_from(code: MachineCode, address: int, getter: int) -> int:
    """A compiler may put the first look before the loop. No count may end that."""
    ahead = code.reachable([address], _MOST_INSTRUCTIONS, partial(_only_looks, code, getter))
    for look in ahead.values():
        if look.name != "call" or not (look.target == getter or code.calls_one_of(_TAKES, look)):
            continue
        around = code.reachable([look.at], _MOST_INSTRUCTIONS, lambda each: each.at in ahead)
        if look.at not in (loop := leading_to([look.at], around)):
            continue
        inputs = inputs_of(code, loop)
        origins = {at: origins_of(inputs, at) for at in loop}
        exits = (at for at, each in loop.items() if not loop.keys() >= set(each.following))
        causes = set[int]().union(*(origins[at] for at in exits))
        watches = any(loop[at].memory or loop[at].target == getter for at in causes)
        if watches and not any(at in origins[at] for at in causes):
            return min(loop)
    return 0


def _getter_around(code: MachineCode, address: int) -> int:
    """The start of its function, if that does nothing but return what it read under the lock."""
    function = int(code.functions.containing(np.array([address]))[0])

    def admits(each: Instruction) -> bool:
        return _only_looks(code, NONE, each) or bool(AROUND_A_CALL.fullmatch(each.name))

    rest = code.reachable([address], _MOST_INSTRUCTIONS, admits).values()
    returns = any(each.name == "ret" for each in rest)
    return int(code.functions.start[function]) if returns and function != NONE else NONE


def _calls_of(getter: int, code: MachineCode, trace: Trace, namer: Namer) -> Iterator[int]:
    """In the functions that samples found most often."""
    samples = trace.samples
    tree, _ = address_tree(
        trace, trace.op_rank[trace.sample_op], samples["path"], samples["address"]
    )
    for other, _, offset in namer.machine_code(tree.rank, tree.address):
        if other is not code:
            continue
        owner = code.functions.containing(offset)
        found, count = np.unique(owner[owner != NONE], return_counts=True)
        for function in found[np.argsort(-count)[:_MOST_CALLERS]].tolist():
            start, end = int(code.functions.start[function]), int(code.functions.end[function])
            if end - start <= _LARGEST_CALLER:
                swept = code.decoded(start, end)
                yield from (at for at, _, *text in swept if text == ["call", hex(getter)])

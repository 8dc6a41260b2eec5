"""The code that only one rank or one thread runs.

The rank's number is followed from `MPI_Comm_rank` through registers, the stack, global variables,
arguments and return values, to a branch on whether it equals something. So is a thread's.
"""

from collections import defaultdict
from typing import NamedTuple

import networkx as nx

from simspt.analysis.inspect.call_graph import CallGraph
from simspt.analysis.inspect.meanings import Purpose
from simspt.analysis.inspect.operands import KEPT_IN_CALLS, Location, location, register
from simspt.analysis.inspect.routines import Routine, Transfer, Way, blocks_at
from simspt.capture.machine_code import Decoded

_ARGUMENTS = ("di", "si", "d", "c", "r8", "r9")
_COPIES = frozenset(["mov", "movzx", "movsx", "movsxd"])
_KEEPS_FLAGS = ("mov", "vmov", "lea", "push", "pop", "nop", "j", "cdqe", "cvt", "pxor", "set")
_FLAGS, _AGAINST_ZERO = "flags", "against zero"
# Whether each jump is taken then. No rank is below zero.
_IF_EQUAL = {"je": True, "jne": False}
_IF_ZERO = _IF_EQUAL | {"jle": True, "jg": False}


class Identity(NamedTuple):
    """A value that tells one rank or thread from the others."""

    of: str  # "rank" or "thread"
    is_zero_there: bool = True  # Otherwise it is zero everywhere else.


class Address(NamedTuple):
    base: str
    offset: int


_State = dict[str | Location, Identity | Address]


def mark_alone(graph: CallGraph) -> None:
    """Fill in each routine's `alone`."""
    facts = _Facts(graph)
    while facts.pending:
        routine = graph.routines[facts.pending.pop()]
        _Follower(facts, routine).run()


class _Facts:
    """What one function's code tells of others. Facts are only ever added, so this ends."""

    def __init__(self, graph: CallGraph) -> None:
        self.graph = graph
        self.pending = graph.making(Purpose.STORES_RANK, Purpose.GIVES_THREAD, Purpose.CHOOSES_ONE)
        self.variables: dict[int, Identity] = {}
        self.results: dict[int, Identity] = {}
        self.arguments: defaultdict[int, _State] = defaultdict(dict)

    def add_variable(self, address: int, value: Identity) -> None:
        if address not in self.variables:
            self.variables[address] = value
            self.pending += [s for s, r in self.graph.routines.items() if address in r.variables]

    def add_result(self, start: int, value: Identity) -> None:
        if start not in self.results:
            self.results[start] = value
            self.pending += self.graph.direct.predecessors(start)

    def add_arguments(self, start: int, given: _State) -> None:
        if start in self.graph.routines and given.keys() - self.arguments[start].keys():
            self.arguments[start] = given | self.arguments[start]
            self.pending.append(start)


class _Follower:
    """One pass through a function. Where paths join, what they disagree on is forgotten."""

    def __init__(self, facts: _Facts, routine: Routine) -> None:
        self._facts, self._routine = facts, routine
        self._blocks = blocks_at(facts.graph.index, routine.start)
        self._state: _State = {}

    def run(self) -> None:
        routine, blocks = self._routine, self._blocks
        calls = {t.block: t for t in routine.transfers if t.way in (Way.CALL, Way.TAIL)}
        states = {routine.order[0]: dict(self._facts.arguments[routine.start])}
        gates: dict[tuple[int, int], str] = {}  # The edges that only one takes.
        results = set()
        for block in routine.order:
            state = self._state = dict(states[block])
            for each in blocks.body(block):
                self._step(each)
            if block in calls:
                self._call(calls[block])
            ways, jump = blocks.following[block], blocks.last(block)[2]
            if isinstance(flags := state.get(_FLAGS), Identity) and len(ways) == 2:
                is_taken = (_IF_ZERO if _AGAINST_ZERO in state else _IF_EQUAL).get(jump)
                if is_taken is not None:
                    gates[block, ways[is_taken == flags.is_zero_there]] = flags.of
            if jump.endswith("ret") or (block in calls and calls[block].way is Way.TAIL):
                results.add(state.get("a"))
            for to in ways:
                known = states.get(to, state)
                states[to] = {key: value for key, value in known.items() if state.get(key) == value}
        if len(results) == 1 and isinstance(result := results.pop(), Identity):
            self._facts.add_result(routine.start, result)
        self._mark(gates)

    def _mark(self, gates: dict[tuple[int, int], str]) -> None:
        routine, order, following = self._routine, self._routine.order, self._blocks.following
        calls = {
            each.block: (routine.loop_of[each.block], each.callee, each.meaning, each.pointer)
            for each in routine.transfers
            if each.way is Way.CALL
        }
        for who in sorted(set(gates.values())):
            flow = nx.DiGraph(
                (a, b) for a in order for b in following[a] if gates.get((a, b)) != who
            )
            flow.add_node(order[0])
            shared = {order[0], *nx.descendants(flow, order[0])}
            # A compiler may copy what follows a branch into both its arms.
            copies = {key for block, key in calls.items() if block in shared}
            alone = (block for block in order if block not in shared)
            routine.alone.update({block: who for block in alone if calls.get(block) not in copies})

    def _place(self, each: Decoded) -> Location | None:
        if not (place := location(each)):
            return None
        base, offset = place
        if not base:
            return "", self._routine.binary.base + offset
        pointer = self._state.get(base)
        return (pointer.base, pointer.offset + offset) if isinstance(pointer, Address) else place

    def _load(self, place: Location | None) -> Identity | Address | None:
        if not place or place[0]:
            return self._state.get(place) if place else None
        binary = self._routine.binary
        if (slot := place[1] - binary.base) in binary.code.linkage.imports:
            return Address("", binary.base + binary.code.linkage.pointers.get(slot, slot))
        return self._facts.variables.get(place[1])

    def _value(self, each: Decoded, operand: str) -> Identity | Address | None:
        if "[" in operand:
            return self._load(self._place(each))
        if operand == "rsp":
            return self._state.get("sp", Address("sp", 0))
        if operand.startswith("0x") and self._routine.binary.is_fixed:
            return Address("", int(operand, 0))
        return self._state.get(register(operand))

    def _put(self, key: str | Location | None, value: Identity | Address | None) -> None:
        if isinstance(key, tuple) and not key[0]:
            if isinstance(value, Identity):
                self._facts.add_variable(key[1], value)
        elif key:
            for stale in [k for k in self._state if k == key or (type(k) is tuple and k[0] == key)]:
                del self._state[stale]
            if value:
                self._state[key] = value

    def _step(self, each: Decoded) -> None:
        name, (first, _, second) = each[2], each[3].partition(", ")
        if name in ("cmp", "test"):
            sides = [self._value(each, operand) for operand in (first, second)]
            value = next((side for side in sides if isinstance(side, Identity)), None)
            is_plain = first == second if name == "test" else second == "0"
            # Equal to any other number is just as rare, but less than it is not.
            is_equality = name == "cmp" and value and value.is_zero_there and second != "-1"
            self._put(_FLAGS, value if is_plain or is_equality else None)
            self._put(_AGAINST_ZERO, Address("", 0) if is_plain else None)
            return
        flags, result = self._state.get(_FLAGS), None
        if name in _COPIES:
            result = self._value(each, second)
        elif name == "lea" and (place := self._place(each)):
            result = Address(*place)
        elif name in ("sete", "setne") and isinstance(flags, Identity):
            result = Identity(flags.of, flags.is_zero_there != (name == "sete"))
        if not name.startswith(_KEEPS_FLAGS):
            self._put(_FLAGS, None)
        if name in ("push", "pop") or (first == "rsp" and name in ("add", "sub")):
            self._move_stack(name, second)
        if first and first != "rsp" and not name.startswith(("j", "call", "push", "nop")):
            self._put(self._place(each) if "[" in first else register(first), result)

    def _move_stack(self, name: str, amount: str) -> None:
        size = int(amount, 0) if amount[:1].isdigit() else 8
        _, offset = self._state.get("sp", Address("sp", 0))
        self._state["sp"] = Address("sp", offset + (size if name in ("add", "pop") else -size))

    def _call(self, call: Transfer) -> None:
        state, purpose = self._state, call.meaning and call.meaning.purpose
        if purpose is Purpose.STORES_RANK and isinstance(where := state.get("si"), Address):
            self._put((where.base, where.offset), Identity("rank"))
        given: _State = {}
        for name in _ARGUMENTS if call.callee else ():
            value = state.get(name)
            if isinstance(value, Identity):
                given[name] = value
            elif value and isinstance(held := self._load((value.base, value.offset)), Identity):
                given |= {name: Address(f"*{name}", 0), (f"*{name}", 0): held}  # As Fortran does.
        self._facts.add_arguments(call.callee or 0, given)
        # A compiler that knows the callee keeps values in whichever registers that leaves alone.
        volatile = [key for key in state if isinstance(key, str) and key not in KEPT_IN_CALLS]
        for lost in ("a", _FLAGS) if call.callee else volatile:
            self._put(lost, None)
        if purpose in (Purpose.GIVES_THREAD, Purpose.CHOOSES_ONE):
            state["a"] = Identity("thread", purpose is Purpose.GIVES_THREAD)
        elif call.callee in self._facts.results:
            state["a"] = self._facts.results[call.callee]

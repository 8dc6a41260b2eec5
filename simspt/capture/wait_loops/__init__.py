"""Loops that sleep, time out or compute until another thread has done something.

One that ends in a call that succeeds becomes part of that call. Any other is tied to the thread
that most plausibly ended it, by a call whose name says how sure that is.
"""

from dataclasses import replace

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.records import SAMPLE_SLEEP, OpFlag
from simspt.capture.threads.events import Detail
from simspt.capture.trace import Trace
from simspt.capture.wait_loops.collapsing import WaitLoop, collapsed
from simspt.capture.wait_loops.exits import LoopExits
from simspt.capture.wait_loops.finding import IdleCalls, computing, napping
from simspt.capture.wait_loops.repeats import LoopExit, Repeat
from simspt.capture.wait_loops.signs import Cause, Sign, Signs
from simspt.graph.calls import LIKELY_WAIT_LOOP, POSSIBLE_WAIT_LOOP, WAIT_LOOP
from simspt.graph.draft import Pairs
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, among

_LOOKS = ("Event.is_set", "Future.done")  # Recorded only once they have turned true.
_CALLS_A_TURN = 16
_FEWEST_NAPS = {LoopExit.UNKNOWN: 3, LoopExit.CAPPED: 3, LoopExit.ASKS: 2, LoopExit.WATCHES: 1}
_COARSE = 0.05  # Of the run. A longer nap leaves it too open when the loop could have ended.
_AT_ONCE_NS = 100_000
_LONGEST_TURN = 0.15  # Of a loop that computes, and so does not show its turns.


def add_wait_loops(trace: Trace, namer: Namer, links: Pairs) -> tuple[Trace, Pairs]:
    """`links` name operations of `trace`. They come back with those of the loops."""
    ranks = 1 if trace.processes[0].rank is None else len(trace.processes)
    has_threads = len(trace.thread_rank) > ranks
    has_sleepers = ranks > 1 and (trace.samples["kind"] == SAMPLE_SLEEP).any()
    if trace.processes[0].cpu_bursts or not (has_threads or has_sleepers):
        return trace, links
    idle, exits = IdleCalls(trace, np.concatenate(links)), LoopExits(trace, namer)
    repeats = [*napping(idle, exits), *computing(idle, exits)]
    if ranks > 1:
        is_alone = (np.bincount(trace.thread_rank) == 1)[trace.thread_rank]
        repeats = [r for r in repeats if not is_alone[r.thread] or _is_outside_mpi(trace, r)]
    judge = _LoopJudge(idle, namer, [each for each in repeats if each.exit > LoopExit.UNKNOWN])
    loops: list[WaitLoop] = []
    for repeat in sorted(repeats, key=lambda each: (each.thread, each.began)):
        if loops and loops[-1].repeat.thread == repeat.thread:
            before = loops[-1]
            if repeat.began <= before.repeat.ended or repeat.first < before.op + 1:
                continue
        if loop := judge.as_part_of_success(repeat) or judge.tied(repeat):
            loops.append(loop)
    trace = _without_idle_looks(idle, exits, np.array([each.op for each in loops], int))
    return collapsed(trace, loops, links) if loops else (trace, links)


def _is_outside_mpi(trace: Trace, repeat: Repeat) -> bool:
    """A rank may nap until another has made a file or set a flag. Polls have rules of their own."""
    in_one_burst = repeat.first == repeat.last and not repeat.in_calls
    is_plain = trace.calls.outcome[repeat.last] != OpFlag.POLL_FAILED
    return bool(in_one_burst and is_plain and repeat.turns > 1 and repeat.exit >= LoopExit.ASKS)


def _without_idle_looks(idle: IdleCalls, exits: LoopExits, endings: Array) -> Trace:
    """A thread that only asks in passing whether something is done does not wait for it."""
    trace, is_look = idle.trace, idle.named(*_LOOKS)
    if not is_look.any():
        return trace
    calls, looks = trace.calls, np.flatnonzero(is_look)
    # Each of several that are asked in one go counts if the first does.
    is_step = (calls.kind == OpKind.COMPUTE) | idle.for_gil | is_look
    group = np.cumsum(~is_step | (calls.work > _AT_ONCE_NS))
    counts = (
        np.isin(looks, endings)
        | idle.failed[looks - 1]
        | (calls.end - calls.start > _AT_ONCE_NS)[looks]
    )
    counts |= exits.decide_loops(trace.op_rank[looks], calls.caller[looks])
    in_passing = among(len(is_look), looks[~np.isin(group[looks], group[looks[counts]])])
    kept = ~in_passing[trace.detail_op] | (trace.details["type"] != Detail.PYTHON_CALL)
    return replace(trace, details=trace.details[kept], detail_op=trace.detail_op[kept])


class _LoopJudge:
    def __init__(self, idle: IdleCalls, namer: Namer, repeats: list[Repeat]) -> None:
        self._idle, self._calls, self._is_look = idle, idle.trace.calls, idle.named(*_LOOKS)
        self._signs: Signs | None = None
        self._namer, self._repeats = namer, repeats
        self._span = float(self._calls.end.max())

    def as_part_of_success(self, repeat: Repeat) -> WaitLoop | None:
        """If the poll that had failed at each turn then succeeded."""
        idle, calls = self._idle, self._calls
        if repeat.exit is LoopExit.OWN and not repeat.in_calls:
            return None
        before = max(repeat.first - _CALLS_A_TURN, 0)
        tried = before + np.flatnonzero(idle.failed[before : repeat.last + 1])
        tried = tried[idle.are_all(tried, np.full(len(tried), repeat.first))]
        after = repeat.last + repeat.in_calls
        # A turn that works may make any number of calls, and ends in the next poll.
        if repeat.computes and repeat.in_calls:
            is_next = calls.caller[after:] == calls.caller[repeat.last]
            after += int((is_next | ~idle.is_idle[after:]).argmax())
        for op in range(after, min(after + _CALLS_A_TURN, len(calls.kind))):
            succeeds = calls.outcome[op] in (OpFlag.POLL_SUCCEEDED, OpFlag.ENDS_SPIN)
            succeeds |= bool(calls.name[op] == calls.name[repeat.last] and repeat.in_calls)
            is_retry = succeeds and not idle.failed[op] and calls.caller[op] in calls.caller[tried]
            has_turns = repeat.exit >= LoopExit.ASKS and repeat.turns >= _FEWEST_NAPS[repeat.exit]
            has_turns |= repeat.in_calls
            if is_retry or (self._is_look[op] and has_turns and not repeat.computes):
                loop = WaitLoop(repeat, op, calls.caller[op], "")
                return loop if self._is_prompt(repeat, op) else None
            if not idle.is_idle[op]:
                break
        return None

    def _is_prompt(self, repeat: Repeat, op: int) -> bool:
        if repeat.computes and repeat.in_calls:
            turn = (repeat.ended - repeat.began) / max(repeat.turns - 1, 1)
            return bool(self._calls.start[op] - repeat.ended < 2 * turn)
        ops = np.array([repeat.last + repeat.in_calls]), np.array([op])
        since, until, nap = np.array([[repeat.ended], [self._calls.start[op]], [_AT_ONCE_NS]])
        return bool(self._idle.only_looks(ops, since, until, nap)[0])

    def tied(self, repeat: Repeat) -> WaitLoop | None:
        idle = self._idle
        if repeat.exit is LoopExit.OWN:
            return None
        fewest = (
            1 if repeat.in_calls and repeat.exit is LoopExit.ASKS else _FEWEST_NAPS[repeat.exit]
        )
        inner = np.arange(repeat.first, repeat.last + repeat.in_calls)
        locks = np.setdiff1d(idle.lock[inner], 0)
        # Workers that sleep for a living may take their jobs under a lock.
        if repeat.turns < fewest or (repeat.has_peers and len(locks) and not repeat.in_calls):
            return None
        looked = idle.look(repeat)
        op = repeat.last if repeat.in_calls or looked > repeat.ended else NONE
        self._signs = self._signs or Signs(idle, self._namer, self._repeats)
        causes = self._causes(self._signs, repeat, looked, locks)
        if not causes:
            return None
        best, signed = causes[0], sum(each.sign >= Sign.CHANGED_FUNCTION for each in causes)
        others = self._signs.finished_during(repeat, looked) if best.sign is Sign.RESTED else []
        others += [each for each in causes[1:] if each.sign is best.sign is Sign.RESTED]
        others = [each for each in others if each.thread != repeat.thread]
        polls = len(locks) > 0 or bool(idle.failed[inner].any())
        trace, sign = idle.trace, best.sign
        is_rank = trace.processes[0].rank is not None
        if is_rank and trace.thread_rank[best.thread] != trace.thread_rank[repeat.thread]:
            sign = max(sign, Sign.CHANGED_FUNCTION)  # It has no thread of its own to wait for.
        name = self._name(repeat, sign, polls, is_alone=signed == 1 and not others)
        caller = repeat.address + (repeat.address > 0)  # As if a call returned there.
        return WaitLoop(repeat, op, caller, name, [best, *others]) if name else None

    def _causes(self, signs: Signs, repeat: Repeat, looked: float, locks: Array) -> list[Cause]:
        causes = [c for c in signs.causes(repeat, looked, locks) if c.thread != repeat.thread]
        is_open = repeat.computes and not (causes and causes[0].sign >= Sign.CHANGED_FUNCTION)
        if not is_open or repeat.exit < LoopExit.ASKS:
            return causes
        turn = _LONGEST_TURN * (repeat.ended - repeat.began)
        longer = repeat._replace(last_turn=min(repeat.last_turn, repeat.ended - turn))
        earlier = (c for c in signs.causes(longer, looked, locks) if c.thread != repeat.thread)
        # Only a loop that nothing else can end is sure to have seen a flag so late.
        most = Sign.SAME_LOCK if repeat.exit is LoopExit.WATCHES else Sign.CHANGED_FUNCTION
        return [
            c._replace(sign=min(c.sign, most)) for c in earlier if c.sign >= Sign.RESTED
        ] or causes

    def _name(self, repeat: Repeat, sign: Sign, polls: bool, is_alone: bool) -> str | None:
        if repeat.exit is LoopExit.WATCHES:
            is_fine = repeat.ended - repeat.last_turn < _COARSE * self._span
            return WAIT_LOOP if is_alone and is_fine and not repeat.computes else LIKELY_WAIT_LOOP
        asks, signed = repeat.exit is LoopExit.ASKS, sign >= Sign.CHANGED_FUNCTION
        if repeat.computes:
            # Python's threads take turns, so those with like amounts of work end together anyway.
            may_be_own = repeat.exit is LoopExit.CAPPED and repeat.address < 0
            may_be_own &= not self._is_look[repeat.last : repeat.last + 2].any()
            name = (
                LIKELY_WAIT_LOOP if sign >= Sign.RESTED and not may_be_own else POSSIBLE_WAIT_LOOP
            )
            return name if signed and not repeat.has_peers else None
        if signed and (polls or (asks and not repeat.has_peers)):
            return LIKELY_WAIT_LOOP
        return POSSIBLE_WAIT_LOOP if asks or (signed and not repeat.has_peers) else None

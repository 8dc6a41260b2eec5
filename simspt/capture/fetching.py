"""Which samples fell in the jobs of a pool that makes no calls, by the code of their callers.

A worker on an atomic counter runs its jobs in a loop, and what an atomic update returns decides
whether that loop goes on. A sum, a count of references or a barrier decides no such thing.
"""

import re
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np

from simspt.capture.machine_code import Instruction, MachineCode, leading_to
from simspt.capture.naming import Namer
from simspt.capture.spin_locks.sections import LockingCode
from simspt.capture.symbols import Symbols
from simspt.capture.threads.events import Detail
from simspt.capture.trace import Trace
from simspt.support.arrays import NONE, Array

_MOST_PLACES = 150  # In one file.
_MOST_INSTRUCTIONS = 1500  # Of a worker's function.
_FEW_INSTRUCTIONS = 60  # Of a function that only fetches, or from a fetch to its test.
_DEEPEST_HELPER = 2
_BEFORE_A_SWAP = 16
_UPDATES = _ADD, _SWAP = "lock xadd", "lock cmpxchg"
_CLAIM = "claim"
_STEALING_LIBRARY = re.compile(r"libtbb(_debug)?[.-]")
_STEALING_FUNCTION = re.compile(r"rayon_core|3tbb6detail2r1")
_FRAMES = np.dtype([("head", "u4"), ("digest", "u4"), ("address", "i8", 5)])


class JobSource(IntEnum):
    NO_POOL = 0
    COUNTER = 1
    STEALING = 2


def job_sources(trace: Trace, namer: Namer) -> Array:
    """By sample."""
    samples, rows = trace.samples, trace.detail_type == Detail.FRAMES.value
    stacks, rank = trace.details[rows].view(_FRAMES), trace.op_rank
    seen = np.sort(samples["count"])
    weight = np.subtract(*(np.searchsorted(seen, stacks["digest"], s) for s in ("right", "left")))
    width = stacks["address"].shape[1]
    found = _sources_at(
        namer,
        np.append(np.repeat(rank[trace.detail_op[rows]], width), rank[trace.sample_op]),
        np.append(stacks["address"], samples["address"]),
        np.append(np.repeat(weight, width), np.ones(len(samples))),
    )
    of_frames, source = np.split(found, [width * len(stacks)])
    for each in (JobSource.COUNTER, JobSource.STEALING):
        digests = stacks["digest"][(of_frames.reshape(-1, width) == each).any(axis=1)]
        source = np.maximum(source, each * np.isin(samples["count"], digests))
    return np.asarray(source)


def _sources_at(namer: Namer, rank: Array, address: Array, weight: Array) -> Array:
    source = np.zeros(len(rank), int)
    for code, rows, offset in namer.machine_code(rank, address):
        if _STEALING_LIBRARY.match(Path(code.path).name):
            source[rows] = JobSource.STEALING
            continue
        distinct, index = np.unique(offset, return_inverse=True)
        functions = Symbols(code.path, code.build_id).functions
        owner, found = functions.containing(distinct), np.zeros(len(distinct), int)
        loops = FetchLoops(code)
        for row in np.argsort(-np.bincount(index, weight[rows]))[:_MOST_PLACES].tolist():
            found[row] = JobSource.COUNTER * loops.hold(int(distinct[row]))
        names = {each: functions.name(each) or "" for each in np.unique(owner).tolist()}
        steals = [each for each, name in names.items() if _STEALING_FUNCTION.search(name)]
        source[rows] = np.where(np.isin(owner, steals), JobSource.STEALING, found)[index]
    return source


class FetchLoops:
    def __init__(self, code: MachineCode) -> None:
        self._code, self._without_updates = code, set[int]()
        self._update, self._locking = cache(self._update_in), LockingCode(code)
        self._claims = cache(self._claims_in)

    def hold(self, address: int) -> bool:
        """Whether a fetch decides if control comes to `address` once more before the next."""
        if address in self._without_updates:
            return False
        ahead = self._code.reachable([address], _MOST_INSTRUCTIONS)
        fetches = [each for each in ahead.values() if self._update(each, _DEEPEST_HELPER)]
        function = int(self._code.functions.containing(np.array([address]))[0])
        fetches += [each for each in self._claims(function) if each.at in ahead]
        if not fetches:
            self._without_updates.update(ahead)
            return False
        between = {at: each for at, each in ahead.items() if each not in fetches}
        goes_on = {address, *leading_to([address], between)}
        # A swap that may fail stands between its worker's test and the job.
        swaps = [each.at for each in fetches if self._update(each, _DEEPEST_HELPER) == _SWAP]
        plain = {at: each for at, each in ahead.items() if each.name != "call"}
        goes_on |= {at for at in leading_to(swaps, plain) if self._soon_reaches(at, swaps)}
        goes_on.update(swaps)
        tests = (test for fetch in fetches for test in self._tests_of(fetch))
        return any(len(goes_on.intersection(test.following)) == 1 for test in tests)

    def _claims_in(self, function: int) -> list[Instruction]:
        """What is read and changed under a hand-made lock is as good as an atomic update."""
        sections = self._locking.sections_in(function) if function != NONE else []
        return [each for section in sections if not section.is_turn for each in section.claims]

    def _soon_reaches(self, at: int, goals: list[int]) -> bool:
        return not self._code.reachable([at], _BEFORE_A_SWAP).keys().isdisjoint(goals)

    def _update_in(self, each: Instruction, depth: int) -> str | None:
        """The atomic update that it is, or that the small function which it calls makes."""
        if each.name != "call" or each.target is None or not depth:
            return each.name if each.name in _UPDATES else None
        if self._claims(self._locking.helper(each.target)):
            return _CLAIM
        body = self._code.reachable([each.target], _FEW_INSTRUCTIONS).values()
        updates = (self._update(part, depth - 1) for part in body)
        return next(filter(None, updates), None) if len(body) < _FEW_INSTRUCTIONS else None

    def _tests_of(self, fetch: Instruction) -> set[Instruction]:
        """The branches that depend on what it returned."""
        code, tests = self._code, set()
        if fetch.name == _ADD:
            result = code.effect(fetch).writes - {"rflags", fetch.memory}
        elif fetch.name not in ("call", _SWAP):
            result = code.effect(fetch).writes
        else:
            result = frozenset(["a"])  # A function's result, or the value that was found.
        pending = [(fetch.end, result)]
        for at, values in pending:
            if len(pending) > 2 * _FEW_INSTRUCTIONS or not (each := code.instruction(at)):
                continue
            effect = code.effect(each)
            depends = bool(values & effect.reads)
            if depends and len(each.following) == 2:
                tests.add(each)
            after = values | effect.writes if depends else values - effect.writes
            if after and each.name not in _UPDATES:
                pending += [(to, after) for to in each.following if (to, after) not in pending]
        return tests

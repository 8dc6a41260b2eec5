"""Choosing an evaluator for a batch of scenarios, and running it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np

from simspt.engine.cost.dag import CostedDag
from simspt.engine.lower.builder import reserve_pass
from simspt.engine.lower.memory import StreamingDag
from simspt.engine.lower.schedule import ScheduleLowering
from simspt.engine.options import ReplayOptions
from simspt.engine.run.responses import RUN_TIME_ONLY, Evaluator, Method, Outputs, Responses
from simspt.engine.run.spot_checks import LEAST_WORTH_CHECKING, ByRows, SpotChecks
from simspt.engine.run.stalls import check_finished
from simspt.engine.scenario import Change
from simspt.graph.graph import Graph
from simspt.kernels.dag import Costs, Outcome
from simspt.kernels.event_loop import run_event_loop
from simspt.kernels.passes import forward, freeze, topological_order
from simspt.kernels.schedule_loop import run_schedule
from simspt.kernels.strand_loop import Braid, run_strands
from simspt.kernels.strands import write_strands
from simspt.kernels.tape import LANES, NO_WAITS, Tape, WaitSums, write_tape
from simspt.support.arrays import NONE, Array
from simspt.support.progress import stage

__all__ = ["RUN_TIME_ONLY", "Evaluator", "Method", "Outputs", "Responses"]

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# Up to this many tasks in all, exact answers from the event loop take about a second.
_CHEAP_TASKS = 10_000_000
_FEW_SCENARIOS = 4
_WORTH_STRANDS = (
    1_000_000  # Tasks in all the scenarios. Fewer would not repay compiling their loop.
)
_CACHED_SLOTS, _SLOTS_A_RANK = 256, 8  # A tape with more is worth sorting.
_LARGEST_FOR_THREADS = 8_000_000  # Operations and messages. Each event loop has its own state.
_SMALLEST_FOR_THREADS = 1_000  # Below it, threads would only take turns at Python's lock.


Evaluate = Callable[[Sequence[Change]], Responses]


class TapeCache:
    """The last tape of one DAG, as writing a tape costs far more than playing it."""

    def __init__(self) -> None:
        self._tape: Tape | None = None
        self._key: tuple[Array, ...] = ()
        self.has_passed = False  # Whether spot checks have vouched for it in some batch.
        self._braid: Braid | None = None
        self._braid_key: tuple[Array, ...] = ()

    def braid(self, costed: CostedDag) -> Braid | None:
        """The DAG as strands, where that pays. Writing them costs about as much as one replay."""
        dag, key = costed.dag, _classes_of_work(costed)
        if not (self._braid_key and all(map(np.array_equal, key, self._braid_key))):
            scenarios = len(costed.changes)
            if scenarios < 2 or scenarios * dag.tasks < _WORTH_STRANDS or not len(dag.locks.lock):
                return None
            self._braid, self._braid_key = None, key
            reserve_pass(dag.tasks)
            if strands := write_strands(dag):
                self._braid = Braid.of(strands.steps, [strands])
        return self._braid

    def tape(self, costed: CostedDag, waits: WaitSums, ground: Change | None = None) -> Tape:
        """Of the order under `ground`, or else under what all the changes share."""
        costs = costed.costs(_common_ground(costed.changes) if ground is None else ground)
        key: tuple[Array, ...] = *_classes_of_work(costed), waits.group, np.array(waits.groups)
        key += () if costed.dag.is_plain else costs
        if self._tape is None or not all(map(np.array_equal, key, self._key)):
            self._tape, self.has_passed = None, False  # Its memory goes before the next is written.
            self._tape, self._key = _write_tape(costed, costs, waits), key
        return self._tape


def _classes_of_work(costed: CostedDag) -> tuple[Array, Array]:
    return costed.work.of_op, costed.moved.op if costed.moved else np.zeros(0)


def choose_evaluator(
    costed: CostedDag,
    outputs: Outputs,
    options: ReplayOptions,
    tapes: TapeCache,
    schedule: ScheduleLowering | None = None,
) -> Callable[[Array], Responses]:
    """What evaluates any rows of the batch.

    The choice depends on the batch as a whole, so that its answers do not depend on its parts.
    """
    changes, waits = costed.changes, _wait_sums(costed, outputs.groups)

    def one_by_one(some: Sequence[Change]) -> Responses:
        needs_tasks = options.engine == "simpy" or schedule or waits.groups or costed.shares_memory
        braid = None if needs_tasks else tapes.braid(costed)

        def replay(change: Change) -> Responses:
            return _kept(_one(costed, change, waits, options.engine, schedule, braid), outputs)

        return _gathered(replay, some, len(some), loop_jobs(costed.graph, options))

    def on_tape(tape: Tape, method: Method) -> Evaluate:
        def replay(block: Sequence[Change]) -> Responses:
            finish, waiting = (part.T for part in tape.play(costed.cost_table(block)))
            return _kept(Responses(finish.max(axis=1), finish, waiting, (method,)), outputs)

        jobs = _useful_threads(costed.graph, options)
        return lambda some: _gathered(replay, _blocks(some), len(some), jobs)

    def by_rows(evaluate: Evaluate) -> Callable[[Array], Responses]:
        return lambda rows: evaluate([changes[row] for row in rows])

    exact = by_rows(one_by_one)
    is_few = len(changes) <= _FEW_SCENARIOS
    may_freeze = options.order != "free" and not outputs.exact
    if options.engine == "simpy" or is_few or (schedule and not may_freeze):
        return exact
    if len(costed.dag.flows.size) or costed.shares_memory:
        return exact
    if costed.dag.is_plain:
        return by_rows(on_tape(tapes.tape(costed, waits), Method(Evaluator.TAPE)))
    worth_checking = len(changes) >= LEAST_WORTH_CHECKING or tapes.has_passed
    if not may_freeze or len(changes) * costed.dag.tasks <= _CHEAP_TASKS or not worth_checking:
        return exact

    one_machine = all(change.machine == changes[0].machine for change in changes)

    def frozen(rows: Array) -> ByRows:
        ground = None if one_machine else _common_ground([changes[row] for row in rows])
        tape = tapes.tape(costed, waits, ground)
        return by_rows(on_tape(tape, Method(Evaluator.FROZEN_TAPE)))

    tapes.tape(costed, waits)  # If it is a new one, nothing has vouched for it.
    checks = SpotChecks(exact, frozen, shares_a_tape=one_machine)
    if whole := checks.passed(np.arange(len(changes)), only_extremes=tapes.has_passed):
        tapes.has_passed = True
        return whole
    return checks.in_halves(np.argsort(_total_costs(costed), kind="stable"))


def loop_method(engine: str) -> Method:
    return Method(Evaluator.SIMPY if engine == "simpy" else Evaluator.EVENT_LOOP)


def run_loop(
    costed: CostedDag,
    costs: Costs,
    engine: str,
    streamed: StreamingDag | None = None,
    *,
    only_starts: bool = False,
) -> Outcome:
    """One scenario through SimPy or the compiled event loop. A stall is an error."""
    tasks = (streamed.dag, streamed.costs) if streamed else (costed.dag, costs)
    if engine == "simpy":
        from simspt.engine.run.simpy_model import SimpyModel

        outcome = SimpyModel(*tasks).run()
    else:
        outcome = run_event_loop(*tasks, only_starts=only_starts and not streamed)
    outcome = streamed.folded(outcome) if streamed else outcome
    check_finished(costed.graph, costed.lowered, outcome)
    return outcome


def loop_jobs(graph: Graph, options: ReplayOptions) -> int:
    """How many event loops may run side by side."""
    large = len(graph.ops) + len(graph.sends) > _LARGEST_FOR_THREADS
    return 1 if options.engine == "simpy" or large else _useful_threads(graph, options)


def _useful_threads(graph: Graph, options: ReplayOptions) -> int:
    is_small = len(graph.ops) + len(graph.sends) + len(graph.members) < _SMALLEST_FOR_THREADS
    return 1 if is_small and options.jobs is None else options.threads


def in_threads(
    work: Callable[[Item], Answer], items: Sequence[Item], jobs: int
) -> Iterator[Answer]:
    if min(jobs, len(items)) == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_turn(work: Callable[[Item], Answer], items: Sequence[Item], jobs: int) -> Iterator[Answer]:
    """Like `in_threads` for large answers: no more than `jobs` exist or are under way at once."""
    if min(jobs, len(items)) <= 1:
        yield from map(work, items)
        return
    pool, begun = ThreadPoolExecutor(jobs), deque[Future[Answer]]()
    try:
        for item in items:
            begun.append(pool.submit(work, item))
            if len(begun) == jobs:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _one(
    costed: CostedDag,
    change: Change,
    waits: WaitSums,
    engine: str,
    schedule: ScheduleLowering | None,
    braid: Braid | None,
) -> Responses:
    waiter = np.flatnonzero(waits.group != NONE)
    finish, method = None, Method(Evaluator.SCHEDULE_LOOP)
    waiting: Array = np.zeros(waits.groups)
    machine = change.machine or costed.source
    if schedule and engine != "simpy" and not len(waiter) and schedule.is_classic(change, machine):
        work = Costs(*(column.ravel() for column in costed.work.costs([change])))
        finish = run_schedule(schedule.flat(), schedule.figures(machine), costed.work.of_op, work)
    elif braid:
        finish, method = run_strands(braid, costed.costs(change)), loop_method(engine)
    if finish is None:  # If one of those stalled, the general loop says why.
        costs = costed.costs(change)
        outcome = run_loop(
            costed, costs, engine, costed.streamed(change, costs), only_starts=not len(waiter)
        )
        finish, method = outcome.rank_finish, loop_method(engine)
        if len(waiter):
            end = outcome.start + outcome.cost(costed.dag, costs)
            waited = outcome.start[waiter] - end[waits.since[waiter]]
            waiting = np.bincount(waits.group[waiter], waited, waits.groups)
    return Responses(finish.max(keepdims=True), finish[None], waiting[None], (method,))


def _kept(responses: Responses, outputs: Outputs) -> Responses:
    if outputs.ranks:
        return responses
    return replace(responses, rank_finish=responses.rank_finish[:, :0].copy())


def _write_tape(costed: CostedDag, costs: Costs, waits: WaitSums) -> Tape:
    reserve_pass(costed.dag.tasks)
    if (dag := costed.dag).is_plain:
        order = topological_order(dag, depth_first=True)
        most = _CACHED_SLOTS + _SLOTS_A_RANK * dag.ranks
        if len(order) == dag.tasks and (tape := write_tape(dag, order, waits, most)):
            return tape
    dag, order = freeze(costed.dag, costs, outcome := run_loop(costed, costs, "fast"))
    if len(outcome.stretched):  # By waking, which stays where it was.
        dag.weight[outcome.stretched] = outcome.duration
    # In order of time, few values are live at once.
    start, _ = forward(dag, order, costs.cost(dag.weight, dag.cost_class))
    order = order[np.argsort(start[order], kind="stable")]
    if waits.groups:
        padding = (0, dag.tasks - len(waits.group))
        waits = waits._replace(group=np.pad(waits.group, padding, constant_values=NONE))
    tape = write_tape(dag, order, waits)
    assert tape
    return tape


def _total_costs(costed: CostedDag) -> Array:
    """By change: about the sum of all tasks' times."""
    dag, classes = costed.dag, len(costed.dag.second_class)
    weight, count = (np.bincount(dag.cost_class, each, classes) for each in (dag.weight, None))
    tables = map(costed.cost_table, _blocks(costed.changes))
    return np.concatenate([weight @ scale + count @ offset for scale, offset in tables])


def _common_ground(changes: Sequence[Change]) -> Change:
    """Where to freeze the order: at what all the changes share, on the middle one's machine."""
    middle = changes[len(changes) // 2]
    speedups, delays = set(middle.speedups), set(middle.delays)
    for change in changes:
        if speedups or delays:
            speedups.intersection_update(change.speedups)
            delays.intersection_update(change.delays)
    return Change(
        tuple(speedup for speedup in middle.speedups if speedup in speedups),
        tuple(delay for delay in middle.delays if delay in delays),
        middle.machine,
        middle.remedies,
    )


def _wait_sums(costed: CostedDag, groups: Array | None) -> WaitSums:
    if groups is None:
        return NO_WAITS
    lowered = costed.lowered
    waits = (groups != NONE) & (lowered.call != NONE) & (lowered.call != lowered.entry)
    group, since = np.full((2, lowered.dag.tasks), NONE, np.int32)
    group[lowered.call[waits]], since[lowered.call[waits]] = groups[waits], lowered.entry[waits]
    return WaitSums(group, since, max(int(groups.max(initial=0)) + 1, 1))


def _blocks(changes: Sequence[Change]) -> list[Sequence[Change]]:
    return [changes[first : first + LANES] for first in range(0, len(changes), LANES)]


def _gathered(
    replay: Callable[[Item], Responses], items: Sequence[Item], scenarios: int, jobs: int
) -> Responses:
    parts = []
    with stage("Replaying scenarios", scenarios) as advance:
        for part in in_threads(replay, items, jobs):
            parts.append(part)
            advance(len(part.run_time))
    return Responses.joined(parts)

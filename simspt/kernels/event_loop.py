"""The compiled event loop: the rules of engine/run/simpy_model.py, at speed.

Resources and mailboxes are served here, locks and pools in arbiters.py, and links in flowing.py.
"""

import numpy as np

from simspt.kernels import mailboxes
from simspt.kernels.arbiters import Arbiters, arbitrate, waking_time
from simspt.kernels.dag import FIRST, LAST, ROW, SECOND, Costs, Outcome, Role, TaskDag
from simspt.kernels.flowing import SharedLinks, end_flows, flows_on, is_on_links
from simspt.kernels.jit import hot_kernel, prefetch, prefetch_after, step, unchecked
from simspt.kernels.loop_state import (
    RELEASED,
    STARTED,
    STARTING,
    TASK_BITS,
    TICKETS,
    LoopState,
    cost_of,
    finish,
    hear,
    later,
    need,
    start,
)
from simspt.kernels.queues import first_time, park, pop, push, runner_up, sort_few, unpark
from simspt.support.arrays import NONE, Array, flat

# Python gets a turn after this many tasks, so that Ctrl-C works.
_TASKS_A_CALL = 1 << 19
# Without links the loop is a tenth faster, but it has to be compiled once more.
_WORTH_A_LEAN_LOOP = 500_000
_NO_TICKET = 2**31 - 1
_JUST_UNDER = 1 - 2**-53


def run_event_loop(dag: TaskDag, costs: Costs, *, only_starts: bool = False) -> Outcome:
    """With `only_starts`, the outcome does not say which tasks were stretched."""
    state = LoopState.of(dag, costs)
    # What is None is left out of the compiled loop. Most MPI runs never need the arbiters.
    has_arbiters = len(dag.locks.lock) or len(dag.pools.worker_pool) or len(dag.pools.start)
    arbiters = Arbiters.of(dag) if has_arbiters else None
    worker = arbiters.dealer.worker if arbiters else np.zeros(0, np.int32)
    is_lean = dag.tasks >= _WORTH_A_LEAN_LOOP and not (arbiters or len(dag.flows.size))
    links = None if is_lean else SharedLinks.of(dag.flows, worker)
    _release_roots(dag, state)
    while _run(state, links, arbiters, state.counts[STARTED] + _TASKS_A_CALL):
        pass
    none = np.zeros(0, np.int64), np.zeros(0)
    flowed = links.stretched(dag, state.time) if links and not only_starts else none
    woken = arbiters.stretched(dag) if arbiters and not only_starts else none
    stretched, lasted = map(np.append, flowed, woken)
    return Outcome(
        start=state.time,
        order=state.order[: state.counts[STARTED]],
        partner=state.boxes.partner,
        worker=worker,
        rank_finish=state.rank_finish,
        stretched=stretched,
        duration=lasted,
    )


def _release_roots(dag: TaskDag, state: LoopState) -> None:
    _count_waits(flat(dag.successors, np.int32), 1, state.pending)
    for relays in (dag.offers.relay, dag.takes.relay, dag.pools.dismissal):
        _count_waits(flat(relays, np.int32), 0, state.pending)
    roots = np.flatnonzero(state.pending < 2)
    for stack, count, bit in ((state.starting, STARTING, 0), (state.released, RELEASED, 1)):
        tasks = roots[state.pending[roots] == bit]
        stack[: len(tasks)], state.counts[count] = tasks, len(tasks)


@hot_kernel
def _count_waits(entries: Array, shift: int, pending: Array) -> None:
    for entry in entries:
        if entry != NONE:
            pending[entry >> shift] += 2


@hot_kernel
def _run(
    state: LoopState, links: SharedLinks | None, arbiters: Arbiters | None, pause_at: int
) -> bool:
    """Go on until `pause_at` tasks have started, and say whether there is more to do."""
    return _advance(unchecked(state), unchecked(links), unchecked(arbiters), pause_at)


@step
def _advance(
    state: LoopState, links: SharedLinks | None, arbiters: Arbiters | None, pause_at: int
) -> bool:
    counts = state.counts
    while True:
        while counts[STARTING]:
            if counts[STARTED] >= pause_at:
                return True
            counts[STARTING] -= 1
            _pass_on(state, links, arbiters, state.starting[counts[STARTING]])
        if counts[RELEASED]:
            _queue_released(state)
        now = first_time(state.agenda)
        if links is not None and end_flows(state, links, now):
            continue
        if now == np.inf:
            return False
        state.now[0], key = now, pop(state.agenda)
        _peek(state)
        task = key & TASK_BITS
        if key >> 32 == _NO_TICKET:
            key = _with_ticket(state, task)
        role = state.role[task]
        if links is not None and is_on_links(role):
            start(state, task, now)
        elif arbiters is not None and role > Role.TAKE:
            arbitrate(state, arbiters, key)
        elif role == Role.TAKE or _seize(state, key, now):
            start(state, task, now)
            if role != Role.USE:
                _match(state, role, task, now)


@step
def _peek(state: LoopState) -> None:
    """Start to load what the task whose turn will probably be next needs."""
    key = runner_up(state.agenda)
    if key == NONE:
        return
    task, boxes = key & TASK_BITS, state.boxes
    _load(state, task)
    if state.successor_start[task] < state.successor_start[task + 1]:
        successor = state.successors[state.successor_start[task]] >> 1
        _load(state, successor)
        prefetch(state.pending, successor)
        prefetch(state.precedence, successor)
    role, row = state.role[task], need(state, task, ROW)
    if role == Role.OFFER:
        prefetch(boxes.offer_queues, row * boxes.width)
        prefetch(state.offer_relay, row)
    elif role == Role.TAKE:
        prefetch(boxes.take_queue, row)
        prefetch(state.take_relay, row)


@step
def _load(state: LoopState, task: int) -> None:
    prefetch(state.time, task)
    prefetch(state.cost_class, task)
    prefetch(state.weight, task)
    prefetch(state.finishes, task)
    prefetch(state.successor_start, task)


@step
def _pass_on(
    state: LoopState, links: SharedLinks | None, arbiters: Arbiters | None, task: int
) -> None:
    state.order[state.counts[STARTED]] = task
    state.counts[STARTED] += 1
    if not task & 7:
        _look_ahead(state, task)
    began, cost = state.time[task], cost_of(state, task, state.cost_class[task])
    flows, role = False, state.role[task]
    if links is not None and is_on_links(role):
        flows = flows_on(state, links, task, cost)
    if arbiters is not None and Role.ACQUIRE <= role <= Role.RELEASE:
        cost += waking_time(state, arbiters, task)
    end = began if flows else began + cost
    finish(state, task, end)
    for edge in range(state.successor_start[task], state.successor_start[task + 1]):
        entry = state.successors[edge]
        if entry & 1 or not flows:
            hear(state, entry >> 1, began if entry & 1 else end)


@step
def _look_ahead(state: LoopState, task: int) -> None:
    """Each thread walks through every column, and the processor cannot follow so many walks."""
    prefetch_after(state.time, task)
    prefetch_after(state.weight, task)
    prefetch_after(state.pending, task)
    prefetch_after(state.cost_class, task)
    prefetch_after(state.finishes, task)
    prefetch_after(state.successor_start, task)
    prefetch_after(state.successors, state.successor_start[task])
    prefetch_after(state.role, task)
    prefetch_after(state.precedence, task)
    if state.role[task] != Role.PLAIN:
        prefetch_after(state.needs, 3 * task + 8)
        prefetch_after(state.needs, 3 * task + 24)
        row, boxes = need(state, task, ROW), state.boxes
        if state.role[task] == Role.OFFER:
            prefetch_after(state.offer_relay, row)
            prefetch_after(boxes.offer_queues, row * boxes.width)
        elif state.role[task] == Role.TAKE:
            prefetch_after(state.take_relay, row)
            prefetch_after(boxes.take_queue, row)
            prefetch_after(boxes.partner, row)


@step
def _queue_released(state: LoopState) -> None:
    released, count = state.released, state.counts[RELEASED]
    state.counts[RELEASED] = 0
    if state.early_tickets and count > 1:
        for index in range(count):
            task = released[index]
            place = np.int64(state.precedence[task]) if task < state.ranked else LAST
            released[index] = place << 31 | task
        sort_few(released, count)
    for index in range(count):
        task = released[index] & TASK_BITS
        time, busy, key = state.time[task], NONE, _NO_TICKET << 32 | task
        if state.early_tickets:
            key, role = _with_ticket(state, task), state.role[task]
            if role <= Role.OFFER:
                # A resource that frees just as the task is ready counts too: others may be in line.
                busy = _busy_resource(state, task, time * _JUST_UNDER)
            elif role == Role.TAKE and need(state, task, FIRST) != NONE:
                time = later(time, state.free_at[need(state, task, FIRST)])
        _wait(state, key, time, busy)


@step
def _with_ticket(state: LoopState, task: int) -> int:
    state.counts[TICKETS] += 1
    return state.counts[TICKETS] << 32 | task  # type: ignore[no-any-return]


@step
def _busy_resource(state: LoopState, task: int, time: float) -> int:
    """The resource that keeps the task from starting at `time` for longest, or NONE."""
    busy = NONE
    for column in range(FIRST, SECOND + 1):
        resource = need(state, task, column)
        if resource != NONE and state.free_at[resource] > time:
            busy, time = resource, state.free_at[resource]
    return busy


@step
def _wait(state: LoopState, key: int, time: float, busy: int) -> None:
    """Put the task on the agenda at `time`, or else behind the `busy` resource."""
    if busy != NONE:
        if NONE < state.scout[busy] < key:
            park(state.parked, busy, key)
            return
        state.scout[busy], time = key, state.free_at[busy]
    push(state.agenda, time, key)


@step
def _seize(state: LoopState, key: int, now: float) -> bool:
    """Book the task's resources if all are free, and else let it wait."""
    task = key & TASK_BITS
    busy, cost_class = _busy_resource(state, task, now), state.cost_class[task]
    if busy != NONE:
        _wait(state, key, now, busy)
    for column in range(FIRST, SECOND + 1):
        resource = need(state, task, column)
        if resource < 0 or resource == busy:
            continue
        if busy == NONE:
            held = cost_class if column == FIRST else state.second_class[cost_class]
            state.free_at[resource] = now + cost_of(state, task, held)
        if state.scout[resource] == key:
            state.scout[resource] = scout = unpark(state.parked, resource)
            if scout != NONE:
                push(state.agenda, later(state.free_at[resource], now), scout)
    return busy == NONE


@step
def _match(state: LoopState, role: int, task: int, now: float) -> None:
    row = need(state, task, ROW)
    if role == Role.OFFER:
        offer, take = row, mailboxes.offer(state.boxes, row)
    else:
        offer, take = mailboxes.take(state.boxes, row, state.counts[STARTED]), row
    if offer == NONE or take == NONE:
        return
    if state.offer_relay[offer] != NONE:
        hear(state, state.offer_relay[offer], now)
    if state.take_relay[take] != NONE:
        if role != Role.OFFER:
            task = state.offer_task[offer]
        end = state.time[task] + cost_of(state, task, state.cost_class[task])
        hear(state, state.take_relay[take], later(now, end))

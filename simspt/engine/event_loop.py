"""The compiled event loop: the rules of simpy_engine.py, at speed.

Plain tasks never reach the agenda: their times follow as soon as their predecessors' are known.
Of the tasks that wait for a busy resource only the one with the lowest ticket, its scout, is on the
agenda. The others are parked, so that a long queue is not woken over and over.
"""

from typing import NamedTuple

import numpy as np

from simspt.arrays import Array
from simspt.compiled import hot_kernel, step
from simspt.engine import mailboxes, sharing
from simspt.engine.mailboxes import Mailboxes
from simspt.engine.network import FIRST, ROW, SECOND, Network, Outcome, Prices, Role
from simspt.engine.queues import (
    LEFT,
    RIGHT,
    TICKET,
    Agenda,
    Lines,
    join,
    leave,
    meld,
    pop,
    push,
    sort_few,
)
from simspt.engine.sharing import NEXT_END, Traffic
from simspt.graph.tables import NONE
from simspt.pointers import unchecked

# Python gets a turn after this many tasks, so that Ctrl-C works.
_TASKS_A_CALL = 1 << 19
_NO_TICKET = 2**31 - 1
_JUST_UNDER = 1 - 2**-53
_STARTED, _STARTING, _RELEASED, _TICKETS, _RESHARE = range(5)


class _State(NamedTuple):
    counts: Array
    now: Array
    pending: Array  # Predecessors not yet heard from.
    time: Array  # A task's ready time so far, and in the end its start.
    order: Array
    starting: Array  # Tasks whose start is known but not yet passed on.
    released: Array  # Tasks that have yet to ask for their turn.
    nodes: Array
    agenda: Agenda
    free_at: Array
    scout: Array
    parked: Array
    room: Array
    lock_lines: Lines
    lock_task: Array
    boxes: Mailboxes
    traffic: Traffic
    flow_end: Array
    rank_finish: Array


def run_event_loop(network: Network, prices: Prices) -> Outcome:
    state = _initial_state(network)
    while _run(network, prices, state, state.counts[_STARTED] + _TASKS_A_CALL):
        pass
    flowed = np.flatnonzero(network.role == Role.FLOW) if len(state.flow_end) else state.order[:0]
    end = state.flow_end[network.needs[flowed, ROW]]
    flowed, end = flowed[end > 0], end[end > 0]
    order = state.order[: state.counts[_STARTED]]
    return Outcome(
        state.time, order, state.boxes.partner, state.rank_finish, flowed, end - state.time[flowed]
    )


def _initial_state(network: Network) -> _State:
    tasks, holds = network.tasks, len(network.locks.lock)
    state = _State(
        counts=np.zeros(5, np.int64),
        now=np.zeros(1),
        pending=np.zeros(tasks, np.int32),
        time=np.zeros(tasks),
        order=np.empty(tasks, np.int32),
        starting=np.empty(tasks, np.int32),
        released=np.empty(tasks, np.int32),
        nodes=np.empty((tasks, 3), np.int32),
        agenda=Agenda.with_room(tasks),
        free_at=np.zeros(network.resources),
        scout=np.full(network.resources, NONE, np.int32),
        parked=np.full(network.resources, NONE, np.int32),
        room=network.locks.capacity.copy(),
        lock_lines=Lines.empty(len(network.locks.capacity), holds),
        lock_task=np.empty(holds, np.int32),
        boxes=Mailboxes.empty(network.queues, network.offers.queues, network.takes.queues),
        traffic=Traffic.empty(network.flows),
        flow_end=np.zeros(len(network.flows.size)),
        rank_finish=np.zeros(network.ranks),
    )
    _release_roots(network, state)
    return state


@hot_kernel
def _release_roots(network: Network, state: _State) -> None:
    for entry in network.successors:
        state.pending[entry >> 1] += 1
    for relays in (network.offers.relay, network.takes.relay):
        for relay in relays:
            if relay != NONE:
                state.pending[relay] += 1
    for task in range(len(state.pending)):
        if not state.pending[task]:
            _release(network, state, task)


@hot_kernel
def _run(network: Network, prices: Prices, state: _State, pause_at: int) -> bool:
    """Go on until `pause_at` tasks have started, and say whether there is more to do."""
    network_view, price_view, state_view = unchecked((network, prices, state))
    return _advance(network_view, price_view, state_view, pause_at)


@step
def _advance(network: Network, prices: Prices, state: _State, pause_at: int) -> bool:
    counts, agenda, traffic = state.counts, state.agenda, state.traffic
    while True:
        while counts[_STARTING]:
            if counts[_STARTED] >= pause_at:
                return True
            counts[_STARTING] -= 1
            _pass_on(network, prices, state, state.starting[counts[_STARTING]])
        _queue_released(network, state)
        next_turn = agenda.time[0] if agenda.size[0] else np.inf
        if counts[_RESHARE] and next_turn > state.now[0]:
            sharing.share(traffic, network.flows)
            counts[_RESHARE] = False
        if traffic.active[0] and traffic.clock[NEXT_END] <= next_turn:
            _end_flows(network, state)
        elif agenda.size[0]:
            state.now[0] = next_turn
            _take_turn(network, prices, state, pop(agenda))
        else:
            return False


@step
def _cost(network: Network, prices: Prices, task: int, price: int) -> float:
    return max(network.weight[task] * prices.scale[price] + prices.offset[price], 0.0)


@step
def _start(state: _State, task: int) -> None:
    state.starting[state.counts[_STARTING]] = task
    state.counts[_STARTING] += 1


@step
def _release(network: Network, state: _State, task: int) -> None:
    if network.role[task] == Role.PLAIN:
        _start(state, task)
    else:
        state.released[state.counts[_RELEASED]] = task
        state.counts[_RELEASED] += 1


@step
def _hear(network: Network, state: _State, task: int, time: float) -> None:
    state.time[task] = max(state.time[task], time)
    state.pending[task] -= 1
    if not state.pending[task]:
        _release(network, state, task)


@step
def _finish(network: Network, state: _State, task: int, end: float) -> None:
    rank = network.finishes[task]
    if rank != NONE:
        state.rank_finish[rank] = max(state.rank_finish[rank], end)


@step
def _pass_on(network: Network, prices: Prices, state: _State, task: int) -> None:
    state.order[state.counts[_STARTED]] = task
    state.counts[_STARTED] += 1
    start, cost = state.time[task], _cost(network, prices, task, network.price[task])
    flowing = False
    if network.role[task] == Role.FLOW and cost > 0:
        row = network.needs[task, ROW]
        flowing = network.flows.size[row] > 0
        if flowing:
            sharing.advance(state.traffic, start)
            sharing.begin(state.traffic, task, row, network.flows.size[row], cost)
            state.counts[_RESHARE] = True
    _finish(network, state, task, start if flowing else start + cost)
    for edge in range(network.successor_start[task], network.successor_start[task + 1]):
        entry = network.successors[edge]
        if entry & 1 or not flowing:
            _hear(network, state, entry >> 1, start if entry & 1 else start + cost)


@step
def _end_flows(network: Network, state: _State) -> None:
    traffic = state.traffic
    state.now[0] = now = traffic.clock[NEXT_END]
    sharing.advance(traffic, now)
    state.counts[_RESHARE] = True
    for place in range(traffic.active[0] - 1, -1, -1):
        task, row = traffic.task[place], traffic.row[place]
        if traffic.left[place] <= sharing.TOLERANCE * network.flows.size[row]:
            sharing.remove(traffic, place)
            state.flow_end[row] = now
            _finish(network, state, task, now)
            for edge in range(network.successor_start[task], network.successor_start[task + 1]):
                if not network.successors[edge] & 1:
                    _hear(network, state, network.successors[edge] >> 1, now)


@step
def _queue_released(network: Network, state: _State) -> None:
    released, count = state.released, state.counts[_RELEASED]
    state.counts[_RELEASED] = 0
    if network.early_tickets:
        sort_few(released, count)
    for index in range(count):
        task = released[index]
        time, busy = state.time[task], NONE
        state.nodes[task, TICKET] = _NO_TICKET
        if network.early_tickets:
            _give_ticket(state, task)
            if network.role[task] == Role.TAKE and network.needs[task, FIRST] != NONE:
                time = max(time, state.free_at[network.needs[task, FIRST]])
            # A resource that frees just as the task is ready counts too: others may be in line.
            busy = _busy_resource(network, state, task, time * _JUST_UNDER)
        _wait(state, task, time, busy)


@step
def _give_ticket(state: _State, task: int) -> None:
    state.nodes[task, TICKET] = state.counts[_TICKETS]
    state.counts[_TICKETS] += 1


@step
def _busy_resource(network: Network, state: _State, task: int, time: float) -> int:
    """The resource that keeps the task from starting at `time` for longest, or NONE."""
    busy = NONE
    if network.role[task] <= Role.OFFER:
        for column in (FIRST, SECOND):
            resource = network.needs[task, column]
            if resource != NONE and state.free_at[resource] > time:
                busy, time = resource, state.free_at[resource]
    return busy


@step
def _wait(state: _State, task: int, time: float, busy: int) -> None:
    """Put the task on the agenda at `time`, or else behind the `busy` resource."""
    nodes = state.nodes
    if busy != NONE:
        scout = state.scout[busy]
        if scout != NONE and nodes[scout, TICKET] < nodes[task, TICKET]:
            nodes[task, LEFT] = nodes[task, RIGHT] = NONE
            state.parked[busy] = meld(nodes, state.parked[busy], task)
            return
        state.scout[busy], time = task, state.free_at[busy]
    push(state.agenda, time, (np.int64(nodes[task, TICKET]) << 32) | task)  # type: ignore[arg-type]


@step
def _take_turn(network: Network, prices: Prices, state: _State, key: int) -> None:
    task, now = key & 0xFFFFFFFF, state.now[0]
    if key >> 32 == _NO_TICKET:
        _give_ticket(state, task)
    role, row = network.role[task], network.needs[task, ROW]
    if role == Role.ACQUIRE:
        state.lock_task[row] = task
        join(state.lock_lines, network.locks.lock[row], row)
    elif role > Role.OFFER or _seize(network, prices, state, task):
        state.time[task] = now
        _start(state, task)
        if role == Role.RELEASE:
            state.room[network.locks.lock[row]] += network.locks.amount[row]
        elif role == Role.OFFER or role == Role.TAKE:
            _match(network, prices, state, role, row)
    if role == Role.ACQUIRE or role == Role.RELEASE:
        _grant(network, state, network.locks.lock[row])


@step
def _seize(network: Network, prices: Prices, state: _State, task: int) -> bool:
    """Book the task's resources if all are free, and else let it wait."""
    now, price = state.now[0], network.price[task]
    busy = _busy_resource(network, state, task, now)
    if busy != NONE:
        if state.scout[busy] == task:
            state.scout[busy] = NONE
        _wait(state, task, now, busy)
    for column in (FIRST, SECOND):
        resource = network.needs[task, column]
        if resource < 0 or resource == busy:
            continue
        if busy == NONE:
            held = price if column == FIRST else network.second_price[price]
            state.free_at[resource] = now + _cost(network, prices, task, held)
        if state.scout[resource] == task:
            _send_next_scout(state, resource)
    return busy == NONE


@step
def _send_next_scout(state: _State, resource: int) -> None:
    state.scout[resource] = scout = state.parked[resource]
    if scout != NONE:
        nodes = state.nodes
        state.parked[resource] = meld(nodes, nodes[scout, LEFT], nodes[scout, RIGHT])
        _wait(state, scout, max(state.free_at[resource], state.now[0]), NONE)


@step
def _match(network: Network, prices: Prices, state: _State, role: int, row: int) -> None:
    offers, takes = network.offers, network.takes
    if role == Role.OFFER:
        offer, take = row, mailboxes.offer(state.boxes, row)
    else:
        offer, take = mailboxes.take(state.boxes, row, state.counts[_STARTED]), row
    if offer == NONE or take == NONE:
        return
    task, now = offers.task[offer], state.now[0]
    end = state.time[task] + _cost(network, prices, task, network.price[task])
    for relay, time in ((offers.relay[offer], now), (takes.relay[take], max(now, end))):
        if relay != NONE:
            _hear(network, state, relay, time)


@step
def _grant(network: Network, state: _State, lock: int) -> None:
    lines, amount = state.lock_lines, network.locks.amount
    while lines.head[lock] != NONE and amount[lines.head[lock]] <= state.room[lock]:
        row = lines.head[lock]
        leave(lines, lock)
        state.room[lock] -= amount[row]
        state.time[state.lock_task[row]] = state.now[0]
        _start(state, state.lock_task[row])

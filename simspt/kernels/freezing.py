"""Writing the order that an event loop found into the network, as ordinary edges."""

import numpy as np

from simspt.arrays import Array, lookup
from simspt.graph.tables import NONE
from simspt.kernels.dag import FIRST, ROW, SECOND, Costs, Outcome, Role, TaskDag
from simspt.kernels.jit import kernel
from simspt.kernels.passes import EdgeBlock, link_edges


def freeze(dag: TaskDag, costs: Costs, outcome: Outcome) -> tuple[TaskDag, Array]:
    """A plain network that gives the same times under `prices`, and an order to evaluate it in.

    Its first tasks are those of `network`; the rest stand for holds on second resources.
    """
    if dag.is_plain:
        return dag, outcome.order
    order, role = outcome.order, dag.role[outcome.order]
    users = order[(role >= Role.USE) & (role <= Role.TAKE)]
    holders = users[(dag.role[users] != Role.TAKE) & (dag.needs[users, SECOND] != NONE)]
    weight = np.concatenate([dag.weight, dag.weight[holders]])
    cost_class = np.concatenate([dag.cost_class, dag.second_class[dag.cost_class[holders]]])
    stand_ins = np.arange(dag.tasks, len(weight), dtype=np.int32)
    cost = costs.cost(weight, cost_class)
    behind = _holders_ahead(dag, users, outcome.start, cost)
    edges: list[EdgeBlock] = [
        dag.edges(),
        (holders, stand_ins, 1),
        (behind[FIRST], users, 0),
        (behind[SECOND], users, 0),
        *_match_edges(dag, outcome.partner),
    ]
    if len(dag.locks.lock):
        lockers = order[(role == Role.ACQUIRE) | (role == Role.RELEASE)]
        edges.append((*_lock_edges(dag, lockers, outcome.start), 1))
    frozen = TaskDag(
        weight,
        cost_class,
        np.concatenate([dag.finishes, np.full(len(holders), NONE, np.int32)]),
        *link_edges(len(weight), edges),
        np.zeros(len(weight), np.uint8),
        np.zeros((len(weight), 3), np.int32),
        dag.second_class,
        dag.ranks,
    )
    return frozen, _topological_order(frozen.successor_start, frozen.successors)


def _match_edges(dag: TaskDag, partner: Array) -> list[EdgeBlock]:
    offers, takes = dag.offers, dag.takes
    offer, sender = lookup(offers.task, partner), lookup(offers.relay, partner)
    return [
        (offer, takes.relay, 0),
        (takes.task, takes.relay, 1),
        (offer, sender, 1),
        (takes.task, sender, 1),
    ]


@kernel
def _holders_ahead(dag: TaskDag, users: Array, start: Array, cost: Array) -> Array:
    """For each user and each of its resources, the hold that had to end first."""
    behind = np.full((2, len(users)), NONE, np.int32)
    latest = np.full(dag.resources, NONE, np.int32)
    earlier, free_at = latest.copy(), np.zeros(dag.resources)
    stand_in = len(start)
    for index, task in enumerate(users):
        for column in (FIRST, SECOND):
            resource = dag.needs[task, column]
            if resource == NONE:
                continue
            behind[column, index] = latest[resource]
            if dag.role[task] == Role.TAKE:  # It holds nothing, and may pass a new holder.
                if free_at[resource] > start[task]:
                    behind[column, index] = earlier[resource]
                continue
            hold = task if column == FIRST else stand_in
            stand_in += column == SECOND
            if cost[hold] > 0:  # A hold that takes no time keeps nobody waiting.
                earlier[resource], latest[resource] = latest[resource], hold
                free_at[resource] = start[task] + cost[hold]
    return behind


def _lock_edges(dag: TaskDag, lockers: Array, start: Array) -> tuple[Array, Array]:
    """Each grant uses the capacity that has been free for longest; it follows those releases."""
    locks, row = dag.locks, dag.needs[lockers, ROW]
    lock, acquires = locks.lock[row], dag.role[lockers] == Role.ACQUIRE
    by_lock = np.lexsort((start[lockers], lock))
    return _pair_capacity(
        lockers[by_lock],
        lock[by_lock],
        acquires[by_lock],
        locks.amount[row][by_lock],
        locks.capacity,
    )


@kernel
def _pair_capacity(
    task: Array, lock: Array, acquires: Array, amount: Array, capacity: Array
) -> tuple[Array, Array]:
    source, target = np.empty(len(task), np.int32), np.empty(len(task), np.int32)
    edges = giver = left = 0
    for index in range(len(task)):
        if index == 0 or lock[index] != lock[index - 1]:
            first, giver, left = index, index - 1, capacity[lock[index]]
        wanted = amount[index] if acquires[index] else 0
        while wanted:
            while not left:
                giver += 1
                left = 0 if acquires[giver] else amount[giver]
            used = min(wanted, left)
            wanted, left = wanted - used, left - used
            if giver >= first:
                source[edges], target[edges] = task[giver], task[index]
                edges += 1
    return source[:edges], target[:edges]


@kernel
def _topological_order(successor_start: Array, successors: Array) -> Array:
    pending = np.zeros(len(successor_start) - 1, np.int32)
    for entry in successors:
        pending[entry >> 1] += 1
    order = np.empty(len(pending), np.int32)
    known = 0
    for task in range(len(pending)):
        order[known] = task
        known += pending[task] == 0
    done = 0
    while done < known:
        for entry in successors[successor_start[order[done]] : successor_start[order[done] + 1]]:
            pending[entry >> 1] -= 1
            if not pending[entry >> 1]:
                order[known] = entry >> 1
                known += 1
        done += 1
    return order[:known]

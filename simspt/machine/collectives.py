"""A collective's cost in closed form, and its messages one by one."""

from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, group_ids
from simspt.errors import InputError
from simspt.graph.tables import CollectiveKind
from simspt.machine.algorithms import ALGORITHMS, Step, default_algorithm
from simspt.machine.costs import message_costs
from simspt.machine.machine import Machine

MOST_MESSAGES = 50_000_000


class Rounds(NamedTuple):
    """Messages between ranks of the communicator, sorted by step."""

    step: Array
    source: Array
    dest: Array
    size: Array


def collective_time(machine: Machine, kind: Array, ranks: Array, size: Array) -> Array:
    """From the last rank's entry to the last rank's exit, with the network otherwise idle."""
    kind, ranks, size = np.broadcast_arrays(kind, ranks, size)
    time = np.zeros(len(kind))
    group, first_rows = group_ids(kind, ranks)
    for number, row in enumerate(first_rows):
        which, count = CollectiveKind(kind[row]), int(ranks[row])
        if which not in ALGORITHMS or count < 2:
            continue
        rows = np.flatnonzero(group == number)
        sizes, index = np.unique(size[rows], return_inverse=True)
        time[rows] = _time_by_size(machine, which, count, sizes)[index]
    return time


def collective_messages(
    machine: Machine, kind: int, ranks: int, size: int, root: int = 0
) -> Rounds:
    """A rank posts the sends of a step once its part in the earlier steps is complete."""
    which, ranks, steps = CollectiveKind(kind), int(ranks), []
    if which in ALGORITHMS and ranks > 1:
        name = list(ALGORITHMS[which])[_algorithm(machine, which, np.array([size]))[0]]
        steps = ALGORITHMS[which][name](ranks)
        if (count := sum(len(step.ranks) * step.repeats for step in steps)) > MOST_MESSAGES:
            raise InputError(
                f"One {name} {which.name.lower()} on {ranks:,} ranks sends {count:,} messages; "
                f"the limit is {MOST_MESSAGES:,}. Choose another algorithm, or fewer ranks."
            )
    parts, first_step = [Rounds(*np.zeros((4, 0), np.int64))], 0
    for step in steps:
        parts.append(_messages(step, first_step, 0 if which == CollectiveKind.BARRIER else size))
        first_step += step.repeats
    number, source, dest, sizes = map(np.concatenate, zip(*parts, strict=True))
    root = max(root, 0)
    return Rounds(number, (source + root) % ranks, (dest + root) % ranks, sizes)


def _algorithm(machine: Machine, kind: CollectiveKind, size: Array) -> Array:
    if name := machine.algorithms.get(kind):
        return np.full(len(size), list(ALGORITHMS[kind]).index(name))
    return default_algorithm(kind, size)


def _time_by_size(machine: Machine, kind: CollectiveKind, ranks: int, size: Array) -> Array:
    size = size * (kind != CollectiveKind.BARRIER)
    time, chosen = np.zeros(len(size)), _algorithm(machine, kind, size)
    for position, algorithm in enumerate(ALGORITHMS[kind].values()):
        if (rows := chosen == position).any():
            time[rows] = sum(_step_time(machine, step, size[rows]) for step in algorithm(ranks))
    return time


def _step_time(machine: Machine, step: Step, size: Array) -> Array:
    costs = message_costs(machine, np.ceil(size * step.share))
    on_one_link = {"duplex": step.fan, "shared": len(step.ranks), "unlimited": 1}[machine.links]
    spacing = np.maximum(costs.send if step.inward else costs.receive, machine.gap_ns)
    queueing = np.maximum((on_one_link - 1) * costs.wire, (step.fan - 1) * spacing)
    return np.asarray(step.repeats * (costs.one_way + queueing))


def _messages(step: Step, first_step: int, size: int) -> Rounds:
    rank = np.tile(np.arange(step.ranks.start, step.ranks.stop, step.ranks.step), step.repeats)
    turn = np.repeat(np.arange(step.repeats), len(step.ranks))
    share = step.shares(rank) if step.shares else np.full(len(rank), step.share)
    partner = step.partner(rank, turn)
    source, dest = (partner, rank) if step.inward else (rank, partner)
    return Rounds(first_step + turn, source, dest, np.ceil(size * share).astype(np.int64))

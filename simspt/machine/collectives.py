"""A collective's cost in closed form, and its messages one by one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from simspt.arrays import Array, group_ids
from simspt.errors import InputError
from simspt.graph.tables import CollectiveKind
from simspt.machine.algorithms import ALGORITHMS, Step, default_algorithm
from simspt.machine.machine import Machine

_MOST_MESSAGES = 50_000_000


class Rounds(NamedTuple):
    """Messages between ranks of the communicator, sorted by step."""

    step: Array
    source: Array
    dest: Array
    size: Array


def collective_time(machine: Machine, kind: Array, ranks: Array, size: Array) -> Array:
    """From the last rank's entry to the last rank's exit, with each rank on a node of its own."""
    kind, ranks, size = np.broadcast_arrays(kind, ranks, size)
    time = np.zeros(len(kind))
    group, first_rows = group_ids(kind, ranks)
    for number, row in enumerate(first_rows):
        alike = np.flatnonzero(group == number)
        which, count = CollectiveKind(kind[row]), int(ranks[row])
        for rows, sizes, steps in steps_by_size(machine, which, count, size[alike]):
            time[alike[rows]] = sum(
                step.repeats * step.time(machine, sizes, _on_one_link(machine, step))
                for step in steps
            )
    return time


def collective_messages(
    machine: Machine, kind: int, ranks: int, size: int, root: int = 0
) -> Rounds:
    """A rank posts the sends of a step once its part in the earlier steps is complete."""
    which, ranks, root = CollectiveKind(kind), int(ranks), max(root, 0)
    check_message_count(message_count(machine, which, ranks, size))
    parts, first_step = [Rounds(*np.zeros((4, 0), np.int64))], 0
    for _, sizes, steps in steps_by_size(machine, which, ranks, np.array([size])):
        for step in steps:
            parts.append(_messages(step, first_step, sizes[0]))
            first_step += step.repeats
    number, source, dest, sizes = map(np.concatenate, zip(*parts, strict=True))
    return Rounds(number, (source + root) % ranks, (dest + root) % ranks, sizes)


def message_count(machine: Machine, kind: int, ranks: int, size: int) -> int:
    found = steps_by_size(machine, CollectiveKind(kind), int(ranks), np.array([size]))
    return sum(len(step.ranks) * step.repeats for _, _, steps in found for step in steps)


def check_message_count(count: int) -> None:
    if count > _MOST_MESSAGES:
        raise InputError(
            f"These collectives would send {count:,} messages; the limit is {_MOST_MESSAGES:,}. "
            "Leave their algorithm at auto, or use fewer ranks or a shorter window."
        )


def steps_by_size(
    machine: Machine, kind: CollectiveKind, ranks: int, size: Array
) -> Iterator[tuple[Array, Array, list[Step]]]:
    """For each algorithm in use: which of the sizes it serves, those sizes, and its steps."""
    if kind not in ALGORITHMS or ranks < 2:
        return
    size = size * (kind != CollectiveKind.BARRIER)
    named, default = machine.algorithms.get(kind), default_algorithm(kind, size)
    for position, (name, algorithm) in enumerate(ALGORITHMS[kind].items()):
        rows = np.full(len(size), name == named) if named else default == position
        if rows.any():
            yield rows, size[rows], algorithm(ranks)


def _on_one_link(machine: Machine, step: Step) -> int:
    return {"duplex": step.fan, "shared": len(step.ranks), "unlimited": 1}[machine.links]


def _messages(step: Step, first_step: int, size: int) -> Rounds:
    turns = np.arange(step.repeats)
    share = step.shares(np.array(step.ranks)) if step.shares else step.share
    sizes = np.broadcast_to(np.ceil(size * share), (step.repeats, len(step.ranks)))
    number = np.repeat(first_step + turns, len(step.ranks))
    return Rounds(number, *step.pairs(turns), sizes.astype(np.int64).ravel())

"""Collective algorithms as steps of messages, from which cost and messages both follow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from simspt.graph.tables import CollectiveKind
from simspt.graph.tables import CollectiveKind as Kind
from simspt.machine.machine import Machine, message_costs
from simspt.support.arrays import Array, group_ids
from simspt.support.errors import InputError


@dataclass(frozen=True)
class Step:
    """Each of `ranks` sends to its partner, `repeats` times over. The root is rank 0."""

    ranks: range
    partner: Callable[[Array, Array], Array]  # Of these ranks, in these repeats.
    share: float = 1.0  # The largest message, as a multiple of the collective's size.
    repeats: int = 1
    fan: int = 1  # How many of the messages pass through one rank.
    inward: bool = False  # The partners send instead.
    shares: Callable[[Array], Array] | None = None  # By rank, where they differ.

    def pairs(self, turns: Array) -> tuple[Array, Array]:
        """The sources and destinations of the messages in these repeats."""
        rank = np.tile(np.arange(self.ranks.start, self.ranks.stop, self.ranks.step), len(turns))
        partner = self.partner(rank, np.repeat(turns, len(self.ranks)))
        return (partner, rank) if self.inward else (rank, partner)

    def time(self, network: Machine, size: Array, crowding: float) -> Array:
        """Of one repeat, with `crowding` messages on the busiest link."""
        costs = message_costs(network, np.ceil(size * self.share))
        spacing = np.maximum(costs.send if self.inward else costs.receive, network.gap_ns)
        queueing = np.maximum((crowding - 1) * costs.wire, (self.fan - 1) * spacing)
        return np.asarray(costs.one_way + queueing)


Algorithm = Callable[[int], list[Step]]


def _doublings(ranks: int) -> list[int]:
    return [1 << power for power in range((ranks - 1).bit_length())]


def _shift(distance: int, ranks: int) -> Callable[[Array, Array], Array]:
    return lambda rank, _: (rank + distance) % ranks


def _reversed(steps: list[Step]) -> list[Step]:
    return [replace(step, inward=not step.inward) for step in reversed(steps)]


def _scaled(steps: list[Step], factor: float) -> list[Step]:
    def scale(step: Step) -> Step:
        shares = step.shares
        by_rank = shares and (lambda rank: shares(rank) * factor)
        return replace(step, share=step.share * factor, shares=by_rank)

    return [scale(step) for step in steps]


def _linear(ranks: int) -> list[Step]:
    return [Step(range(1, ranks), lambda rank, _: 0 * rank, fan=ranks - 1, inward=True)]


def _binomial(ranks: int) -> list[Step]:
    return [Step(range(0, ranks - d, 2 * d), _shift(d, ranks)) for d in _doublings(ranks)[::-1]]


def _binomial_scatter(ranks: int) -> list[Step]:
    def for_subtree(step: Step) -> Step:
        distance = step.ranks.step // 2
        return replace(
            step,
            share=min(distance, ranks - distance),
            shares=lambda rank: np.minimum(distance, ranks - distance - rank),
        )

    return [for_subtree(step) for step in _binomial(ranks)]


def _ring(ranks: int) -> list[Step]:
    return [Step(range(ranks), _shift(1, ranks), repeats=ranks - 1)]


def _pairwise(ranks: int) -> list[Step]:
    return [Step(range(ranks), lambda rank, turn: (rank + turn + 1) % ranks, repeats=ranks - 1)]


def _dissemination(ranks: int) -> list[Step]:
    return [Step(range(ranks), _shift(d, ranks)) for d in _doublings(ranks)]


def _bruck_allgather(ranks: int) -> list[Step]:
    return [Step(range(ranks), _shift(-d, ranks), min(d, ranks - d)) for d in _doublings(ranks)]


def _bruck_alltoall(ranks: int) -> list[Step]:
    def blocks_with_bit(bit: int) -> int:
        return ranks // (2 * bit) * bit + max(ranks % (2 * bit) - bit, 0)

    return [Step(range(ranks), _shift(d, ranks), blocks_with_bit(d)) for d in _doublings(ranks)]


def _butterfly(ranks: int, share: Callable[[int], float]) -> list[Step]:
    def exchange(bit: int) -> Step:
        return Step(range(ranks), lambda rank, _: rank ^ bit, share(bit))

    return [exchange(bit) for bit in _doublings(ranks)]


def _folded(among_power_of_two: Algorithm, *, hand_back: bool = True) -> Algorithm:
    """Ranks beyond the largest power of two hand in their data first, and get the result last."""

    def algorithm(ranks: int) -> list[Step]:
        core = 1 << ranks.bit_length() - 1
        fold = [Step(range(core, ranks), _shift(-core, ranks))] if core < ranks else []
        return fold + among_power_of_two(core) + (_reversed(fold) if hand_back else [])

    return algorithm


def _halving(ranks: int) -> list[Step]:
    return _butterfly(ranks, lambda bit: 0.5 / bit)


def _halve_then_gather(ranks: int) -> list[Step]:
    hand_out = [Step(range(d), _shift(d, ranks), 0.5 / d) for d in _doublings(ranks)]
    return _halving(ranks) + _reversed(hand_out)


def _scan(ranks: int) -> list[Step]:
    return [Step(range(ranks - d), _shift(d, ranks)) for d in _doublings(ranks)]


ALGORITHMS: dict[Kind, dict[str, Algorithm]] = {
    Kind.BARRIER: {
        "dissemination": _dissemination,
        "binomial": lambda p: _reversed(_binomial(p)) + _binomial(p),
        "linear": lambda p: _reversed(_linear(p)) + _linear(p),
    },
    Kind.BCAST: {
        "binomial": _binomial,
        "scatter-allgather": lambda p: _scaled(_binomial_scatter(p) + _ring(p), 1 / p),
        "linear": _linear,
    },
    Kind.REDUCE: {
        "binomial": lambda p: _reversed(_binomial(p)),
        "rabenseifner": _folded(_halve_then_gather, hand_back=False),
        "linear": lambda p: _reversed(_linear(p)),
    },
    Kind.ALLREDUCE: {
        "recursive-doubling": _folded(lambda p: _butterfly(p, lambda _: 1)),
        "rabenseifner": _folded(lambda p: _halving(p) + _halving(p)[::-1]),
        "ring": lambda p: _scaled(_ring(p) + _ring(p), 1 / p),
        "binomial": lambda p: _reversed(_binomial(p)) + _binomial(p),
    },
    Kind.GATHER: {
        "binomial": lambda p: _reversed(_binomial_scatter(p)),
        "linear": lambda p: _reversed(_linear(p)),
    },
    Kind.SCATTER: {"binomial": _binomial_scatter, "linear": _linear},
    Kind.ALLGATHER: {"bruck": _bruck_allgather, "ring": _ring},
    Kind.ALLTOALL: {"bruck": _bruck_alltoall, "pairwise": _pairwise},
    Kind.REDUCE_SCATTER: {"bruck": lambda p: _reversed(_bruck_allgather(p)), "ring": _ring},
    Kind.SCAN: {"recursive-doubling": _scan},
}

# Unless one is named, the first algorithm serves up to this many bytes and the second above.
_SWITCH_BYTES = {
    Kind.BCAST: 512 * 1024,
    Kind.REDUCE: 64 * 1024,
    Kind.ALLREDUCE: 8 * 1024,
    Kind.ALLGATHER: 64 * 1024,
    Kind.ALLTOALL: 256,
    Kind.REDUCE_SCATTER: 64 * 1024,
}


def default_algorithm(kind: Kind, size: Array) -> Array:
    """For each size, the position in ALGORITHMS[kind] of the algorithm used by default."""
    return np.asarray(size > _SWITCH_BYTES.get(kind, np.inf), np.int64)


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

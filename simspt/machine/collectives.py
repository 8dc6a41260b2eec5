"""Collective algorithms as steps of messages, from which cost and messages both follow."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from simspt.graph.tables import CollectiveKind as Kind
from simspt.support.arrays import Array


@dataclass(frozen=True)
class CollectiveStep:
    """Each of `ranks` sends to its partner, `repeats` times over. The root is rank 0."""

    ranks: range
    partner: Callable[[Array, Array], Array]  # Of these ranks, in these repeats.
    share: float = 1.0  # The largest message, as a multiple of the collective's size.
    repeats: int = 1
    fan: int = 1  # How many of the messages pass through one rank.
    inward: bool = False  # The partners send instead.
    shares: Callable[[Array], Array] | None = None  # By rank, where they differ.

    @property
    def is_exchange(self) -> bool:
        """Whether its ranks both send and receive."""
        return int(self.partner(np.array(self.ranks[:1]), np.zeros(1, int))[0]) in self.ranks

    def pairs(self, turns: Array) -> tuple[Array, Array]:
        """The sources and destinations of the messages in these repeats."""
        rank = np.tile(np.arange(self.ranks.start, self.ranks.stop, self.ranks.step), len(turns))
        partner = self.partner(rank, np.repeat(turns, len(self.ranks)))
        return (partner, rank) if self.inward else (rank, partner)


Algorithm = Callable[[int], list[CollectiveStep]]


def _doublings(ranks: int) -> list[int]:
    return [1 << power for power in range((ranks - 1).bit_length())]


def _shift(distance: int, ranks: int) -> Callable[[Array, Array], Array]:
    return lambda rank, _: (rank + distance) % ranks


def _reversed(steps: list[CollectiveStep]) -> list[CollectiveStep]:
    return [replace(step, inward=not step.inward) for step in reversed(steps)]


def _scaled(steps: list[CollectiveStep], factor: float) -> list[CollectiveStep]:
    def scale(step: CollectiveStep) -> CollectiveStep:
        shares = step.shares
        by_rank = shares and (lambda rank: shares(rank) * factor)
        return replace(step, share=step.share * factor, shares=by_rank)

    return [scale(step) for step in steps]


def _linear(ranks: int) -> list[CollectiveStep]:
    return [CollectiveStep(range(1, ranks), lambda rank, _: 0 * rank, fan=ranks - 1, inward=True)]


def _binomial(ranks: int) -> list[CollectiveStep]:
    return [
        CollectiveStep(range(0, ranks - d, 2 * d), _shift(d, ranks))
        for d in _doublings(ranks)[::-1]
    ]


def _binomial_scatter(ranks: int) -> list[CollectiveStep]:
    def for_subtree(step: CollectiveStep) -> CollectiveStep:
        distance = step.ranks.step // 2
        return replace(
            step,
            share=min(distance, ranks - distance),
            shares=lambda rank: np.minimum(distance, ranks - distance - rank),
        )

    return [for_subtree(step) for step in _binomial(ranks)]


def _ring(ranks: int) -> list[CollectiveStep]:
    return [CollectiveStep(range(ranks), _shift(1, ranks), repeats=ranks - 1)]


def _pairwise(ranks: int) -> list[CollectiveStep]:
    return [
        CollectiveStep(
            range(ranks), lambda rank, turn: (rank + turn + 1) % ranks, repeats=ranks - 1
        )
    ]


def _dissemination(ranks: int) -> list[CollectiveStep]:
    return [CollectiveStep(range(ranks), _shift(d, ranks)) for d in _doublings(ranks)]


def _bruck_allgather(ranks: int) -> list[CollectiveStep]:
    return [
        CollectiveStep(range(ranks), _shift(-d, ranks), min(d, ranks - d))
        for d in _doublings(ranks)
    ]


def _bruck_alltoall(ranks: int) -> list[CollectiveStep]:
    def blocks_with_bit(bit: int) -> int:
        return ranks // (2 * bit) * bit + max(ranks % (2 * bit) - bit, 0)

    return [
        CollectiveStep(range(ranks), _shift(d, ranks), blocks_with_bit(d))
        for d in _doublings(ranks)
    ]


def _butterfly(ranks: int, share: Callable[[int], float]) -> list[CollectiveStep]:
    def exchange(bit: int) -> CollectiveStep:
        return CollectiveStep(range(ranks), lambda rank, _: rank ^ bit, share(bit))

    return [exchange(bit) for bit in _doublings(ranks)]


def _folded(among_power_of_two: Algorithm, *, hand_back: bool = True) -> Algorithm:
    """Ranks beyond the largest power of two hand in their data first, and get the result last."""

    def algorithm(ranks: int) -> list[CollectiveStep]:
        core = 1 << ranks.bit_length() - 1
        fold = [CollectiveStep(range(core, ranks), _shift(-core, ranks))] if core < ranks else []
        return fold + among_power_of_two(core) + (_reversed(fold) if hand_back else [])

    return algorithm


def _halving(ranks: int) -> list[CollectiveStep]:
    return _butterfly(ranks, lambda bit: 0.5 / bit)


def _halve_then_gather(ranks: int) -> list[CollectiveStep]:
    hand_out = [CollectiveStep(range(d), _shift(d, ranks), 0.5 / d) for d in _doublings(ranks)]
    return _halving(ranks) + _reversed(hand_out)


def _scan(ranks: int) -> list[CollectiveStep]:
    return [CollectiveStep(range(ranks - d), _shift(d, ranks)) for d in _doublings(ranks)]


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
SWITCH_BYTES = {
    Kind.BCAST: 512 * 1024,
    Kind.REDUCE: 64 * 1024,
    Kind.ALLREDUCE: 8 * 1024,
    Kind.ALLGATHER: 64 * 1024,
    Kind.ALLTOALL: 256,
    Kind.REDUCE_SCATTER: 64 * 1024,
}

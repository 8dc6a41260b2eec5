"""The closed forms are those of Thakur, Rabenseifner and Gropp (2005), without arithmetic."""

import numpy as np
import pytest

from simspt import Machine
from simspt.graph.tables import CollectiveKind as Kind
from simspt.machine.collectives import ALGORITHMS
from simspt.machine.fabric import Fabric, collective_messages, collective_time
from simspt.support.errors import InputError

L, N, P, LOG_P = 1000, 64_000, 16, 4  # With 1 ns a byte.
CLOSED_FORMS = {
    ("barrier", "dissemination"): LOG_P * L,
    ("barrier", "binomial"): 2 * LOG_P * L,
    ("barrier", "linear"): 2 * L,
    ("bcast", "binomial"): LOG_P * (L + N),
    ("bcast", "scatter-allgather"): (LOG_P + P - 1) * L + 2 * (P - 1) / P * N,
    ("bcast", "linear"): L + (P - 1) * N,
    ("reduce", "binomial"): LOG_P * (L + N),
    ("reduce", "rabenseifner"): 2 * LOG_P * L + 2 * (P - 1) / P * N,
    ("reduce", "linear"): L + (P - 1) * N,
    ("allreduce", "recursive-doubling"): LOG_P * (L + N),
    ("allreduce", "rabenseifner"): 2 * LOG_P * L + 2 * (P - 1) / P * N,
    ("allreduce", "ring"): 2 * (P - 1) * (L + N / P),
    ("allreduce", "binomial"): 2 * LOG_P * (L + N),
    ("gather", "binomial"): LOG_P * L + (P - 1) * N,
    ("gather", "linear"): L + (P - 1) * N,
    ("scatter", "binomial"): LOG_P * L + (P - 1) * N,
    ("scatter", "linear"): L + (P - 1) * N,
    ("allgather", "bruck"): LOG_P * L + (P - 1) * N,
    ("allgather", "ring"): (P - 1) * (L + N),
    ("alltoall", "bruck"): LOG_P * (L + P / 2 * N),
    ("alltoall", "pairwise"): (P - 1) * (L + N),
    ("reduce_scatter", "bruck"): LOG_P * L + (P - 1) * N,
    ("reduce_scatter", "ring"): (P - 1) * (L + N),
    ("scan", "recursive-doubling"): LOG_P * (L + N),
}
EVERY_ALGORITHM = [(kind, name) for kind, names in ALGORITHMS.items() for name in names]


def using(kind, name, **more):
    return Machine(latency="1us", bandwidth="1GB/s", collectives={kind.name.lower(): name}, **more)


def time(machine, kind, ranks=P, size=N):
    return collective_time(machine, np.array([kind]), np.array([ranks]), np.array([size]))[0]


@pytest.mark.parametrize(("kind", "name"), EVERY_ALGORITHM)
def test_each_algorithm_has_its_published_cost(kind, name):
    machine, expected = using(kind, name), CLOSED_FORMS[kind.name.lower(), name]
    assert time(machine, kind) == pytest.approx(expected)
    laid_out = Fabric(machine, P).collective_time(kind, np.arange(P), np.array([N]))
    assert laid_out == pytest.approx([expected])


@pytest.mark.parametrize(("kind", "name"), EVERY_ALGORITHM)
@pytest.mark.parametrize("ranks", [2, 7, 12])
def test_the_messages_carry_every_contribution_to_where_it_is_needed(kind, name, ranks):
    root = 0 if kind == Kind.SCAN else ranks // 2
    rounds = collective_messages(using(kind, name), kind, ranks, N, root)
    heard = np.eye(ranks, dtype=bool)
    for step in np.unique(rounds.step):
        now = rounds.step == step
        np.logical_or.at(heard, rounds.dest[now], heard[rounds.source[now]].copy())
    if kind in (Kind.BCAST, Kind.SCATTER):
        assert heard[:, root].all()
    elif kind in (Kind.REDUCE, Kind.GATHER):
        assert heard[root].all()
    else:
        assert (heard == (np.tri(ranks, dtype=bool) | (kind != Kind.SCAN))).all()
    received = np.bincount(rounds.dest, rounds.size, ranks)
    if kind == Kind.ALLGATHER:
        assert (received == (ranks - 1) * N).all()
    if kind == Kind.GATHER:
        assert received[root] == (ranks - 1) * N


def test_a_shared_medium_carries_one_message_at_a_time():
    machine = using(Kind.ALLTOALL, "pairwise", links="shared")
    assert time(machine, Kind.ALLTOALL) == pytest.approx((P - 1) * (L + P * N))


def test_a_million_ranks_cost_a_formula_and_too_many_messages_are_refused():
    machine, ranks = using(Kind.ALLTOALL, "pairwise"), 2**20
    assert time(machine, Kind.ALLTOALL, ranks) == pytest.approx((ranks - 1) * (L + N))
    assert time(machine, Kind.ALLREDUCE, ranks, 8) == pytest.approx(20 * (L + 8))
    with pytest.raises(InputError, match="the limit is"):
        collective_messages(machine, Kind.ALLTOALL, ranks, N)

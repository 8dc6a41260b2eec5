import random

import networkx as nx
import numpy as np
import pytest

from simspt.graph.draft import (
    Draft,
    find_cycle,
    number_collectives,
    thread_barriers,
    wake_edges,
    whole_collectives,
)
from simspt.graph.tables import CollectiveKind, Edges, Members, OpKind, Ops, Threads
from simspt.support.arrays import NONE


def test_collectives_are_told_apart_by_communicator_and_turn():
    calls, comm = np.arange(7), np.array([5, 9, 5, 5, 5, 9, 5])
    comm_rank = np.array([0, 1, 0, 1, 1, 0, 1])
    ops = Ops(np.minimum(calls // 3, 1), OpKind.MPI, work=0)
    number = number_collectives(Threads([0, 1]), ops, calls, comm, comm_rank)
    whole, partial = whole_collectives(Members(number, 0, calls, calls), comm_rank, np.array(2))
    assert whole.post.reshape(3, 2).tolist() == [[0, 3], [2, 4], [5, 1]]
    assert whole.collective.tolist() == [0, 0, 1, 1, 2, 2]
    assert calls[partial].tolist() == [6]


def test_a_draft_keeps_the_collectives_of_its_parts_apart():
    draft = Draft(format="test")
    draft.add(Members(0, CollectiveKind.BARRIER, [0, 3], [0, 3]), Members.empty())
    draft.add(thread_barriers(np.array([70, 8, 70, 8]), np.array([2, 1, 5, 4])))
    draft.ignored.update({"seen": 2, "never seen": 0})
    graph = draft.finish(Threads([0, 1]), Ops(np.arange(6) // 3, OpKind.MPI, work=1), span_ns=9)
    assert graph.members.collective.tolist() == [0, 0, 1, 1, 2, 2]
    assert graph.members.post.tolist() == [0, 3, 1, 4, 2, 5]
    assert (graph.notes.ignored, graph.notes.span_ns) == ({"seen": 2}, 9)


def test_only_a_known_and_earlier_call_of_another_thread_wakes():
    ops = Ops([0, 0, 1], OpKind.SYNC, start=[0, 9, 1], end=[1, 10, 5])
    edges = wake_edges(ops, [([0, 0], [2, 1]), ([1, NONE], [2, 1])])
    assert (edges.source.tolist(), edges.target.tolist()) == ([0], [2])


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("few_edges", [0, 100])
def test_a_cycle_is_found_exactly_where_networkx_finds_one(monkeypatch, few_edges, seed):
    monkeypatch.setattr("simspt.graph.draft._FEW_EDGES", few_edges)
    rng = random.Random(seed)
    links = [(rng.randrange(12), rng.randrange(12)) for _ in range(rng.randint(4, 14))]
    cycle = find_cycle(Edges(*np.array(links).T), 12)
    assert bool(cycle) != nx.is_directed_acyclic_graph(nx.DiGraph(links))
    assert set(zip(np.roll(cycle, -1), cycle, strict=True)) <= set(links)
    assert len(set(cycle)) == len(cycle)

import networkx as nx
import numpy as np
import pytest

from simspt import Machine, Scenario, predict
from simspt.graph.tables import CollectiveKind
from simspt.machine.fabric import Fabric
from simspt.support.errors import InputError


def fabric(ranks, **parameters):
    return Fabric(Machine(latency="1us", bandwidth="1GB/s", **parameters), ranks)


def test_placement_rules():
    assert fabric(3).node.tolist() == [0, 1, 2]
    assert fabric(5, ranks_per_node=2).node.tolist() == [0, 0, 1, 1, 2]
    assert fabric(5, nodes=2).node.tolist() == [0, 0, 0, 1, 1]
    assert fabric(5, ranks_per_node=2, placement="round-robin").node.tolist() == [0, 1, 2, 0, 1]


def test_a_placement_file_is_found_beside_the_machine_file(tmp_path):
    (tmp_path / "ranks.txt").write_text("# rank node\n1 0\n0 3\n\n2, 3\n")
    (tmp_path / "m.toml").write_text('placement = "ranks.txt"\n')
    assert Fabric(Machine.load(tmp_path / "m.toml"), 3).node.tolist() == [3, 0, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0\n2 1\n3 1\n", "does not place rank 1"),
        ("0 0\n1 1\n", "ends at rank 1"),
        ("0 0\n1 1\n1 2\n", "line 3 places rank 1 again"),
        ("0 0\n1 node1\n", "line 2"),
        ("0 0\n1 0\n2 0\n", "puts 3 ranks on node 0"),
    ],
)
def test_a_bad_placement_file_is_refused(tmp_path, text, message):
    (tmp_path / "ranks.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        fabric(3, placement=tmp_path / "ranks.txt", ranks_per_node=2)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"topology": {"kind": "torus", "shape": "2x4"}}, "has 8 nodes, and 9 ranks need 9"),
        ({"nodes": 2, "ranks_per_node": 4}, "has 2 nodes, and 9 ranks need 3"),
        ({"nodes": 9, "topology": {"kind": "fat-tree", "shape": "2x2"}}, "room for 4 nodes"),
        ({"topology": "torus"}, "needs its shape"),
    ],
)
def test_a_machine_too_small_is_refused(parameters, message):
    with pytest.raises(InputError, match=message):
        fabric(9, **parameters)


def test_torus_routes_are_shortest_paths_that_load_all_links_alike():
    torus = fabric(15, links="unlimited", topology={"kind": "torus", "shape": "3x5"})
    source, dest = np.divmod(np.arange(15 * 15), 15)
    routes = torus.routes(source, dest)
    distance = dict(nx.shortest_path_length(nx.grid_2d_graph(5, 3, periodic=True)))
    expected = [distance[divmod(s, 3)][divmod(d, 3)] for s, d in zip(source, dest, strict=True)]
    assert np.diff(routes.start).tolist() == expected
    # All to all, a link on a ring of k (odd) carries (k² - 1) / 8 routes of each of 15 / k rings.
    assert sorted(np.bincount(routes.link)) == [5] * 30 + [9] * 30


@pytest.mark.parametrize("routing", ["adaptive", "static"])
def test_oversubscription_slows_only_traffic_that_leaves_a_switch(routing):
    tree = {"kind": "fat-tree", "shape": "8x2", "oversubscription": "4:1", "routing": routing}
    rank = np.arange(16)
    assert (fabric(16, topology=tree).crowding(rank, (rank + 8) % 16) == 4).all()
    assert (fabric(16, topology=tree).crowding(rank, rank ^ 1) == 1).all()


def test_each_further_hop_adds_its_latency():
    tree = {"kind": "fat-tree", "shape": "2x2x2", "hop_latency": "100ns"}
    packed = fabric(16, ranks_per_node=2, node={"latency": "200ns"}, topology=tree)
    costs = packed.costs(np.zeros(4, int), np.array([1, 2, 4, 8]), np.zeros(4))
    assert costs.one_way.tolist() == [200, 1000, 1200, 1400]


@pytest.mark.parametrize(("nics", "crowding"), [(1, 4), (2, 2), (4, 1)])
def test_a_collective_on_packed_nodes_shares_their_nics(nics, crowding):
    node = {"latency": "200ns", "bandwidth": "10GB/s"}
    packed = fabric(16, ranks_per_node=4, nics=nics, node=node)
    time = packed.collective_time(CollectiveKind.ALLREDUCE, np.arange(16), np.array([1000]))
    assert time == pytest.approx([2 * (200 + 100) + 2 * (1000 + crowding * 1000)])


def test_topology_parameters_that_do_nothing_are_named():
    what_if = Scenario(set={"topology.shape": "4x4", "topology.oversubscription": 4})
    warnings = predict("model:halo,iterations=1", what_if).warnings
    assert any("no use for topology.shape and topology.oversubscription" in w for w in warnings)
    tree = Machine(topology={"kind": "fat-tree", "shape": "4x4", "oversubscription": 4})
    assert tree.topology.unused == []

"""Which node each rank runs on."""

import numpy as np

from simspt.arrays import Array
from simspt.errors import InputError
from simspt.machine.machine import Machine
from simspt.text import counted


def place(machine: Machine, ranks: int) -> Array:
    """The node of each rank. Unless the machine says otherwise, each has its own."""
    nodes = _node_count(machine)
    if isinstance(machine.placement, tuple):
        node = _listed(machine.placement, ranks, machine.ranks_per_node)
    elif machine.recorded_placement and not is_placed(machine):
        node = np.array(machine.recorded_placement)
    else:
        per_node = machine.ranks_per_node or -(-ranks // (machine.nodes or ranks))
        used = -(-ranks // per_node)
        if machine.placement == "round-robin":
            node = np.arange(ranks) % max(used, machine.nodes or 0)
        else:
            node = np.arange(ranks) // per_node
    if nodes and node.max() >= nodes:
        raise InputError(
            f"{machine.name} has {counted(nodes, 'node')}, and {counted(ranks, 'rank')} need "
            f"{node.max() + 1:,} as they are placed. Add nodes or raise ranks_per_node."
        )
    return node.astype(np.int32)


def is_placed(machine: Machine) -> bool:
    """Whether the machine itself says where ranks go."""
    return bool(machine.nodes or machine.ranks_per_node or machine.placement)


def _node_count(machine: Machine) -> int | None:
    topology = machine.topology
    if topology.kind != "switch" and not topology.shape:
        raise InputError(f"A {topology.kind} needs its shape, as in topology.shape=8x4.")
    if topology.nodes and (machine.nodes or 0) > topology.nodes:
        raise InputError(
            f"The {topology.kind} of {machine.name} has room for {topology.nodes:,} nodes, "
            f"not {machine.nodes:,}. Enlarge topology.shape."
        )
    return machine.nodes or topology.nodes


def _listed(placement: tuple[int, ...], ranks: int, per_node: int | None) -> Array:
    if len(placement) < ranks:
        raise InputError(
            f"The placement ends at rank {len(placement) - 1}, and the run has {ranks:,} ranks. "
            "Give every rank a node, or each host its number of ranks, as in node1:4."
        )
    node = np.array(placement[:ranks])
    used, count = np.unique(node, return_counts=True)
    if per_node and count.max() > per_node:
        raise InputError(
            f"The placement puts {count.max()} ranks on node {used[count.argmax()]}, "
            f"and ranks_per_node is {per_node}. Change one of them."
        )
    return node

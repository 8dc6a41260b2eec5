"""A shell finds its background jobs ended whether or not it goes on to wait for them."""

from dataclasses import replace

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge
from simspt.graph.calls import INCIDENTAL_WAIT
from simspt.graph.graph import Graph
from simspt.support.arrays import lookup


def with_settled_children(graph: Graph, judge: Judge) -> Graph:
    sites = np.array([site.call == INCIDENTAL_WAIT for site in graph.sites], bool)
    if not sites.any() or judge.decide(Doubt.CHILDREN, np.array(True), np.array(True)):
        return graph
    ops, incidental = graph.ops, lookup(sites, graph.ops.site, False)
    return replace(
        graph,
        ops=replace(ops, start=np.where(incidental, ops.end, ops.start)),
        edges=graph.edges.take(~incidental[graph.edges.target]),
    )

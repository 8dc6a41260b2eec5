"""The links between nodes: one switch, a fat tree or a torus."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from simspt.support.arrays import Array, ranges
from simspt.support.errors import InputError
from simspt.support.memory import reserve

Kind = Literal["switch", "fat-tree", "torus"]
Routing = Literal["adaptive", "static"]

_LONGEST_WAY = 2**16
_BYTES_PER_CROSSING = 100


class Crossings(NamedTuple):
    """Messages that cross links of one class, with a row for each crossing."""

    message: Array
    link: Array  # Numbered within the class, perhaps sparsely.
    width: float  # The links' capacity, as a multiple of the bandwidth.


@dataclass(frozen=True)
class Topology:
    """`shape` is a torus's sides, or what a fat tree's switches join at each level from below."""

    kind: Kind = "switch"
    shape: tuple[int, ...] = ()
    oversubscription: float = 1.0
    routing: Routing = "adaptive"
    hop_latency_ns: float = 0.0

    @property
    def nodes(self) -> int | None:
        return math.prod(self.shape) if self.shape and self.kind != "switch" else None

    @property
    def strides(self) -> list[int]:
        """The nodes in one step along each side of a torus, or in one branch of each tree level."""
        return [math.prod(self.shape[:level]) for level in range(len(self.shape))]

    @property
    def unused(self) -> list[str]:
        """The parameters that were given, and that mean nothing for this kind."""
        is_switch, is_tree = self.kind == "switch", self.kind == "fat-tree"
        given = {
            "shape": is_switch and self.shape,
            "oversubscription": not is_tree and self.oversubscription != 1,
            "routing": not is_tree and self.routing != "adaptive",
            "hop_latency": is_switch and self.hop_latency_ns,
        }
        return [f"topology.{name}" for name, value in given.items() if value]

    def extra_hops(self, source: Array, dest: Array) -> Array:
        """How many more links each route has than that between the nearest two nodes."""
        hops = np.zeros(len(source), np.int64)
        if self.kind == "fat-tree":
            for group in self.strides[1:]:
                hops += 2 * (source // group != dest // group)
        elif self.kind == "torus":
            for stride, side in zip(self.strides, self.shape, strict=True):
                hops += np.abs(_way_round(source // stride, dest // stride, side))
            hops = np.maximum(hops - 1, 0)
        return hops

    def crossings(self, source: Array, dest: Array, nics: int) -> Iterator[Crossings]:
        """The links of each route, beyond the nodes' own."""
        if self.kind == "fat-tree":
            yield from self._tree_crossings(source, dest, nics)
        elif self.kind == "torus":
            yield from self._torus_crossings(source, dest)

    def _tree_crossings(self, source: Array, dest: Array, nics: int) -> Iterator[Crossings]:
        for group in self.strides[1:]:
            width = group * nics / self.oversubscription
            # Adaptive routing spreads traffic so evenly that the uplinks act as one.
            uplinks = max(round(width / nics), 1) if self.routing == "static" else 1
            leaving = np.flatnonzero(source // group != dest // group)
            for end in (source, dest):
                link = end[leaving] // group * uplinks + dest[leaving] % uplinks
                yield Crossings(leaving, link, width / uplinks)

    def _torus_crossings(self, source: Array, dest: Array) -> Iterator[Crossings]:
        """One dimension after another, each by the shorter way round."""
        for stride, side in zip(self.strides, self.shape, strict=True):
            way = _way_round(source // stride, dest // stride, side)
            _check_ways(np.abs(way))
            message = np.repeat(np.arange(len(source)), np.abs(way))
            direction = np.sign(way)[message]
            taken = ranges(np.zeros(len(way), np.int64), np.abs(way))
            position = (source[message] // stride + direction * taken) % side
            dimensions_to_come = source[message] // (stride * side) * (stride * side)
            node = dimensions_to_come + position * stride + dest[message] % stride
            yield Crossings(message, 2 * node + (direction < 0), 1.0)


def _check_ways(links: Array) -> None:
    if links.max(initial=0) > _LONGEST_WAY:
        raise InputError(
            f"A message would cross {links.max():,} links along one side of the torus, and the "
            f"limit is {_LONGEST_WAY:,}. Give topology.shape shorter sides."
        )
    size = _BYTES_PER_CROSSING * float(links.sum())
    reserve(size, "Routing over the torus", "Give topology.shape shorter sides")


def _way_round(source: Array, dest: Array, side: int) -> Array:
    """Signed steps on a ring. Half way round goes forwards."""
    forwards = (dest - source) % side
    return np.asarray(np.where(2 * forwards <= side, forwards, forwards - side))

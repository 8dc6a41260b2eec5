"""Dividing the work of several runs into the same components, each of which can have a law.

A component is a function where samples are plenty, and otherwise the bursts of a region or those
that end at one call. Which call ends a burst may depend on the rank's role, as at the edge of a
grid. Such bursts are pooled, since roles come in other proportions on another grid.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.engine.cost.bursts import Bursts
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Samples
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, offsets

_SAMPLES_A_BURST, _SAMPLES_A_FUNCTION = 30, 20  # The least in all, for a law of its own.
_UNEVEN, _NOTABLE = 3, 0.05  # Between two ranks: as a ratio, and as a share of a rank's work.
_ALONE = 0.8  # Of a component's time between two collectives, on one rank.


class WorkPieces(NamedTuple):
    """Rows of the time that a component has in an operation."""

    op: Array
    component: Array
    time: Array


class Components:
    """They are numbered as the sites, then the rare functions, the pool, and work at no site.

    Bursts that end at the sites `apart` are never pooled.
    """

    def __init__(self, runs: Sequence[Graph], apart: Array) -> None:
        largest, sites = runs[-1], len(runs[-1].sites)
        self._rare, self._pool, self.count = sites, sites + 1, sites + 3
        self._is_pooled = np.zeros(self.count, bool)
        is_uneven = np.any([self._is_uneven(run) for run in runs], axis=0)
        is_region = among(self.count, *(run.contexts.site for run in runs))
        self._is_pooled = is_uneven & ~is_region & ~among(self.count, apart)
        samples, label = largest.samples, self.labels(largest)
        found = np.bincount(label[samples.op], samples.independent, self.count)
        self._is_sparse = (found < _SAMPLES_A_BURST) & among(self.count, label)
        telling = self.telling(largest)
        found = np.bincount(telling.site, telling.independent, self.count)
        self.is_function = (found >= _SAMPLES_A_FUNCTION) | among(self.count, np.array(self._rare))

    def labels(self, run: Graph) -> Array:
        """By operation: its component, where samples do not divide it."""
        region = lookup(run.contexts.site, run.ops.context)
        label = np.where(region == NONE, run.ops.site, region) % self.count
        return np.where(self._is_pooled[label], self._pool, label)

    def is_telling(self, run: Graph) -> Array:
        """By sample: whether its kind of burst has enough to go by."""
        return np.asarray(~self._is_sparse[self.labels(run)[run.samples.op]])

    def telling(self, run: Graph) -> Samples:
        return run.samples.take(self.is_telling(run))

    def of_function(self, site: Array) -> Array:
        return np.where(self.is_function[site], site, self._rare)

    def pieces(self, run: Graph) -> WorkPieces:
        work = run.ops.work
        op, function, share = Bursts(replace(run, samples=self.telling(run))).shares("function")
        whole = np.flatnonzero(~among(len(work), op))
        return WorkPieces(
            np.append(op, whole),
            np.append(self.of_function(function), self.labels(run)[whole]),
            np.append(work[op] * share, work[whole]),
        )

    def by_rank(self, run: Graph, pieces: WorkPieces) -> Array:
        """A row of times for each component."""
        cell = pieces.component.astype(np.int64) * run.ranks + run.op_rank[pieces.op]
        return np.bincount(cell, pieces.time, self.count * run.ranks).reshape(self.count, -1)

    def are_taken_in_turns(self, run: Graph, pieces: WorkPieces) -> Array:
        """By component: whether most ranks do it, but only one between any two collectives."""
        members, rank = run.members, run.op_rank[pieces.op]
        is_whole = np.bincount(members.collective)[members.collective] == run.ranks
        passed = np.append(0, np.cumsum(among(len(run.ops), members.post[is_whole])))
        epoch = passed[pieces.op] - passed[offsets(run.op_rank, run.ranks)[rank]]
        cell, first = group_ids(pieces.component, epoch, rank)
        turn, _ = group_ids(pieces.component[first], epoch[first])
        time, component = np.bincount(cell, pieces.time), pieces.component[first]
        is_alone = time > _ALONE * np.bincount(turn, time)[turn]
        alone, total = (np.bincount(component, time * each, self.count) for each in (is_alone, 1))
        takers = group_ids(component[is_alone], rank[first][is_alone])[1]
        takers = np.bincount(component[is_alone][takers], minlength=self.count)
        return np.asarray((alone > _ALONE * total) & (takers >= max(3, run.ranks / 2)))

    def _is_uneven(self, run: Graph) -> Array:
        whole = WorkPieces(np.arange(len(run.ops)), self.labels(run), run.ops.work)
        times = self.by_rank(run, whole)
        usual = np.median(totals := times.sum(axis=0))
        times = times[:, totals >= usual / 2]  # An idle master does not do the others' work.
        most, least = times.max(axis=1), times.min(axis=1)
        return np.asarray((most > _UNEVEN * least) & (most - least > _NOTABLE * usual))

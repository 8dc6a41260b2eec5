"""Whether some bursts are of one kind, judged by their samples, and how to split them if not."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.readings import Doubt, Judge
from simspt.engine.cost.circumstances import Circumstances
from simspt.engine.cost.splits import BurstSplit, SampleTally, divergence
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Samples
from simspt.support.arrays import Array, among, group_ids, offsets, ranges

_FUNCTIONS_COMPARED = 8
_FEWEST_SAMPLES = 4
# Evidence is in natural logarithms of odds.
_EVIDENCE_NEEDED = 3.0
# Where functions run one after another, a count is only off by the samples at the boundaries.
_VARIANCE_A_BOUNDARY = 0.35
_SPARSE = 1.3  # Samples in a row. With more, their mean place says too little of each.
_DEAREST_SAMPLE_NS = 55_000.0
_SAMPLES_A_PART = 3
_ORDERLY = 0.5  # How often neighbours by place differ, as a share of what chance gives.


class SampledBursts(NamedTuple):
    samples: Samples  # Sorted by operation.
    is_sampled: Array  # By operation, as are the next two.
    family: Array
    place: Array  # Among the members of its family.
    members: list[Array]


class BurstKind:
    """Some bursts, of which those at the places `sampled` have samples.

    `label` gives each stack the function, or the side of a site, that it counts as here. `penalty`
    is the evidence that was spent on choosing that view.
    """

    def __init__(
        self,
        graph: Graph,
        sampled: SampledBursts,
        ops: Array,
        label: Array | None = None,
        penalty: float = 0.0,
    ) -> None:
        self.graph, self.ops, self._penalty, self._all = graph, ops, penalty, sampled
        self.sampled = np.flatnonzero(sampled.is_sampled[ops])
        first, end = (
            np.searchsorted(sampled.samples.op, ops[self.sampled].astype(np.int32), side)
            for side in ("left", "right")
        )
        self.rows = ranges(first, end - first)
        self.samples = self._rows = sampled.samples.take(self.rows)
        self.burst = self._burst = np.repeat(np.arange(len(self.sampled)), end - first)
        self._merged = np.arange(len(self.rows))
        if label is not None:
            self._rows, self._merged = merged(self.samples, label[self.samples.site])
            self._burst = np.searchsorted(ops[self.sampled], self._rows.op)
        site, _ = group_ids(self._rows.site)
        by_count = np.argsort(np.argsort(-np.bincount(site, self._rows.count), kind="stable"))
        self._function = np.minimum(by_count[site], _FUNCTIONS_COMPARED)
        counts = np.zeros((len(self.sampled), self._function.max() + 1))
        np.add.at(counts, (self._burst, self._function), self._rows.count)
        self.shares = counts / counts.sum(axis=1)[:, None]
        self.taken = np.bincount(self._burst, self._rows.independent)
        self.mean = self.taken @ self.shares / self.taken.sum()
        self.mixture = 1 - self.mean @ self.mean  # The chance that two samples differ.

    def best_split(self) -> Array | None:
        """One side of it, if the evidence is enough."""
        if not (self.mixture and len(self.taken) > 1 and self.taken.sum() >= _FEWEST_SAMPLES):
            return None
        tally = SampleTally(self.seen, self.worth, self.shares, self.mean)
        best = tally.best_split()
        if best.odds > _EVIDENCE_NEEDED + self._penalty and not self._is_by_sampling(best):
            return self.side_of(best)
        return None

    def _is_by_sampling(self, split: BurstSplit) -> bool:
        """Taking out a sample's cost can leave nothing of a brief burst. That is no other kind."""
        side = np.isin(split.label(self.seen), split.side, kind="table")
        work = self.graph.ops.work[self.ops[self.sampled]]
        lengths = [np.median(work[each]) for each in (side, ~side) if each.any()]
        return bool(min(lengths) == 0 < max(lengths) < _DEAREST_SAMPLE_NS)

    def side_of(self, split: BurstSplit) -> Array:
        return np.isin(split.label(self.circumstances()), split.side, kind="table")

    def circumstances(self, places: Array | None = None) -> Circumstances:
        ops, known = self.ops if places is None else self.ops[places], self._all
        return Circumstances(self.graph, known.members[known.family[ops[0]]], known.place[ops])

    @cached_property
    def seen(self) -> Circumstances:
        """Of the sampled bursts. They are few, and only they count."""
        return self.circumstances(self.sampled)

    @cached_property
    def runs_in_order(self) -> bool:
        """Whether a sample's place in its burst says which function it finds."""
        rows = np.flatnonzero(~np.isnan(self._rows.place))
        weight, function = self._rows.independent[rows], self._function[rows]
        if (total := weight.sum()) < _FEWEST_SAMPLES:
            return False
        lean = self._rows.place[rows] - np.average(self._rows.place[rows], weights=weight)
        by_function = np.bincount(function, weight * lean) ** 2
        # Places are uniform, and so have a variance of 1/12.
        explained = 12 * (by_function / np.bincount(function, weight).clip(1)).sum()
        by_chance = len(self.mean) - 1 + 2 * _EVIDENCE_NEEDED
        return bool(explained > max(by_chance, 0.6 * self.mixture * total))

    @cached_property
    def noise(self) -> Array:
        """By sampled burst: the variance of its shares, as a part of that of a single sample."""
        at_boundaries = _VARIANCE_A_BOUNDARY / (1 - self.mixture) / self.mixture / self.taken**2
        return np.asarray(np.minimum(1 / self.taken, at_boundaries if self.runs_in_order else 1))

    @cached_property
    def variety(self) -> tuple[float, float]:
        """How bursts differ, from 0 (not at all) to 1 (each runs one function), and its error."""
        several = self.taken > 1
        if len(self.taken) < 2 or not several.any():
            return 0.0, np.inf
        noise, shares = self.noise[several], self.shares[several]
        spread = ((shares - self.mean) ** 2).sum(axis=1) / self.mixture
        weight = (1 - noise) / noise
        variety = weight @ (spread - noise) / (weight @ (1 - noise))
        # A rare function's count has long tails.
        tails = 2 + np.maximum(1 / self.mixture - 3, 0) * noise
        error = np.sqrt(weight**2 @ (tails * noise**2 * (1 - noise))) / (weight @ (1 - noise))
        return float(np.clip(variety, 0, 1)), float(error)

    @cached_property
    def worth(self) -> Array:
        """By sampled burst: how many independent samples of its kind it is worth."""
        if not self.mixture:
            return self.taken
        variety, error = self.variety
        variety *= variety > error
        return np.asarray(1 / (variety + (1 - variety) * self.noise))

    def weights(self) -> tuple[Array, float]:
        """What each row of samples counts for, and how many independent samples all are worth.

        Chance puts more samples into one part of the bursts than into another. Where the place
        tells the function, that error goes once each part counts as much as it is long.
        """
        count, place = self.samples.count, self.samples.place
        is_sparse = self.samples.independent.mean() < _SPARSE and not np.isnan(place).any()
        if not (self.mixture and is_sparse):
            return count, float(self.worth.sum())
        order = np.argsort(place)
        changes = np.count_nonzero(np.diff(self._function[self._merged[order]]))
        # Code in the middle of its bursts, or at several places in them, shows no trend.
        has_places = changes + _FEWEST_SAMPLES < _ORDERLY * self.mixture * len(order)
        if not (has_places or self.runs_in_order):
            return count, float(self.worth.sum())
        part = np.empty(len(order), int)
        part[order] = np.arange(len(order)) // _SAMPLES_A_PART
        cuts = np.arange(_SAMPLES_A_PART, len(order), _SAMPLES_A_PART)
        length = np.diff((place[order[cuts - 1]] + place[order[cuts]]) / 2, prepend=0, append=1)
        weight = count * (length / np.bincount(part, count))[part] * count.sum()
        return weight, float(self.worth.sum() * max(self.mixture * len(order) / max(changes, 1), 1))

    def borrowing(self, judge: Judge) -> tuple[Array, Array | None]:
        """The places of the bursts that keep their own samples, and any lender of each burst."""
        if not self.mixture or len(self.ops) < 2:
            return self.sampled[:0], None
        variety, error = self.variety
        variety *= variety > 3 * error
        is_open = not self.runs_in_order and abs(self.variety[0] - 0.5) < 3 * error
        take_turns = judge.decide(Doubt.TURNS, np.array(variety >= 0.5), np.array(is_open))
        if take_turns:  # A burst with no sample is like one of the others, not like their mean.
            unsampled, lender = np.flatnonzero(~among(len(self.ops), self.sampled)), self.ops.copy()
            drawn = np.random.default_rng(0).choice(self.sampled, len(unsampled))
            lender[unsampled] = self.ops[drawn]
            return self.sampled, lender if len(unsampled) else None
        surprise = self.taken * divergence(self.shares, self.mean)
        stands_out = surprise > np.log(len(self.taken)) + len(self.mean) + _EVIDENCE_NEEDED
        return self.sampled[stands_out | (variety > (1 - variety) * self.noise)], None

    def patterns(self, places: Array) -> Array:
        """A number from 0 for each of these sampled bursts, equal where their samples are."""
        site, _ = group_ids(self.samples.site)
        key = np.random.default_rng(0).integers(2**62, size=site.max() + 1)
        first = offsets(self.burst, len(self.sampled))[:-1]
        digest = np.add.reduceat(key[site] * self.samples.count, first)
        return np.unique(digest[np.searchsorted(self.sampled, places)], return_inverse=True)[1]


def merged(samples: Samples, site: Array) -> tuple[Samples, Array]:
    """One row for each operation and `site`, and which of them each row of `samples` became."""
    row, first = group_ids(samples.op, site)
    if len(first) == len(samples):
        return Samples(**samples.columns() | {"site": site}), np.arange(len(samples))
    taken = np.bincount(row, samples.independent)
    place = np.bincount(row, samples.independent * samples.place) / taken
    count = np.bincount(row, samples.count)
    return Samples(samples.op[first], site[first], count, place=place, taken=taken), row

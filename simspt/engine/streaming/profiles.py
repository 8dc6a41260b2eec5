"""How samples divide the bursts of one part, with those of the whole run to fall back on."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.readings import Judge
from simspt.engine.cost.bursts import ending_calls, families
from simspt.engine.cost.profiles import Folding, Profiles, Shares
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Samples
from simspt.graph.stacks import Stacks
from simspt.support.arrays import NONE, Array, group_ids, lookup

_ENOUGH = 16  # Samples of one family of bursts in one part.


class RunSamples(NamedTuple):
    """Summed by family of bursts and by where they were taken. Their `op` means nothing."""

    family: Array  # Sorted.
    samples: Samples

    @classmethod
    def of(cls, part: Graph) -> "RunSamples":
        if not len(samples := part.samples):
            return cls(np.zeros(0, np.int64), samples)
        site = families(part, ending_calls(part))[samples.op]
        return cls.summed([cls(family_keys(site, part.ops.context[samples.op]), samples)])

    @classmethod
    def summed(cls, parts: Iterable["RunSamples"]) -> "RunSamples":
        keys, tables = zip(*parts, strict=True)
        family, rows = np.concatenate(keys), Samples.concatenate(tables)
        group, first = group_ids(family, rows.site, rows.path, rows.in_system)
        count, taken = (
            np.bincount(group, each).clip(max=np.iinfo(np.int32).max)
            for each in (rows.count, rows.independent)
        )
        rows = replace(rows.take(first), count=count, taken=taken, place=np.array(np.nan))
        return cls(family[first], replace(rows, op=np.array(0)))


def family_keys(site: Array, context: Array) -> Array:
    return np.asarray(((site.astype(np.int64) + 1) << 32) + context + 1)


class PartFolding(Folding):
    """A family with enough samples in the part is split by those. Any other is as in the run."""

    def __init__(self, part: Graph, site: Array, stacks: Stacks | None, run: RunSamples) -> None:
        family, first = group_ids(site, part.ops.context)
        keys = family_keys(site[first], part.ops.context[first])
        place = np.searchsorted(keys, run.family).clip(max=len(keys) - 1)
        owner, rows = place[is_here := keys[place] == run.family], run.samples.take(is_here)
        in_run = np.bincount(owner, rows.independent, len(keys))
        in_part = np.bincount(family[part.samples.op], part.samples.independent, len(keys))
        self._is_rare = (in_part < _ENOUGH) & (in_part < in_run)
        self._of_op, self._in_run = family, in_run
        # The errors of the parts are independent, so that of the run is smaller than theirs.
        self._surer = np.maximum(in_run / np.maximum(in_part, 1), 1)

        owner, rows = owner[self._is_rare[owner]], rows.take(self._is_rare[owner])
        stack = rows.site if stacks is None else stacks.of(rows)
        entry, first = group_ids(owner, stack)
        share = np.bincount(entry, rows.count) / np.bincount(owner, rows.count)[owner[first]]
        self._of_run = Shares(owner[first], stack[first], share)
        self._has_own = bool(in_part[~self._is_rare].any())
        if self._has_own:
            own = part.samples.take(~self._is_rare[family[part.samples.op]])
            super().__init__(
                part if len(own) == len(part.samples) else replace(part, samples=own), site, stacks
            )

    def profiles(self, judge: Judge) -> Profiles:
        """The first are those of the run, one for each family."""
        family, count = self._of_op, len(self._is_rare)
        is_mixed = np.bincount(self._of_run.owner, minlength=count) > 1
        precision = np.where(is_mixed, self._in_run, np.inf)
        of_op = np.where(self._is_rare, np.arange(count), NONE)[family]
        if not self._has_own:
            return Profiles(of_op, self._of_run, precision)
        own = super().profiles(judge)
        family_of = np.full(len(own.precision) + 1, NONE)
        family_of[own.of_op] = family
        shares = own.shares._replace(owner=own.shares.owner + count)
        return Profiles(
            np.where(own.of_op == NONE, of_op, own.of_op + count),
            Shares(*map(np.append, self._of_run, shares)),
            np.append(precision, own.precision * lookup(self._surer, family_of[:-1], 1.0)),
        )

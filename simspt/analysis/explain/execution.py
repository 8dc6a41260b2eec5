"""One replayed execution, with the views of it that several questions share."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from simspt.analysis.explain.processors import fill, lay_out
from simspt.engine.cost.bursts import Bursts
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, require_kind
from simspt.engine.timeline import Timeline
from simspt.graph.sites import DERIVED_KINDS, SITE_KINDS, SiteKind
from simspt.kernels.excess import Steps
from simspt.support.arrays import NONE, Array, group_ids, heaviest, lookup, offsets, ranges
from simspt.support.errors import InputError, suggestion

ROUNDING = 1e-11  # Of the run time. Paths that differ by less are tied.
KINDS: tuple[SiteKind, ...] = ("function", "region", "call")


class Execution:
    """Each view is made on first use. `by` is the kind of site that tables name."""

    def __init__(self, replay: Replay, change: Change, by: str | None = None) -> None:
        self.replay, self.change, self.by = replay, change, by
        self.graph, self.bursts = replay.graph, replay.bursts
        self.machine = change.machine or replay.source
        self.ledger = Ledger(self.bursts, by)

    @cached_property
    def timeline(self) -> Timeline:
        return self.replay.timeline(self.change)

    @cached_property
    def steps(self) -> Steps:
        return fill(lay_out(self.timeline, self.machine.workers))

    @cached_property
    def core_waits(self) -> tuple[Array, Array]:
        """By operation, in its work and in its call."""
        return self.timeline.core_waits

    @property
    def off_core(self) -> tuple[Array, Array]:
        """Likewise by step."""
        steps, (working, calling) = self.steps, self.core_waits
        if not (working.any() or calling.any()):
            none = np.broadcast_to(0.0, len(steps.op))
            return none, none
        in_work = np.minimum(lookup(working, steps.op, 0.0), steps.called - steps.begin)
        in_call = np.minimum(lookup(calling, steps.op, 0.0), steps.end - steps.ready)
        return in_work, in_call * ~steps.is_idle

    @property
    def run_time(self) -> float:
        return float(self.steps.end[-1])

    @property
    def stores(self) -> Array:
        """By step: whether the time in its call belongs to the file system."""
        return np.asarray(
            lookup(self.graph.uses_storage, self.steps.op, False) & ~self.steps.is_idle
        )

    @property
    def slack(self) -> Array:
        """By operation, without the dust that rounding leaves on a critical path."""
        slack = _bare(self.timeline).slack
        return np.where(slack > ROUNDING * self.timeline.run_time, slack, 0.0)

    @property
    def kinds(self) -> tuple[SiteKind, ...]:
        """Those whose sites get a row each. A derived kind is among them only if it is `by`."""
        return (*SITE_KINDS, *(kind for kind in DERIVED_KINDS if kind == self.by))

    @property
    def processors(self) -> int:
        return len(self.steps.rank)

    @cached_property
    def ending_call(self) -> Array:
        """For each group of operations, the call site at which its bursts end."""
        shares, call = self.bursts.group_shares("call"), np.full(len(self.bursts.example), NONE)
        call[shares.owner] = shares.site
        return call

    @property
    def region(self) -> Array:
        """For each group of operations, the site of its innermost region."""
        return lookup(self.graph.contexts.site, self.graph.ops.context[self.bursts.example])

    @property
    def stems(self) -> Array:
        """By site. Tasks have a region each, so those whose names differ only in digits are one."""
        names = [site.name for site in self.graph.sites]
        return np.array(names if self.graph.ordered else [re.sub(r"\d+", "", n) for n in names])

    @property
    def code_of_steps(self) -> Array:
        """A number for each step that stands for its innermost region and its ending call."""
        region = self.region
        if not self.graph.ordered:
            region = lookup(np.unique(self.stems, return_inverse=True)[1], region)
        code, _ = group_ids(region, self.ending_call)
        return lookup(code.astype(np.int32), lookup(self.bursts.group, self.steps.op))

    def who(self, thread: int) -> str:
        """One of the timeline's threads, in words."""
        ranks = self.timeline.threads.rank
        own = np.flatnonzero(ranks == ranks[thread])
        if len(own) == 1:
            return f"rank {ranks[thread]}"
        return f"thread {thread - own[0]}" + f" of rank {ranks[thread]}" * (self.graph.ranks > 1)

    def keep_only_timeline(self) -> None:
        """Give up the replay, to free memory."""
        _ = self.timeline
        del self.replay

    def keep_only_steps(self) -> None:
        """Give up the timeline, which is several times as large."""
        self.timeline, _ = _bare(self.timeline), self.core_waits
        occupancy = lay_out(self.timeline, self.machine.workers)
        del self.timeline
        self.steps = fill(occupancy)


def _bare(timeline: Timeline) -> Timeline:
    """A copy without the arrays that `timeline` has worked out, and that keeps its own apart."""
    return replace(timeline, schedule=replace(timeline.schedule))


class Ledger:
    """Gives every moment of computation to exactly one site, so that tables add up.

    Work goes to a site of the kind `by`, or else the first of KINDS that covers it. A region
    owns only what lies outside its inner regions. The last site, `unnamed`, takes the rest. Rows of
    `site` and `share` are sorted by the group of operations that they describe.
    """

    def __init__(self, bursts: Bursts, by: str | None = None) -> None:
        known_kinds = KINDS + DERIVED_KINDS
        if by is not None and by not in known_kinds:
            raise InputError(f"Cannot charge time by {by}. {suggestion(by, known_kinds)}")
        require_kind(bursts.graph, by or "")
        self.graph, self.group = bursts.graph, bursts.group
        self.unnamed = len(self.graph.sites)
        self.call_site = self.site_of_call(bursts.example)
        uncovered = np.ones(len(bursts.example), bool)
        parts = []
        for kind in [*(each for each in known_kinds if each == by), *KINDS]:
            owner, site, share = bursts.group_shares(kind, innermost=True)
            wanted = uncovered[owner]
            parts.append((owner[wanted], site[wanted], share[wanted]))
            uncovered[owner] = False
        rest = np.flatnonzero(uncovered)
        parts.append((rest, np.full(len(rest), self.unnamed), np.ones(len(rest))))
        owner, site, share = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owner, kind="stable")
        self.owner, self.site, self.share = owner[order], site[order], share[order]
        self.bounds = offsets(owner, len(uncovered))

    def charge_work(self, op: Array, time: Array) -> Array:
        """By site, `time` spent in the computation of each `op`."""
        by_group = np.bincount(lookup(self.group, op) + 1, time, len(self.bounds))[1:]
        return np.bincount(self.site, by_group[self.owner] * self.share, self.unnamed + 1)

    def charge_calls(self, op: Array, time: Array) -> Array:
        """By site, `time` spent in the call of each `op`."""
        return np.bincount(self.site_of_call(op), time, self.unnamed + 1).astype(float)

    def largest(self, label: Array, op: Array, time: Array) -> Array:
        """For each label in sorted order, the site that has the most of its operations' `time`."""
        return heaviest(*self.split(label, op, time))

    def split(self, label: Array, op: Array, time: Array) -> tuple[Array, Array, Array]:
        """Rows of a label, a site, and a part of the `time` of that label's operations."""
        pair, first = group_ids(label, self.group[op])
        rows, count = self.rows_of(self.group[op[first]])
        part = np.repeat(np.bincount(pair, time), count) * self.share[rows]
        return np.repeat(label[first], count), self.site[rows], part

    def site_of_call(self, op: Array) -> Array:
        site = lookup(self.graph.ops.site, op)
        return np.where(site == NONE, np.int32(self.unnamed), site)

    def rows_of(self, group: Array) -> tuple[Array, Array]:
        """The rows of each of these groups in turn, and how many each has."""
        count = self.bounds[group + 1] - self.bounds[group]
        return ranges(self.bounds[group], count), count

    def table(self, site: Array, **columns: Any) -> pd.DataFrame:
        """A row for each of `site`, with its `id`, `name` and `kind` before the other `columns`."""
        labels = [(each.id, each.name, each.kind) for each in self.graph.sites]
        ids, names, kinds = np.array([*labels, (None, "(no site)", None)], object)[site].T
        return pd.DataFrame({"id": ids, "name": names, "kind": kinds} | columns)

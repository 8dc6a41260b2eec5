"""Making the grown graph: each new rank gets a copy of all that the rank which it plays did."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simspt.graph.profile_tables import Samples
from simspt.graph.tables import Jobs, Members, Ops, Threads, Workers
from simspt.growth.script import RankScript, anchor_of, moved
from simspt.growth.traffic import Carrier
from simspt.growth.wiring import Placed
from simspt.support.arrays import (
    NONE,
    Array,
    group_ids,
    lookup,
    offsets,
    position_in_group,
    ranges,
    ratio,
    starts_run,
)


class _Copies(NamedTuple):
    """Of rows that are sorted by recorded rank."""

    row: Array
    rank: Array  # The new one.
    shift: Array  # By new rank: from a recorded row to its copy.


class Copier:
    """`played` is the recorded rank of each new one."""

    def __init__(self, script: RankScript, played: Array) -> None:
        self._script, self.played, self._graph = script, played, script.pattern.graph
        self._rank = script.rank
        self._threads, self._ops = self._copies(self._graph.threads.rank), self._copies(self._rank)
        self.is_first = np.zeros(len(played), bool)  # By new rank: no lower one has its part.
        self.is_first[np.unique(played, return_index=True)[1]] = True

    @cached_property
    def origin(self) -> Array:
        """By new operation: the recorded one."""
        return np.asarray(self._script.origin[self._ops.row])

    @property
    def rank(self) -> Array:
        """By new operation."""
        return self._ops.rank

    def threads(self) -> Threads:
        copies = self._threads
        return replace(self._graph.threads.take(copies.row), rank=copies.rank, node=np.array(NONE))

    def ops(self, recorded: Ops) -> Ops:
        ops = recorded.take(self.origin)
        return replace(ops, thread=ops.thread + self._threads.shift[self.rank])

    def ends(self, carrier: Carrier) -> Placed:
        ends = self._script.ends
        return Placed(*self._with_ops(ends.take(ends.carrier == carrier)))

    def in_turn(self, is_single: Array, members: Members) -> Array:
        """By new operation: whether it is the one copy of a recorded one that `is_single`.

        That is the copy whose rank is the root of its next collective, or else each in turn.
        """
        ops, chosen = np.flatnonzero(is_single[self.origin]), np.zeros(len(self.rank), bool)
        row, rank, order = self._ops.row[ops], self.rank[ops], np.argsort(members.post)
        following = order[np.searchsorted(members.post[order], ops).clip(max=len(order) - 1)]
        rows = np.flatnonzero(is_single[self._script.origin])
        turn = position_in_group(self._rank[rows])[np.searchsorted(rows, row)]
        has_turn = (
            position_in_group(self.played)[rank]
            == turn % np.bincount(self.played)[self.played[rank]]
        )
        order = np.lexsort((~has_turn, ~members.is_root[following], row))
        chosen[ops[order][starts_run(row[order])]] = True
        return chosen

    def local(self, samples: Samples, work: Array) -> dict[str, Any]:
        """The other tables. A sample stays one sample, so only a part's first player has it."""
        local, graph = self._script.local, self._graph
        first = self._first_plays()
        samples = moved(samples.take(first[samples.op] != NONE), lambda op: first[op])
        samples = samples.take(np.argsort(samples.op, kind="stable"))
        holds, rank = self._with_ops(local["holds"])
        counters, _ = self._with_ops(local["counters"])
        share = ratio(work[counters.op], graph.ops.work[self.origin[counters.op]])
        amounts = {n: each * share for n, each in counters.columns().items() if each.dtype == float}
        return {
            "samples": self._with_ops(samples, self.is_first)[0],
            "device_work": self._with_ops(local["device_work"])[0],
            "edges": self._with_ops(local["edges"])[0],
            "holds": replace(holds, lock=group_ids(rank, holds.lock)[0]),
            "counters": replace(counters, **amounts),
        }

    def with_pools(self, ops: Ops) -> dict[str, Any]:
        graph, workers = self._graph, self._graph.workers
        if not len(graph.pools):
            return {"ops": ops}
        owner = np.zeros(len(graph.pools), int)
        owner[workers.pool] = graph.threads.rank[workers.thread]
        (pools, pool_of), (jobs, job_of), (crew, _) = (
            self._unsorted(rank) for rank in (owner, owner[graph.jobs.pool], owner[workers.pool])
        )
        workers = workers.take(crew.row)
        resumes = lookup(self._first_plays(), workers.resumes)
        job = np.where(ops.job == NONE, NONE, lookup(job_of, ops.job) + jobs.shift[self.rank])
        return {
            "ops": replace(ops, job=job),
            "pools": graph.pools.take(pools.row),
            "jobs": Jobs(pool_of[graph.jobs.pool[jobs.row]] + pools.shift[jobs.rank]),
            "workers": Workers(
                pool=pool_of[workers.pool] + pools.shift[crew.rank],
                thread=workers.thread + self._threads.shift[crew.rank],
                resumes=np.where(resumes == NONE, NONE, resumes + self._ops.shift[crew.rank]),
            ),
        }

    def _first_plays(self) -> Array:
        """By recorded operation: its first place in the script, or NONE."""
        first = np.full(len(self._graph.ops), NONE)
        played, place = np.unique(self._script.origin, return_index=True)
        first[played] = place
        return first

    def _copies(self, rank: Array, chosen: Array | None = None) -> _Copies:
        bounds = offsets(rank, self._graph.ranks)
        first, count = bounds[self.played], np.diff(bounds)[self.played]
        count = count if chosen is None else count * chosen
        new_rank = np.repeat(np.arange(len(count), dtype=np.int32), count)
        shift = (np.cumsum(count) - count - first).astype(np.int32)
        return _Copies(ranges(first, count).astype(np.int32), new_rank, shift)

    def _unsorted(self, rank: Array) -> tuple[_Copies, Array]:
        """Also each row's place once they are sorted, to which the shifts apply."""
        order = np.argsort(rank, kind="stable")
        copies = self._copies(rank[order])
        return copies._replace(row=order[copies.row]), np.argsort(order)

    def _with_ops(self, table: Any, chosen: Array | None = None) -> tuple[Any, Array]:
        copies = self._copies(self._rank[anchor_of(table)], chosen)
        shift = self._ops.shift[copies.rank]
        return moved(table.take(copies.row), lambda op: op + shift), copies.rank

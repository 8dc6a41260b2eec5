"""Which recorded rank each new one copies, and the tables that follow from that."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from simspt.engine.anchor.gpus import job_size
from simspt.formats.gpu.ranks.collectives import BLOCKWISE
from simspt.graph.columns import Table
from simspt.graph.gpu_tables import GroupTransfers
from simspt.graph.graph import Graph
from simspt.graph.tables import CollectiveKind, Members
from simspt.growth.training.groups import meetings, spans_job
from simspt.support.arrays import (
    NONE,
    Array,
    among,
    group_ids,
    is_one_of,
    offsets,
    ranges,
    stable_order,
)

Rows = TypeVar("Rows", bound=Table)


class RankCopies:
    """Recorded ranks keep their numbers where those fit, and the `typical` ones fill the rest."""

    def __init__(self, run: Graph, ranks: int, typical: Array) -> None:
        self._run, self._ranks = run, ranks
        home = np.array(run.notes.provenance["job_ranks"])
        home = home if home.max() < ranks else np.arange(run.ranks)
        self.is_copy, self.played = ~among(ranks, home), np.resize(typical, ranks)
        self.played[home] = np.arange(run.ranks)
        # A rank's waiting for those without a trace stands for them, so its copies among as many
        # ranks as the job had are not independent of it.
        self.luck = np.arange(ranks)
        if run.group_transfers.awaits_absent.any() and run.ranks < (world := job_size(run)):
            self.luck, _ = group_ids(np.arange(ranks) // world, self.played)
        self.op, self.rank = self._copied(run.op_rank)
        self._shift = self._shifts(run.op_rank)

    def _copied(self, rank: Array) -> tuple[Array, Array]:
        """For a table whose rows lie on these recorded ranks: each new row's old one, and rank."""
        bounds = offsets(rank, self._run.ranks)
        count = np.diff(bounds)[self.played]
        rows = stable_order(rank)[ranges(bounds[self.played], count)]
        return rows, np.repeat(np.arange(self._ranks, dtype=np.int32), count)

    def _shifts(self, rank: Array) -> Array:
        """By new rank: from the rows of a sorted table to their copies."""
        bounds = offsets(rank, self._run.ranks)
        count = np.diff(bounds)[self.played]
        return np.asarray(np.cumsum(count) - count - bounds[self.played])

    def _with_ops(self, table: Rows, op: Array) -> Rows:
        rows, rank = self._copied(self._run.op_rank[op])
        table, shift = table.take(rows), self._shift[rank]
        references = (name for name, to in table.references().items() if to == "ops")
        columns = {name: getattr(table, name) for name in references}
        return replace(table, **{n: np.where(c == NONE, c, c + shift) for n, c in columns.items()})

    def graph(self, transfers: GroupTransfers, ranks_per_node: int | None) -> Graph:
        """`transfers` are the recorded rows, as they are among so many ranks."""
        run = self._run
        row, rank = self._copied(run.threads.rank)
        node = rank // ranks_per_node if ranks_per_node else np.array(NONE)
        device = run.threads.device[row]
        if ranks_per_node:
            device = np.where(device == NONE, NONE, rank % ranks_per_node)
        ops = run.ops.take(self.op)
        return Graph(
            threads=replace(run.threads.take(row), rank=rank, node=node, device=device),
            ops=replace(ops, thread=ops.thread + self._shifts(run.threads.rank)[self.rank]),
            sites=run.stored_sites,
            contexts=run.contexts,
            edges=self._with_ops(run.edges, run.edges.target),
            device_work=self._with_ops(run.device_work, run.device_work.op),
            group_transfers=self._with_ops(transfers, transfers.op),
            members=self._members(transfers),
        )

    def _members(self, transfers: GroupTransfers) -> Members:
        run, meeting = self._run, meetings(self._run)
        row, rank = self._copied(run.op_rank[transfers.op])
        meets = (meeting[row] != NONE) & (spans_job(run)[row] | ~self.is_copy[rank])
        row, rank = row[meets], rank[meets]
        order = np.lexsort((rank, meeting[row]))
        row, rank = row[order], rank[order]
        collective, first = group_ids(meeting[row])
        waiting, kind = transfers.op[row] - 1, transfers.kind[row]
        is_root = among(len(run.ops), run.members.post[run.members.is_root])[waiting]
        is_root &= ~self.is_copy[rank]
        is_rooted = is_one_of(kind[first], (CollectiveKind.BCAST, CollectiveKind.REDUCE))
        is_root[first[is_rooted & (np.bincount(collective, is_root) == 0)]] = True
        blocks = np.where(is_one_of(kind, BLOCKWISE), transfers.ranks[row], 1)
        return Members(
            collective=collective,
            kind=kind,
            post=waiting + self._shift[rank],
            done=waiting + self._shift[rank],
            size=transfers.size[row].clip(0) // blocks,
            is_root=is_root,
            only_waits=np.array(True),
        )

"""What each recorded rank does, with relations in place of partners, so that others can play it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from simspt.graph.calls import Trait, sites_that
from simspt.graph.columns import Table, column
from simspt.graph.graph import Graph
from simspt.growth.obstacles import refusal, site_name
from simspt.growth.pattern import RunPattern
from simspt.growth.traffic import Carrier, function_of_sites
from simspt.support.arrays import NONE, Array, group_ids, lookup, position_in_group


@dataclass(frozen=True, eq=False)
class Ends(Table):
    """One rank's part in a transfer or a collective. Sorted by `post`."""

    post: Array = column(np.int32, refers_to="ops")
    done: Array = column(np.int32, refers_to="ops", or_none=True)
    carrier: Array = column(Carrier)
    row: Array = column(np.int32)  # In the carrier's table.
    relation: Array = column(np.int32)  # For a member, its family.
    probe: Array = column(np.int32, NONE, "ops")
    # By how many epochs a receive's send lies ahead of it, and by how many turns within that.
    epoch_lead: Array = column(np.int32, 0)
    turn_lead: Array = column(np.int32, 0)
    step: Array = column(np.int32, NONE)  # In a fan's loop.
    slot: Array = column(np.int32, 0)  # Ends with one slot meet, if their ranks are partners.

    def in_order(self) -> Self:
        return self.take(np.argsort(self.post, kind="stable"))


@dataclass(frozen=True, eq=False)
class RankScript:
    """The operations of the recorded ranks, of which some may have been repeated."""

    pattern: RunPattern
    origin: Array  # By operation: the recorded one.
    ends: Ends
    local: dict[str, Any]  # The tables that stay within a rank, each sorted by its first reference.

    @classmethod
    def of(cls, pattern: RunPattern) -> Self:
        graph = pattern.graph
        local = {}
        for name in ("counters", "device_work", "edges", "holds"):
            table = getattr(graph, name)
            local[name] = table.take(np.argsort(anchor_of(table), kind="stable"))
        return cls(pattern, np.arange(len(graph.ops)), _ends(pattern), local)._with_leads()

    @property
    def rank(self) -> Array:
        """By operation."""
        return np.asarray(self.pattern.graph.op_rank[self.origin])

    @property
    def epoch(self) -> Array:
        """By end: how many collectives of all ranks its rank has entered."""
        ends, pattern = self.ends, self.pattern
        whole = [n for n, axes in enumerate(pattern.families) if axes == pattern.grid.axes]
        meets = (ends.carrier == Carrier.MEMBER) & np.isin(ends.relation, whole)
        rank = self.rank[ends.post]
        passed = np.cumsum(meets) - meets
        return np.asarray(passed - passed[np.searchsorted(rank, rank)])

    def turns(self, *keys: Array) -> Array:
        """By end: how many of its rank, carrier, relation and `keys` come before it."""
        ends = self.ends
        kind, _ = group_ids(self.rank[ends.post], ends.carrier, ends.relation, *keys)
        return position_in_group(kind)

    def _with_leads(self) -> Self:
        ends, graph, epoch = self.ends, self.pattern.graph, self.epoch
        sends, receives = (
            np.flatnonzero(ends.carrier == c) for c in (Carrier.SEND, Carrier.RECEIVE)
        )
        end_of_send = np.full(len(graph.sends), NONE)
        end_of_send[ends.row[sends]] = sends
        partner = np.arange(len(ends))
        partner[receives] = end_of_send[graph.receives.send[ends.row[receives]]]
        turn = self.turns(epoch[partner])
        leads = {"epoch_lead": epoch[partner] - epoch, "turn_lead": turn[partner] - turn}
        return replace(self, ends=replace(ends, **leads))

    def with_inner_ranks(self, axis: int) -> Self:
        """On an open axis of two, each rank also gets the messages of the one opposite.

        Their calls must mirror each other. A rank at an end of the new grid finds no partner for
        the borrowed messages, and one inside has both.
        """
        pattern, ends = self.pattern, self.ends
        graph, grid = pattern.graph, pattern.grid
        relation = np.where(ends.carrier == Carrier.MEMBER, NONE, ends.relation)
        lent = ends.take(lookup(pattern.offsets[:, axis] != 0, relation, False))
        near = ends.take(lookup(pattern.is_neighbour, relation, False))
        there = grid.coordinates.copy()
        there[:, axis] ^= 1
        twin = _twins(graph, _calls_like(graph, near), grid.rank_at(there))
        post, done = twin[lent.post], lookup(twin, lent.done, len(twin))
        if (post == NONE).any() or (done < post).any():
            site = graph.ops.site[lent.post[0]]
            raise refusal(
                f"On its grid of {grid}, no rank has a neighbour on both sides along axis "
                f"{axis + 1}, and the two sides make unlike calls around {site_name(graph, site)}",
                "Record it with three ranks or more along every axis",
            )
        lent = moved(lent, lambda op: twin[op])
        return replace(self, ends=Ends.concatenate([ends, lent]).in_order())


def _twins(graph: Graph, calls: Array, opposite: Array) -> Array:
    """By operation: a rank's n-th call of a function is the twin of that of the rank opposite.

    All are NONE unless both make each call equally often.
    """
    twin, rank = np.full(len(graph.ops), NONE), graph.op_rank[calls]
    function = lookup(function_of_sites(graph), graph.ops.site[calls])
    turn = position_in_group(group_ids(rank, function)[0])
    pair, _ = group_ids(np.minimum(rank, opposite[rank]), function, turn)
    if (np.bincount(pair) == 2).all():
        twin[calls] = np.bincount(pair, calls)[pair] - calls
    return twin


def _calls_like(graph: Graph, ends: Ends) -> Array:
    """The operations of `ends`, and those at their sites that had MPI_PROC_NULL for a partner."""
    ops, used = graph.ops, np.concatenate([ends.post, ends.done, ends.probe])
    used = used[used != NONE]
    chosen = np.isin(ops.site, ops.site[used]) & (ops.site != NONE)
    chosen &= ~lookup(sites_that(Trait.RETRIES, graph.sites), ops.site, False)
    chosen[np.setdiff1d(np.append(graph.sends.post, graph.receives.post), used)] = False
    chosen[used] = True
    return np.flatnonzero(chosen)


def anchor_of(table: Table) -> Array:
    """The operation that a row goes with when that is copied."""
    return np.asarray(
        getattr(table, next(n for n, to in table.references().items() if to == "ops"))
    )


def moved(table: Any, move: Callable[[Array], Array]) -> Any:
    """`table` with its references to operations sent through `move`, which gets whole columns."""
    columns = {name: getattr(table, name) for name, to in table.references().items() if to == "ops"}
    return replace(table, **{n: np.where(op == NONE, NONE, move(op)) for n, op in columns.items()})


def _ends(pattern: RunPattern) -> Ends:
    graph, traffic, members = pattern.graph, pattern.traffic, pattern.graph.members
    done = np.full(len(traffic), NONE)
    for carrier, table in ((Carrier.SEND, graph.sends), (Carrier.ACCESS, graph.accesses)):
        done[traffic.carrier == carrier] = table.done[traffic.row[traffic.carrier == carrier]]
    is_send, of_send = traffic.carrier == Carrier.SEND, np.full(len(graph.sends), NONE)
    of_send[traffic.row[is_send]] = pattern.relation[is_send]
    relation = lookup(of_send, graph.receives.send)
    rows = np.flatnonzero(relation != NONE)
    taken, everyone = graph.receives.take(rows), np.arange(len(members))
    parts = [
        Ends(traffic.post, done, traffic.carrier, traffic.row, pattern.relation),
        Ends(taken.post, taken.done, np.array(Carrier.RECEIVE), rows, relation[rows], taken.probe),
        Ends(members.post, members.done, np.array(Carrier.MEMBER), everyone, pattern.family),
    ]
    return Ends.concatenate(parts).in_order()

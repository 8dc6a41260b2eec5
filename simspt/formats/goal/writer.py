"""Any graph in GOAL's terms: calcs, sends, receives, and dependencies inside a rank."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from simspt.graph.columns import Table, column
from simspt.graph.draft import match_messages
from simspt.graph.graph import Graph
from simspt.graph.tables import (
    ANY,
    CollectiveKind,
    EdgeKind,
    Edges,
    Members,
    OpKind,
    RunKind,
    SendMode,
)
from simspt.kernels.goal import CALC, FIRST_COLLECTIVE_TAG, RECV, SEND
from simspt.machine.fabric import collective_messages
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, group_ids, lookup, offsets, starts_run
from simspt.support.errors import InputError
from simspt.support.outputs import Output, writing
from simspt.support.progress import stage


@dataclass(frozen=True, eq=False)
class Statements(Table):
    op: Array = column(np.int32)  # The operation that it stands for, which gives its rank.
    verb: Array = column(np.uint8, CALC)
    amount: Array = column(np.int64, 0)
    peer: Array = column(np.int32, 0)
    tag: Array = column(np.int32, 0)


@dataclass(frozen=True)
class Schedule:
    statements: Statements
    edges: Edges  # Between statements.
    cpu: Array  # By operation.
    nic: Array
    warnings: list[str] = field(default_factory=list)


def _unordered(graph: Graph) -> Schedule:
    sends, receives, count = graph.sends, graph.receives, len(graph.ops)
    verb, amount = np.full(count, CALC), np.rint(graph.ops.work).astype(np.int64)
    peer, tag = np.zeros((2, count), np.int32)
    verb[sends.post], amount[sends.post] = SEND, sends.size
    peer[sends.post], tag[sends.post] = sends.dest, sends.tag
    verb[receives.post], amount[receives.post] = RECV, _room(graph)
    peer[receives.post] = np.where(receives.any_source, ANY, receives.source)
    tag[receives.post] = np.where(receives.any_tag, ANY, receives.tag)
    statements = Statements(np.arange(count), verb, amount, peer, tag)
    if graph.kind is RunKind.TASKS:
        return Schedule(statements, graph.edges, _task_cpus(graph), np.zeros(count, int))
    return Schedule(statements, graph.edges, graph.origins.cpu, graph.origins.nic)


def _room(graph: Graph) -> Array:
    """The size of each receive: its message's, or else the largest that its rank is sent."""
    sends, receives = graph.sends, graph.receives
    largest = np.zeros(graph.ranks, np.int64)
    np.maximum.at(largest, sends.dest, sends.size)
    send = match_messages(graph.threads, graph.ops, sends, receives)
    return np.where(send != NONE, lookup(sends.size, send), largest[graph.op_rank[receives.post]])


def _task_cpus(graph: Graph) -> Array:
    """A CPU for each named worker, and for each chain of the other tasks, so that none queues."""
    thread, edges = graph.ops.thread, graph.edges
    head, continued = np.arange(len(thread)), np.zeros(len(thread), bool)
    for source, target in zip(edges.source.tolist(), edges.target.tolist(), strict=True):
        if not (thread[source] or thread[target] or continued[source]) and head[target] == target:
            head[target], continued[source] = source, True
    while (head[head] != head).any():
        head = head[head]
    return group_ids(np.where(thread > 0, -thread, head))[0]


class _ProgramLowering:
    """Statement i is the computation of operation i, and statement n + i the end of its call."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.count = graph, 0
        self.parts: list[Statements] = []
        self.links: list[Edges] = []
        self.warnings: list[str] = []

    def lower(self, machine: Machine) -> Schedule:
        graph, every = self.graph, np.arange(len(self.graph.ops))
        self._add(Statements(every, amount=np.rint(graph.ops.work)))
        self._add(Statements(every, amount=np.rint(self._kept_time())))
        self._link(every, self._end(every))
        later = every[~graph.opens_thread]
        self._link(self._end(later - 1), later)
        self._link_threads()
        self._add_collectives(machine, first_tag=self._add_messages())
        first_thread = offsets(graph.threads.rank, graph.ranks)
        cpu = graph.ops.thread - first_thread[graph.op_rank]
        statements, edges = self._without_empty_ends()
        return Schedule(statements, edges, cpu, np.zeros_like(cpu), self.warnings)

    def _end(self, op: Array) -> Array:
        return len(self.graph.ops) + op

    def _add(self, statements: Statements) -> Array:
        self.parts.append(statements)
        self.count += len(statements)
        return np.arange(self.count - len(statements), self.count)

    def _link(self, source: Array, target: Array, kind: Array | int = EdgeKind.AFTER_END) -> None:
        self.links.append(Edges(source, target, np.asarray(kind)))

    def _kept_time(self) -> Array:
        """Calls whose partners GOAL cannot show become computation of their recorded length."""
        graph = self.graph
        if not graph.timed:
            return np.zeros(len(graph.ops))
        kept = graph.ops.kind != OpKind.MPI
        kept[graph.edges.target[graph.edges.kind == EdgeKind.WAKES]] = False
        kept[graph.members.post] = kept[graph.holds.acquire] = False
        time = np.where(kept, graph.ops.end - graph.ops.start, 0)
        return time + self._transfer_time()

    def _transfer_time(self) -> Array:
        """That of file and one-sided calls, less their waiting for others."""
        graph, members, accesses = self.graph, self.graph.members, self.graph.accesses
        moves = graph.uses_storage
        moves[accesses.post] = moves[accesses.done[accesses.done != NONE]] = True
        moves[graph.receives.done[graph.receives.done != NONE]] = False
        moves &= graph.ops.kind == OpKind.MPI
        if moves.any():
            self.warnings.append(
                "GOAL has no one-sided or file calls. They became calcs of their recorded length, "
                "which no other network changes."
            )
        all_in = np.zeros(int(members.collective.max(initial=-1)) + 1)
        np.maximum.at(all_in, members.collective, graph.ops.start[members.post])
        since, awaited = graph.ops.start.copy(), members.take(members.done != NONE)
        np.maximum.at(since, awaited.done, all_in[awaited.collective])
        return np.where(moves, graph.ops.end - since, 0).clip(min=0)

    def _link_threads(self) -> None:
        graph, edges = self.graph, self.graph.edges
        source = np.where(edges.kind == EdgeKind.AFTER_END, self._end(edges.source), edges.source)
        wakes = edges.kind == EdgeKind.WAKES
        target = np.where(wakes, self._end(edges.target), edges.target)
        self._link(source, target, np.where(wakes, EdgeKind.AFTER_END, edges.kind))
        holds = graph.holds.take(~graph.holds.shared)
        if len(graph.holds) > len(holds) or (len(holds) and not graph.timed):
            self.warnings.append("GOAL has no locks. Shared or untimed ones were left out.")
        if graph.timed:  # The others are granted in their recorded order.
            order = np.lexsort((holds.acquire, graph.ops.end[holds.acquire], holds.lock))
            release, acquire = holds.release[order][:-1], holds.acquire[order][1:]
            follows = ~starts_run(holds.lock[order])[1:]
            is_local = graph.op_rank[release] == graph.op_rank[acquire]
            if (follows & ~is_local).any():
                self.warnings.append("GOAL has no locks. Those between ranks were left out.")
            follows &= is_local
            self._link(release[follows], self._end(acquire[follows]))

    def _post(self, statements: Statements, done: Array) -> None:
        """Issue each from its call, and have the call `done` wait for it."""
        added, awaited, blocking = self._add(statements), done != NONE, done == statements.op
        self._link(statements.op, added)
        self._link(added[awaited], self._end(done[awaited]))
        self._link(added[~blocking], self._end(statements.op[~blocking]), EdgeKind.AFTER_START)

    def _add_messages(self) -> int:
        """Receives name the sender that they had. Returns the first tag that is still free."""
        graph = self.graph
        receives = graph.receives.take(graph.receives.send != NONE)
        receives = receives.take(np.argsort(receives.send))
        sends = graph.sends.take(receives.send)
        if graph.unmatched:
            self.warnings.append(f"Left out {graph.unmatched:,} unmatched sends and receives.")
        plain = len(np.unique(sends.comm)) < 2 and ((sends.tag >= 0) & (sends.tag < 2**30)).all()
        tag = sends.tag if plain else group_ids(sends.comm, sends.tag)[0]
        # A send that did not wait for its receiver must not do so in LogGOPSim, or it may deadlock.
        early = graph.ops.end[sends.done] < graph.ops.start[receives.post]
        done = np.where(early | (sends.mode == SendMode.BUFFERED), NONE, sends.done)
        self._post(Statements(sends.post, np.array(SEND), sends.size, sends.dest, tag), done)
        source = graph.op_rank[sends.post]
        posted = Statements(receives.post, np.array(RECV), sends.size, source, tag)
        order = np.argsort(receives.post, kind="stable")
        self._post(posted.take(order), receives.done[order])
        return max(FIRST_COLLECTIVE_TAG, int(tag.max(initial=0)) + 1)

    def _add_collectives(self, machine: Machine, first_tag: int) -> None:
        members = self.graph.members
        bounds = offsets(members.collective, int(members.collective.max(initial=-1)) + 1)
        for number, (first, stop) in enumerate(pairwise(bounds.tolist())):
            group = members.take(np.arange(first, stop))
            if group.kind[0] == CollectiveKind.THREAD_BARRIER:
                last = self._add(Statements(group.post[:1])).repeat(len(group))
                self._link(group.post, last)
            else:
                last = self._add_rounds(group, machine, first_tag + number)
            awaited = group.done != NONE
            self._link(last[awaited], self._end(group.done[awaited]))

    def _add_rounds(self, group: Members, machine: Machine, tag: int) -> Array:
        """Each step of a member ends in an empty calc, which the next needs. Returns the last."""
        rank, root = self.graph.op_rank[group.post], int(group.is_root.argmax())
        size = round(float(group.size.mean()))
        rounds = collective_messages(machine, group.kind[0], len(group), size, root)
        own, other = np.append(rounds.source, rounds.dest), np.append(rounds.dest, rounds.source)
        verb, sizes = np.repeat((SEND, RECV), len(rounds.step)), np.tile(rounds.size, 2)
        messages = self._add(Statements(group.post[own], verb, sizes, rank[other], np.array(tag)))
        turn, first = group_ids(own, np.tile(rounds.step, 2))
        member = own[first]
        joins = self._add(Statements(group.post[member]))
        self._link(np.where(starts_run(member), group.post[member], joins - 1)[turn], messages)
        self._link(messages, joins[turn])
        last = group.post.astype(np.int64)
        np.maximum.at(last, member, joins)
        return last

    def _without_empty_ends(self) -> tuple[Statements, Edges]:
        """Where a call keeps no time, the next computation can stand for its end."""
        statements, edges = Statements.concatenate(self.parts), Edges.concatenate(self.links)
        graph, every = self.graph, np.arange(len(self.graph.ops))
        merged = (statements.amount[self._end(every)] == 0) & ~np.roll(graph.opens_thread, -1)
        merged[graph.edges.source[graph.edges.kind == EdgeKind.AFTER_END]] = False
        stands_for = np.arange(len(statements))
        stands_for[self._end(every[merged])] = every[merged] + 1
        kept = stands_for == np.arange(len(statements))
        index = (np.cumsum(kept) - 1)[stands_for]
        edges = Edges(index[edges.source], index[edges.target], edges.kind)
        edges = edges.take(edges.source != edges.target)
        return statements.take(kept), edges.take(np.argsort(edges.target, kind="stable"))


def write_goal(graph: Graph, path: Path, machine: Machine) -> list[str]:
    """Returns warnings about what GOAL cannot hold. `machine` turns collectives into messages."""
    if (graph.op_rank[graph.edges.source] != graph.op_rank[graph.edges.target]).any():
        raise InputError("This run has a dependency between ranks, which GOAL cannot express.")
    schedule = _ProgramLowering(graph).lower(machine) if graph.ordered else _unordered(graph)
    rank = graph.op_rank[schedule.statements.op]
    edge_rank = rank[schedule.edges.target]
    order = np.argsort(schedule.statements.op, kind="stable")
    edge_order = np.argsort(edge_rank, kind="stable")
    bounds, edge_bounds = offsets(rank, graph.ranks), offsets(edge_rank, graph.ranks)
    label = np.empty(len(order), np.int64)
    label[order] = np.arange(1, len(order) + 1) - bounds[rank[order]]
    with (
        writing(path, Output.GOAL) as scratch,
        scratch.open("w", encoding="ascii", newline="\n") as file,
        stage("Writing GOAL", graph.ranks) as advance,
    ):
        file.write(f"num_ranks {graph.ranks}\n")
        for r in range(graph.ranks):
            file.write(f"\nrank {r} {{\n")
            file.writelines(_statements(schedule, order[bounds[r] : bounds[r + 1]]))
            edges = edge_order[edge_bounds[r] : edge_bounds[r + 1]]
            file.writelines(_dependencies(schedule.edges, edges, label))
            file.write("}\n")
            advance(1)
    return schedule.warnings


def _statements(schedule: Schedule, rows: Array) -> Iterator[str]:
    op, *fields = (values[rows] for values in schedule.statements.columns().values())
    columns = (values.tolist() for values in (*fields, schedule.cpu[op], schedule.nic[op]))
    for label, (verb, amount, peer, tag, cpu, nic) in enumerate(zip(*columns, strict=True), 1):
        units = f" cpu {cpu}" if cpu else ""
        if verb == CALC:
            yield f"l{label}: calc {amount}{units}\n"
            continue
        units += f" nic {nic}" if nic else ""
        message = f"send {amount}b to {peer}" if verb == SEND else f"recv {amount}b from {peer}"
        yield f"l{label}: {message} tag {tag if tag == ANY else tag % 2**32}{units}\n"


def _dependencies(edges: Edges, rows: Array, label: Array) -> Iterator[str]:
    targets, sources = label[edges.target[rows]].tolist(), label[edges.source[rows]].tolist()
    on_starts = (edges.kind[rows] == EdgeKind.AFTER_START).tolist()
    for later, earlier, on_start in zip(targets, sources, on_starts, strict=True):
        yield f"l{later} {'irequires' if on_start else 'requires'} l{earlier}\n"

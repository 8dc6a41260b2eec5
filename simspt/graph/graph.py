"""The read-only execution graph that every command works on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from simspt.graph import tables
from simspt.graph.sites import Site
from simspt.graph.tables import NONE, OpKind, RunKind
from simspt.support.arrays import Array, starts_run
from simspt.support.files import PathLike
from simspt.support.masking import masked, masked_line

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd


TABLES: dict[str, type[tables.Table]] = {
    "threads": tables.Threads,
    "ops": tables.Ops,
    "contexts": tables.Contexts,
    "sends": tables.Sends,
    "receives": tables.Receives,
    "members": tables.Members,
    "edges": tables.Edges,
    "holds": tables.Holds,
    "samples": tables.Samples,
    "origins": tables.Origins,
}


@dataclass(frozen=True)
class Notes:
    """What is known about a run beside its tables. All of it is JSON."""

    # format, command, host, mpi, date and the like
    provenance: Mapping[str, Any] = field(default_factory=dict)
    repairs: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Kinds of record that the graph leaves out, and how many of each.
    ignored: Mapping[str, int] = field(default_factory=dict)
    # The measured length, where the input states one that its operations do not show.
    span_ns: float | None = None
    # The probe's cost between a call's two timestamps; the rest is already out of `work`.
    probe_ns: float = 0.0
    sample_period_ns: float = 0.0

    def __post_init__(self) -> None:
        if command := self.provenance.get("command"):  # An older file may hold secrets in it.
            hidden = masked_line(command) if isinstance(command, str) else masked(command)
            object.__setattr__(self, "provenance", {**self.provenance, "command": hidden})
        for name in ("provenance", "ignored"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))
        for name in ("repairs", "warnings"):
            object.__setattr__(self, name, tuple(getattr(self, name)))


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """One run of a parallel program. It is checked when it is made, and never changes."""

    threads: tables.Threads
    ops: tables.Ops
    sites: tuple[Site, ...]
    contexts: tables.Contexts = field(default_factory=tables.Contexts.empty)
    sends: tables.Sends = field(default_factory=tables.Sends.empty)
    receives: tables.Receives = field(default_factory=tables.Receives.empty)
    members: tables.Members = field(default_factory=tables.Members.empty)
    edges: tables.Edges = field(default_factory=tables.Edges.empty)
    holds: tables.Holds = field(default_factory=tables.Holds.empty)
    samples: tables.Samples = field(default_factory=tables.Samples.empty)
    origins: tables.Origins = field(default_factory=tables.Origins.empty)
    kind: RunKind = RunKind.PROGRAM
    notes: Notes = field(default_factory=Notes)
    # Further recordings of the same command.
    repeats: tuple[Graph, ...] = ()

    def __post_init__(self) -> None:
        from simspt.graph.validation import validate

        validate(self)

    def __repr__(self) -> str:
        return f"<Graph: {self.ranks} ranks, {len(self.ops)} operations, {len(self.sites)} sites>"

    @property
    def recordings(self) -> tuple[Graph, ...]:
        """This recording and its repeats, each as a graph of its own."""
        return (replace(self, repeats=()), *self.repeats) if self.repeats else (self,)

    @property
    def ranks(self) -> int:
        return int(self.threads.rank[-1]) + 1

    @property
    def ordered(self) -> bool:
        """Whether each thread's operations follow each other, or only edges order them."""
        return self.kind is RunKind.PROGRAM

    @property
    def timed(self) -> bool:
        """Whether the operations carry measured timestamps."""
        return bool(len(self.ops)) and not np.isnan(self.ops.start[0])

    @property
    def span_ns(self) -> float | None:
        if self.notes.span_ns is None and self.timed:
            return float(self.ops.end.max() - self.work_start.min())
        return self.notes.span_ns

    @cached_property
    def op_rank(self) -> Array:
        return np.asarray(self.threads.rank[self.ops.thread])

    @cached_property
    def opens_thread(self) -> Array:
        """True for the first operation of each thread."""
        return starts_run(self.ops.thread)

    @property
    def is_call(self) -> Array:
        """True for the operations that end a burst of computation."""
        return ~np.isin(self.ops.kind, (OpKind.COMPUTE, OpKind.ENTER, OpKind.PAUSE))

    @property
    def work_start(self) -> Array:
        """When each operation's computation began, as measured."""
        ops = self.ops
        return np.where(self.opens_thread, ops.start - ops.work, np.roll(ops.end, 1))

    @cached_property
    def unmatched(self) -> int:
        """Sends and receives without a partner. A schedule is matched only by replaying it."""
        if not self.ordered:
            return 0
        matched = int(np.count_nonzero(self.receives.send != NONE))
        return len(self.sends) + len(self.receives) - 2 * matched

    def describe_op(self, op: int) -> str:
        """An operation in words, for error messages."""
        site = self.ops.site[op]
        name = self.sites[site].name if site != NONE else f"operation {op}"
        line = f" (line {self.origins.line[op]})" if len(self.origins) else ""
        return f"{name} on rank {self.threads.rank[self.ops.thread[op]]}{line}"

    def save(self, path: PathLike) -> None:
        """Write a `.sspt` file, atomically."""
        from simspt.graph.sspt import write_sspt

        write_sspt(self, path)

    def to_pandas(self, table: str = "operations") -> pd.DataFrame:
        """A copy of `operations`, `messages`, `collectives` or `sites`."""
        from simspt.graph.frames import frame

        return frame(self, table)

    def to_networkx(self) -> nx.DiGraph:
        """One node an operation, and one edge a dependency."""
        from simspt.graph.frames import digraph

        return digraph(self)

"""One recording's tables, and the one check that keeps kernels from following a bad index."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from simspt.graph import gpu_tables, profile_tables, tables
from simspt.graph.calls import Trait, sites_that
from simspt.graph.columns import Table, Tier, refuse_rows
from simspt.graph.sites import SITE_KINDS, Site
from simspt.graph.stacks import Stacks
from simspt.graph.tables import ANY, AccessKind, OpKind, RunKind
from simspt.support.arrays import NONE, Array, among, group_ids, is_one_of, lookup, starts_run
from simspt.support.errors import InputError
from simspt.support.masking import masked, masked_line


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
    # Of a grown run: the parameters of the machine that its source was recorded on.
    machine: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if command := self.provenance.get("command"):  # An older file may hold secrets in it.
            hidden = masked_line(command) if isinstance(command, str) else masked(command)
            object.__setattr__(self, "provenance", {**self.provenance, "command": hidden})
        for name in ("provenance", "ignored", "machine"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))
        for name in ("repairs", "warnings"):
            object.__setattr__(self, name, tuple(getattr(self, name)))


@dataclass(frozen=True, eq=False, repr=False)
class RecordedRun:
    """What is stored of one run. It is checked when it is made, and never changes."""

    threads: tables.Threads
    ops: tables.Ops
    sites: tuple[Site, ...]
    contexts: tables.Contexts = field(default_factory=tables.Contexts.empty)
    sends: tables.Sends = field(default_factory=tables.Sends.empty)
    receives: tables.Receives = field(default_factory=tables.Receives.empty)
    members: tables.Members = field(default_factory=tables.Members.empty)
    edges: tables.Edges = field(default_factory=tables.Edges.empty)
    holds: tables.Holds = field(default_factory=tables.Holds.empty)
    samples: profile_tables.Samples = field(default_factory=profile_tables.Samples.empty)
    origins: tables.Origins = field(default_factory=tables.Origins.empty)
    cpu_times: profile_tables.CpuTimes = field(default_factory=profile_tables.CpuTimes.empty)
    counters: profile_tables.Counters = field(default_factory=profile_tables.Counters.empty)
    paths: profile_tables.CallPaths = field(default_factory=profile_tables.CallPaths.empty)
    pools: tables.Pools = field(default_factory=tables.Pools.empty)
    workers: tables.Workers = field(default_factory=tables.Workers.empty)
    jobs: tables.Jobs = field(default_factory=tables.Jobs.empty)
    communicators: tables.CommunicatorRanks = field(default_factory=tables.CommunicatorRanks.empty)
    axes: tables.CartesianAxes = field(default_factory=tables.CartesianAxes.empty)
    member_sizes: tables.MemberSizes = field(default_factory=tables.MemberSizes.empty)
    accesses: tables.Accesses = field(default_factory=tables.Accesses.empty)
    stretches: tables.Stretches = field(default_factory=tables.Stretches.empty)
    device_work: gpu_tables.DeviceWork = field(default_factory=gpu_tables.DeviceWork.empty)
    group_transfers: gpu_tables.GroupTransfers = field(
        default_factory=gpu_tables.GroupTransfers.empty
    )
    kind: RunKind = RunKind.PROGRAM
    notes: Notes = field(default_factory=Notes)
    stacks: Stacks | None = None  # Never stored. It comes with the derived sites.

    def __post_init__(self) -> None:
        if not len(self.threads) or not len(self.ops):
            raise InputError("The run holds no operations.")
        filled = self.filled()
        lengths = {name: len(getattr(self, name)) for name in (*TABLES, "sites")}
        for name, table in filled.items():
            table.check(name, lengths)
        for names, check in _CHECKS:
            if filled.keys() & names:
                check(self)

    @property
    def ranks(self) -> int:
        return int(self.threads.rank[-1]) + 1

    @property
    def stored_sites(self) -> tuple[Site, ...]:
        return self.sites if self.stacks is None else self.sites[: self.stacks.first_site]

    @property
    def ordered(self) -> bool:
        """Whether each thread's operations follow each other, or only edges order them."""
        return self.kind is RunKind.PROGRAM

    @property
    def timed(self) -> bool:
        """Whether the operations carry measured timestamps."""
        return bool(len(self.ops)) and not np.isnan(self.ops.start[0])

    @property
    def has_call_times(self) -> bool:
        """Whether it is known what each call took of itself, as in a run grown from a timed one."""
        return self.timed or "in_call" in self.ops.columns()

    @property
    def span_ns(self) -> float | None:
        if self.notes.span_ns is None and self.timed:
            return float(self.ops.end.max() - self.began)
        return self.notes.span_ns

    @cached_property
    def op_rank(self) -> Array:
        first = self.thread_starts
        return self.threads.rank[self.ops.thread[first]].repeat(
            np.diff(first, append=len(self.ops))
        )

    @property
    def has_streams(self) -> bool:
        return bool((self.threads.kind == tables.ThreadKind.GPU_STREAM).any())

    @cached_property
    def on_stream(self) -> Array:
        """True for the operations of GPU streams, which are no processors."""
        is_stream = self.threads.kind == tables.ThreadKind.GPU_STREAM
        return lookup(is_stream, self.ops.thread, False)

    @cached_property
    def opens_thread(self) -> Array:
        """True for the first operation of each thread."""
        return starts_run(self.ops.thread)

    @cached_property
    def thread_starts(self) -> Array:
        """Those operations themselves."""
        return np.flatnonzero(self.opens_thread)

    @cached_property
    def job_ops(self) -> tuple[Array, Array]:
        """By job, its first operation and its last."""
        job, found = self.ops.job, np.full((2, len(self.jobs)), NONE)
        for row, side in zip(found, (starts_run(job), np.roll(starts_run(job), -1)), strict=True):
            op = np.flatnonzero(side & (job != NONE))
            row[job[op]] = op
        return found[0], found[1]

    @property
    def is_call(self) -> Array:
        """True for the operations that end a burst of computation."""
        return ~is_one_of(self.ops.kind, (OpKind.COMPUTE, OpKind.ENTER, OpKind.PAUSE))

    @property
    def uses_storage(self) -> Array:
        """True for the calls that work on a file, or that complete a request for one."""
        found = lookup(sites_that(Trait.USES_STORAGE, self.sites), self.ops.site, False)
        done = self.accesses.done[self.accesses.target == NONE]
        found[done[done != NONE]] = True
        return found

    @property
    def moves_files(self) -> Array:
        """True for those of them whose time depends on the storage, unlike opening a file."""
        files = self.accesses.take(self.accesses.target == NONE)
        syncs = lookup(sites_that(Trait.SYNCS_FILE, self.sites), self.ops.site, False)
        return np.asarray(among(len(self.ops), files.post, files.done) | (syncs & bool(len(files))))

    @cached_property
    def is_file_work(self) -> Array:
        """True for the operations whose work is a read or write, made without any call of MPI."""
        posts = among(len(self.ops), self.accesses.post[self.accesses.target == NONE])
        return np.asarray(posts & (self.ops.kind == OpKind.COMPUTE))

    @property
    def work_start(self) -> Array:
        """When each operation's computation began, as measured."""
        ops, first, began = self.ops, self.thread_starts, np.roll(self.ops.end, 1)
        began[first] = ops.start[first] - ops.work[first]
        return began

    @cached_property
    def began(self) -> float:
        """When the first computation did. No later one on a thread begins before its first."""
        first = self.thread_starts
        return float((self.ops.start[first] - self.ops.work[first]).min())

    @cached_property
    def unmatched(self) -> int:
        """Sends and receives without a partner. A schedule is matched only by replaying it."""
        if not self.ordered:
            return 0
        matched = int(np.count_nonzero(self.receives.send != NONE))
        return len(self.sends) + len(self.receives) - 2 * matched

    @property
    def essentials(self) -> list[str]:
        """The optional tables and columns in use that a replay must either model or refuse."""
        filled = self.filled()
        columns = [f"{name}.{each}" for name, table in filled.items() for each in table.columns()]
        return [name for name in (*filled, *columns) if TIERS[name] is Tier.ESSENTIAL]

    def with_op_columns(self, **columns: Array) -> Self:
        """With other times or marks. No other table depends on them, so none is checked again."""
        assert columns.keys() <= {"work", "start", "end", "echoed", "stored"}
        other = copy.copy(self)
        vars(other).pop("began", None)
        object.__setattr__(other, "ops", replace(self.ops, **columns))
        if columns.keys() - {"echoed", "stored"}:
            _check_times(other)
        return other

    def describe_op(self, op: int) -> str:
        """An operation in words, for error messages."""
        site = self.ops.site[op]
        name = self.sites[site].name if site != NONE else f"operation {op}"
        line = f" (line {self.origins.line[op]})" if len(self.origins) else ""
        return f"{name} on rank {self.threads.rank[self.ops.thread[op]]}{line}"

    def digest(self, prefix: bytes = b"") -> str:
        """SHA-256 of `prefix` and the tables. Journals store it, so what is empty adds nothing."""
        digest = hashlib.sha256(prefix)
        for name, table in self.filled().items():
            for column, values in table.columns().items():
                if table.tier is not Tier.CORE or table.specs()[column].tier is not Tier.CORE:
                    digest.update(f"{name}.{column}:{len(values)}".encode())
                digest.update(np.ascontiguousarray(values).view(np.uint8).data)
        return digest.hexdigest()

    def filled(self) -> dict[str, Table]:
        """The tables that have rows."""
        return {name: table for name in TABLES if len(table := getattr(self, name))}


TABLES: dict[str, type[Table]] = {
    part.name: part.type
    for part in fields(RecordedRun)
    if isinstance(part.type, type) and issubclass(part.type, Table)
}
# Of every table and column, named as in "ops" and "ops.job".
TIERS = {name: table.tier for name, table in TABLES.items()} | {
    f"{name}.{column}": spec.tier
    for name, table in TABLES.items()
    for column, spec in table.specs().items()
}


def _refuse_ops(run: RecordedRun, bad: Array, ops: Array | None, problem: str) -> None:
    if bad.any():
        op = int(bad.argmax() if ops is None else ops[bad.argmax()])
        raise InputError(f"Invalid graph: {run.describe_op(op)} {problem}.")


def _counts_up(values: Array) -> Array:
    step = np.diff(values, prepend=-1)
    return np.asarray((values >= 0) & ((step == 0) | (step == 1)))


def _check_layout(run: RecordedRun) -> None:
    unknown = np.array([site.kind not in SITE_KINDS for site in run.stored_sites])
    refuse_rows(unknown, "sites", "is of an unknown kind. A newer simspt may know it")
    if len({site.id for site in run.sites}) != len(run.sites):
        raise InputError("Invalid graph: two sites share an id.")
    refuse_rows(~_counts_up(run.threads.rank), "threads", "skips a rank or is out of order")
    refuse_rows(run.ops.thread[1:] < run.ops.thread[:-1], "ops", "is not sorted by thread", 1)
    refuse_rows(run.threads.process < 0, "threads", "has a negative process")
    for name, tree in (("contexts", run.contexts), ("paths", run.paths)):
        refuse_rows(tree.parent >= np.arange(len(tree)), name, "comes before its parent")
    refuse_rows(run.ops.visits < 0, "ops", "has a negative count of visits")
    refuse_rows(run.samples.count < 1, "samples", "counts nothing")
    refuse_rows(run.edges.size < 0, "edges", "has a negative size")
    if len(run.origins) not in (0, len(run.ops)):
        raise InputError("Invalid graph: only some operations have an origin.")
    refuse_rows((run.origins.cpu < 0) | (run.origins.nic < 0), "origins", "has a negative unit")


def _check_times(run: RecordedRun) -> None:
    ops = run.ops
    if not 0 <= ops.work.min() <= ops.work.max() < np.inf:
        bad_work = ~(np.isfinite(ops.work) & (ops.work >= 0))
        _refuse_ops(run, bad_work, None, "has a negative or missing computation time")
    for name in {"in_call", *tables.LEEWAYS} & ops.columns().keys():
        values = getattr(ops, name)
        _refuse_ops(run, ~(np.isfinite(values) & (values >= 0)), None, f"has a negative {name}")
    if not run.timed:
        _refuse_ops(run, ~np.isnan(ops.start), None, "has a timestamp where others have none")
        return
    if not run.ordered:
        raise InputError("Invalid graph: timestamps need operations in program order.")
    _refuse_ops(run, ~(np.isfinite(ops.start) & np.isfinite(ops.end)), None, "lacks a timestamp")
    _refuse_ops(run, ops.end < ops.start, None, "ends before it starts")
    too_soon = np.append(False, ops.start[1:] < ops.end[:-1]) & ~run.opens_thread
    _refuse_ops(run, too_soon, None, "starts before the previous call ends")


def _check_completion(run: RecordedRun, post: Array, done: Array) -> None:
    later = np.flatnonzero((done != NONE) & (done != post))
    post, done = post[later], done[later]
    posting, completing = run.ops.thread.take(post), run.ops.thread.take(done)
    moved = np.flatnonzero(posting != completing)
    elsewhere = run.threads.rank[posting[moved]] != run.threads.rank[completing[moved]]
    _refuse_ops(run, elsewhere, post[moved], "is completed on another rank")
    early = (posting == completing) & (done < post)
    _refuse_ops(run, early, post, "is completed before it is posted")


def _check_messages(run: RecordedRun) -> None:
    sends, receives = run.sends, run.receives
    nowhere = (sends.dest < 0) | (sends.dest >= run.ranks)
    _refuse_ops(run, nowhere, sends.post, "sends to a rank that does not exist")
    _refuse_ops(run, sends.size < 0, sends.post, "sends a negative size")
    nobody = (receives.source < ANY) | (receives.source >= run.ranks)
    _refuse_ops(run, nobody, receives.post, "receives from a rank that does not exist")
    _check_completion(run, sends.post, sends.done)
    _check_completion(run, receives.post, receives.done)
    matched = receives.take(receives.send != NONE)
    send, post = matched.send.astype(np.intp), matched.post
    if np.count_nonzero(among(len(sends), send)) < len(send):
        _refuse_ops(run, np.bincount(send) > 1, sends.post, "is received twice")
    astray = sends.dest[send] != run.op_rank[post]
    _refuse_ops(run, astray, post, "takes a message meant for another rank")


def _check_collectives(run: RecordedRun) -> None:
    members = run.members
    refuse_rows(~_counts_up(members.collective), "members", "is not sorted by collective")
    differs = starts_run(members.kind) & ~starts_run(members.collective)
    _refuse_ops(run, differs, members.post, "meets another kind of collective on other ranks")
    _refuse_ops(run, members.size < 0, members.post, "has a negative size")
    _check_completion(run, members.post, members.done)
    sizes = run.member_sizes
    refuse_rows((sizes.dest < ANY) | (sizes.dest >= run.ranks), "member_sizes", "names no rank")
    refuse_rows(sizes.size < 0, "member_sizes", "has a negative size")


def _check_holds(run: RecordedRun) -> None:
    holds, thread = run.holds, run.ops.thread
    refuse_rows(holds.lock < 0, "holds", "has a negative lock")
    astray = (thread[holds.acquire] != thread[holds.release]) | (holds.release <= holds.acquire)
    _refuse_ops(run, astray, holds.acquire, "is not released later on the same thread")


def _check_usage(run: RecordedRun) -> None:
    times = run.cpu_times
    spent = np.array([each for each in times.columns().values() if each.dtype == float])
    is_time = np.isfinite(spent) & (spent >= 0)
    refuse_rows(~is_time.all(0), "cpu_times", "has a negative or missing time")
    too_long = times.system > times.running
    refuse_rows(too_long, "cpu_times", "is in the system for longer than it runs")
    for name, values in run.counters.columns().items():
        is_wrong = ((values < 0) | np.isinf(values)) & (name != "site")
        refuse_rows(is_wrong, "counters", f"has negative or infinite {name}")


def _check_jobs(run: RecordedRun) -> None:
    ops, workers = np.flatnonzero(run.ops.job != NONE), run.workers
    pair, first = group_ids(
        np.concatenate([workers.pool, run.jobs.pool[run.ops.job[ops]]]),
        np.concatenate([workers.thread, run.ops.thread[ops]]),
    )
    outsider = first[pair[len(workers) :]] >= len(workers)
    _refuse_ops(run, outsider, ops, "is in a job, but its thread is no worker of that pool")
    first, last = run.job_ops
    is_split = np.bincount(run.ops.job[ops], minlength=len(first)) != last - first + 1
    is_split |= run.ops.thread[first] != run.ops.thread[last]
    refuse_rows(is_split, "jobs", "is not one run of a thread's operations")
    refuse_rows(
        np.bincount(pair[: len(workers)])[pair[: len(workers)]] > 1, "workers", "is there twice"
    )


def _check_communicators(run: RecordedRun) -> None:
    comms, axes = run.communicators, run.axes
    for name, comm in (("communicators", comms.comm), ("axes", axes.comm)):
        refuse_rows(np.diff(comm, prepend=comm[:1]) < 0, name, "is not sorted by comm")
    refuse_rows((comms.rank < 0) | (comms.rank >= run.ranks), "communicators", "names no rank")
    pair, first = group_ids(comms.comm, comms.rank)
    refuse_rows(first[pair] != np.arange(len(comms)), "communicators", "repeats a rank")
    refuse_rows(axes.extent < 1, "axes", "has no extent")
    opens = starts_run(axes.comm)
    cells = np.multiply.reduceat(axes.extent, np.flatnonzero(opens), dtype=float)
    ranks = np.searchsorted(comms.comm, axes.comm, "right") - np.searchsorted(comms.comm, axes.comm)
    misfit = cells[opens.cumsum() - 1] != ranks
    refuse_rows(misfit, "axes", "is of a grid that does not fit its ranks")


def _check_accesses(run: RecordedRun) -> None:
    accesses, target = run.accesses, run.accesses.target
    is_file = is_one_of(accesses.kind, (AccessKind.READ, AccessKind.WRITE))
    astray = np.where(is_file, target != NONE, (target < 0) | (target >= run.ranks))
    _refuse_ops(run, astray, accesses.post, "has a target that does not fit its access")
    _refuse_ops(run, accesses.size < 0, accesses.post, "moves a negative size")
    _check_completion(run, accesses.post, accesses.done)


def _check_stretches(run: RecordedRun) -> None:
    each = run.stretches
    is_positive = np.isfinite(each.weight) & (each.weight > 0)
    refuse_rows(~is_positive, "stretches", "has no positive weight")
    in_order = (each.shortest >= 0) & (each.shortest <= each.mean) & (each.mean <= each.longest)
    refuse_rows(~in_order, "stretches", "has a mean outside its shortest and longest")


# Each runs if one of its tables has rows.
_CHECKS = (
    ({"ops"}, _check_layout),
    ({"ops"}, _check_times),
    ({"sends", "receives"}, _check_messages),
    ({"members"}, _check_collectives),
    ({"holds"}, _check_holds),
    ({"cpu_times", "counters"}, _check_usage),
    ({"jobs"}, _check_jobs),
    ({"communicators", "axes"}, _check_communicators),
    ({"accesses"}, _check_accesses),
    ({"stretches"}, _check_stretches),
)

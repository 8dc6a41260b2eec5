"""All processor time, split into computation and seven overheads; and the POP efficiencies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.explain.execution import Episode, Execution
from simspt.analysis.explain.host_waits import waits_of
from simspt.analysis.explain.ledger import Ledger
from simspt.analysis.explain.waiting import Waits
from simspt.analysis.pooling import mean, mean_table
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.graph.thread_names import is_profiled
from simspt.kernels.steps import Loss, Pattern
from simspt.machine.machine import Machine, network_of, resolve_machine
from simspt.support.arrays import NONE, Array, is_one_of, lookup
from simspt.support.units import NS_PER_S

_PASSED_ON = 0.95
CATEGORIES = (
    "computation",
    "load_imbalance",
    "insufficient_parallelism",
    "synchronisation",
    "communication",
    "contention",
    "storage",
    "waiting_for_cores",
)


@dataclass(frozen=True)
class LostCycles:
    """Seconds. Each table has a column for each category, as in `load_imbalance_s`."""

    total: dict[str, float]
    by_rank: pd.DataFrame
    by_region: pd.DataFrame


class TimeSpent(NamedTuple):
    """Sums over steps. The first two have a row for each category, and are in seconds."""

    by_lane: Array
    by_context: Array  # The first is for what has none.
    useful: Array  # By lane.
    busy: Array  # By lane: all that a free network and better dependencies would leave.

    @classmethod
    def of(cls, run: Episode, waits: Waits, losses: Array) -> "TimeSpent":
        steps, lanes, contexts = run.steps, len(run.steps.rank), len(run.graph.contexts)
        by_lane, by_context = (np.zeros((len(CATEGORIES), n)) for n in (lanes, contexts + 1))
        labelled = [(by_lane, steps.lane)]
        if contexts:
            context = lookup(run.ledger.labels.context, lookup(run.ledger.group, steps.op))
            labelled.append((by_context, context + 1))
        for category, step, time in _parts(run, waits, losses):
            for totals, label in labelled if time.any() else ():
                added = np.bincount(label[step], time, totals.shape[1]) / NS_PER_S
                totals[CATEGORIES.index(category)] += added
        return cls(by_lane, by_context, *_useful_and_busy(run))

    def then(self, other: "TimeSpent") -> "TimeSpent":
        return TimeSpent(*map(np.add, self, other))


def lost_cycles(run: Execution) -> LostCycles:
    spent = TimeSpent.of(run, waits := waits_of(run), waits.losses())
    return lost_tables(run.graph, run.ledger, run.steps.rank, spent)


def lost_tables(graph: Graph, ledger: Ledger, rank: Array, spent: TimeSpent) -> LostCycles:
    """`rank` goes by lane."""
    by_lane = dict(zip(CATEGORIES, spent.by_lane, strict=True))
    ranks = {"rank": np.arange(graph.ranks), "processors": np.bincount(rank)}
    by_rank = {f"{name}_s": np.bincount(rank, time) for name, time in by_lane.items()}
    return LostCycles(
        {name: float(time.sum()) for name, time in by_lane.items()},
        pd.DataFrame(ranks | by_rank),
        _region_tree(graph, ledger, spent.by_context.T[1:].copy()),
    )


def _parts(run: Episode, waits: Waits, losses: Array) -> Iterator[tuple[str, Array | slice, Array]]:
    steps, (in_work, off_core) = run.steps, run.off_core
    yield "computation", slice(None), steps.called - steps.begin - in_work
    yield "waiting_for_cores", slice(None), in_work + off_core
    for loss, share in zip(Loss, losses.T, strict=True):
        yield loss.name.lower(), waits.step, waits.time * share
    in_call = steps.end - steps.ready - off_core
    in_call[steps.queued_step] -= steps.queued_time
    yield "contention", steps.queued_step, steps.queued_time
    paused = _paused(run)
    yield "contention", paused, in_call[paused]
    yield "synchronisation", steps.synchronises, in_call[steps.synchronises]
    stores = run.stores
    yield "storage", stores, in_call[stores]
    in_call[paused | steps.synchronises | stores] = 0
    yield "communication", slice(None), in_call


def _region_tree(graph: Graph, ledger: Ledger, times: Array) -> pd.DataFrame:
    """Each region with all that is inside it, under its parent; the longest sibling first."""
    contexts = graph.contexts
    parents = contexts.parent.tolist()
    for child in np.flatnonzero(contexts.parent != NONE)[::-1]:
        times[parents[child]] += times[child]
    total = times.sum(axis=1)
    children: dict[int, list[int]] = {}
    for context in np.argsort(-total, kind="stable")[: np.count_nonzero(total > 0)].tolist():
        children.setdefault(parents[context], []).append(context)
    rows, pending = [], [(root, 0) for root in reversed(children.get(NONE, []))]
    while pending:
        context, depth = pending.pop()
        inner = children.get(context, [])
        # A profiler's trace has dozens of frames that only call the next.
        if not (is_profiled(graph) and inner and total[inner[0]] > _PASSED_ON * total[context]):
            rows.append((context, depth))
            depth += 1
        pending += [(child, depth) for child in reversed(inner)]
    order, depths = np.array(rows, int).reshape(-1, 2).T
    columns = {f"{name}_s": time for name, time in zip(CATEGORIES, times[order].T, strict=True)}
    return ledger.table(contexts.site[order], depth=depths, **columns).drop(columns="kind")


def mean_regions(trees: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """A region is the same in two recordings if those around it are too."""
    if len(trees) == 1:
        return trees[0]
    table = mean_table([t.assign(path=_paths(t)) for t in trees], ["path"], depth="first")
    total = dict(zip(table["path"], table.filter(regex="_s$").sum(axis=1), strict=True))
    places = [[(-total[p[:n]], p[:n]) for n in range(1, len(p) + 1)] for p in table["path"]]
    order = sorted(range(len(table)), key=places.__getitem__)
    return table.iloc[order].drop(columns="path").reset_index(drop=True)


def _paths(tree: pd.DataFrame) -> list[tuple[str, ...]]:
    paths: list[tuple[str, ...]] = [()]
    for region, depth in zip(tree["id"], tree["depth"], strict=True):
        paths.append((*paths[-1][:depth], region))
    return paths[1:]


def on_ideal_network(change: Change, machine: Machine) -> Change:
    """The what-if with the same processors, and with every message free."""
    return replace(change, machine=with_free_messages(machine))


def needs_no_network(replay: Replay) -> bool:
    """Whether the ideal one surely changes nothing, and no reading moves the run time itself."""
    graph = replay.graph
    tables = graph.sends, graph.members, graph.accesses, graph.device_work, graph.stretches
    if any(map(len, tables)) or graph.ranks > 1 or not graph.timed or replay.sampler:
        return False
    kinds = OpKind.COMPUTE, OpKind.ENTER, OpKind.SYNC, OpKind.BEGIN, OpKind.PAUSE
    return bool(is_one_of(graph.ops.kind, kinds).all())


def with_free_messages(machine: Machine) -> Machine:
    ideal = vars(network_of(resolve_machine("ideal")))
    return machine.changed(**ideal, name="ideal", node=None, chosen_algorithms=())


def _useful_and_busy(run: Episode) -> tuple[Array, Array]:
    """A late start and a tracer's pauses are not useful, yet they are no dependency either.

    As in POP's published figures, they count against transfer and not against serialisation.
    So do storage and waiting for a core.
    """
    steps, off_core = run.steps, run.off_core[0]
    useful = np.bincount(steps.lane, steps.called - steps.begin - off_core)
    held = _paused(run) | (steps.pattern == Pattern.START)
    busy = useful + np.bincount(steps.lane[held], (steps.end - steps.called)[held], len(useful))
    stores = run.stores
    busy += np.bincount(steps.lane, off_core) if off_core.any() else 0
    busy += np.bincount(steps.lane[stores], (steps.end - steps.ready)[stores], len(useful))
    return useful, busy


def efficiencies(spent: TimeSpent, run_time: float, ideal_time: float) -> dict[str, float]:
    """POP's multiplicative scheme, over processors."""
    useful, busy = spent.useful, spent.busy
    communication = _ratio(useful.max(), run_time)
    # A replay on the ideal network can find a worse order; the order at hand is still possible.
    serialisation = _ratio(busy.max(), min(ideal_time, run_time))
    return {
        "parallel": _ratio(useful.mean(), run_time),
        "load_balance": _ratio(useful.mean(), useful.max()),
        "communication": communication,
        "serialisation": serialisation,
        "transfer": _ratio(communication, serialisation),
    }


def mean_efficiencies(
    rates: Sequence[dict[str, float]], run_times: Sequence[float]
) -> dict[str, float]:
    """Ratios of mean times, which still multiply out as means of ratios would not."""
    if len(rates) == 1:
        return rates[0]
    useful, most_useful, ideal = (
        mean(each[name] * time for each, time in zip(rates, run_times, strict=True))
        for name in ("parallel", "communication", "transfer")
    )
    return {
        "parallel": _ratio(useful, mean(run_times)),
        "load_balance": _ratio(useful, most_useful),
        "communication": _ratio(most_useful, mean(run_times)),
        "serialisation": _ratio(most_useful, ideal),
        "transfer": _ratio(ideal, mean(run_times)),
    }


def _ratio(part: float, whole: float) -> float:
    """Where there is no time to lose, none is lost."""
    return min(float(part / whole), 1.0) if whole else 1.0


def _paused(run: Episode) -> Array:
    return lookup(run.traits.kind == OpKind.PAUSE, run.steps.op, False)

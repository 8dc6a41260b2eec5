"""The runs that growth learns from, reduced to work and dependencies."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from simspt.engine.anchor.cores import recorded_cores, without_waits_for_cores
from simspt.engine.lower.mpi import MpiLowering
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import CpuTimes
from simspt.graph.tables import OpKind
from simspt.graph.weights import refuse_weights
from simspt.graph.window import trim
from simspt.growth.obstacles import refusal
from simspt.growth.series import ScalingKind
from simspt.support.arrays import NONE, among, starts_run
from simspt.support.errors import InputError, about_option

_SHRINKS = -0.35  # The exponent of the ranks in a rank's work.
_SHARED_CALLS = 0.5  # Two runs of one program make most of their calls at the same sites.


def check_runs(runs: Sequence[Graph]) -> None:
    """They have one table of sites, and the largest is last."""
    largest = runs[-1]
    for run in runs:
        known = run.notes.provenance
        if not run.ordered:
            raise refusal(
                "A schedule or a task graph has no ranks that play one program",
                "Give a recording or a trace of an MPI program",
            )
        if known.get("partial"):
            raise InputError(f"The run on {run.ranks:,} ranks was cut short. Record it again.")
        if known.get("grown"):
            raise InputError("One of the runs was itself grown. Give the runs that it came from.")
        if difference := _difference(run, largest):
            raise InputError(
                f"The runs on {run.ranks:,} and {largest.ranks:,} ranks are of different programs: "
                f"{difference}. Give runs of one program."
            )
    problems: dict[int, object] = {}
    for run in runs:
        problem = dict(run.notes.provenance.get("parameters") or {})
        if problems.setdefault(run.ranks, problem) != problem:
            raise InputError(
                f"Two runs on {run.ranks:,} ranks have different parameters. Give runs in which "
                "the problem stays the same, or grows with the ranks."
            )
    if largest.ranks < 2:
        raise refusal("One rank shows nothing of how ranks work together", "Record it on several")


def _difference(run: Graph, largest: Graph) -> str:
    designs = [each.notes.provenance.get("design") for each in (run, largest)]
    if designs[0] != designs[1]:
        return "they come from different models"
    programs = [_program(each) for each in (run, largest)]
    if all(programs) and programs[0] != programs[1] and not _has_same_calls(run, largest, 0.9):
        return f"{programs[0]} and {programs[1]}"
    return "" if _has_same_calls(run, largest, _SHARED_CALLS) else "their calls have other sites"


def _program(run: Graph) -> str:
    return str(run.notes.provenance.get("executable") or "").rpartition("/")[2]


def _has_same_calls(run: Graph, largest: Graph, share: float) -> bool:
    """The larger run may have more, as its ranks have more roles."""
    own, theirs = (each.ops.site[each.ops.kind == OpKind.MPI] for each in (run, largest))
    return not len(own) or bool(np.isin(own, theirs).mean() >= share)


def is_written(run: Graph) -> bool:
    """Whether its times were stated, and not measured."""
    return not run.timed and run.notes.provenance.get("clock") != "cpu"


def scaling_of(runs: Sequence[Graph], stated: ScalingKind | None) -> ScalingKind:
    """Several runs show whether a rank's work is nearer to shrinking or to staying."""
    first, last = runs[0], runs[-1]
    if first.ranks == last.ranks:
        if stated is None:
            raise InputError(
                "One run does not show how work changes with the ranks. Give runs on other numbers "
                "of ranks too, or say --scaling weak (each rank's work stays) or --scaling strong "
                "(the whole problem stays)."
            )
        return stated
    before, after = (_work_of_a_rank(trim(run)) + 1 for run in (first, last))
    exponent = np.log(after / before) / np.log(last.ranks / first.ranks)
    if stated and (exponent < 2 * _SHRINKS if stated == "weak" else exponent > _SHRINKS / 3):
        with about_option("scaling"):
            raise InputError(
                f"These runs do not scale that way: from {first.ranks:,} to {last.ranks:,} ranks, "
                f"a rank's work goes to {after / before:.0%}. Leave the option out."
            )
    return stated or ("strong" if exponent < _SHRINKS else "weak")


def _work_of_a_rank(run: Graph) -> float:
    work = without_waits_for_cores(run).ops.work
    return float(np.median(np.bincount(run.op_rank, work)))


def has_clean_calls(run: Graph) -> bool:
    """Where ranks took turns on the cores, the times of calls tell of the scheduler alone."""
    cores, node = recorded_cores(run), run.threads.node
    if not run.timed or cores is None:
        return run.timed
    ranks = np.bincount(node[starts_run(run.threads.rank)], minlength=node.max() + 1)
    return bool((ranks[node] <= cores).all())


def settled(run: Graph) -> Graph:
    """Without timestamps and waiting. Calls keep the time that they took beyond that."""
    refuse_weights(run, "Growing a run")
    replay = Replay.of(run, ReplayOptions())
    graph, lowering, untimed = replay.graph, replay.baseline.lowering, np.array(np.nan)
    assert isinstance(lowering, MpiLowering)
    files = graph.accesses.take(graph.accesses.target == NONE)
    in_call = lowering.own_time * ~among(len(graph.ops), files.post, files.done)
    in_call = in_call * has_clean_calls(run)
    return replace(
        graph,
        ops=replace(graph.ops, start=untimed, end=untimed, core=np.array(NONE), in_call=in_call),
        cpu_times=CpuTimes.empty(),
        notes=replace(graph.notes, span_ns=None, probe_ns=0.0),
    )

"""Where balancing, or running a serial part in parallel, applies."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.execution import Execution
from simspt.analysis.remedies.proposals import WORTHWHILE, Proposal, most_tried, names
from simspt.analysis.sites import ChangedWork
from simspt.engine.anchor.stages import Parts
from simspt.engine.cost.balancing import Balancing
from simspt.engine.cost.serial import Parallelising
from simspt.engine.scenario import Change, Fix, RemedyKind, Target
from simspt.graph.sites import PAGE_FAULTS, SYSTEM
from simspt.support.arrays import Array
from simspt.support.text import counted
from simspt.views.words import subject

_MOST_OF_IT = 0.5  # Of the site's time.
_FEW_BUSY = 0.25  # Of the other processors, beside a serial part.
_UNEVEN = 1.02
# A tracer's name for an OpenMP construct that is parallel already, or is the runtime's own work.
_OF_OPENMP = re.compile(r"!\$omp (?!master|masked|single)")
_DIVISIBLE = "The work must be divisible, and moving its data is not counted."


def work_proposals(
    run: Execution, path: CriticalPath, work: ChangedWork, targets: Mapping[str, Target]
) -> Iterator[Proposal]:
    """`targets` go by id. None can save more than its time on the path, less an even share."""
    graph = run.graph
    on_path = np.bincount(path.op, path.length * path.is_work, len(graph.ops))
    at_stake = work.by_site(on_path) - work.site_time / len(graph.threads)
    hopeful = [
        site_id
        for site_id, target in targets.items()
        if at_stake[target.site] > WORTHWHILE * run.timeline.run_time / 2
        and graph.sites[target.site].name not in (SYSTEM, PAGE_FAULTS)
        and target.visit is None
    ]
    hopeful.sort(key=lambda site_id: -at_stake[targets[site_id].site])
    balances = []
    for site_id in hopeful[: 2 * most_tried(len(graph.ops))]:
        if proposal := _balance(run, site_id, targets[site_id]):
            balances.append(proposal)
            yield proposal
        if proposal := _parallelise(run, site_id, targets[site_id]):
            yield proposal
    if len(balances) > 1:
        yield _all_together(balances)


def _balance(run: Execution, site_id: str, target: Target) -> Proposal | None:
    fix, moves = Fix(RemedyKind.BALANCE, (target,)), run.replay.moves
    move, time = moves.of(fix), moves.time_of(fix, run.change)
    assert isinstance(move, Balancing)
    if fix in run.change.remedies or time[move.op].sum() <= _MOST_OF_IT * time.sum():
        return None
    site, tiers = run.graph.sites[target.site], {"rank": move.ranks, "thread": move.threads}
    loads = {who: _heaviest(run, parts, time, who) for who, parts in tiers.items() if parts}
    uneven = [who for who, (load, _) in loads.items() if load > _UNEVEN]
    over = " and ".join(f"{who}s" for who in (loads if move.moves else uneven or loads))
    load, who = max(loads.values())
    how = f": {who} has {load:.2f} times the mean"
    if move.moves:
        how = " at each visit, since the longest part moves between them"
    advice = f"Balance {subject(site.kind, site.name)} over the {over}{how}."
    return Proposal(
        site.name, {site_id: str(fix.kind)}, Change(remedies=(fix,)), advice, _DIVISIBLE
    )


def _heaviest(run: Execution, parts: Parts, time: Array, kind: str) -> tuple[float, str]:
    """The greatest load as a multiple of the mean, and whose it is."""
    had = np.bincount(parts.part, time[parts.op])
    fair = np.bincount(parts.lane, parts.fair(had))
    load = np.bincount(parts.lane, had) / np.where(fair > 0, fair, np.inf)
    op = parts.op[parts.home[(parts.lane == load.argmax()).argmax()]]
    who = f"rank {run.graph.op_rank[op]}" if kind == "rank" else run.who(run.graph.ops.thread[op])
    return float(load.max()), who


def _all_together(balances: list[Proposal]) -> Proposal:
    together = names([each.name for each in balances])
    return Proposal(
        together,
        {site_id: kind for each in balances for site_id, kind in each.what_if.items()},
        sum((each.change for each in balances), Change()),
        f"Balance {together} together, as by a better division of the data.",
        _DIVISIBLE,
        simpler=balances,
    )


def _parallelise(run: Execution, site_id: str, target: Target) -> Proposal | None:
    fix, moves = Fix(RemedyKind.PARALLELISE, (target,)), run.replay.moves
    if _OF_OPENMP.match(run.graph.sites[target.site].name):
        return None
    if fix in run.change.remedies or not (time := moves.time_of(fix)).any():
        return None
    move, shared = moves.of(fix), moves.of(fix._replace(kind=RemedyKind.BALANCE))
    assert isinstance(move, Parallelising)
    assert isinstance(shared, Balancing)
    if shared.threads and time[shared.threads.op].sum() > _MOST_OF_IT * time.sum():
        return None  # Threads share it already, however unevenly.
    count, beside = (
        np.average(each, weights=time[move.op])
        for each in (move.processors(run.machine), move.beside)
    )
    if round(count) < 2 or beside > _FEW_BUSY * (count - 1):
        return None
    graph, site = run.graph, run.graph.sites[target.site]
    busiest = int(np.bincount(graph.ops.thread, time).argmax())
    over, alone = f"{counted(round(count), 'thread')}", "One thread runs it"
    if move.to_ranks:
        over, alone = f"all {graph.ranks:,} ranks", f"Rank {graph.threads.rank[busiest]} runs it"
    elif graph.ranks > 1:
        over += " of each rank"
    advice = (
        f"Run {subject(site.kind, site.name)} in parallel on {over}. {alone} while the others are "
        f"idle."
    )
    return Proposal(
        site.name, {site_id: str(fix.kind)}, Change(remedies=(fix,)), advice, _DIVISIBLE
    )

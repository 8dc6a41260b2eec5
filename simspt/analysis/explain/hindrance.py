"""Why a speedup does not pay: where the time that it saves turns into waiting, and for whom."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.waiting import site_of_waits
from simspt.engine.scenario import Change
from simspt.graph.tables import OpKind
from simspt.kernels.steps import Pattern
from simspt.support.arrays import NONE, Array, lookup
from simspt.support.text import listed, shorten

_MOST = 0.9  # Of some time: those that have this much of it stand for all.
_FEW = 3
_NOTABLE = 0.25  # Of the longest wait.
_WAIT = ["lane", "site", "pattern", "awaited"]


class _Crowd(NamedTuple):
    words: str
    is_one: bool


def hindrance(run: Execution, speedup: Change) -> str:
    """A clause such as "it runs on rank 0, which waits for rank 1". Empty if nothing shows."""
    faster = Execution(run.replay, run.change + speedup, run.by)
    before, after = (each.timeline.work_end - each.timeline.work_start for each in (run, faster))
    saved = (before - after).clip(0)
    if not saved.any():
        return ""
    if not run.graph.ordered:
        return f"it is off the critical path, which runs through {_held_up_by(faster)}"
    thread_saved = np.bincount(run.timeline.thread, saved)
    threads = _most_of(thread_saved)
    waits = _waits(faster).sub(_waits(run), fill_value=0)
    waits = waits[waits > 0].rename("time").reset_index()
    own = waits[waits["lane"].isin(_lanes_of(run, threads))]
    if not len(own := own if len(own) else waits):
        return ""
    places = [rows for _, rows in own.groupby(["site", "pattern"])]
    own, *others = sorted(places, key=lambda rows: -rows["time"].sum())
    where = _crowd(run, threads)
    if saved[run.graph.ops.job != NONE].sum() > saved.sum() / 2:
        where = _Crowd("the workers of a pool", False)
    elif others and (apart := _apart(faster, threads, own, others[0])):
        return f"it runs on {where.words}, and {apart}"
    return f"it runs on {where.words}, which {_waiting(faster, own, threads, where.is_one)}"


def _apart(run: Execution, threads: Array, first: pd.DataFrame, second: pd.DataFrame) -> str:
    """Who waits where, if some of `threads` wait in one place and the others in another."""
    if second["time"].sum() < _NOTABLE * first["time"].sum():
        return ""
    thread, crowds = lookup(run.timeline.thread, run.steps.op), []
    for waits in (first, second):
        lanes = _most_of(np.bincount(waits["lane"], waits["time"]))
        crowds.append(np.intersect1d(threads, thread[np.isin(run.steps.lane, lanes)]))
    if not all(map(len, crowds)) or len(np.intersect1d(crowds[0], crowds[1])):
        return ""
    return ", while ".join(
        f"{_crowd(run, crowd).words} {_waiting(run, waits, crowd, len(crowd) == 1)}"
        for crowd, waits in zip(crowds, (first, second), strict=True)
    )


def _waits(run: Execution) -> "pd.Series[float]":
    """By who waits, where, how, and for which thread."""
    steps = run.steps
    step = np.flatnonzero(steps.end > steps.called)
    awaited = lookup(run.timeline.thread, lookup(steps.op, steps.cause[step]))
    columns = steps.lane[step], site_of_waits(run, step), steps.pattern[step], awaited
    table = pd.DataFrame(dict(zip(_WAIT, columns, strict=True)))
    return table.assign(time=(steps.end - steps.called)[step]).groupby(_WAIT)["time"].sum()


def _lanes_of(run: Execution, threads: Array) -> Array:
    steps = run.steps
    return np.unique(steps.lane[np.isin(lookup(run.timeline.thread, steps.op), threads)])


def _waiting(run: Execution, waits: pd.DataFrame, own: Array, is_one: bool) -> str:
    graph, site, pattern = run.graph, int(waits["site"].iloc[0]), waits["pattern"].iloc[0]
    name = shorten(graph.sites[site].name, 48) if site < len(graph.sites) else None
    verb, known = "waits" if is_one else "wait", waits[waits["awaited"] != NONE]
    if pattern == Pattern.LOCK:
        lock = f"the lock {name}" if name and graph.sites[site].kind == "lock" else "a lock"
        lock = "Python's global lock" if graph.ops.under_gil.any() and lock == "a lock" else lock
        return f"{verb} for {lock}, held through {_held_up_by(run)}"
    if name and site in graph.ops.site[graph.edges.target[graph.edges.is_deadline]]:
        return f"{verb} in {name} until a set time"
    if not len(known) or known["time"].sum() < waits["time"].sum() / 2:
        return f"{verb} in {name} for the data to move" if name else f"{verb} anyway"
    others = _most_of(np.bincount(known["awaited"], known["time"]))
    whom = _crowd(run, others).words
    if np.isin(others, own).all():
        whom = "the last of them" if len(own) > 1 else whom
    busy = f"{whom}, busy in {_held_up_by(run, others)}"
    calls = graph.ops.kind[graph.ops.site == site]
    if pattern == Pattern.FINISH or (calls == OpKind.FINALIZE).any():
        return f"{'ends' if is_one else 'end'} before {busy}"
    return f"{verb} in {name} for {busy}" if name else f"{verb} for {busy}"


def _held_up_by(run: Execution, threads: Array | None = None) -> str:
    """The site that has the most of the critical path, if possible on those threads."""
    path = CriticalPath(run)
    length = path.length
    if threads is not None and (theirs := np.isin(run.timeline.thread[path.op], threads)).any():
        length = length * theirs
    work = run.ledger.charge_work(path.op, length * path.is_work)
    calls = run.ledger.charge_calls(path.op, length * ~path.is_work)
    site = int(np.maximum(work, calls).argmax())
    if site == run.ledger.unnamed:
        return "unnamed computation"
    found = run.graph.sites[site]
    before = "the computation before " * bool(found.kind == "call" and work[site] >= calls[site])
    return before + shorten(found.name, 48)


def _most_of(time: Array) -> Array:
    order = np.argsort(-time, kind="stable")
    return np.sort(order[: np.searchsorted(np.cumsum(time[order]), _MOST * time.sum()) + 1])


def _crowd(run: Execution, threads: Array) -> _Crowd:
    if len(threads) == 1:
        return _Crowd(run.who(int(threads[0])), True)
    rank = run.timeline.threads.rank
    ranks = np.unique(rank[threads])
    if len(ranks) > 1:
        return _Crowd(_numbered("ranks", ranks), False)
    whose = f" of rank {ranks[0]}" * (run.graph.ranks > 1)
    return _Crowd(_numbered("threads", threads - np.searchsorted(rank, ranks[0])) + whose, False)


def _numbered(plural: str, numbers: Array) -> str:
    if len(numbers) > _FEW:
        is_span = numbers[-1] - numbers[0] == len(numbers) - 1
        return f"{plural} {numbers[0]}-{numbers[-1]}" if is_span else f"{len(numbers):,} {plural}"
    return f"{plural} {listed([str(number) for number in numbers])}"

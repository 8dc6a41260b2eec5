"""`compare`: what grew between runs with other inputs, rank counts or code."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from simspt.analysis.ensemble import Ensemble, Options, analysed
from simspt.analysis.explain.execution import KINDS, Execution
from simspt.analysis.explain.iterations import find_period, mean_period
from simspt.analysis.explain.phases import find_phases, mean_phases, track_phases
from simspt.analysis.pooling import by_falling, mean, mean_count
from simspt.analysis.results import Result
from simspt.formats import Run, load
from simspt.graph.graph import Graph
from simspt.graph.sites import Site
from simspt.support.arrays import Array
from simspt.support.errors import Caveat, InputError, Topic
from simspt.support.text import listed, percent, shorten
from simspt.support.units import NS_PER_S, format_seconds

_PARTS = ("computation_s", "waiting_s", "communication_s", "storage_s")
_NOTABLE = 0.01  # Of the longer run.
_LEAST_IN_COMMON = 0.5
_NAME_WIDTH = 48


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison(Result):
    """Site times are means over processors, so each run's add up to its run time.

    Cells hold a list with one value for each run. Growth is from the first run to the last.
    """

    runs: pd.DataFrame
    sites: pd.DataFrame
    phases: pd.DataFrame
    conclusion: str


class _RecordingSummary:
    def __init__(self, run: Execution) -> None:
        run.keep_only_steps()
        steps, ledger = run.steps, run.ledger
        self.processors, self.run_time = run.processors, run.run_time
        self.period, self.phases = find_period(run), find_phases(run)
        self.visits = np.append(run.bursts.site_visits, 0)
        in_work, off_core = run.off_core
        in_call, stores = steps.end - steps.ready - off_core, run.stores
        parts = [
            ledger.charge_work(steps.op, steps.called - steps.begin - in_work),
            ledger.charge_calls(steps.op, steps.ready - steps.called + off_core)
            + ledger.charge_work(steps.op, in_work),
            ledger.charge_calls(steps.op, in_call * ~stores),
            ledger.charge_calls(steps.op, in_call * stores),
        ]
        self.times = np.stack(parts) / (run.processors * NS_PER_S)


class _RunSummary:
    """What is kept of one run while the next is replayed."""

    def __init__(self, ensemble: Ensemble, name: str, by: str) -> None:
        parts = [_RecordingSummary(Execution(replay, change, by)) for replay, change in ensemble]
        period = mean_period([part.period for part in parts])
        self.sites, self.warnings = ensemble.typical.graph.sites, ensemble.warnings
        self.recordings = len(ensemble)
        self.times = mean(p.times for p in parts)  # By part and site. The last stands for no site.
        self.visits = mean_count(part.visits for part in parts)
        self.phases = mean_phases([part.phases for part in parts])
        self.facts: dict[str, Any] = {
            "name": name,
            "ranks": ensemble.typical.graph.ranks,
            "processors": mean_count(part.processors for part in parts),
            "time_s": mean(part.run_time for part in parts) / NS_PER_S,
            **dict(zip(_PARTS, self.times.sum(axis=1), strict=True)),
            "iterations": period.iterations if period else None,
            "period_s": period.period_s if period else None,
        }


def compare(
    run: Run | Sequence[Run], *others: Run, by: str | None = None, **options: Unpack[Options]
) -> Comparison:
    """Track sites and phases over two or more runs. The options say how each is replayed."""
    runs = [*(run if isinstance(run, list | tuple) else [run]), *others]
    if len(runs) < 2:
        raise InputError("compare needs two runs or more, as in simspt compare old.sspt new.sspt.")
    graphs = [load(each) for each in runs]
    by = by or _kind_that_all_have(graphs)
    summaries = [
        analysed(partial(_RunSummary, name=_label(each, number), by=by), graph, None, options)
        for number, (each, graph) in enumerate(zip(runs, graphs, strict=True), 1)
    ]
    sites = _track_sites(summaries)
    facts = pd.DataFrame([summary.facts for summary in summaries])
    warnings = dict.fromkeys(
        warning if all(warning in b.warnings for b in summaries) else warning.about(a.facts["name"])
        for a in summaries
        for warning in a.warnings
    )
    return Comparison(
        runs=facts,
        sites=sites,
        phases=_phase_table(summaries, sites),
        conclusion=_conclusion(facts["time_s"].tolist(), sites) + _means_note(summaries),
        warnings=[*warnings, *_little_in_common(sites)],
    )


def _label(run: Run, number: int) -> str:
    return os.fspath(run) if isinstance(run, str | os.PathLike) else f"run {number}"


def _kind_that_all_have(graphs: Sequence[Graph]) -> str:
    kinds = [{s.kind for each in graph.recordings for s in each.sites} for graph in graphs]
    return next((kind for kind in KINDS if all(kind in each for each in kinds)), "call")


def _identities(summaries: Sequence[_RunSummary]) -> list[list[Hashable]]:
    """What makes a site the same in other runs, by run and site.

    An edit moves lines and offsets, and so changes ids. A call is therefore known by its caller,
    its kind and its place among its like, provided that every run has as many of those.
    """
    families = [[*map(_family, summary.sites)] for summary in summaries]
    sizes = [Counter(family) for family in families]
    identities = []
    for summary, family in zip(summaries, families, strict=True):
        sites, seen = summary.sites, Counter[Hashable]()
        keys: list[Hashable] = [site.id for site in sites]
        places = [(site.line or 0, site.addresses, site.name) for site in sites]
        for index in sorted(range(len(sites)), key=places.__getitem__):
            if len({size[family[index]] for size in sizes} - {0}) == 1:
                keys[index] = family[index], seen[family[index]]
                seen[family[index]] += 1
        identities.append([*keys, None])
    return identities


def _family(site: Site) -> Hashable:
    is_call = site.call and site.function
    return (site.kind, site.function, site.call) if is_call else (site.kind, site.name)


def _track_sites(summaries: Sequence[_RunSummary]) -> pd.DataFrame:
    identities = _identities(summaries)
    row_of = {key: row for row, key in enumerate(dict.fromkeys(k for ks in identities for k in ks))}
    times = np.zeros((len(_PARTS), len(row_of), len(summaries)))
    visits = np.zeros((len(row_of), len(summaries)), np.result_type(*(a.visits for a in summaries)))
    ids = np.full(visits.shape, None, object)
    labels: dict[int, tuple[str | None, str, str | None]] = {}
    for column, (summary, keys) in enumerate(zip(summaries, identities, strict=True)):
        rows = [row_of[key] for key in keys]
        times[:, rows, column], visits[rows, column] = summary.times, summary.visits
        ids[rows[:-1], column] = [site.id for site in summary.sites]
        named = [(site.id, site.name, site.kind) for site in summary.sites]
        labels |= zip(rows, [*named, (None, "(no site, or end of run)", None)], strict=True)
    total = times.sum(axis=0)
    table = pd.DataFrame([labels[row] for row in range(len(total))], columns=["id", "name", "kind"])
    table = table.assign(
        ids=ids.tolist(),
        visits=visits.tolist(),
        time_s=total.tolist(),
        **{part: time.tolist() for part, time in zip(_PARTS, times, strict=True)},
        **_growth(total),
    )
    return by_falling(table[total.any(axis=1)], "growth_s")


def _growth(times: Array) -> dict[str, Array]:
    first, last = times[:, 0], times[:, -1]
    ratio = np.divide(last, first, out=np.full(len(first), np.nan), where=first > 0)
    return {"growth_s": last - first, "ratio": ratio}


def _phase_table(summaries: Sequence[_RunSummary], sites: pd.DataFrame) -> pd.DataFrame:
    calls = []
    for column, summary in enumerate(summaries):
        row_of = {ids[column]: row for row, ids in enumerate(sites["ids"])}
        calls.append({s.name: row_of.get(s.id) for s in summary.sites if s.kind == "call"})
    found = track_phases([summary.phases for summary in summaries], calls)

    def by_run(field: str, missing: float) -> Array:
        cells = [[getattr(t.get(c), field, missing) for c in range(len(summaries))] for t in found]
        return np.array(cells).reshape(len(found), len(summaries))

    time = by_run("time_s", 0.0) / [summary.facts["processors"] for summary in summaries]
    latest = [track[max(track)] for track in found]
    table = pd.DataFrame(
        [(p.id, p.name, p.call or None) for p in latest], columns=["id", "name", "call"]
    )
    table = table.assign(
        bursts=by_run("bursts", 0).tolist(),
        mean_s=by_run("mean_s", np.nan).tolist(),
        time_s=time.tolist(),
        **_growth(time),
    )
    return by_falling(table, "growth_s")


def _conclusion(times: list[float], sites: pd.DataFrame) -> str:
    first, last = times[0], times[-1]
    sign = "+" if last >= first else ""
    text = f"Run time went from {format_seconds(first)} to {format_seconds(last)}"
    text += f" ({sign}{percent(last - first, first)})." if first else "."
    changes = [
        (cells[-1] - cells[0], part.removesuffix("_s"), name, kind)
        for part in _PARTS
        for cells, name, kind in zip(sites[part], sites["name"], sites["kind"], strict=True)
    ]
    notable = [change for change in changes if abs(change[0]) > _NOTABLE * max(first, last)]
    if not notable:
        return f"{text} No site changed by {_NOTABLE:.0%} of it."
    notable.sort(key=lambda change: change[0])
    for verb, sign_wanted, (change, part, name, kind) in (
        ("grew", 1, notable[-1]),
        ("shrank", -1, notable[0]),
    ):
        if change * sign_wanted > 0:
            where = "before" if kind == "call" and part == "computation" else "in"
            text += f" What {verb} the most is {part} {where} {shorten(name, _NAME_WIDTH)},"
            text += f" by {format_seconds(abs(change))} a processor."
    return text


def _means_note(summaries: Sequence[_RunSummary]) -> str:
    counts = [summary.recordings for summary in summaries]
    return f" Times are means over {listed([*map(str, counts)])} recordings." * (max(counts) > 1)


def _little_in_common(sites: pd.DataFrame) -> list[Caveat]:
    work = np.array(sites["computation_s"].tolist(), ndmin=2)
    if work[work.all(axis=1)].sum() >= _LEAST_IN_COMMON * work.sum():
        return []
    text = "Most computation is at sites that some of these runs lack. Are they one program?"
    return [Caveat(Topic.RESULT, text)]

"""The modules, subtrees and loops that would save the most, and the lines of the leading loops."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.pooling import by_falling, mean
from simspt.analysis.report.flame import affordable
from simspt.analysis.report.source import SourceFinder
from simspt.analysis.screen.experiment import RUN_TIME, Experiment
from simspt.analysis.screen.factors import Factor
from simspt.analysis.screen.measurement import PROBE
from simspt.analysis.sites import ChangedWork
from simspt.analysis.wrappers import wrappers
from simspt.engine.scenario import Target
from simspt.graph.sites import Site
from simspt.support.arrays import Array, among
from simspt.support.units import NS_PER_S

_KINDS = ("loop", "under", "module")
_LEADERS, _LOOPS_LISTED = 5, 3
_MINOR = 0.01  # Of the run time, or of a loop's.
_ALIKE = 0.9  # Of the time of a site.
_MOST_LINES, _LINE_WIDTH = 18, 160  # Of each loop.


class Listing(NamedTuple):
    """`lines` has `line`, `time_s` with that of its calls, and `text` if there is a `source`."""

    loop: Site
    time_s: float
    lines: pd.DataFrame
    source: Path | None


def leading_parts(
    ensemble: Ensemble, work: Sequence[ChangedWork], on_path: Array
) -> pd.DataFrame | None:
    """The leaders of each kind, with the columns of a screening's factors, and `site`."""
    graph, kinds = ensemble.typical.graph, ensemble.typical.bursts.kinds
    if graph.stacks is None:
        return None
    time, critical = mean(each.site_time for each in work), work[0].by_site(on_path)
    computation = mean(each.work.sum() + each.delay.sum() for each in work) or 1.0
    weight = np.maximum(time / computation, critical / (on_path.sum() or 1.0))
    is_tried = ~wrappers(work) & (weight > _MINOR)
    is_tried[graph.stacks.first_pair :] = False
    # A function that calls hardly anything is in the ranking already.
    is_tried &= (kinds != "under") | (mean(each.own_time for each in work) < _ALIKE * time)
    if np.count_nonzero(time[kinds == "module"]) < 2:
        is_tried &= kinds != "module"
    order = np.argsort(-weight, kind="stable")
    most = affordable(ensemble) // len(_KINDS)
    sites = np.concatenate([order[(is_tried & (kinds == k))[order]][:most] for k in _KINDS])
    if not len(sites):
        return None
    named = [graph.sites[site] for site in sites]
    factors = [
        Factor(s.id, s.name, s.kind, Target(i)) for i, s in zip(sites.tolist(), named, strict=True)
    ]
    experiment = Experiment(ensemble, RUN_TIME)
    table = pd.DataFrame(
        {
            **{
                key: [getattr(each, key) or "" for each in named]
                for key in ("id", "name", "kind", "function", "line")
            },
            "site": sites,
            "factor": factors,
            "time_s": time[sites] / NS_PER_S,
            "time_share": time[sites] / computation,
            "gain_s": experiment.gains([{each: PROBE} for each in factors]) / NS_PER_S,
        }
    )
    table = _without_repeats(by_falling(table, "gain_s", "time_s"), work[0])
    trials = [{factor: share} for share in (PROBE, 1.0) for factor in table["factor"]]
    ceilings = experiment.gains(trials)[len(table) :] / NS_PER_S
    bounds = experiment.bounds(trials).gains.reshape(2, -1, 2).tolist()
    table = table.assign(ceiling_s=ceilings, gain_bounds_s=bounds[0], ceiling_bounds_s=bounds[1])
    return table.drop(columns="factor")


def _without_repeats(table: pd.DataFrame, work: ChangedWork) -> pd.DataFrame:
    """The first few of each kind. Of loops or subtrees that nearly coincide, the first will do."""
    time, inside = work.by_stack(work.work), work.bursts.sampled.inside
    kept: dict[str, list[int]] = defaultdict(list)

    def coincide(one: int, other: int) -> bool:
        common = time[np.intersect1d(inside(one), inside(other))].sum()
        return bool(common > _ALIKE * max(time[inside(one)].sum(), time[inside(other)].sum()))

    for kind, site in zip(table["kind"], table["site"].tolist(), strict=True):
        if len(kept[kind]) < _LEADERS and not any(coincide(site, each) for each in kept[kind]):
            kept[kind].append(site)
    return table[table["site"].isin(np.concatenate([*kept.values()]))]


def loop_listings(
    parts: pd.DataFrame, work: Sequence[ChangedWork], finder: SourceFinder
) -> list[Listing]:
    """A loop that is part of one already listed is left out."""
    sites, listings = work[0].bursts.graph.sites, list[Listing]()
    loops = parts[(parts["kind"] == "loop") & (parts["ceiling_bounds_s"].str[1] > 0)]
    for index, time_s in zip(loops["site"], loops["time_s"], strict=True):
        loop = sites[index]
        is_shown = any(
            loop.file == each.loop.file and loop.line in each.lines["line"].array
            for each in listings
        )
        if not loop.line or is_shown or len(listings) == _LOOPS_LISTED:
            continue
        by_site = mean(_time_inside(each, index) for each in work) / NS_PER_S
        by_line = {
            sites[site].line or 0: float(by_site[site])
            for site in np.flatnonzero(by_site)
            if sites[site].kind == "line"
            and (sites[site].file, sites[site].function) == (loop.file, loop.function)
        }
        source = finder.loop(loop)
        text = source.lines if source else {}
        lines = _chosen(loop.line, {n: t for n, t in by_line.items() if t >= _MINOR * time_s}, text)
        margin = min((len(t) - len(t.lstrip()) for n in lines if (t := text.get(n))), default=0)
        rows = [(n, by_line.get(n, 0.0), text.get(n, "")[margin:][:_LINE_WIDTH]) for n in lines]
        table = pd.DataFrame(rows, columns=["line", "time_s", "text"])
        listings.append(Listing(loop, time_s, table, source and source.path))
    return listings


def _time_inside(work: ChangedWork, loop: int) -> Array:
    """By site, its time within `loop`."""
    sampled, time = work.bursts.sampled, work.by_stack(work.work)
    return sampled.by_site(time * among(len(time), sampled.inside(loop)))


def _chosen(head: int, hot: dict[int, float], text: dict[int, str]) -> list[int]:
    """The head, the lines with the most time, and as room allows those around them."""
    hottest = sorted(hot, key=lambda line: -hot[line])
    beside = [n + step for n in hottest for step in (-1, 1) if text.get(n + step)]
    rest = [*text] if len(text) <= _MOST_LINES else []
    return sorted([*dict.fromkeys([head, *hottest, *rest, *beside])][:_MOST_LINES])

"""How run time answers a small change of each site, from the critical paths alone.

Run time is the longest of all paths. Where several tie, a slowdown acts through the one that holds
the most of the site, and a speedup through the one that holds the least.
"""

import numpy as np
import pandas as pd

from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.tied_paths import TiedPaths
from simspt.engine.cost.bursts import Bursts
from simspt.graph.sites import SITE_KINDS
from simspt.graph.tables import NONE
from simspt.kernels.critical_paths import PathWeights
from simspt.support.arrays import Array
from simspt.support.units import NS_PER_S


def sensitivities(run: Execution) -> pd.DataFrame:
    """One row for each site in the window, by falling `least_s`."""
    bursts, sites, weights = run.bursts, len(run.graph.sites), _weights(run.bursts)
    tolerance, paths = _least_slack(run, weights), TiedPaths(run)
    work = run.timeline.work_end - run.timeline.work_start

    def by_column(chosen: Array) -> Array:
        time, count = (np.bincount(bursts.group, x)[weights.group] for x in (work * chosen, chosen))
        added = weights.per_work * time + weights.fixed * count
        return np.bincount(weights.column, added, 3 * sites).astype(float)

    certain, contested = by_column(paths.certain), by_column(paths.contested)
    heaviest = certain + np.maximum(contested, 0)
    # That is right where one path has a site's one contested operation, and another has not.
    count = np.bincount(bursts.group, paths.contested)[weights.group]
    unsettled = (np.bincount(weights.column, count, 3 * sites) > 1) & (contested != 0)
    if unsettled.any():
        open_ = PathWeights(*(column[unsettled[weights.column]] for column in weights))
        open_ = open_._replace(column=(np.cumsum(unsettled) - 1)[open_.column])
        heaviest[unsettled] = paths.heaviest(open_, work, int(unsettled.sum()))
    most, minus_least, visits = heaviest.reshape(3, sites)

    time = by_column(np.ones(len(work), bool))[:sites]
    table = pd.DataFrame(
        run.ledger.columns(np.arange(sites))
        | {
            "time_s": time / NS_PER_S,
            "least_s": np.abs(minus_least) / NS_PER_S,
            "most_s": most / NS_PER_S,
            "visits": np.rint(visits).astype(np.int64),
            "tolerance_s": tolerance / NS_PER_S,
        }
    )[(time > 0) | (bursts.site_visits > 0)]
    order = ["least_s", "most_s", "time_s"]
    return table.sort_values(order, ascending=False, kind="stable", ignore_index=True)


def _weights(bursts: Bursts) -> PathWeights:
    """Three blocks of a column for each site: its time, minus its time, and its visits."""
    graph, sites = bursts.graph, len(bursts.graph.sites)
    shares = zip(*map(bursts.group_shares, SITE_KINDS), strict=True)
    group, site, share = map(np.concatenate, shares)
    # A lock is delayed at its release, and any other site at the operation that visits it.
    visited = graph.ops.site[bursts.example]
    is_visited = np.array([*(each.kind != "lock" for each in graph.sites), False])
    visiting = np.flatnonzero(is_visited[visited])
    holds = bursts.unlocks.take(bursts.unlocks.site != NONE)
    releasing, hold = np.unique(bursts.group[holds.release], return_index=True)
    count = bursts.delay_count[bursts.example[np.append(visiting, releasing)]]
    return PathWeights(
        np.concatenate([group, group, visiting, releasing]),
        np.concatenate(
            [site, sites + site, 2 * sites + np.append(visited[visiting], holds.site[hold])]
        ),
        np.concatenate([share, -share, np.zeros(len(count))]),
        np.append(np.zeros(2 * len(group)), count),
    )


def _least_slack(run: Execution, weights: PathWeights) -> Array:
    """By site: the longest delay that any one visit, or any one burst of a function, absorbs."""
    bursts, sites = run.bursts, len(run.graph.sites)
    least, by_group = np.full(sites, np.inf), np.full(len(bursts.example), np.inf)
    np.minimum.at(by_group, bursts.group, run.slack)
    visits, sampled = weights.fixed > 0, bursts.group_shares("function")
    np.minimum.at(least, weights.column[visits] - 2 * sites, by_group[weights.group[visits]])
    np.minimum.at(least, sampled.site, by_group[sampled.owner])
    return least

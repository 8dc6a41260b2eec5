"""Who waits where, and who is to blame for it."""

import numpy as np
import pandas as pd

from simspt.analysis.explain.blame import Blame
from simspt.analysis.explain.execution import Execution
from simspt.graph.tables import NONE
from simspt.kernels.excess import Pattern
from simspt.support.arrays import Array, group_ids, heaviest, lookup
from simspt.support.units import NS_PER_S

PATTERNS = np.array([pattern.name.lower().replace("_", " ") for pattern in Pattern], object)
_EDGES_OF_THE_RUN = {
    "start": "(start of run)",
    "finish": "(end of run)",
    "thread": "(start of thread)",
}
_CAUSES_LOCATED, _MOST = 20, 0.6
_PLACE = ["thread", "region", "before", "lock"]


def wait_table(run: Execution) -> pd.DataFrame:
    """Idle time at each synchronisation and in each pattern. `rank` waits there the longest."""
    steps, waits = run.steps, run.waits
    site, pattern = site_of_waits(run, waits.step), steps.pattern[waits.step]
    row, example = group_ids(site, pattern)
    longest = np.zeros(len(example))
    np.maximum.at(longest, row, waits.time)
    table = pd.DataFrame(
        run.ledger.columns(site[example])
        | {
            "pattern": PATTERNS[pattern[example]],
            "time_s": np.bincount(row, waits.time) / NS_PER_S,
            "count": np.bincount(row),
            "longest_s": longest / NS_PER_S,
            "rank": heaviest(row, steps.rank[steps.lane[waits.step]], waits.time),
        }
    )
    nameless = table["id"].isna() & table["pattern"].isin(_EDGES_OF_THE_RUN)
    table.loc[nameless, "name"] = table["pattern"][nameless].map(_EDGES_OF_THE_RUN)
    return table.sort_values("time_s", ascending=False, kind="stable", ignore_index=True)


def site_of_waits(run: Execution, step: Array) -> Array:
    """A wait for a lock goes under the lock's site, and any other under its call's."""
    op, holds = run.steps.op[step], run.graph.holds
    lock = np.full(len(run.graph.ops) if len(holds) else 0, NONE, np.int32)
    lock[holds.acquire] = holds.site
    lock = lookup(lock, op)
    is_lock = (run.steps.pattern[step] == Pattern.LOCK) & (lock != NONE)
    return np.where(is_lock, lock, run.ledger.site_of_call(op))


def root_cause_table(run: Execution) -> pd.DataFrame:
    """`cost_s` adds up to all waiting. The largest also say in which region, before which call."""
    blame = run.waits.blame()
    cost = blame.direct + blame.indirect
    account = np.flatnonzero(cost > 0)
    account = account[np.argsort(-cost[account], kind="stable")]
    table = pd.DataFrame(
        run.ledger.columns(blame.site[account])
        | {
            "rank": blame.rank[account],
            "activity": np.where(blame.in_call[account], "call", "computation"),
            "cost_s": cost[account] / NS_PER_S,
            "direct_s": blame.direct[account] / NS_PER_S,
            "indirect_s": blame.indirect[account] / NS_PER_S,
        }
    )
    outside = blame.in_call[account] & (blame.site[account] == run.ledger.unnamed)
    table.loc[outside, ["name", "activity"]] = _EDGES_OF_THE_RUN["start"], "start-up"
    places = [_locate(run, blame, each) for each in account[:_CAUSES_LOCATED]]
    return table.join(pd.DataFrame(places, columns=_PLACE, dtype=object))


def _locate(run: Execution, blame: Blame, account: int) -> dict[str, int | str]:
    """The thread, innermost region, ending call and held lock that bear most of a cause's cost."""
    steps, ledger, graph = run.steps, run.ledger, run.graph
    lanes = np.searchsorted(steps.rank, blame.rank[account] + np.arange(2))
    own = np.arange(*steps.first[lanes])
    own = own[blame.by_step[own] > 0]
    if blame.in_call[account] or not len(own):
        return {}
    rows, op = ledger.site == blame.site[account], steps.op[own]
    share = np.bincount(ledger.owner[rows], ledger.share[rows], len(ledger.bounds))
    group, held = ledger.group[op], run.bursts.group_shares("lock")
    cost, lock = blame.by_step[own] * share[group], np.full(len(share), NONE)
    lock[held.owner] = held.site
    labels = {
        "region": lookup(graph.contexts.site, graph.ops.context[op]),
        "before": run.ending_call[group],
        "lock": lock[group],
    }
    threads = np.flatnonzero(graph.threads.rank == blame.rank[account])
    if graph.ordered and len(threads) > 1:
        labels["thread"] = graph.ops.thread[op] - threads[0]
    place: dict[str, int | str] = {}
    for column, label in labels.items():
        by_label = np.bincount(label + 1, cost, 2)[1:]
        if by_label.max() > _MOST * cost.sum():
            index = int(by_label.argmax())
            place[column] = index if column == "thread" else graph.sites[index].name
    return place

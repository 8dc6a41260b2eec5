"""Where overlapping communication, polling for it or dropping a barrier applies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.execution import Execution
from simspt.analysis.remedies.hideable import hideable_groups
from simspt.analysis.remedies.proposals import WORTHWHILE, Proposal, most_tried, names
from simspt.engine.anchor.exchanges import barriers, completions, find_exchanges
from simspt.engine.anchor.groups import CollectiveGroups
from simspt.engine.anchor.messages import eager_limits, needs_receiver
from simspt.engine.scenario import Change, Fix, RemedyKind, Target
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, ranges
from simspt.support.units import format_time
from simspt.views.words import subject

_WORTH_A_REWRITE = 0.03  # Of the run time. Any overlap gains a little, as it absorbs noise.
_POLLING = "call MPI_Test often, since the library moves this data only inside MPI calls"
_CAN_POLL = "The computation must be cut into pieces that are much shorter than the transfer."
_NO_FORWARDING = ", and no call may send what an earlier one receives"


def call_proposals(run: Execution, path: CriticalPath) -> Iterator[Proposal]:
    meets = barriers(run.graph)
    for sites, _ in _costliest(run, path, _barrier_sites(run, meets)):
        yield _drop(run, sites)
    if run.graph.ranks > 1:
        awaits = completions(run.graph) & ~meets
        for sites, at_stake in _costliest(run, path, hideable_groups(run, awaits)):
            calls = awaits & np.isin(run.graph.ops.site, sites)
            yield from _overlaps(run, sites, calls, at_stake)


def _costliest(
    run: Execution, path: CriticalPath, groups: Sequence[Array]
) -> list[tuple[Array, float]]:
    """Each with what its calls take on the critical path, or on one thread if that is more."""
    ops, timeline = run.graph.ops, run.timeline
    in_call = timeline.call_end - timeline.call_start
    by_site = np.bincount(ops.site + 1, in_call, len(run.graph.sites) + 1)[1:]
    taken = [target.site for fix in run.change.remedies for target in fix.targets]
    least, found = WORTHWHILE * timeline.run_time, []
    for sites in groups:
        if by_site[sites].sum() > least and not np.isin(sites, taken).any():
            calls = np.isin(ops.site, sites)
            on_path = path.length[calls[path.op] & ~path.is_work].sum()
            at_stake = max(on_path, np.bincount(timeline.thread[calls], in_call[calls]).max())
            found.append((sites[np.argsort(-by_site[sites], kind="stable")], float(at_stake)))
    found.sort(key=lambda group: -group[1])
    return [group for group in found if group[1] > least][: most_tried(len(ops))]


def _proposal(
    run: Execution,
    sites: Array,
    kinds: Sequence[RemedyKind],
    action: str,
    condition: str,
    *simpler: Proposal,
) -> Proposal:
    found = [run.graph.sites[site] for site in sites]
    fixes = tuple(Fix(kind, (Target(site),)) for site in sites.tolist() for kind in kinds)
    what_if = {site.id: "+".join(kinds) for site in found}
    least = _WORTH_A_REWRITE if RemedyKind.OVERLAP in kinds else WORTHWHILE
    change = Change(remedies=fixes)
    return Proposal(_names(run, sites), what_if, change, action, condition, simpler, least)


def _names(run: Execution, sites: Array) -> str:
    return names([run.graph.sites[site].name for site in sites])


def _barrier_sites(run: Execution, meets: Array) -> list[Array]:
    """Members may come to one barrier from different places."""
    members = run.graph.members.take(meets[run.graph.members.post])
    site = run.graph.ops.site[members.post]
    lowest = np.full(len(run.graph.members), len(run.graph.sites))
    np.minimum.at(lowest, members.collective, site)
    leader = lowest[members.collective]
    pairs = group_ids(leader, site)[1]
    leader, site = leader[pairs], site[pairs]
    return [site[leader == each] for each in np.unique(leader)]


def _drop(run: Execution, sites: Array) -> Proposal:
    graph = run.graph
    needs = "no thread may use what another writes on the other side of it"
    if graph.ops.kind[(graph.ops.site == sites[0]).argmax()] == OpKind.MPI:
        needs = "no file, window, wildcard receive or timer may rely on it"
    action, check = f"Drop the barrier {_names(run, sites)}.", "You must check that this is safe"
    return _proposal(run, sites, [RemedyKind.DROP], action, f"{check}: {needs}.")


def _overlaps(run: Execution, sites: Array, calls: Array, at_stake: float) -> Iterator[Proposal]:
    """Where a program computes between posting and waiting, what follows needs the data."""
    graph, timeline, name = run.graph, run.timeline, _names(run, sites)
    exchange, op, until = find_exchanges(graph, calls)
    tables = graph.sends, graph.receives, graph.members
    post = np.concatenate([table.post for table in tables])
    done = np.concatenate([table.done for table in tables])
    post, done = (each[lookup(calls, done, False)] for each in (post, done))
    # A receive that is posted early proves nothing, as its data may be sent late.
    is_send = among(len(calls), graph.sends.post, graph.members.post)[post]
    needs_calls, is_apart = _needs_calls(run, calls), exchange[post] != exchange[done]
    if is_apart[is_send | ~is_send.any()].mean() > 0.5:
        if needs_calls:
            action = f"In the computation before {name}, {_POLLING}."
            yield _proposal(run, sites, [RemedyKind.POLL], action, _CAN_POLL)
        return
    until, first = np.unique(until, return_index=True)
    beside = ranges(op[first] + 1, until - op[first])
    work = (timeline.work_end - timeline.work_start)[beside]
    if min(work.sum(), at_stake) <= _WORTH_A_REWRITE * timeline.run_time:
        return
    site = run.ledger.table(np.array([run.ledger.charge_work(beside, work).argmax()])).iloc[0]
    code = subject(site["kind"], site["name"]) if isinstance(site["id"], str) else "the computation"
    action = f"Overlap {name} with {code}, which follows it: post it, compute, and only then wait."
    hidden = min((timeline.call_end - timeline.call_start)[op].sum(), work.sum())
    condition = (
        f"On average at least {format_time(hidden / len(until))} of the "
        f"{format_time(work.sum() / len(until))} that follow must neither need its data nor change "
        f"its buffers{_NO_FORWARDING * (len(op) > len(until))}."
    )
    yield (plain := _proposal(run, sites, [RemedyKind.OVERLAP], action, condition))
    if needs_calls:
        kinds, action = [RemedyKind.OVERLAP, RemedyKind.POLL], f"{action} Meanwhile {_POLLING}."
        yield replace(_proposal(run, sites, kinds, action, condition, plain), at_stake=at_stake)


def _needs_calls(run: Execution, calls: Array) -> bool:
    """Whether some of what they await is large, or takes several rounds."""
    graph, is_chosen = run.graph, np.append(calls, False)
    large = needs_receiver(graph.sends, eager_limits(graph, run.machine, graph.sends))
    sent = graph.receives.send[is_chosen[graph.receives.done]]
    if large[is_chosen[graph.sends.done]].any() or large[sent[sent != NONE]].any():
        return True
    if not (members := is_chosen[graph.members.done]).any():
        return False
    groups = CollectiveGroups(graph)
    in_rounds = (groups.count > 2)[graph.members.collective]
    return bool((groups.is_large(run.machine) | in_rounds)[members].any())

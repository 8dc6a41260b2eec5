"""Where keeping freed memory applies."""

from collections.abc import Iterator

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.page_faults import KEEP_MEMORY, find_paging
from simspt.analysis.remedies.proposals import Proposal
from simspt.engine.scenario import RemedyKind, Scenario


def memory_proposals(ensemble: Ensemble) -> Iterator[Proposal]:
    paging = find_paging([replay.graph for replay in ensemble.replays])
    if not (paging and paging.is_avoidable):
        return
    site = ensemble.typical.graph.sites[paging.site]
    what_if = {site.id: RemedyKind.REUSE.value}
    yield Proposal(
        name=site.name,
        what_if=what_if,
        change=ensemble.typical.resolve(Scenario(remedy=what_if)),
        action=f"Reuse memory, as {paging.repeated:.0%} of the page faults are of some that was "
        f"freed before.{paging.where} With glibc, set {KEEP_MEMORY}.",
        condition="Each process then stays at its peak size.",
    )

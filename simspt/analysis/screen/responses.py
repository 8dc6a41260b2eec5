"""What an experiment measures: run time, idle time, or when one rank finishes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import numpy as np

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.screen.factors import within
from simspt.engine.cost.bursts import Bursts
from simspt.engine.replay import Replay
from simspt.engine.run import Outputs
from simspt.engine.scenario import Change, Target, select
from simspt.graph.graph import Graph
from simspt.graph.tables import NONE, RunKind
from simspt.support.arrays import Array
from simspt.support.errors import InputError


@dataclass(frozen=True, eq=False)
class Response:
    name: str  # As it reads in a sentence.
    rank: int | None = None
    # By recording: true for the operations whose waiting is added up.
    idle_at: Mapping[Graph, Array] | None = None
    synchronisations: tuple[int, ...] = ()  # Sites whose idle time is measured beside run time.

    @property
    def is_run_time(self) -> bool:
        return self.rank is None and self.idle_at is None

    def measure(self, ensemble: Ensemble, replay: Replay, changes: Sequence[Change]) -> Array:
        """By change: the response itself, and then the idle time at each synchronisation."""
        responses = partial(ensemble.responses, replay, changes)
        if self.rank is not None:
            return responses(Outputs(ranks=True)).rank_finish[:, [self.rank]]
        if self.idle_at is not None:
            groups = np.where(self.idle_at[replay.graph], 0, NONE)
            return responses(Outputs(True, groups)).waiting[:, :1]
        if not self.synchronisations:
            return responses().run_time[:, None]
        group_of_site = np.full(len(replay.graph.sites) + 1, NONE)
        group_of_site[list(self.synchronisations)] = np.arange(len(self.synchronisations))
        measured = responses(Outputs(True, group_of_site[replay.graph.ops.site]))
        columns = np.column_stack([measured.run_time, measured.waiting])
        lacking = 1 + len(self.synchronisations) - columns.shape[1]  # Others have those sites.
        return np.pad(columns, [(0, 0), (0, lacking)])


RUN_TIME = Response("run time")


def parse_response(recordings: Sequence[Bursts], text: str) -> Response:
    """Read `time`, `idle`, `idle:SITE`, `rank:N` or `all`."""
    graphs = [bursts.graph for bursts in recordings]
    graph = graphs[0]
    kind, _, subject = (part.strip() for part in text.partition(":"))
    if kind.lower() in ("idle", "all") and graph.kind is RunKind.TASKS:
        raise InputError(
            f"--response {kind} measures waiting in calls, and tasks make none. "
            "For the workers' idle time, see simspt explain --waits."
        )
    match kind.lower(), subject:
        case "time", "":
            return RUN_TIME
        case "all", "":
            sites = np.unique(np.concatenate([g.ops.site[_can_wait(g)] for g in graphs]))
            return Response("run time", synchronisations=tuple(sites[sites != NONE].tolist()))
        case "idle", "":
            return Response("idle time", idle_at={g: np.ones(len(g.ops), bool) for g in graphs})
        case "idle", pattern:
            return Response(f"idle time at {pattern}", idle_at=_waiting_at(recordings, pattern))
        case "rank", number if number.isdecimal():
            if int(number) >= graph.ranks:
                raise InputError(f"There is no rank {number}. The last is {graph.ranks - 1}.")
            return Response(f"finish time of rank {int(number)}", rank=int(number))
    raise InputError(f"Cannot read --response {text}. Write time, idle, idle:SITE, rank:N or all.")


def _can_wait(graph: Graph) -> Array:
    waiters = np.concatenate(
        [
            graph.sends.done,
            graph.receives.done,
            graph.receives.probe,
            graph.members.done,
            graph.holds.acquire,
            graph.edges.target[: None if graph.ordered else 0],  # A schedule waits between calls.
        ]
    )
    can_wait = np.zeros(len(graph.ops), bool)
    can_wait[waiters[waiters != NONE]] = True
    return can_wait


def _waiting_at(recordings: Sequence[Bursts], pattern: str) -> dict[Graph, Array]:
    targets = select(recordings[0].graph, pattern)
    chosen = {
        bursts.graph: reduce(or_, (_calls_of(bursts, target) for target in targets))
        for bursts in recordings
    }
    if not any((calls & _can_wait(graph)).any() for graph, calls in chosen.items()):
        raise InputError(
            f"Nothing can wait at {pattern}. Name a call or lock that --response all lists."
        )
    return chosen


def _calls_of(bursts: Bursts, target: Target) -> Array:
    """True for the calls made at a site, or inside it if it is a region."""
    graph, inside = bursts.graph, within(bursts, target)
    kind = graph.sites[target.site].kind
    if kind == "lock":
        holds = graph.holds.take((graph.holds.site == target.site) & inside[graph.holds.release])
        return np.isin(np.arange(len(graph.ops)), holds.acquire)
    at_site = (
        bursts.share_of(target.site) > 0 if kind == "region" else graph.ops.site == target.site
    )
    return np.asarray(at_site & inside)

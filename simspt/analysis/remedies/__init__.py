"""The remedies that engineers use besides a speedup, each priced by replay."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from simspt.analysis.bounds import Deviations, EffectBounds, deviations
from simspt.analysis.designs import mean_interval
from simspt.analysis.ensemble import Ensemble
from simspt.analysis.pooling import mean
from simspt.analysis.remedies.proposals import WORTHWHILE, Proposal
from simspt.engine.anchor.readings import Doubt
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, RemedyKind
from simspt.engine.streaming import StreamedReplay
from simspt.support import progress
from simspt.support.arrays import Array
from simspt.support.errors import DeadlockError
from simspt.support.units import NS_PER_S

_CLEARLY_MORE = 1.2  # Times the gain of a simpler remedy.
_PARTS_PRICED = 4
_SURE = 0.25  # Of a worthwhile gain: what must be left of it in the least favourable reading.


class Remedy(NamedTuple):
    id: str  # Of the leading site, where it takes several.
    name: str
    remedy: str  # balance, parallelise, overlap, poll, overlap+poll, drop or reuse
    gain_s: float
    gain_bounds_s: list[float]
    advice: str  # What to do, and then the condition.
    condition: str  # What must be true of the code.
    what_if: dict[str, str]  # The `remedy` option that replays it.


def price(
    ensemble: Ensemble, proposals: Sequence[Proposal], baselines: Array
) -> tuple[pd.DataFrame, list[str]]:
    """Those that surely pay on top of the what-if, by falling gain; and what their bounds cover.

    `baselines` are the run times of the recordings under the what-if.
    """
    if not proposals:
        return pd.DataFrame([], columns=Remedy._fields), []
    baseline, typical = float(mean(baselines)), ensemble.typical
    if isinstance(typical, StreamedReplay) and len(typical.run) > 2 * _PARTS_PRICED:
        kept, bounds = _in_some_parts(typical, ensemble.changes[0], proposals, baseline)
    else:
        gains = _gains(ensemble, proposals, baselines)
        kept = [proposal for proposal in gains if _pays(proposal, gains, baseline)]
        found = [
            _deviations(replay, what_if, baselines[n], {each: gains[each][n] for each in kept})
            for n, (replay, what_if) in enumerate(ensemble if kept else ())
        ]
        bounds = EffectBounds.of(baseline, -np.array([mean(gains[each]) for each in kept]), found)
    sure = np.flatnonzero(bounds.gains[:, 0] * NS_PER_S > _SURE * WORTHWHILE * baseline).tolist()
    rows = [_row(kept[row], -bounds.likely[row], bounds.gains[row]) for row in sure]
    rows.sort(key=lambda remedy: -remedy.gain_s)
    return pd.DataFrame(rows, columns=Remedy._fields), bounds.take(sure).causes


def _deviations(
    replay: Replay, what_if: Change, baseline: float, gains: Mapping[Proposal, float]
) -> Deviations:
    changes = [what_if, *(what_if + proposal.change for proposal in gains)]
    likely = baseline - np.array([0, *gains.values()])
    return deviations(replay, changes, likely, partial(_one_by_one, likely))


def _in_some_parts(
    run: StreamedReplay,
    what_if: Change,
    proposals: Sequence[Proposal],
    baseline: float,
    *,
    expects_one: bool = False,
) -> tuple[list[Proposal], EffectBounds]:
    """Each remedy would lower a whole long run anew, so a few evenly spread parts stand for it.

    The bounds include how uncertain the differences between those leave their mean.
    The other readings are left out unless some remedy pays, as the first part suggests.
    """
    gains, found = np.zeros((_PARTS_PRICED, len(proposals))), []
    for number, row in enumerate(gains):
        part = run.typical_part((number + 0.5) / _PARTS_PRICED)
        length = part.run_times([what_if])
        own = _gains([(part, what_if)], proposals, length)
        row[:] = [own[each][0] if each in own else 0.0 for each in proposals]
        expects_one |= number == 0 and any(_pays(each, own, length[0]) for each in own)
        firsts = {each: own[each][0] for each in own}
        moved = _deviations(part, what_if, length[0], firsts) if expects_one else {}
        tried, scale = [each in own for each in proposals], baseline / max(length[0], 1)
        found.append({doubt: np.zeros((len(row), 2)) for doubt in moved})
        for doubt, by in moved.items():
            found[-1][doubt][tried] = by * scale
        row *= scale
        del part
    bounds = EffectBounds.of(baseline, -mean(gains), found)
    bounds.by_doubt[Doubt.OTHER_PARTS] = mean_interval(gains) - mean(gains)[:, None]
    means = dict(zip(proposals, mean(gains)[:, None], strict=True))
    rows = [row for row, each in enumerate(proposals) if _pays(each, means, baseline)]
    if rows and not expects_one:
        return _in_some_parts(run, what_if, proposals, baseline, expects_one=True)
    return [proposals[row] for row in rows], bounds.take(rows)


def _gains(
    ensemble: Iterable[tuple[Replay, Change]], proposals: Sequence[Proposal], baselines: Array
) -> dict[Proposal, Array]:
    """By recording."""
    gains: dict[Proposal, Array] = {}
    with progress.stage("Pricing remedies", len(proposals)) as advance:
        for proposal in proposals:
            simpler = max((mean(gains.get(each, [0])) for each in proposal.simpler), default=0)
            if proposal.at_stake > _CLEARLY_MORE * simpler:
                with suppress(DeadlockError):  # The program needs what the remedy would take away.
                    times = [r.run_times([base + proposal.change])[0] for r, base in ensemble]
                    gains[proposal] = baselines - times
            advance(1)
    return gains


def _pays(proposal: Proposal, gains: dict[Proposal, Array], baseline: float) -> bool:
    own = gains[proposal]
    if len(own) > 1 and mean_interval(own)[0] <= 0:
        return False
    simpler = max((mean(gains[each]) for each in proposal.simpler if each in gains), default=0)
    least = max(simpler, 0) + proposal.worthwhile * baseline
    return bool(mean(own) > max(_CLEARLY_MORE * simpler, least))


def _one_by_one(likely: Array, reading: Replay, changes: Sequence[Change]) -> Array:
    """In a batch, each would carry cost classes for all that the others move."""
    times = likely.copy()
    for row, change in enumerate(changes):
        if _concerns(reading.doubt, change):
            times[row] = reading.run_times([change])[0]
    return times


def _concerns(doubt: Doubt | None, change: Change) -> bool:
    kinds = {fix.kind for fix in change.remedies}
    match doubt:
        case Doubt.JITTER:
            return RemedyKind.BALANCE in kinds
        case Doubt.WORKERS:
            return RemedyKind.PREFETCH in kinds
        case Doubt.OVERLAP:
            return bool(kinds & {RemedyKind.OVERLAP, RemedyKind.POLL})
        case Doubt.SHARES | Doubt.TURNS:
            return bool(change.speedups or change.moving or change.machine)
    return True


def _row(proposal: Proposal, gain: float, bounds_s: Array) -> Remedy:
    leader, kind = next(iter(proposal.what_if.items()))
    return Remedy(
        id=leader,
        name=proposal.name,
        remedy=kind,
        gain_s=float(gain / NS_PER_S),
        gain_bounds_s=bounds_s.tolist(),
        advice=f"{proposal.action} {proposal.condition}",
        condition=proposal.condition,
        what_if=proposal.what_if,
    )

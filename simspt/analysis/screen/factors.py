"""What an experiment varies, and what it does to each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from simspt.analysis.ensemble import Ensemble
from simspt.analysis.pooling import mean
from simspt.analysis.sites import ChangedWork
from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.work import delayed_ops, hastened_ops
from simspt.engine.scenario import Target, select
from simspt.graph.sites import SITE_KINDS, SiteKind
from simspt.machine.machine import Machine, with_settings
from simspt.machine.parameters import RATES, TIMES, is_parameter
from simspt.machine.targets import retuned
from simspt.support.arrays import Array
from simspt.support.errors import InputError, suggestion
from simspt.support.units import format_time, parse_share, parse_time, split

_ALMOST_NOTHING = 1e-12  # A rate cannot be multiplied by infinity.


@dataclass(frozen=True)
class Treatment:
    """What a factor gets at its high level: a share more time, or a delay at each visit."""

    slowdown: float = 0.0
    delay: float = 0.0

    def __str__(self) -> str:
        if self.delay:
            return f"{format_time(self.delay)} at each visit"
        return f"{abs(self.slowdown) * 100:g}% {'slower' if self.slowdown > 0 else 'faster'}"


def parse_treatment(text: str) -> Treatment:
    if str(text).rstrip().endswith("%"):
        if (share := parse_share(text)) >= -1 and abs(share) >= _ALMOST_NOTHING:
            return Treatment(slowdown=share)
    elif re.fullmatch(r"[-+0-9.e ]+", str(text)):
        number, _ = split(text, "10% or 200us")
        raise InputError(f"The treatment {text} needs a unit: write {number:g}% or {number:g}us.")
    elif (delay := parse_time(text)) > 0:
        return Treatment(delay=delay)
    raise InputError(
        f"A treatment cannot be {text}. Give a delay as in 200us, a slowdown as in 10%, "
        "or a speedup down to -100%."
    )


@dataclass(frozen=True)
class Factor:
    """A site, perhaps on some ranks only, or a machine parameter. `id` tells them apart."""

    id: str
    name: str = field(compare=False)
    kind: str = field(compare=False)
    target: Target | None = field(default=None, compare=False)
    time: float = field(default=np.nan, compare=False)  # Under the what-if, summed over ranks.
    visits: float = field(default=0, compare=False)
    level: str = field(default="", compare=False)  # A parameter's high level, if the user gave one.

    @property
    def parameter(self) -> str:
        return "" if self.target else self.id

    @property
    def subject(self) -> str:
        """What a speedup applies to: a parameter as it is, and not at the level in its name."""
        return self.parameter or self.name

    @property
    def can_speed_up(self) -> bool:
        return self.target is not None or self.id in (*TIMES, *RATES)

    def treated(self, treatment: Treatment, machine: Machine) -> Machine:
        """`machine` with this parameter at its high level."""
        if self.level:
            return with_settings(machine, {self.id: self.level})
        if treatment.delay:
            return retuned(machine, self.id, added=treatment.delay)
        return self.faster(-treatment.slowdown, machine)

    def faster(self, share: float, machine: Machine) -> Machine:
        """`machine` without `share` of the time that this parameter costs."""
        left = 1 - share
        multiple = left if self.id in TIMES else 1 / max(left, _ALMOST_NOTHING)
        return retuned(machine, self.id, multiple)


def choose_factors(
    ensemble: Ensemble, by: str | None, named: Sequence[str], treatment: Treatment
) -> list[Factor]:
    """The named sites and parameters. If no site is named, `by` or the run decides which."""
    recordings, bursts = ensemble.bursts, ensemble.typical.bursts
    if by is not None and by not in SITE_KINDS:
        raise InputError(f"Cannot screen by {by}. {suggestion(by, SITE_KINDS)}")
    site_names = {site.name for site in bursts.graph.sites}
    settings = [t for t in named if t not in site_names and is_parameter(t.partition("=")[0])]
    targets = [t for text in named if text not in settings for t in _named(bursts, text, by)]
    if not targets and (by or not settings):
        kind = by or _default(recordings, treatment)
        sites = _sites_of(recordings, kind)
        if kind == "function":  # One that runs only between polls may gain in another reading.
            sites = sorted(
                {*sites, *(s for r in ensemble.replays for s in r.sampled_sites.tolist())}
            )
        targets = [Target(site) for site in sites]
    work = [ChangedWork(replay, change) for replay, change in ensemble]
    factors = [_site_factor(work, target) for target in targets]
    if treatment.delay and any(factor.kind == "function" for factor in factors):
        raise InputError(
            "A function cannot be delayed, as samples do not count its visits. "
            "Use --treatment 10%, or --by call."
        )
    parameters = [_parameter_factor(text, treatment) for text in dict.fromkeys(settings)]
    if len(set(parameters)) < len(parameters):
        raise InputError("--factor gives one parameter two levels. Use sweep to try several.")
    return list(dict.fromkeys(factors + parameters))


def _site_factor(recordings: Sequence[ChangedWork], target: Target) -> Factor:
    site, limit = recordings[0].bursts.graph.sites[target.site], _limit(target)
    times = (
        each.by_site(each.work * within(each.bursts, target)) if limit else each.site_time
        for each in recordings
    )
    return Factor(
        id=site.id + limit,
        name=site.name + limit,
        kind=site.kind,
        target=target,
        time=float(mean(by_site[target.site] for by_site in times)),
        visits=mean(int(each.bursts.site_visits[target.site]) for each in recordings),
    )


def within(bursts: Bursts, target: Target) -> Array:
    """True for the operations on the ranks, and in the visit, to which `target` is limited."""
    graph = bursts.graph
    if target.visit is not None:
        ops = np.union1d(hastened_ops(bursts, target), delayed_ops(bursts, target))
        return np.isin(np.arange(len(graph.ops)), ops)
    return np.isin(graph.op_rank, target.ranks or np.arange(graph.ranks))


def _named(bursts: Bursts, text: str, by: str | None) -> list[Target]:
    graph = bursts.graph
    found = [t for t in select(graph, text) if by in (None, graph.sites[t.site].kind)]
    if not found:
        raise InputError(f"--factor {text} matches no {by}. Leave out --by.")
    return [target._replace(option=None) for target in found]


def _default(recordings: Sequence[Bursts], treatment: Treatment) -> SiteKind:
    """Functions where there are samples, else regions, else calls."""
    for kind in SITE_KINDS:
        sites = _present(recordings, kind)
        usable = mean(b.site_visits if treatment.delay else b.site_time for b in recordings)
        if usable[sites].any():
            return kind
    return "call"


def _sites_of(recordings: Sequence[Bursts], kind: str) -> list[int]:
    if sites := _present(recordings, kind):
        return sites
    if others := [f"--by {other}" for other in SITE_KINDS if _present(recordings, other)]:
        raise InputError(f"This run has no {kind} sites to screen. Use {' or '.join(others)}.")
    raise InputError("This run has no sites to screen. Name its computations or calls.")


def _present(recordings: Sequence[Bursts], kind: str) -> list[int]:
    in_window = np.any([(b.site_time > 0) | (b.site_visits > 0) for b in recordings], axis=0)
    sites = recordings[0].graph.sites
    return [i for i, site in enumerate(sites) if site.kind == kind and in_window[i]]


def _limit(target: Target) -> str:
    """The `@0,4-7:17` that follows the name of `target`."""
    if target.ranks is None:
        return ""
    spans = np.split(target.ranks, np.flatnonzero(np.diff(target.ranks) > 1) + 1)
    ranks = ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in spans)
    return f"@{ranks}" if target.visit is None else f"@{ranks}:{target.visit}"


def _parameter_factor(text: str, treatment: Treatment) -> Factor:
    name, _, level = text.partition("=")
    if not (level or name in TIMES or (name in RATES and not treatment.delay)):
        raise InputError(
            f"{name} cannot be made {treatment}. Give its other level: --factor {name}=VALUE."
        )
    return Factor(name, text, "parameter", level=level)

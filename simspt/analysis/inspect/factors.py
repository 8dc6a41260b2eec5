"""The functions, loops and locks that are likely to matter, and the calls that synchronise."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from simspt.analysis.inspect.estimate import StaticProfile
from simspt.analysis.inspect.labels import Labeller
from simspt.analysis.inspect.meanings import lock_sort
from simspt.analysis.inspect.routines import Routine, Transfer, Way
from simspt.graph.sites import Site
from simspt.support.arrays import Array

MOST_FACTORS = 200  # Of each kind. Naming an address costs far more than weighing it.
_NEGLIGIBLE = 1e-3  # Of a function's work.
_LONGEST_TAIL = 4


class Spot(NamedTuple):
    """A block, and the estimated share of the program's work that it stands for."""

    routine: Routine
    block: int
    score: float

    @property
    def address(self) -> int:
        return self.routine.binary.base + self.routine.addresses[self.block]


class Suspect(NamedTuple):
    site: Site
    score: float
    spot: Spot  # Its heaviest.
    spots: tuple[Spot, ...] = ()


class Ranking:
    def __init__(
        self,
        estimate: StaticProfile,
        labels: Labeller,
        weigh: Callable[[Routine], Array] | None = None,
    ) -> None:
        """`weigh` gives each block of a function another weight than its estimated work."""
        self._estimate, self._labels = estimate, labels
        self._routines = routines = estimate.graph.routines
        self._weights = {start: (weigh or estimate.weights)(r) for start, r in routines.items()}
        totals = {start: float(each.sum()) for start, each in self._weights.items()}
        self._whole = sum(totals.values()) or 1.0
        self._leading = sorted(filter(totals.get, totals), key=lambda start: -totals[start])
        del self._leading[2 * MOST_FACTORS :]

    def functions(self) -> list[Suspect]:
        """Block by block, as a recording gives code that was inlined in `main` its own name."""
        spots = []
        for start in self._leading:
            shares = self._weights[start] / self._whole
            blocks = np.flatnonzero(shares >= shares.max() * _NEGLIGIBLE).tolist()
            spots += [Spot(self._routines[start], block, shares[block]) for block in blocks]
        sites = self._labels.functions([spot.address for spot in spots])
        nameless = {
            x.routine.start for x, site in zip(spots, sites, strict=True) if _is_nameless(site)
        }
        callers = {start: self._estimate.named_callers(start) for start in nameless}
        self._labels.look_up_calls(sorted({at for each in callers.values() for at in each if at}))
        parts, group = [], cache(self._labels.nameless)
        for site, spot in zip(sites, spots, strict=True):
            if spot.routine.start not in callers:
                parts.append(Suspect(site, spot.score, spot))
            for call, share in callers.get(spot.routine.start, {}).items():
                part = spot._replace(score=spot.score * share)
                parts.append(Suspect(group(site, call), part.score, part))
        return _merged(parts)

    def loops(self) -> list[Suspect]:
        """Each with the loops inside it. Its spot is its head's."""
        found = []
        for start in self._leading:
            routine, shares = self._routines[start], self._weights[start] / self._whole
            inside, first = [0.0] * len(routine.loops), dict[int, int]()
            for block in routine.order:
                for loop in routine.around(block):
                    inside[loop] += shares[block]
                    first.setdefault(loop, block)
            found += [(Spot(routine, first[loop], inside[loop]), loop) for loop in first]
        found = sorted(found, key=lambda each: -each[0].score)[: 2 * MOST_FACTORS]
        sites = self._labels.loops([(s.routine.binary, s.routine.loops[at]) for s, at in found])
        named = {(s.routine.start, at): site.id for (s, at), site in zip(found, sites, strict=True)}
        return _merged(
            Suspect(site, spot.score, spot)
            for (spot, at), site in zip(found, sites, strict=True)
            if named.get((spot.routine.start, spot.routine.loops[at].parent)) != site.id
        )

    def locks(self) -> list[Suspect]:
        """Each with all the work that is done while it is held."""
        spots, returns, sorts = [], [], []
        for start, routine in self._routines.items():
            weights = self._estimate.weights_with_callees(routine) if routine.locked else ()
            for block, take in routine.locked.items():
                owner, call = self._estimate.lock_wrappers.get(take.callee or 0, (start, take))
                by, last = (
                    (routine, take) if call.way is Way.TAIL else (self._routines[owner], call)
                )
                spots.append(Spot(routine, block, weights[block] / self._whole))
                returns.append(by.binary.base + last.returns_to)
                sorts.append(lock_sort(call.meaning.call if call.meaning else ""))
        sites = self._labels.callers("lock", returns, sorts)
        return _merged(Suspect(site, x.score, x) for site, x in zip(sites, spots, strict=True))

    def synchronisations(self) -> list[Suspect]:
        """Their scores are the estimated numbers of calls."""
        spots, returns, names = [], [], []
        for routine in self._routines.values():
            for call in routine.transfers:
                if call.meaning and call.meaning.call:
                    for by, last in self._real_calls(routine, call, _LONGEST_TAIL):
                        runs = self._estimate.runs(by)[last.block] * self._estimate.entries(
                            by.start
                        )
                        spots.append(Spot(by, last.block, runs))
                        returns.append(by.binary.base + last.returns_to)
                        names.append(call.meaning.call)
        sites = self._labels.callers("call", returns, names)
        merged = (Suspect(site, x.score, x) for site, x in zip(sites, spots, strict=True))
        return _merged(merged, len(sites))

    def _real_calls(
        self, routine: Routine, call: Transfer, most: int
    ) -> Iterator[tuple[Routine, Transfer]]:
        """A jump leaves no return address, so a recording sees the call that came before it."""
        earlier = [
            (self._routines[caller], each)
            for caller in self._estimate.graph.direct.predecessors(routine.start)
            if call.way is Way.TAIL and most
            for each in self._routines[caller].transfers
            if each.callee == routine.start and each.way in (Way.CALL, Way.TAIL)
        ]
        for by, each in earlier:
            yield from self._real_calls(by, each, most - 1)
        if not earlier:
            yield routine, call


def _is_nameless(site: Site) -> bool:
    return site.name.startswith(f"{site.module}+0x")


def _merged(parts: Iterable[Suspect], most: int = MOST_FACTORS) -> list[Suspect]:
    """One for each site, by falling score."""
    by_id: defaultdict[str, list[Suspect]] = defaultdict(list)
    for part in parts:
        by_id[part.site.id].append(part)
    merged = []
    for same in by_id.values():
        heaviest = max(same, key=lambda part: part.score)
        pieces = sorted(
            {part.site.addresses for part in same if part.site.module == heaviest.site.module}
        )
        site = replace(heaviest.site, addresses=tuple(at for each in pieces for at in each))
        site = replace(site, aliases=tuple(sorted({x for p in same for x in p.site.aliases})))
        spots = tuple(part.spot for part in same)
        merged.append(Suspect(site, float(sum(x.score for x in spots)), heaviest.spot, spots))
    return sorted(merged, key=lambda each: -each.score)[:most]

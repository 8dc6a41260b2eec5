"""An experiment on the factors that `inspect` suspects. With no recording, nothing is predicted."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from simspt.analysis.inspect import KINDS, Inspection, inspect
from simspt.capture import elf
from simspt.engine.scenario import Change, Scenario, Target, matching, split_limits
from simspt.graph.sites import Site
from simspt.lab.verify import planning
from simspt.lab.verify.aims import Aim, Trigger, plan_text, treated_points
from simspt.lab.verify.experiment import (
    ExperimentPlan,
    InjectionPoint,
    Question,
    Subject,
    TreatmentCombination,
)
from simspt.lab.verify.extents import Extent, united
from simspt.support.errors import InputError
from simspt.support.files import PathLike
from simspt.support.units import parse_share, parse_time

_STARTS_MPI = ("MPI_Init", "MPI_Init_thread", "mpi_init_", "mpi_init_thread_", "mpi_init_f08_")
_MOST_RANKS = 1 << 20
_NO_PREDICTION = "The factors come from the machine code alone, so there is no prediction."


class Suspects:
    """`by` limits them to one kind."""

    def __init__(self, binary: PathLike | Inspection, by: str | None) -> None:
        if by is not None and by not in KINDS:
            raise InputError(f"Without a recording, --by takes {', '.join(KINDS)}, and not {by}.")
        self.found = binary if isinstance(binary, Inspection) else inspect(binary, kind=by)
        self.sites = tuple(site for site in self.found._sites if by in (None, site.kind))

    def leaders(self, top: int, treatment: str) -> planning.TreatmentDesign:
        high = planning.injectable(top, treatment)
        usable = [
            (site.name, Target(index))
            for index, site in enumerate(self.sites)
            if site.addresses and (site.kind == "lock" or not high.delay)
        ]
        if not usable:
            remedy = "Only its locks can be delayed." if high.delay else "Record a run instead."
            raise InputError(f"inspect finds nothing in {self.found.binary} to treat. {remedy}")
        return planning.factorial(usable, top, high, [])

    def named(self, what_if: Scenario, *, together: bool) -> planning.TreatmentDesign:
        factors = {}
        for text, time in what_if.delay.items():
            if not (locks := [t for t in self._select(text) if self.sites[t.site].kind == "lock"]):
                raise InputError(f"{text} has no visits to delay. Slow it with --speedup.")
            if (delay := parse_time(time)) < 0:
                raise InputError(f"A delay cannot be negative ({text}={time}).")
            factors[f"{text} delayed by {time}"] = Change(delays=tuple((t, delay) for t in locks))
        for text, share in what_if.speedup.items():
            amount, targets = abs(parse_share(share)), self._select(text)
            kind = self.sites[targets[0].site].kind  # Several kinds would be slowed twice.
            slowed = tuple((t, -amount) for t in targets if self.sites[t.site].kind == kind)
            factors[f"{text} {amount * 100:g}% slower"] = Change(speedups=slowed)
        return planning.beside_a_baseline(factors, [], together=together)

    def _select(self, text: str) -> list[Target]:
        pattern, ranks, visit = split_limits(self.sites, text, _MOST_RANKS)
        found = [
            index
            for index in matching(self.sites, pattern)
            if self.sites[index].kind != "loop"
            or pattern.startswith("loop:")
            or pattern == self.sites[index].id
        ]
        if not found:
            raise InputError(
                f"No factor matches {pattern}. See simspt inspect {self.found.binary}."
            )
        if visit is not None:
            raise InputError(f"{text}: only a recording numbers the visits. Leave out the visit.")
        return [Target(site, ranks, None, text if len(found) > 1 else None) for site in found]

    def plan(
        self,
        layout: planning.TreatmentDesign,
        command: Sequence[str],
        window: str,
        *,
        max_runs: int | None,
        stops_early: bool,
        seed: int | None,
    ) -> ExperimentPlan:
        path, changes = self.found.binary, layout.changes
        program = "" if elf.is_library(path) or not elf.interpreter(path) else Path(path).name
        files = [path, *self.found.libraries]
        calls = self.found.synchronisations["call"]
        uses_mpi = any(elf.imports(file, _STARTS_MPI) for file in files)
        uses_mpi |= not program and any(call.startswith("MPI_") for call in calls)
        targets = dict.fromkeys(t for c in changes for t, _ in (*c.speedups, *c.delays))
        aims = [_aim(self.sites[target.site], target) for target in targets]

        def library_of(extent: Extent) -> str:
            return "" if extent.module == program else extent.module

        def point(aim: Aim) -> InjectionPoint:
            library, name = library_of(aim.extent), self.sites[aim.targets[0].site].name
            build_id = self.found._modules.get(library, {}).get("build_id", "")
            return InjectionPoint(name, library, build_id, visits=0, visits_vary=True)

        def treatment(label: str, change: Change) -> TreatmentCombination:
            text = plan_text(
                aims,
                change,
                library_of,
                mpi_window=uses_mpi and window == "mpi",
                times_work=any(aim.trigger is Trigger.LOCK for aim in aims),
                is_crowded=False,
            )
            return TreatmentCombination(label, None, text, treated_points(aims, change))

        return ExperimentPlan(
            command=list(command),
            subject=Subject(
                ranks=0,
                program=program,
                build_id=elf.build_id(path) or "" if program else "",
                is_sampled=any(aim.trigger.is_sampled for aim in aims),
                points=[*map(point, aims)],
            ),
            design=layout.design,
            treatments=[*map(treatment, layout.labels, changes)],
            questions=[Question(*contrast, None) for contrast in layout.contrasts],
            max_runs=layout.budget(max_runs),
            stops_early=stops_early,
            seed=secrets.randbelow(10**9) if seed is None else seed,
            notes=[*layout.notes, _NO_PREDICTION],
            warnings=list(self.found.warnings),
            recordings=0,
        )


def _aim(site: Site, target: Target) -> Aim:
    aim = Aim(Trigger(site.kind[0]), Extent.of(site), (target,), target.option or target)
    if site.kind == "loop":
        return replace(aim, trigger=Trigger.ON_PATH, extent=united([aim.extent])[0])
    return aim

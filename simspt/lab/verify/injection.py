"""Turning changes to a recorded run into instructions for the injector."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from simspt.capture.building import PROBE_FOLDER, BuildError, build_core, fit_mpi
from simspt.capture.session import Probe
from simspt.engine.anchor.cores import was_crowded
from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.work import delayed_ops
from simspt.engine.scenario import Change, Target
from simspt.graph.calls import Trait, sites_that
from simspt.graph.graph import Graph
from simspt.graph.sites import DERIVED_KINDS, Site
from simspt.graph.tables import OpKind
from simspt.lab.verify.aims import Aim, Trigger, plan_text, treated_points
from simspt.lab.verify.experiment import InjectionPoint, Subject, TreatmentCombination
from simspt.lab.verify.extents import CodeFinder, Extent, united
from simspt.lab.verify.real_runs import is_far
from simspt.support.arrays import NONE
from simspt.support.errors import InputError

_HOT_NS = 50e6  # For each thread: a dozen samples even at the kernel's tick.
_SAMPLE_NS = 250_000  # Short, so that a slowdown is spread as evenly as the model spreads it.


def build_injector(command: Sequence[str], subject: Subject, mpicc: str | None = None) -> Probe:
    """The probe with the injector in its core. Its adapters ask MPI for each process's rank."""
    try:
        adapters, flags = fit_mpi(command, mpicc)
    except (InputError, BuildError):
        if mpicc:
            raise
        # The launcher's ranks must then do, and a run counts only if they make one whole job.
        adapters, flags = {}, []
    core = build_core(flags, sorted(PROBE_FOLDER.glob("injector/*.c")))
    return Probe(core, adapters, sample_period_ns=_SAMPLE_NS if subject.is_sampled else 0)


def can_inject(site: Site) -> bool:
    """Whether a running program shows the injector when it is at `site`."""
    if site.kind in DERIVED_KINDS:
        return site.module is not None
    is_python = site.line is not None and site.function is not None and site.file is not None
    return bool(site.addresses) or site.kind == "region" or is_python


def describe(
    recordings: Sequence[Bursts],
    changes: Sequence[Change],
    labels: Sequence[str],
    predicted_s: Sequence[float],
    window: str,
) -> tuple[Subject, list[TreatmentCombination]]:
    """What a run must look like, and each change as a treatment with a plan for the injector.

    All plans hold the same points, so that watching them costs the baseline as much as any run.
    """
    graph = recordings[0].graph
    slowed = dict.fromkeys(target for change in changes for target, _ in change.speedups)
    delayed = dict.fromkeys(target for change in changes for target, _ in change.delays)
    aims = _aims([bursts.graph for bursts in recordings], list(slowed | delayed))
    # A site in several files may be short in any one of them.
    uses = Counter(aim.targets for aim in aims if aim.trigger is not Trigger.CALLER)
    is_whole = [aim.trigger is not Trigger.CALLER and uses[aim.targets] == 1 for aim in aims]
    program = _program(graph)
    subject = Subject(
        ranks=graph.ranks,
        program=program,
        build_id=_build_id(graph, program),
        is_sampled=any(aim.trigger.is_sampled for aim in aims),
        points=[*map(partial(_point, recordings), aims, is_whole)],
        is_tree=_is_tree(graph),
    )
    sure = [
        whole and all(_is_sure(bursts, aim.targets[0], point) for bursts in recordings)
        for aim, point, whole in zip(aims, subject.points, is_whole, strict=True)
    ]
    treatments = []
    for change, label, time_s in zip(changes, labels, predicted_s, strict=True):
        text = plan_text(
            aims,
            change,
            partial(_library, graph),
            mpi_window=window == "mpi" and bool((graph.ops.kind == OpKind.INIT).any()),
            times_work=not all(recordings[0].is_sampled[target.site] for target in slowed),
            is_crowded=was_crowded(graph),
        )
        points = treated_points(aims, change)
        sure_points = [index for index in points if sure[index]]
        treatments.append(TreatmentCombination(label, time_s, text, points, sure_points))
    return subject, treatments


def _aims(recordings: Sequence[Graph], targets: Sequence[Target]) -> list[Aim]:
    graph, finder, aims = recordings[0], CodeFinder(recordings), list[Aim]()
    together: dict[tuple[object, ...], dict[Target, list[Extent]]] = defaultdict(dict)
    for target in targets:
        trigger, extents, callers = _whereabouts(graph, finder, target.site)
        if not extents:
            raise InputError(
                f"{graph.sites[target.site].name} has no place in the program's code, so nothing "
                "can be injected there. Choose another site."
            )
        # What one glob matches on paths becomes one point for each file and caller.
        apart = None if trigger in (Trigger.ON_PATH, Trigger.BENEATH) else target
        together[trigger, target.option or target, apart, *callers][target] = extents
    for (trigger, option, _, *callers), parts in together.items():  # type: ignore[assignment]
        extents = [*chain(*parts.values())]
        extents = united(extents) if trigger.needs_path else extents
        for caller in callers or [None]:  # type: ignore[list-item]
            index = NONE if caller is None else len(aims)
            aims += [Aim(Trigger.CALLER, caller, tuple(parts), option)] if caller else []
            aims += [Aim(trigger, extent, tuple(parts), option, index) for extent in extents]
    return aims


def _whereabouts(
    graph: Graph, finder: CodeFinder, index: int
) -> tuple[Trigger, list[Extent], list[Extent]]:
    """How a site is seen, its code, and that of the callers that it must have."""
    site = graph.sites[index]
    match site.kind:
        case _ if not can_inject(site):
            return Trigger.FUNCTION, [], []
        case "module":
            return Trigger.MODULE, finder.module(site), []
        case "loop" | "line":
            return Trigger.ON_PATH, (finder.loop if site.kind == "loop" else finder.line)(site), []
        case "under":
            assert graph.stacks is not None
            *outer, inner = graph.stacks.functions[index]
            callers = finder.function(outer[0]) if outer else finder.named_callers(inner)
            extents = finder.function(inner) if callers or not outer else []
            return Trigger.BENEATH if callers else Trigger.ON_PATH, extents, callers
        case "function" if callers := finder.named_callers(index):
            return Trigger.CALLED, finder.function(index), callers
    return Trigger(site.kind[0]), [Extent.of(site)], []


def _is_sure(bursts: Bursts, target: Target, point: InjectionPoint) -> bool:
    """Whether every run of the recorded program reaches `target`, on its ranks and at its visit."""
    graph = bursts.graph
    if not bursts.is_sampled[target.site]:
        return not point.visits_vary and bool(len(delayed_ops(bursts, target)))
    ranks = range(graph.ranks) if target.ranks is None else target.ranks
    time = (bursts.share_of(target.site) * graph.ops.work)[np.isin(graph.op_rank, ranks)].sum()
    return bool(time > _HOT_NS * np.isin(graph.threads.rank, ranks).sum())


def _program(graph: Graph) -> str:
    return Path(graph.notes.provenance.get("executable", "")).name


def _build_id(graph: Graph, module: str | None) -> str:
    return str(graph.notes.provenance.get("modules", {}).get(module, {}).get("build_id") or "")


def _library(graph: Graph, extent: Extent) -> str:
    is_named = extent.module != _program(graph) or _is_tree(graph)
    return extent.module if extent.addresses and is_named else ""


def _is_tree(graph: Graph) -> bool:
    return "programs" in graph.notes.provenance


def _point(recordings: Sequence[Bursts], aim: Aim, is_whole: bool) -> InjectionPoint:
    graph, index = recordings[0].graph, aim.targets[0].site
    site, library = graph.sites[index], _library(graph, aim.extent)
    build_id = max(_build_id(bursts.graph, library) for bursts in recordings)
    visits = [int(bursts.site_visits[index]) for bursts in recordings]
    vary = bool(sites_that(Trait.RETRIES, [site])[0]) or is_far(min(visits), max(visits))
    is_hot = (
        is_whole
        and aim.trigger.is_sampled
        and all(
            bursts.site_time[index] > _HOT_NS * len(bursts.graph.threads) for bursts in recordings
        )
    )
    return InjectionPoint(site.name, library, build_id, math.ceil(np.mean(visits)), vary, is_hot)

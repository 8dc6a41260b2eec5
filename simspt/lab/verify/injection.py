"""Turning changes into instructions for the injector, whose source is in probe/injector/."""

import math
import os
from collections.abc import Sequence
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
from simspt.graph.sites import Site
from simspt.graph.tables import OpKind
from simspt.lab.verify.experiment import InjectionPoint, Subject, TreatmentCombination
from simspt.lab.verify.real_runs import is_far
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
    targets = list(slowed | delayed)
    slowed_kinds = {graph.sites[target.site].kind for target in slowed}
    program = _program(graph)
    subject = Subject(
        ranks=graph.ranks,
        program=program,
        build_id=_build_id(graph, program),
        is_sampled="function" in slowed_kinds,
        points=[_point(recordings, target.site) for target in targets],
        is_tree=_is_tree(graph),
    )
    mpi_window = window == "mpi" and bool((graph.ops.kind == OpKind.INIT).any())
    timing = bool(slowed_kinds - {"function"}) + 2 * was_crowded(graph)
    head = f"{mpi_window:d} {timing} {len(targets)}\n"
    sure = [
        all(_is_sure(bursts, target, point) for bursts in recordings)
        for target, point in zip(targets, subject.points, strict=True)
    ]
    treatments = []
    for change, label, time_s in zip(changes, labels, predicted_s, strict=True):
        touched = {target for target, _ in (*change.speedups, *change.delays)}
        points = [index for index, target in enumerate(targets) if target in touched]
        text = head + "".join(_lines(graph, targets, change))
        sure_points = [index for index in points if sure[index]]
        treatments.append(TreatmentCombination(label, time_s, text, points, sure_points))
    return subject, treatments


def _is_sure(bursts: Bursts, target: Target, point: InjectionPoint) -> bool:
    """Whether every run of the recorded program reaches `target`, on its ranks and at its visit."""
    graph = bursts.graph
    if graph.sites[target.site].kind != "function":
        return not point.visits_vary and bool(len(delayed_ops(bursts, target)))
    ranks = range(graph.ranks) if target.ranks is None else target.ranks
    time = (bursts.share_of(target.site) * graph.ops.work)[np.isin(graph.op_rank, ranks)].sum()
    return bool(time > _HOT_NS * np.isin(graph.threads.rank, ranks).sum())


def _program(graph: Graph) -> str:
    return Path(graph.notes.provenance.get("executable", "")).name


def _build_id(graph: Graph, module: str | None) -> str:
    return str(graph.notes.provenance.get("modules", {}).get(module, {}).get("build_id") or "")


def _library(graph: Graph, site: Site) -> str:
    is_named = site.module != _program(graph) or _is_tree(graph)
    return site.module or "" if site.addresses and is_named else ""


def _is_tree(graph: Graph) -> bool:
    return "programs" in graph.notes.provenance


def _point(recordings: Sequence[Bursts], index: int) -> InjectionPoint:
    graph = recordings[0].graph
    site = graph.sites[index]
    if not can_inject(site):
        raise InputError(
            f"{site.name} has no place in the program's code, so nothing can be injected there. "
            "Choose another site."
        )
    library = _library(graph, site)
    build_id = max(_build_id(bursts.graph, library) for bursts in recordings)
    visits = [int(bursts.site_visits[index]) for bursts in recordings]
    vary = bool(sites_that(Trait.RETRIES, [site])[0]) or is_far(min(visits), max(visits))
    is_hot = site.kind == "function" and all(
        bursts.site_time[index] > _HOT_NS * len(bursts.graph.threads) for bursts in recordings
    )
    return InjectionPoint(site.name, library, build_id, math.ceil(np.mean(visits)), vary, is_hot)


def _lines(graph: Graph, targets: Sequence[Target], change: Change) -> list[str]:
    options = [target.option or target for target in targets]
    lines = []
    for target, option in zip(targets, options, strict=True):
        site = graph.sites[target.site]
        delay = sum(ns for delayed, ns in change.delays if delayed == target)
        slowdown = -sum(share for slowed, share in change.speedups if slowed == target)
        visit = -1 if target.visit is None else target.visit
        name = site.name if site.kind == "region" else site.function or ""
        fields = (
            *(site.kind[0], options.index(option), float(delay), float(slowdown), visit),
            *(site.line or 0, _numbers(_rank_bounds(target.ranks)), _numbers(site.addresses)),
            *map(_text, (_library(graph, site), name, Path(site.file or "").name)),
        )
        lines.append(" ".join(map(str, fields)) + "\n")
    return lines


def _rank_bounds(ranks: tuple[int, ...] | None) -> list[int]:
    if ranks is None:
        return []
    spans = np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1)
    return [int(bound) for span in spans for bound in (span[0], span[-1])]


def _numbers(numbers: Sequence[int]) -> str:
    return " ".join(map(str, (len(numbers), *numbers)))


def _text(text: str) -> str:
    return f"{len(os.fsencode(text))}:{text}"

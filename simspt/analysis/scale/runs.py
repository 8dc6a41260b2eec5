"""Measuring runs for `scale`: their lost cycles, their critical paths and the scaling test."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from simspt.analysis.explain.critical_path import CriticalPath
from simspt.analysis.explain.execution import Execution
from simspt.analysis.explain.lost_cycles import lost_cycles
from simspt.analysis.scale.network import PlacedRun
from simspt.analysis.scale.series import RANKS, Series, free_parameters, parameter_named
from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario, Target
from simspt.formats import Run, load
from simspt.graph.graph import Graph
from simspt.machine.machine import Machine
from simspt.support import progress
from simspt.support.arrays import Array
from simspt.support.errors import Caveat, InputError
from simspt.support.units import NS_PER_S

_LEADING_SITES = 8
_SLOWDOWN = 0.1
_STEADY = 1.25  # An effect that changes by less than this factor has not changed.


class Runs:
    def __init__(
        self,
        runs: Sequence[Run],
        asked: Mapping[str, Sequence[float]],
        what_if: Scenario,
        options: ReplayOptions,
    ) -> None:
        if not runs:
            raise InputError("scale needs at least three runs, or an Extra-P file.")
        self._what_if, self._options = what_if, options
        self.has_machine = what_if.machine is not None
        self._graphs: list[Graph] = []
        self._labels: list[str] = []
        for number, run in enumerate(runs, 1):
            graph = load(run)
            self._graphs += [graph, *graph.repeats]
            label = os.fspath(run) if isinstance(run, str | os.PathLike) else f"run {number}"
            self._labels += [label] * (1 + len(graph.repeats))
        self._check_one_program()
        self._points = self._parameters()
        named = {parameter_named(name, list(self._points)): asked[name] for name in asked}
        free_parameters(self._points, named)  # Refuse too few points before any replay.
        self._names = {site.id: site.name for graph in self._graphs for site in graph.sites}
        self._computes: set[str] = set()  # Sites that hold computation on some critical path.

        self.placed: dict[int, PlacedRun] = {}  # By rank count, once `series` has replayed them.

    def series(self, instead: Callable[[Machine], Machine] | None = None) -> Series:
        """Lost cycles are for each processor, so that they add up to the run time.

        `instead` gives the machine to replay on, from the one that was asked for.
        """
        parts, sites, without_latency, processors = [], [], [], []
        warnings: dict[Caveat, list[str]] = {}
        with progress.stage("Replaying runs", len(self._graphs)) as advance:
            for graph, label in zip(self._graphs, self._labels, strict=True):
                run = self._replayed(graph)
                for warning in run.replay.caveats(run.change):
                    warnings.setdefault(warning, []).append(label)
                if instead:
                    run = Execution(run.replay, replace(run.change, machine=instead(run.machine)))
                else:
                    self.placed[graph.ranks] = PlacedRun.of(graph, run.machine)
                path = _path(run)
                if not instead:
                    self._computes.update(path.index[path.computation_s > path.communication_s])
                sites.append(path.time_s.to_dict())
                parts.append(_lost_a_processor(run))
                processors.append(run.processors / graph.ranks)
                run = Execution(run.replay, replace(run.change, machine=_prompt(run.machine)))
                without_latency.append(_lost_a_processor(run) | _path(run).time_s.to_dict())
                advance(1)
        said: list[str] = [w if len(set(at)) > 1 else w.about(at[0]) for w, at in warnings.items()]
        if max(processors) > 1.5 * min(processors):
            said.append("The runs differ in threads for each rank, which the formulas leave out.")
        timed = any(graph.timed for graph in self._graphs) or bool(self._options.noise)
        tables = pd.DataFrame(parts), pd.DataFrame(sites).fillna(0)
        latency = pd.concat(tables, axis=1).sub(pd.DataFrame(without_latency), fill_value=0)
        return Series(self._points, *tables, said, timed, latency.fillna(0))

    def scaling_test(self, ids: list[str]) -> pd.DataFrame:
        """Each site's effect at the fewest ranks and the most, and its interaction with them."""
        effects = np.full((2, len(ids)), np.nan)
        if ends := self._fewest_and_most():
            visits = [self._mean(rows, lambda run: _visits_a_rank(run, ids)) for rows in ends]
            run_time = self._mean(ends[1], lambda run: run.timeline.run_time)
            delays = _SLOWDOWN * run_time / np.maximum(np.maximum(*visits), 1)
            effects = np.array(
                [self._mean(rows, lambda run: self._effects(run, ids, delays)) for rows in ends]
            )
        return pd.DataFrame(
            {
                "id": ids,
                "name": [self._names[each] for each in ids],
                "effect_fewest_s": effects[0],
                "effect_most_s": effects[1],
                "interaction_s": (effects[1] - effects[0]) / 2,
                "trend": pd.Series([_trend(*pair) for pair in effects.T], dtype=object),
            }
        )

    def _mean(self, rows: Array, figure: Callable[[Execution], Any]) -> Array:
        """Over the recordings at one point. One replay at a time is kept in memory."""
        return np.asarray(np.mean([figure(self._replayed(self._graphs[r])) for r in rows], axis=0))

    def _effects(self, run: Execution, ids: list[str], delays: Array) -> list[float]:
        """Computation is slowed by a share; a call is delayed alike at each visit in both runs."""
        index = {site.id: row for row, site in enumerate(run.graph.sites)}
        changes = [run.change]
        for site, delay in zip(ids, delays, strict=True):
            if site not in index:
                changes.append(run.change)
            elif site in self._computes:
                changes.append(run.change + Change(speedups=((Target(index[site]), -_SLOWDOWN),)))
            else:
                changes.append(run.change + Change(delays=((Target(index[site]), delay),)))
        untreated, *treated = run.replay.run_times(changes)
        return [round(time - untreated, 3) / NS_PER_S for time in treated]

    def _replayed(self, graph: Graph) -> Execution:
        replay = Replay.of(graph, self._options)
        change = replay.resolve(self._what_if)
        return Execution(replay.typical(change), change)

    def _fewest_and_most(self) -> list[Array]:
        """The recordings at two points that differ in ranks, and if possible in nothing else."""
        points = self._points.sort_values(list(self._points), kind="stable")
        others = points.drop(columns=RANKS)
        alike = points[(others == others.iloc[-1]).all(axis=1)]
        chosen = alike if alike[RANKS].nunique() > 1 else points
        ends = (chosen.iloc[0], chosen.iloc[-1]) if chosen[RANKS].nunique() > 1 else ()
        return [np.flatnonzero((self._points == end).all(axis=1)) for end in ends]

    def _parameters(self) -> pd.DataFrame:
        rows = []
        for graph in self._graphs:
            given = graph.notes.provenance.get("parameters")
            given = given if isinstance(given, Mapping) else {}
            numbers = {name: float(v) for name, v in given.items() if isinstance(v, Real)}
            rows.append({RANKS: graph.ranks} | numbers | {RANKS: graph.ranks})
        points = pd.DataFrame(rows)
        for row, column in np.argwhere(points.isna().to_numpy())[:1]:
            name = points.columns[column]
            raise InputError(
                f"{self._labels[row]} has no value for {name}, which other runs have. "
                f"Record each with --param {name}=VALUE."
            )
        return points

    def _check_one_program(self) -> None:
        """Runs that share no site, or models that differ in kind, are two programs."""
        first = self._graphs[0]
        for graph, label in zip(self._graphs, self._labels, strict=True):
            ids, first_ids = ({site.id for site in each.sites} for each in (graph, first))
            designs = {str(each.notes.provenance.get("design")) for each in (graph, first)}
            if len(designs) > 1 or (ids and first_ids and not ids & first_ids):
                raise InputError(
                    f"{label} and {self._labels[0]} differ in more than numbers, so no formula "
                    "holds for both. Give the runs of a second program with --against."
                )


def leading_sites(series: Series) -> list[str]:
    """Those with the most time at the last point, or the most growth towards it."""
    if series.sites.empty:
        return []
    share = series.sites.div(series.parts.sum(axis=1), axis=0)
    last = share.iloc[-1]
    growth = (last / share.iloc[-2].clip(lower=0.001)).clip(1, 4)
    return list((last * growth**2).nlargest(_LEADING_SITES).index)


def _path(run: Execution) -> pd.DataFrame:
    return CriticalPath(run).by_site().dropna(subset="id").set_index("id")


def _lost_a_processor(run: Execution) -> dict[str, float]:
    return {name: time / run.processors for name, time in lost_cycles(run).total.items()}


def _prompt(machine: Machine) -> Machine:
    """The same machine, on which an empty message costs nothing."""
    return machine.changed(
        latency_ns=0.0,
        send_overhead_ns=0.0,
        receive_overhead_ns=0.0,
        gap_ns=0.0,
        node=machine.node and _prompt(machine.node),
    )


def _visits_a_rank(run: Execution, ids: list[str]) -> Array:
    visits = dict(zip((site.id for site in run.graph.sites), run.bursts.site_visits, strict=True))
    return np.array([visits.get(site, 0) / run.graph.ranks for site in ids])


def _trend(fewest: float, most: float) -> str | None:
    if np.isnan(fewest) or max(fewest, most) <= 0:
        return None
    return "grows" if most > _STEADY * fewest else "shrinks" if fewest > _STEADY * most else "stays"

"""`sweep`: the run time over a grid of machines, parameters and code changes."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, count, product, repeat, starmap, zip_longest
from typing import Any, Unpack

import numpy as np
import pandas as pd

from simspt.analysis.bounds import Deviations, EffectBounds, deviations
from simspt.analysis.ensemble import WHAT_IF, Ensemble, Options, split_options
from simspt.analysis.pooling import mean
from simspt.analysis.results import Result
from simspt.analysis.stability import any_order_warnings
from simspt.analysis.sweep.grid import Axis, Vary, grid_changes, parse_axes
from simspt.analysis.sweep.journal import Journal, fingerprint
from simspt.engine.options import ReplayOptions, in_one_order
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario, deriving
from simspt.formats import Run, load
from simspt.graph.graph import Graph
from simspt.support.arrays import Array
from simspt.support.errors import DeadlockError, InputError
from simspt.support.files import PathLike, is_stream
from simspt.support.outputs import Output, check_output, guarding_inputs, write_csv
from simspt.support.progress import announce, stage
from simspt.support.units import NS_PER_S

# These options choose where the work is done, so a study may resume with others.
_WHERE_TO_RUN = ("jobs", "scheduler", "engine")


@dataclass(frozen=True, eq=False, kw_only=True)
class Sweep(Result):
    baseline_s: float
    points: pd.DataFrame  # `values` maps each varied name to seconds, bytes, a share or a word.
    bounds_from: list[str]
    source_machine: str
    method: str
    _axes: Sequence[Axis] = field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each point, and a column for each thing varied."""
        low, high = np.array(self.points["bounds_s"].tolist()).T
        return _tidy(self._axes, self.points["predicted_s"].to_numpy(), low, high)


@guarding_inputs()
def sweep(
    run: Run,
    what_if: Scenario | None = None,
    *,
    vary: Vary,
    csv: PathLike | None = None,
    **options: Unpack[Options],
) -> Sweep:
    """Predict every point of the grid that `vary` spans, as in `{"latency": "1us..100us:50"}`.

    The table in `csv` grows as points finish, and the same call resumes after an interruption.
    """
    if csv:
        check_output(csv, Output.TABLE)
    scenario, replay_options = split_options(what_if, options)
    words = {
        name: value for name, value in options.items() if name not in (*WHAT_IF, *_WHERE_TO_RUN)
    }
    study = partial(_sweep, load(run), scenario, vary, csv, words)
    return in_one_order(lambda chosen: deriving(partial(study, chosen)), replay_options)


def _sweep(
    graph: Graph,
    what_if: Scenario,
    vary: Vary,
    csv: PathLike | None,
    words: dict[str, Any],
    options: ReplayOptions,
    patterns: frozenset[str],
) -> Sweep:
    ensemble = Ensemble(graph, replace(what_if, machine=None, set={}), options, patterns)
    axes = parse_axes(vary, ensemble.typical)
    grids = _grids(ensemble, axes, what_if)
    journal = None
    # The same command would begin in the free order again, so a second attempt cannot resume.
    if csv and not is_stream(csv) and not options.after_stall:
        check_output(csv, Output.TABLE)  # Side files are known by now.
        studies = [*map(_study_of, ensemble.replays, grids, repeat(words))]
        if graph.repeats and ensemble.typical.graph.stacks is None:
            _drop_partial_journal(csv, graph, axes, what_if, words)
        journal = Journal(csv, "+".join(studies))
    try:
        times, by_recording = _study(ensemble, grids, axes, journal)
    except DeadlockError:
        if journal:
            journal.discard()
        raise
    found = [*map(partial(_deviations, ensemble, journal), count(), grids, by_recording)]
    bounds, predicted_s = (
        EffectBounds.of(times[-1], times[:-1] - times[-1], found),
        times[:-1] / NS_PER_S,
    )
    names = [axis.name for axis in axes]
    values = [dict(zip(names, point, strict=True)) for point in product(*(a.values for a in axes))]
    unstable = any_order_warnings(ensemble, [grid[-2] for grid in grids])
    result = Sweep(
        baseline_s=float(times[-1] / NS_PER_S),
        points=pd.DataFrame(
            {
                "values": values,
                "predicted_s": predicted_s,
                "bounds_s": bounds.run_times(predicted_s),
            }
        ),
        bounds_from=bounds.causes,
        source_machine=ensemble.typical.describe_source(),
        method=ensemble.method,
        _axes=axes,
        warnings=[*ensemble.warnings, *unstable],
    )
    if csv:
        write_csv(result.table, csv)
    if journal:
        journal.discard()
    return result


def _grids(ensemble: Ensemble, axes: Sequence[Axis], what_if: Scenario) -> list[list[Change]]:
    """For each recording, a change for each point and then the baseline."""
    # A visit that only some recordings have changes nothing in the others.
    holders: list[Container[Replay]] = [
        ensemble.resolved(axis.edit(axis.settings[0]))
        if axis.option in ("speedup", "delay")
        else ensemble.replays
        for axis in axes
    ]
    on_machine = replace(what_if, speedup={}, delay={}, remedy={})
    shape, grids = [len(axis.settings) for axis in axes], []
    for replay, code in ensemble:
        held = [replay in each for each in holders]
        changes = grid_changes([*compress(axes, held)], on_machine, replay)
        point = np.broadcast_to(np.arange(len(changes)).reshape(np.where(held, shape, 1)), shape)
        grids.append([*(code + changes[index] for index in point.flat), Change()])
    return grids


def _study_of(replay: Replay, changes: Sequence[Change], words: dict[str, Any]) -> str:
    return fingerprint(replay.graph, [words, replay.source, changes])


def _drop_partial_journal(
    csv: PathLike, graph: Graph, axes: Sequence[Axis], what_if: Scenario, words: dict[str, Any]
) -> None:
    """Remove a journal of this very study that covers only the file's first recording."""
    with suppress(InputError):  # It is the journal of another study, or of all recordings.
        replay = Replay.of(graph.recordings[0], ReplayOptions(**words))
        changes = [*grid_changes(axes, what_if, replay), Change()]
        if (journal := Journal(csv, _study_of(replay, changes, words))).done:
            announce(f"Starting again, since {journal.path} covers only the first recording.")
            journal.discard()


def _study(
    ensemble: Ensemble, grids: list[list[Change]], axes: Sequence[Axis], journal: Journal | None
) -> tuple[Array, Array]:
    """Mean run times, and each recording's own, which the journal does not keep.

    A point is done, and goes into the journal, once all recordings have it.
    """
    times = journal.times(len(grids[0])) if journal else np.full(len(grids[0]), np.nan)
    if journal and journal.done:
        announce(f"Resuming: {journal.done:,} of {len(times) - 1:,} points are done.")
    left = np.flatnonzero(np.isnan(times))
    by_recording = np.full((len(grids), len(times)), np.nan)

    def parts(number: int, replay: Replay) -> Iterator[Array]:
        ensemble.note(replay, grids[number])
        for rows, responses in replay.parts(grids[number], left):
            ensemble.note(replay, methods=responses.methods)
            by_recording[number, rows] = responses.run_time
            yield rows[~np.isnan(by_recording[:, rows]).any(axis=0)]

    with stage("Sweeping", len(left)) as advance:
        # The recordings take turns, so that the table grows from the start.
        for turn in zip_longest(*starmap(parts, enumerate(ensemble.replays)), fillvalue=left[:0]):
            rows = np.concatenate(turn)
            times[rows] = mean(by_recording[:, rows])
            if journal:
                journal.add(rows, times[rows])
                if journal.table_is_due():
                    table = _tidy(axes, times[:-1] / NS_PER_S)
                    write_csv(table.dropna(subset="predicted_s"), journal.table)
            advance(len(rows))
    return times, by_recording if len(grids) > 1 else times[None]


def _deviations(
    ensemble: Ensemble, journal: Journal | None, recording: int, grid: list[Change], likely: Array
) -> Deviations:
    """Each other reading is the whole study again, so it goes into the journal too."""
    replay, passes = ensemble.replays[recording], count(1)

    def measure(reading: Replay, changes: Sequence[Change]) -> Array:
        name = f"{recording}/{0 if reading is replay else next(passes)}"
        times = journal.times(len(changes), name) if journal else np.full(len(changes), np.nan)
        left = np.flatnonzero(np.isnan(times))
        with stage("Trying another reading", len(left)) as advance:
            for rows, responses in reading.parts(changes, left):
                ensemble.note(replay, methods=responses.methods)
                times[rows] = responses.run_time
                if journal:
                    journal.add(rows, times[rows], name)
                advance(len(rows))
        return times

    return deviations(replay, [grid[-1], *grid[:-1]], np.roll(likely, 1), measure)


def _tidy(
    axes: Sequence[Axis], predicted_s: Array, low: Array | None = None, high: Array | None = None
) -> pd.DataFrame:
    grid = pd.MultiIndex.from_product([a.values for a in axes], names=[a.column for a in axes])
    return grid.to_frame(index=False).assign(
        predicted_s=predicted_s, low_bound_s=low, high_bound_s=high
    )

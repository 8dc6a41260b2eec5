"""`sweep`: the run time over a grid of machines, parameters and code changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Unpack

import numpy as np
import pandas as pd

from simspt.analysis.order_stability import order_warnings
from simspt.analysis.session import Options, split_options
from simspt.analysis.studies.grid import Axis, Vary, grid_changes, parse_axes
from simspt.analysis.studies.journal import Journal, fingerprint
from simspt.arrays import Array
from simspt.engine.batch import Wanted
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change, Scenario
from simspt.errors import DeadlockError
from simspt.files import PathLike, check_writable, is_stream
from simspt.loading import Run, load
from simspt.progress import announce, stage
from simspt.results import Result
from simspt.spreadsheet import write_csv
from simspt.units import NS_PER_S

# These options choose where the work is done, so a study may resume with others.
_MEANS = ("jobs", "scheduler", "engine")


@dataclass(frozen=True, eq=False, kw_only=True)
class Sweep(Result):
    baseline_s: float
    points: pd.DataFrame  # `values` maps each varied name to seconds, bytes, a share or a word.
    source_machine: str
    method: str
    _axes: Sequence[Axis] = field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each point, and a column for each thing varied."""
        return _tidy(self._axes, self.points["predicted_s"].to_numpy())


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
        check_writable(csv)
    scenario, replay_options = split_options(what_if, options)
    replay = Replay(load(run), **replay_options)
    axes = parse_axes(vary, replay)
    changes = [*grid_changes(axes, scenario, replay), Change()]
    journal = None
    if csv and not is_stream(csv):
        words = {name: value for name, value in replay_options.items() if name not in _MEANS}
        defining = [words, replay.source, changes]
        journal = Journal(csv, fingerprint(replay.graph, defining))
    try:
        times = _study(replay, changes, axes, journal)
    except DeadlockError:
        if journal:
            journal.discard()
        if not replay.keep_recorded_order():
            raise
        times = _study(replay, changes, axes, None)
    names = [axis.name for axis in axes]
    values = [dict(zip(names, point, strict=True)) for point in product(*(a.values for a in axes))]
    unstable = order_warnings(replay, changes[-2])
    result = Sweep(
        baseline_s=float(times[-1] / NS_PER_S),
        points=pd.DataFrame({"values": values, "predicted_s": times[:-1] / NS_PER_S}),
        source_machine=replay.describe_source(),
        method=replay.method,
        _axes=axes,
        warnings=[*replay.warnings, *unstable],
    )
    if csv:
        write_csv(result.table, csv)
    if journal:
        journal.discard()
    return result


def _study(
    replay: Replay, changes: Sequence[Change], axes: Sequence[Axis], journal: Journal | None
) -> Array:
    times = np.full(len(changes), np.nan)
    if journal and journal.done:
        times[list(journal.done)] = list(journal.done.values())
        announce(f"Resuming: {len(journal.done):,} of {len(changes) - 1:,} points are done.")
    left = np.flatnonzero(np.isnan(times))
    with stage("Sweeping", len(left)) as advance:
        for rows, responses in replay.parts(changes, left, Wanted()):
            times[rows] = responses.run_time
            if journal:
                journal.add(rows, responses.run_time)
                if journal.table_is_due():
                    write_csv(_tidy(axes, times[:-1] / NS_PER_S).dropna(), journal.table)
            advance(len(rows))
    return times


def _tidy(axes: Sequence[Axis], predicted_s: Array) -> pd.DataFrame:
    grid = pd.MultiIndex.from_product([a.values for a in axes], names=[a.column for a in axes])
    return grid.to_frame(index=False).assign(predicted_s=predicted_s)

"""Trying the script before its run is trusted."""

from dataclasses import replace

import numpy as np

from simspt.engine.options import ReplayOptions
from simspt.engine.replay import Replay
from simspt.engine.scenario import Change
from simspt.graph.graph import Graph
from simspt.graph.profile_tables import Samples
from simspt.growth.casting import cast
from simspt.growth.copying import Copier
from simspt.growth.evidence import RunEvidence
from simspt.growth.grid import Grid
from simspt.growth.obstacles import refusal
from simspt.growth.traffic import Carrier
from simspt.growth.wiring import Rewiring
from simspt.support.errors import DeadlockError
from simspt.support.text import counted

_MISCOUNTED = 0.1
_REPLAYED_WHOLE = 200_000  # Operations. A larger run is tried on a smaller grid.


def check_counts(evidence: RunEvidence) -> None:
    """The script must also give the messages of the run before the largest."""
    pattern, runs = evidence.pattern, evidence.runs
    row = max(row for row, run in enumerate(runs) if run.ranks < pattern.grid.ranks)
    run, grid = runs[row], evidence.grids[row]
    loops = [loop._replace(turns=loop.turns[: row + 1]) for loop in evidence.loops(grid)]
    sending = Copier(evidence.script_on(grid, loops), cast(pattern, grid)).ends(Carrier.SEND)
    sending, dest = Rewiring(pattern, grid, {}).partnered(sending, sending=True)
    expected = int(np.count_nonzero(dest != sending.rank))
    found = int(np.count_nonzero(run.sends.dest != run.op_rank[run.sends.post]))
    if abs(expected - found) > _MISCOUNTED * max(found, len(run.members)):
        raise refusal(
            f"Its pattern changes with the ranks: that of {pattern.grid.ranks:,} ranks would make "
            f"{counted(expected, 'message')} on {run.ranks:,}, and not {found:,}",
            "Give larger runs, in which the pattern has settled",
        )


def check_progress(evidence: RunEvidence, grown: Graph, grid: Grid) -> None:
    """Twice the recorded grid has every seam and role that a larger one has."""
    extents = zip(evidence.pattern.grid.shape, grid.shape, strict=True)
    shape = tuple(min(new, 2 * old + new % 2) for old, new in extents)
    if len(grown.ops) > _REPLAYED_WHOLE and shape != grid.shape:
        grown = evidence.run_on(Grid(shape, grid.periodic))
    try:
        replay = Replay.of(replace(grown, samples=Samples.empty()), ReplayOptions(order="recorded"))
        replay.run_times([Change()])
    except DeadlockError as deadlock:
        raise refusal(
            f"On a grid of {grid} its calls would wait for each other for ever. Either their order "
            "depends on the rank in a way that the run does not show, or a send grows beyond the "
            f"eager limit. {str(deadlock).splitlines()[0].rstrip('.')}"
        ) from None

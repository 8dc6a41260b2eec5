"""The event loops alone: no start-up, reading or lowering. Call `timed` in a worker."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from validation.speed.measuring import Timing


def timed(goal: Path, general: bool) -> Timing:
    """The answer is the finish time in nanoseconds."""
    loop = _warmed(goal, general)
    began = time.perf_counter()
    finish = loop()
    return Timing(time.perf_counter() - began, answer=float(finish.max()))


@cache
def _warmed(goal: Path, general: bool) -> Callable:
    from simspt.engine.scenario import Change

    prepared = _prepared(goal)

    def loop():
        if general:
            return prepared.run(prepared.prices(Change()), "fast").rank_finish
        return prepared.rank_finish(Change(), "fast")

    loop()
    return loop


@cache
def _prepared(goal: Path):
    from simspt import load
    from simspt.engine.lowering.choice import choose_lowering
    from simspt.engine.plan import Networks
    from simspt.engine.scenario import Change

    graph = load(goal)
    return Networks(graph, *choose_lowering(graph, None, None), free_order=True).prepare([Change()])

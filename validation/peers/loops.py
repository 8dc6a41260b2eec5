"""The event loops alone: no start-up, reading or lowering. Call `timed` in a worker."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from validation.common.measuring import Timing


def timed(goal: Path, general: bool) -> Timing:
    """The answer is the finish time in nanoseconds."""
    loop = _warmed(goal, general)
    began = time.perf_counter()
    finish = loop()
    return Timing(time.perf_counter() - began, answer=float(finish.max()))


@cache
def _warmed(goal: Path, general: bool) -> Callable:
    from simspt.engine.run import run_loop
    from simspt.engine.scenario import Change

    replay = _replay(goal)
    costed = replay.costed([Change()])

    def loop():
        if general:
            return run_loop(costed, costed.costs(Change()), "fast").rank_finish
        return replay.run_times([Change()])

    loop()
    return loop


@cache
def _replay(goal: Path):
    from simspt import load
    from simspt.engine.options import ReplayOptions
    from simspt.engine.replay import Replay

    return Replay.of(load(goal), ReplayOptions())

"""The event loops alone: no start-up, reading or lowering. Call these functions in a worker."""

import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from validation.common.measuring import Timing


def timed(goal: Path, general: bool) -> Timing:
    """The answer is the finish time in nanoseconds."""
    loop = _warmed(goal, general)
    began = time.perf_counter()
    finish = loop()
    return Timing(time.perf_counter() - began, answer=float(finish.max()))


def bytes_an_operation(goal: Path) -> dict[str, float]:
    """Of what must be in memory together, however the schedule was lowered."""
    from simspt.engine.scenario import Change
    from simspt.graph.columns import Table

    replay = _replay(goal)
    graph, lowered = replay.graph, replay.costed([Change()]).lowered
    tables = (table for table in vars(graph).values() if isinstance(table, Table))
    dag, tasks = lowered.dag, lowered.dag.tasks
    held = {
        "the graph": _size(column for table in tables for column in table.columns().values()),
        "the DAG": _size([*dag, *dag.offers, *dag.takes, *vars(lowered).values()]),
        "the tasks' times, counts and order": (8 + 4 + 4) * tasks,
    }
    return {name: size / len(graph.ops) for name, size in held.items()}


def _size(values: Iterable) -> int:
    """A column that repeats one value takes no room, and one that is shared counts once."""
    arrays = (value for value in values if any(getattr(value, "strides", ())))
    return sum({array.ctypes.data: array.nbytes for array in arrays}.values())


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

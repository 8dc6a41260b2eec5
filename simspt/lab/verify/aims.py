"""The points of the injector's plan, whose source is in probe/injector/, and the plan's text."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from simspt.engine.scenario import Change, Target
from simspt.lab.verify.extents import Extent
from simspt.support.errors import InputError

_MOST_ON_PATHS = 64  # A word holds a bit for each.


class Trigger(StrEnum):
    """How the injector sees that the program is at a point."""

    CALL = "c"
    REGION = "r"
    LOCK = "l"
    FUNCTION = "f"  # A sample is charged to it.
    MODULE = "m"
    ON_PATH = "u"  # It is anywhere on a sample's path.
    CALLER = "w"  # Nothing is done here. It is a condition for the two kinds below.
    BENEATH = "b"  # On the path, inside its caller.
    CALLED = "g"  # As a function, where the nearest frame outside it is its caller.

    @property
    def needs_path(self) -> bool:
        return self in "uwbg"

    @property
    def is_sampled(self) -> bool:
        return self not in "crl"


@dataclass(frozen=True)
class Aim:
    """One point, which stands for `targets`. Points of one `option` slow common time once."""

    trigger: Trigger
    extent: Extent
    targets: tuple[Target, ...]
    option: object
    caller: int = -1  # The point of the kind CALLER that it needs.


def plan_text(
    aims: Sequence[Aim],
    change: Change,
    library_of: Callable[[Extent], str],
    *,
    mpi_window: bool,
    times_work: bool,
    is_crowded: bool,
) -> str:
    if sum(aim.trigger.needs_path for aim in aims) > _MOST_ON_PATHS:
        raise InputError(
            f"An experiment can watch {_MOST_ON_PATHS} subtrees, loops and lines. Name fewer."
        )
    options = [aim.option for aim in aims]
    lines = [f"{mpi_window:d} {times_work + 2 * is_crowded} {len(aims)}"]
    for aim in aims:
        target, extent = aim.targets[0], aim.extent
        delay = sum(ns for delayed, ns in change.delays if delayed == target)
        slowdown = -sum(share for slowed, share in change.speedups if slowed == target)
        fields = (
            *(aim.trigger, options.index(aim.option), float(delay), float(slowdown)),
            *(-1 if target.visit is None else target.visit, extent.line),
            *(_numbers(_rank_bounds(target.ranks)), _numbers(extent.addresses)),
            *map(_text, (library_of(extent), extent.function, extent.file)),
            *[aim.caller] * (aim.caller >= 0),
        )
        lines.append(" ".join(map(str, fields)))
    return "\n".join(lines) + "\n"


def treated_points(aims: Sequence[Aim], change: Change) -> list[int]:
    touched = {target for target, _ in (*change.speedups, *change.delays)}
    return [
        index
        for index, aim in enumerate(aims)
        if aim.targets[0] in touched and aim.trigger is not Trigger.CALLER
    ]


def _rank_bounds(ranks: tuple[int, ...] | None) -> list[int]:
    if ranks is None:
        return []
    spans = np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1)
    return [int(bound) for span in spans for bound in (span[0], span[-1])]


def _numbers(numbers: Sequence[int]) -> str:
    return " ".join(map(str, (len(numbers), *numbers)))


def _text(text: str) -> str:
    return f"{len(os.fsencode(text))}:{text}"

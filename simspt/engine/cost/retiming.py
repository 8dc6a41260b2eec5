"""Timestamp transformation: what a measured time becomes on another machine.

It is `target + (measured - source) * min(1, target / source)`, where `source` and `target` are the
two machines' models of it. What the model misses stays on a slower machine and shrinks on a faster.
"""

from collections.abc import Callable

import numpy as np

from simspt.arrays import Array
from simspt.engine.lower.builder import CostModel
from simspt.machine.machine import Machine

Model = Callable[[Machine], Array]


def retimed(source: Machine | None, model: Model, shrinks_with: Model | None = None) -> CostModel:
    """The tariff for times that `model` describes. With no `source`, nothing was measured.

    `shrinks_with` gives, a row each, other times over which the model's miss is spread.
    """
    if source is None:
        return lambda target: (0.0, model(target))
    before = model(source)
    parts_before = np.atleast_2d(shrinks_with(source) if shrinks_with else before)
    whole = parts_before.sum(axis=0)

    def cost_model(target: Machine) -> tuple[Array, Array]:
        after = model(target)
        kept = np.minimum(shrinks_with(target) if shrinks_with else after, parts_before).sum(axis=0)
        scale = np.full(len(before), 0.0 if target.is_ideal and not source.is_ideal else 1.0)
        np.divide(kept, whole, out=scale, where=kept < whole)
        return scale, after - before * scale

    return cost_model


def without_processors(machine: Machine) -> Machine:
    """`machine` without what no message depends on, for comparing networks."""
    plain = Machine()
    labels = (
        "name",
        "description",
        "source",
        "nominal",
        "notes",
        "unstated",
        "processor",
        "workers",
    )
    speeds = ("cpu_speed", "kernel_ns", "kernel_error_ns", "node_speeds")
    sites = ("site_speeds", "site_transfers")
    return machine.changed(**{name: getattr(plain, name) for name in (*labels, *speeds, *sites)})

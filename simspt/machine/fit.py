"""Fitting one-way times by a few straight pieces, to the least relative error."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from simspt.machine.machine import Machine
from simspt.machine.values import Piece
from simspt.support.arrays import Array, Column

# Benchmarks do not repeat more closely than this, so a closer fit earns no further piece.
_NOISE_FLOOR = 0.01
_LEAST_SPAN = 1.5  # A piece's sizes must differ by this factor, or its slope is noise.


class _Line(NamedTuple):
    intercept: float
    slope: float
    squares: float  # The sum of the squared relative errors.


def fit_network(size: Array, time: Array, most_pieces: int = 5, noise: Column = 0.0) -> Machine:
    """The latency and pieces for two or more rising sizes, with standard errors.

    `noise` is the relative standard error of each time, where repeats have shown it.
    """
    size, time = np.asarray(size, float), np.asarray(time, float)
    lines = _candidate_lines(size, time)
    floor = max(_NOISE_FLOOR, float(np.median(noise)))
    bounds = _best_split(lines, len(size), most_pieces, floor)
    chosen = [lines[span] for span in pairwise(bounds)]
    freedom = len(size) - 2 * len(chosen)
    scatter = math.sqrt(sum(line.squares for line in chosen) / freedom) if freedom else 0.0
    latency = min(line.intercept for line in chosen)
    pieces, latency_error = [], 0.0
    for (first, stop), line in zip(pairwise(bounds), chosen, strict=True):
        # A run that is slow is slow at every size, so this noise does not average out.
        drift = float(np.median(np.broadcast_to(noise, len(size))[first:stop]))
        intercept_error, slope_error = _errors(size[first:stop], time[first:stop], scatter)
        intercept_error = math.hypot(intercept_error, drift * line.intercept)
        latency_error = latency_error if first else intercept_error
        pieces.append(
            Piece(
                first_size=_between(size[first - 1], size[first]) if first else 0.0,
                startup_ns=round(line.intercept - latency, 6),
                ns_per_byte=line.slope,
                startup_error_ns=max(intercept_error - latency_error, 0.0),
                rate_error=math.hypot(slope_error / line.slope, drift),
            )
        )
    return Machine().changed(
        latency_ns=latency,
        latency_error_ns=latency_error,
        pieces=tuple(pieces),
        unstated=frozenset({"eager_limit"}),
    )


def with_overheads(machine: Machine, send_ns: float, receive_ns: float, most: float) -> Machine:
    """Move the overheads out of the latency, up to the share `most` of it.

    They can add up to more, as a message may arrive before its send returns.
    """
    total = send_ns + receive_ns
    scale = min(1.0, most * machine.latency_ns / total) if total else 0.0
    return machine.changed(
        latency_ns=machine.latency_ns - total * scale,
        send_overhead_ns=send_ns * scale,
        receive_overhead_ns=receive_ns * scale,
    )


def _candidate_lines(size: Array, time: Array) -> dict[tuple[int, int], _Line]:
    """The best line through each stretch of points. None undercuts the quickest message."""
    overall_slope = (time[-1] - time.min()) / (size[-1] - size[0])
    least_slope = float(max(overall_slope, 1e-3 * time[-1] / size[-1])) / 4
    a, b = 1 / time, size / time
    terms = np.stack([a * a, a * b, b * b, a, b, np.ones(len(a))], axis=1)
    lines, quickest = {}, float(time.min())
    for first in range(len(size) - 1):
        sums = np.cumsum(terms[first:], axis=0).tolist()
        for stop in range(first + 2, len(size) + 1):
            if size[stop - 1] < _LEAST_SPAN * size[first] and stop - first < len(size):
                continue
            least_intercept = quickest if first else quickest / 2 * (size[0] <= 64)
            lines[first, stop] = _bounded_line(sums[stop - first - 1], least_intercept, least_slope)
    return lines


def _bounded_line(sums: list[float], least_intercept: float, least_slope: float) -> _Line:
    aa, ab, bb, a, b, count = sums
    candidates = [
        (least_intercept, max((b - least_intercept * ab) / bb, least_slope)),
        (max((a - least_slope * ab) / aa, least_intercept), least_slope),
    ]
    if (determinant := aa * bb - ab * ab) > 0:
        candidates.append(((a * bb - b * ab) / determinant, (b * aa - a * ab) / determinant))
    lines = [
        _Line(c, m, max(c * c * aa + 2 * c * m * ab + m * m * bb - 2 * (c * a + m * b) + count, 0))
        for c, m in candidates
        if c >= least_intercept and m >= least_slope
    ]
    return min(lines, key=lambda line: line.squares)


def _best_split(
    lines: dict[tuple[int, int], _Line], points: int, most_pieces: int, noise: float
) -> list[int]:
    """Where the pieces begin and end: by dynamic programming, with their number chosen by BIC."""
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}
    scored = []
    for pieces in range(1, most_pieces + 1):
        shorter, best = best, {}
        for (first, stop), line in lines.items():
            if first in shorter:
                squares, bounds = shorter[first]
                longer = squares + line.squares, [*bounds, stop]
                best[stop] = min(best.get(stop, longer), longer)
        if points not in best:
            break
        squares, bounds = best[points]
        misfit = points * math.log(max(squares / points, noise**2))
        scored.append((misfit + 2 * pieces * math.log(points), bounds))
    return min(scored)[1]


def _errors(size: Array, time: Array, scatter: float) -> tuple[float, float]:
    """Standard errors of a line's intercept and slope, from the relative scatter about it."""
    weight = time**-2
    centre = np.average(size, weights=weight)
    slope_variance = scatter**2 / np.sum(weight * (size - centre) ** 2)
    intercept_variance = scatter**2 / weight.sum() + centre**2 * slope_variance
    return math.sqrt(intercept_variance), math.sqrt(slope_variance)


def _between(below: float, above: float) -> float:
    """A round size near the geometric middle of two measured ones."""
    middle = math.sqrt(max(below, 1.0) * above)
    unit = 2 ** max(math.floor(math.log2(middle)) - 1, 0)
    rounded = round(middle / unit) * unit
    return float(rounded if below < rounded <= above else above)

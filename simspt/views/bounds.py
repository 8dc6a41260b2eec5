"""Bounds in words, and which of them are wide enough to mention."""

from collections.abc import Sequence

from simspt.support.units import format_seconds

_NEGLIGIBLE = 0.005  # Of the baseline.


def are_wide(bounds: Sequence[float], baseline: float) -> bool:
    return bool(bounds[1] - bounds[0] > _NEGLIGIBLE * baseline)


def span(bounds_s: Sequence[float], digits: int = 3) -> str:
    return " to ".join(format_seconds(bound, digits) if bound else "0" for bound in bounds_s)


def not_shown(causes: Sequence[str]) -> str:
    """What follows "The recording", for the doubts in a result's `bounds_from`."""
    return f"does not show {', or '.join(causes)}"

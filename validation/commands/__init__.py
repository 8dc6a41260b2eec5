"""`screen` on a million operations, `explain` on ten million, and a model of a million ranks."""

import math
from functools import partial
from pathlib import Path

from validation.common.measuring import in_a_worker, in_turns, timed_simspt
from validation.common.ring import save_ring
from validation.common.study import Figures, Row, Setup

PAGE = "speed.md"
_RING, _SITES, _ITERATIONS = Path("ring.sspt"), 100, 2
# The halo model's defaults and the nominal network, in seconds and bytes.
_WORK, _FACE, _LATENCY, _BANDWIDTH = 1e-3, 8192, 1e-6, 10e9


def measure(setup: Setup) -> Figures:
    shrink = 256 if setup.quick else 1
    return {
        "screen": _screen(10**6 // shrink, setup),
        "explain": _explain(10**7 // shrink),
        "halo": _halo(2**20 // shrink),
    }


def _screen(operations: int, setup: Setup) -> Figures:
    operations = in_a_worker(save_ring, _RING, operations, 64, _SITES)
    screen = partial(timed_simspt, "screen", _RING)
    screen()  # Warms the caches.
    timing = in_turns({"screen": screen}, setup.budget_s(math.inf))["screen"]
    return {"operations": operations, "scenarios": timing.answer["scenarios"]} | timing.cost


def _explain(operations: int) -> Figures:
    for size in (10_000, operations):  # The first warms the caches.
        made = in_a_worker(save_ring, _RING, size, 256, _SITES)
        timing = timed_simspt("explain", _RING)
    return {"operations": made} | timing.cost


def _halo(ranks: int) -> Figures:
    for size in (16, ranks):  # The first warms the caches.
        timing = timed_simspt("predict", f"model:halo,ranks={size},iterations={_ITERATIONS}")
    return {"ranks": ranks, "predicted_s": timing.answer["predicted_s"]} | timing.cost


def _closed_form(ranks: int) -> float:
    """Four faces share a rank's link; the allreduce doubles its reach at each step."""
    exchange = _LATENCY + 4 * _FACE / _BANDWIDTH
    allreduce = math.log2(ranks) * (_LATENCY + 8 / _BANDWIDTH)
    return _ITERATIONS * (_WORK + exchange + allreduce)


def rows(figures: Figures) -> list[Row]:
    def within(work: str, cost: Figures, most_s: int, most_gb: int) -> Row:
        seconds, peak = cost["seconds"], cost["peak_mb"] / 1e3
        met = seconds <= most_s and peak <= most_gb
        return Row(work, f"{seconds:.0f} s, {peak:.1f} GB", f"{most_s} s, {most_gb} GB", met)

    screen, explain, halo = figures["screen"], figures["explain"], figures["halo"]
    gap_ns = 1e9 * abs(halo["predicted_s"] - _closed_form(halo["ranks"]))
    return [
        Row(
            f"`screen`, {screen['operations'] / 1e6:.1f} million operations, "
            f"{screen['scenarios']} scenarios",
            f"{screen['seconds']:.1f} s",
            "10 s",
            screen["seconds"] <= 10,
        ),
        within(f"`explain`, {explain['operations'] / 1e6:.1f} million operations", explain, 60, 4),
        within(f"`predict`, halo model, {halo['ranks']:,} ranks", halo, 120, 8),
        Row("Its gap from the closed form", f"{gap_ns:.0f} ns", "1 ns", gap_ns <= 1),
    ]

"""Comparisons that span hundreds of steps, which are summed in blocks."""

import pytest

import simspt

WORKERS, EARLY, STALL_MS = 900, 400, 100


def test_a_root_that_serves_in_turn_is_charged_for_every_wait():
    """Worker k waits for k preparations, and the later ones also for the root's one stall."""
    builder, helper = simspt.GraphBuilder(WORKERS + 2), WORKERS + 1
    builder.compute(helper, f"{EARLY + STALL_MS}ms", name="fetch")
    builder.send(helper, 0, 8)
    for worker in range(1, WORKERS + 1):
        builder.compute(0, "1ms", name="prepare")
        builder.send(0, worker, 8)
        builder.recv(worker, 0)
        builder.compute(worker, f"{WORKERS - worker + STALL_MS * (worker <= EARLY)}ms", name="use")
        if worker == EARLY:
            builder.recv(0, helper)
    builder.compute(helper, f"{WORKERS - EARLY}ms", name="use")  # So all end together.
    causes = simspt.explain(builder.build(), machine="ideal").root_causes
    cost_ms = (1e3 * causes.groupby("name").cost_s.sum()).to_dict()
    assert cost_ms == pytest.approx(
        {"prepare": WORKERS * (WORKERS + 1) / 2, "fetch": STALL_MS * (1 + WORKERS - EARLY)}
    )

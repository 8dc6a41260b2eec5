"""A master that takes jobs too, against the same program played here. Times are in microseconds."""

import numpy as np
import pytest

import simspt
from simspt.engine.anchor.masters import with_working_masters
from tests.engine.timed import Recording

JOBS = [
    ("long" if job in (3, 4) else "short", float(length) * (12 if job in (3, 4) else 1))
    for job, length in enumerate(np.random.default_rng(1).integers(10_000, 30_000, 60))
]


def message(run, post, done, probe=-1):
    source, dest = (run.rows["ops"][op]["thread"] for op in (post, done))
    run.add("sends", post=post, done=post, dest=dest, size=4)
    send = len(run.rows["sends"]) - 1
    run.add("receives", post=done, done=done, source=source, probe=probe, send=send)


def played(jobs, workers, polls, own_name=None):
    """The master sees a request at the first or the second poll after it came."""
    run, left = Recording(workers + 1), list(jobs)
    requests = {worker: run.call(worker, "Send") for worker in range(1, workers + 1)}
    polled, work = [-np.inf] * polls, {}
    while requests:
        worker = min(requests, key=lambda each: run.now[each])
        probe = run.call(0, "Iprobe", **work) if left else -1
        polled.append(run.now[0] if work else polled[-1])
        is_seen = run.now[worker] < (run.now[0] if polls == 1 else sorted({*polled, -1})[-2:][0])
        if left and not is_seen:
            name, length = left.pop(0)
            work = {own_name or name: length}
            continue
        taken = run.call(0, "Recv", run.now[worker], **({} if left else work))
        message(run, requests.pop(worker), taken, probe)
        answer, work = run.call(0, "Send"), {}
        message(run, answer, run.call(worker, "Recv", run.now[0]))
        if left:
            requests[worker] = run.call(worker, "Send", **dict([left.pop(0)]))
    return run


def changed(share):
    return [(name, length * (1 - share * (name == "long"))) for name, length in JOBS]


@pytest.mark.parametrize(
    ("workers", "polls", "engine"),
    [(1, 1, "fast"), (1, 2, "simpy"), (3, 1, "fast"), (3, 2, "fast")],
)
def test_a_working_master_shares_the_jobs_and_answers_between_them(workers, polls, engine):
    graph = played(JOBS, workers, polls).graph()
    for share in (0, 0.9, -1):
        found = simspt.predict(graph, speedup={"long": f"{share:.0%}"}, engine=engine)
        truth = max(played(changed(share), workers, polls).now)
        assert 1e6 * found.predicted_s == pytest.approx(truth, rel=1e-3)


def test_the_recorded_order_keeps_the_masters_answers():
    run = played(JOBS, 2, 1)
    found = simspt.predict(run.graph(), order="recorded")
    assert 1e6 * found.predicted_s == pytest.approx(max(run.now), rel=1e-3)


def test_code_that_only_the_master_runs_is_its_own():
    assert len(with_working_masters(played(JOBS, 2, 1).graph()).pools) == 1
    assert not len(with_working_masters(played(JOBS, 2, 1, own_name="plot").graph()).pools)


def test_a_predicted_run_with_a_working_master_replays_to_the_prediction(tmp_path):
    graph, change = played(JOBS, 2, 1).graph(), {"speedup": {"long": "90%"}}
    simspt.convert(graph, tmp_path / "new.sspt", **change)
    again = simspt.predict(tmp_path / "new.sspt")
    assert again.baseline_s == pytest.approx(simspt.predict(graph, **change).predicted_s, rel=1e-3)

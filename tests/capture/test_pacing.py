"""Sleeps until a deadline, and threads that take results as they come."""

import sys
from pathlib import Path

import numpy as np
import pytest

import simspt
from simspt.capture.building import build_program
from simspt.capture.deadlines.pacing import DeadlineSign, SleepSeries, joined_naps, skipped_sleeps
from simspt.capture.deadlines.timers import TimerKind, Timers

PROGRAMS = Path(__file__).parents[2] / "validation" / "pacing"
MS, PERIOD = 1e6, 1e9 / 60
WORK = np.random.default_rng(1).uniform(4 * MS, 9 * MS, 24).round()


def played(ask, work=WORK):
    """A loop that reads the clock around its work, and sleeps for `ask(turn, began, now)`."""
    now, reads, rows, noise = 1e9, [], [], np.random.default_rng(2)
    for turn, length in enumerate(work):
        reads += [now, now + length]
        now += length
        if (asked := np.floor(ask(turn, *reads[-2:]))) > 0:
            since = now + noise.integers(200, 9000)
            now = since + asked + noise.integers(55_000, 200_000)
            rows.append((since, asked, since, now, *([*reversed(reads)] + [np.nan] * 32)[:32]))
        now += 300
    table = np.array(rows)
    same = np.zeros(len(rows), int)
    timers = Timers(same, same + TimerKind.RELATIVE, same + 1, same, same, same, *table.T[:4])
    return timers, table[:, 4:]


def pace_of(ask, work=WORK):
    timers, reads = played(ask, work)
    return SleepSeries(timers, reads).pace(), reads


def test_deadlines_on_a_grid_count_from_the_first_turn():
    pace, _ = pace_of(lambda turn, _, now: 1e9 + (turn + 1) * PERIOD - now)
    assert set(pace.sign) == {DeadlineSign.SURE}
    assert set(pace.origin) == {1e9}


@pytest.mark.parametrize("unit", [1, 1e3, MS])
def test_the_rest_of_a_period_counts_from_its_own_turn(unit):
    pace, reads = pace_of(lambda _, began, now: (16 * MS // unit - (now - began) // unit) * unit)
    assert set(pace.sign) == {DeadlineSign.SURE}
    assert pace.origin.tolist() == reads[:, 1].tolist()


@pytest.mark.parametrize("varies", [False, True])
def test_a_length_that_is_added_to_the_time_is_no_deadline(varies):
    lengths = np.random.default_rng(3).uniform(MS, 3 * MS, len(WORK)) if varies else WORK * 0 + MS
    timers, reads = played(lambda turn, *_: lengths[turn])
    asked = reads[:, 0] + lengths - timers.set_at
    timers = timers._replace(kind=timers.kind * 0 + TimerKind.ABSOLUTE, asked=asked)
    sign = DeadlineSign.POSSIBLE if varies else DeadlineSign.FIXED
    assert SleepSeries(timers, reads).pace().sign.max() == sign


def test_naps_between_looks_at_the_clock_are_one_sleep():
    rows, now = [], 0.0
    for turn, work in enumerate(WORK, 1):
        now += work
        while now < turn * PERIOD:
            rows.append((now, MS, now, now := now + 1.06 * MS))
    same = np.zeros(len(rows), int)
    _, runs, nap = joined_naps(Timers(same, same, same + 1, same, same, same, *np.array(rows).T))
    pace = SleepSeries(runs, runs.set_at[:, None] - [0, 1e12], nap).pace()
    assert set(pace.sign) == {DeadlineSign.SURE}
    assert pace.origin == pytest.approx(np.zeros(len(WORK)), abs=MS)


def test_turns_that_overran_still_have_their_deadlines():
    work = np.where(np.arange(len(WORK)) % 6 // 2 == 1, WORK + PERIOD, WORK)
    timers, reads = played(lambda _, began, now: PERIOD - (now - began), work)
    _, began, ended = skipped_sleeps(timers, reads, SleepSeries(timers, reads).pace())
    assert sorted(ended - began) == pytest.approx(sorted(work[work > PERIOD] + 300))


@pytest.mark.parametrize(
    ("ask", "work", "expected"),
    [
        (lambda *_: 5 * MS, WORK, DeadlineSign.FIXED),
        (lambda *_: PERIOD, WORK * 0 + 5 * MS, DeadlineSign.FIXED),
        # The same as a period of 10 ms that is counted in whole milliseconds.
        (lambda *_: 5 * MS, WORK * 0 + 5.5 * MS, DeadlineSign.POSSIBLE),
        (lambda turn, *_: WORK[turn - 7] + 17, WORK, DeadlineSign.POSSIBLE),
        (lambda turn, _, now: 1e9 + (12 * turn + turn**2 + 12) * MS - now, WORK, DeadlineSign.SURE),
        (lambda _, began, now: began + 50 * MS - now, WORK[:1], DeadlineSign.LIKELY),
    ],
)
def test_what_the_lengths_of_sleeps_show(ask, work, expected):
    assert set(pace_of(ask, work)[0].sign) == {expected}


def gains_ms(graph, speedup, **options):
    """The likely gain, the least and the most."""
    found = simspt.predict(graph, speedup={"changed": speedup}, **options)
    return [1e3 * (found.baseline_s - t) for t in (found.predicted_s, *reversed(found.bounds_s))]


def about(ms):
    return pytest.approx(ms, abs=12)


@pytest.mark.parametrize("way", ["absolute", "epoll", "condition"])
def test_a_paced_loop_absorbs_a_speedup_and_a_slowdown_up_to_its_slack(
    recorded, need, sampled_seconds, way
):
    program = build_program([PROGRAMS / "cases.c"], Path(need("gcc")), ["-g", "-O2", "-pthread"])
    graph = recorded(program, way, "0.5")
    assert gains_ms(graph, "50%") == gains_ms(graph, "50%", engine="simpy") == [about(0)] * 3
    assert gains_ms(graph, "50%", window="100ms:")[0] == about(0)
    slowed = simspt.predict(graph, speedup={"changed": "-900%"}).predicted_s
    assert slowed == pytest.approx(10 * sampled_seconds(graph)["changed"], rel=0.25)


def test_a_timer_of_asyncio_runs_beside_other_tasks(recorded):
    graph = recorded(sys.executable, "-IS", PROGRAMS / "cases.py", "async_beside", "0.3")
    assert gains_ms(graph, "50%") == [about(0)] * 3


@pytest.mark.parametrize(
    ("way", "gain"),
    [
        # The other jobs take 168 ms, and share the slot that the first now leaves after 48 ms.
        ("async_threads", 240 - 115),
        # The first result is then no longer the last, and the thread is busy from 8 ms on.
        ("imap_unordered", 300 - (8 + 164)),
    ],
)
def test_results_are_taken_as_they_come(recorded, monkeypatch, way, gain):
    monkeypatch.setenv("SLEEPS", "1")
    graph = recorded(sys.executable, "-IS", PROGRAMS / "windows.py", way, "1")
    assert (found := gains_ms(graph, "80%"))[0] == about(gain)
    if way == "async_threads":  # The other needs no mailbox.
        assert gains_ms(graph, "80%", engine="simpy") == pytest.approx(found)


def test_a_script_that_naps_until_a_file_is_there_waits_for_its_maker(recorded, compiled, tmp_path):
    script = '("$0"; touch "$1") & until [ -f "$1" ]; do sleep 0.01; done'
    program = compiled("wait_loops.c", "-O2", "-pthread", compiler="gcc")
    graph = recorded("sh", "-c", script, program, tmp_path / "done")
    found = simspt.predict(graph, speedup={"produce": "50%"})
    assert -1e3 * found.effect_s == about(100)

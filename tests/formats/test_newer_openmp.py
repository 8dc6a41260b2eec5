"""One run in each of Extrae's vocabularies, with the events in the order of its probes."""

import pytest

from tests.formats.programs import header
from tests.formats.test_paraver import life, load_text, microseconds

NAME = 0x7F00


def older():
    def lock(kind, *address):
        return [(kind, 3)], [(kind, 6), *address], [(kind, 5)], [(kind, 0)]

    return {
        "fork": ([(60000001, 3)], [(60000001, 0)]),
        "body": ([(60000018, 3)], [(60000018, 0)]),
        "task": ([(60000023, 4)], [(60000023, 0)]),
        "barrier": ([(60000005, 1)], [(60000005, 0)]),
        "loop end": ([(60000016, 1)], [(60000016, 0)]),
        "nowait": ([(60000016, 2)], [(60000016, 0)]),
        "taskwait": ([(60000022, 1)], [(60000022, 0)]),
        "taskgroup": ([(60000025, 2)], [(60000025, 0)]),
        "critical": lock(60000007),
        "atomic": lock(60000007),
        "named": lock(60000006, (60000032, NAME)),
        "ordered": lock(60000033),
    }


def newer(outlined, asks):
    def sync(value):
        return [(60000, 3), (60004, value)], [(60004, 0), (60000, 0)]

    def turn(construct, kind, first, *name):
        steps = [[(kind, value), *name] for value in (first, first + 1, first + 2, 0)]
        return [(60004, construct), *steps[0]], steps[1], steps[2], [*steps[3], (60004, 0)]

    def function(kind, value):
        return [(kind, value), (kind + 1, value)]

    return {
        "fork": ([(60000, 43), (60002, 1)], [(60002, 0), (60000, 0)]),
        "body": (
            [(60002, 2), (60001, 1), *function(outlined, 3)],
            [*function(outlined, 0), (60002, 0)],
        ),
        "task": (function(outlined + 6, 4), function(outlined + 6, 0)),
        "barrier": sync(26),
        "loop end": sync(27),
        "nowait": sync(28),
        "taskwait": sync(34),
        "taskgroup": (
            [(60004, 33), (60008, asks + 6), (60008, asks + 7), (60008, asks + 8)],
            [(60008, 0), (60004, 0)],
        ),
        "atomic": turn(29, 60005, asks),
        "critical": turn(30, 60005, asks),
        "named": turn(31, 60005, asks, (60006, NAME)),
        "ordered": turn(32, 60007, asks + 3),
    }


@pytest.fixture(
    params=[older(), newer(60010, 37), newer(60011, 37), newer(60011, 38), newer(60012, 38)],
    ids=["older", "4.1", "4.2", "4.2.10", "5.1"],
)
def events(request):
    return request.param


def team(events, master, worker, end):
    """10 us of serial work, a region that both threads enter at 11 us, and 10 us after `end`."""
    (fork, join), (enter, leave) = events["fork"], events["body"]
    opening = [(0, 10, 1), (10, 11, 7, *fork), (11, 11, None, *enter)]
    closing = [(master[-1][1], end, 7, *leave), (end, end + 10, 1, *join)]
    text = life(1, 1, *opening, *master, *closing)
    text += life(1, 2, (0, 11, 2), opening[-1], *worker, (worker[-1][1], 0, None, *leave))
    return header((end + 10) * 1000, tasks=1, threads=2) + text


def test_a_region_lasts_as_long_as_its_slowest_thread(tmp_path, events):
    kind = next(kind for kind, value in events["body"][0] if value == 3)
    pcf = f"EVENT_TYPE\n0 {kind} OpenMP Outlined function\nVALUES\n0 End\n3 body\n"
    graph = load_text(tmp_path, team(events, [(11, 41, 1)], [(11, 71, 1)], 72), pcf)
    assert microseconds(graph, speedup={"body": "50%"}) == 82 - 30


@pytest.mark.parametrize(("wait", "saved"), [("barrier", 20), ("loop end", 20), ("nowait", 5)])
def test_threads_meet_at_barriers(tmp_path, events, wait, saved):
    enter, leave = events[wait]
    master = [(11, 21, 1), (21, 51, 5, *enter), (51, 91, 1, *leave)]
    worker = [(11, 51, 1), (51, 51, None, *enter), (51, 61, 1, *leave)]
    graph = load_text(tmp_path, team(events, master, worker, 92))
    assert microseconds(graph, speedup={"*:omp_[bn]*": "50%"}) == 102 - saved


@pytest.mark.parametrize("turn", ["critical", "atomic", "named", "ordered"])
def test_threads_take_turns(tmp_path, events, turn):
    def hold(asks, gets):
        times = asks, gets, gets + 20, gets + 21, gets + 22
        return [(*times[n : n + 2], (5, 1)[n % 2], *events[turn][n]) for n in range(4)]

    text = team(events, [(11, 12, 1), *hold(12, 13)], [(11, 14, 1), *hold(14, 34)], 57)
    graph = load_text(tmp_path, text)
    assert not graph.notes.repairs
    before_release = "*:omp_ordered_end" if turn == "ordered" else "*:omp_unlock"
    assert microseconds(graph, speedup={before_release: "50%"}) == 67 - 20


@pytest.mark.parametrize("wait", ["taskwait", "taskgroup"])
def test_a_wait_for_tasks_ends_with_the_last_one(tmp_path, events, wait):
    master = [(11, 21, 1), (21, 62, 5, *events[wait][0]), (62, 92, 1, *events[wait][1])]
    worker = [(11, 21, 1), (21, 61, 1, *events["task"][0]), (61, 63, 1, *events["task"][1])]
    graph = load_text(tmp_path, team(events, master, worker, 93))
    assert microseconds(graph, speedup={"task 4": "50%"}) == 103 - 20


def test_an_atomic_update_inside_a_critical_section_has_a_lock_of_its_own(tmp_path):
    events = newer(60012, 38)
    steps = [*events["critical"][:2], *events["atomic"], *events["critical"][2:]]
    master = [(12 + n, 13 + n, (5, 1)[n % 2], *step) for n, step in enumerate(steps)]
    graph = load_text(tmp_path, team(events, [(11, 12, 1), *master], [(11, 14, 1)], 21))
    assert graph.holds.lock.tolist() == [0, 1]


def test_a_programs_own_events_with_these_numbers_are_left_out(tmp_path):
    text = header(20_000, tasks=1) + life(1, 1, (0, 10, 1, (60004, 26)), (10, 20, 1, (60004, 0)))
    graph = load_text(tmp_path, text, "EVENT_TYPE\n0 60004 Time step\n")
    assert dict(graph.notes.ignored) == {"events of type Time step": 2}

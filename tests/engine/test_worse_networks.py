"""A machine that is no better in any parameter is never predicted faster in a fixed order.

Messages still take turns at a link as they come, so another seed can meet a lucky change of turns.
"""

from dataclasses import replace

import numpy as np
import pytest

from simspt import Machine, Scenario
from simspt.machine.machine import with_settings
from tests.engine.programs import random_program, replay_of, with_timestamps
from tests.engine.test_accesses import FAST, gets_from_a_busy_rank

SOURCE = Machine(
    latency="2us",
    overhead="700ns",
    gap="1us",
    eager_limit="8KiB",
    connection="30us",
    copy_startup="200ns",
    copy_bandwidth="5GB/s",
    pieces=[
        {"from": "0B", "bandwidth": "500MB/s"},
        {"from": "2KiB", "startup": "9us", "bandwidth": "2GB/s"},
    ],
)
TIMES = ("latency", "send_overhead", "receive_overhead", "gap", "copy_startup", "connection")
RATES = ("bandwidth", "copy_bandwidth", "eager_limit")
LINKS = ("unlimited", "duplex", "shared")


def noisy(graph, rng, probe_ns=40.0):
    """Each moment lasts a random multiple of its length, which keeps the order of all events."""
    times, index = np.unique(np.append(graph.ops.start, graph.ops.end), return_inverse=True)
    steps = np.diff(times, prepend=0) * rng.lognormal(0, 1, len(times))
    start, end = np.split(np.cumsum(steps + rng.exponential(100, len(times)))[index], 2)
    work = np.where(graph.opens_thread, 0, start - np.roll(end, 1) - probe_ns).clip(0)
    ops = replace(graph.ops, start=start, end=end, work=work)
    return replace(graph, ops=ops, notes=replace(graph.notes, probe_ns=probe_ns))


def worse_than(machine, rng):
    """In one parameter at a time, so that no other's cost hides a fall."""
    factors = 1 + 10 ** rng.uniform(-3, 1, len(TIMES + RATES))
    for name, factor in zip(TIMES + RATES, factors, strict=True):
        yield {name: f"x{factor if name in TIMES else 1 / factor:.6f}"}
    yield from ({"links": links} for links in LINKS[LINKS.index(machine.links) + 1 :])
    yield {"one_sided": "every-flush"}


def check(replay, rng, speedup):
    scaled = ("latency", "overhead", "gap", "bandwidth", "copy_bandwidth")
    other = {name: f"x{10 ** rng.uniform(-1.5, 0.5):.6f}" for name in scaled}
    other["links"] = rng.choice(LINKS)
    for better in (replay.source, with_settings(replay.source, other)):
        settings = [{}, *worse_than(better, rng)]
        what_ifs = (Scenario(machine=with_settings(better, s), speedup=speedup) for s in settings)
        first, *times = replay.run_times([replay.resolve(what_if) for what_if in what_ifs])
        assert not [s for s, time in zip(settings[1:], times, strict=True) if time < first - 0.01]


@pytest.mark.parametrize("seed", range(24))
def test_messages_and_collectives(seed):
    rng, source = np.random.default_rng(seed), SOURCE.changed(links=LINKS[seed % 3])
    graph = noisy(with_timestamps(random_program(seed, steps=30), source), rng)
    replay = replay_of(graph, source if seed % 2 else None, order="recorded")
    check(replay, rng, {"work*": "99%"} if seed % 4 > 1 else {})


@pytest.mark.parametrize("seed", range(4))
def test_one_sided_calls(seed):
    rng = np.random.default_rng(seed)
    graph = noisy(gets_from_a_busy_rank(waits=seed % 2), rng)
    check(replay_of(graph, FAST if seed > 1 else None, order="recorded"), rng, {})


def test_a_call_quicker_than_its_overhead_does_not_gain_from_a_slower_link():
    graph = with_timestamps(random_program(1), SOURCE.changed(receive_overhead_ns=0.0))
    replay = replay_of(graph, with_settings(SOURCE, {"receive_overhead": "500us"}))
    better = [Scenario(set={"bandwidth": f"x{factor}"}) for factor in (1000, 30, 3, 1)]
    assert (np.diff(replay.run_times([*map(replay.resolve, better)])) >= 0).all()

"""The three evaluators against each other, on random networks that use every primitive."""

import numpy as np
import pytest

from simspt.engine.draft import Draft
from simspt.engine.event_loop import run_event_loop
from simspt.engine.freezing import freeze
from simspt.engine.network import FIXED, FREE, Flows, Letters, Locks, Prices, Role
from simspt.engine.passes import forward, latest_times
from simspt.engine.simpy_engine import SimpyReplay
from simspt.engine.tape import LANES, Waits, write_tape

PRICES = 6


def random_prices(rng, *lanes):
    scale = rng.integers(0, 3, (PRICES, *lanes)).astype(float)
    offset = rng.integers(-1, 3, (PRICES, *lanes)).astype(float)
    scale[FREE], offset[FREE], scale[FIXED], offset[FIXED] = 0, 0, 1, 0
    return Prices(scale, offset)


def random_network(rng, *, competing=True, early=False):
    """Small whole numbers make ties the rule rather than the exception."""
    draft, count = Draft(3), 120
    draft.prices(2, None, second=lambda machine: (0, 0))
    tasks = draft.tasks(count, rng.integers(0, 4, count), rng.integers(0, 4, count))
    target = rng.integers(1, count, 130)
    source = np.maximum(target - rng.integers(1, 25, 130), 0)
    draft.after_end(source[:100], target[:100])
    draft.after_start(source[100:], target[100:])
    draft.finishing(tasks, rng.integers(0, 3, count))
    if not competing:
        return draft.network()
    draft.resources(5)
    users, offers, takes, holders = np.split(rng.permutation(tasks)[:85], [40, 55, 70])
    draft.claim(users, Role.USE, rng.integers(-1, 3, 40), rng.choice([-1, 3, 4], 40))
    rows = np.arange(15)
    draft.claim(offers, Role.OFFER, rng.integers(-1, 3, 15), rng.choice([-1, 3], 15), rows)
    draft.claim(takes, Role.TAKE, rng.integers(-1, 3, 15) if early else -1, row=rows)
    relays = draft.tasks(30, rng.integers(0, 3, 30), FIXED)
    followers = draft.tasks(30, 1, FIXED)
    draft.after_end(relays, followers)
    draft.claim(followers, Role.USE, rng.integers(0, 3, 30))
    releases = draft.tasks(15)
    draft.after_end(holders, releases)
    draft.claim(holders, Role.ACQUIRE, row=rows)
    draft.claim(releases, Role.RELEASE, row=rows)
    queues = np.stack([np.zeros(15), rng.choice([-1, 1], 15)], axis=1).astype(np.int32)
    lock = rng.integers(0, 2, 15, np.int32)
    amount = np.where(lock == 0, rng.choice([1, 99], 15), 1).astype(np.int32)
    draft.parts.update(
        early_tickets=early,
        queues=2,
        offers=Letters(offers, relays[:15], queues),
        takes=Letters(takes, relays[15:], (rng.random((15, 1)) < 0.1).astype(np.int32)),
        locks=Locks(lock, amount, np.array([99, 2], np.int32)),
    )
    return draft.network()


@pytest.mark.parametrize("early", [False, True])
def test_event_loop_and_frozen_order_agree_with_simpy(early):
    completed = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        network, prices = random_network(rng, early=early), random_prices(rng)
        reference, fast = SimpyReplay(network, prices).run(), run_event_loop(network, prices)
        assert set(fast.order) == set(reference.order), seed
        assert (fast.start[fast.order] == reference.start[fast.order]).all(), seed
        assert (fast.partner == reference.partner).all(), seed
        if len(fast.order) < network.tasks:
            continue
        completed += 1
        assert (fast.rank_finish == reference.rank_finish).all(), seed
        for outcome in (fast, reference):
            frozen, order = freeze(network, prices, outcome)
            start, _ = forward(frozen, order, prices.cost(frozen.weight, frozen.price))
            assert (start[: network.tasks] == fast.start).all(), seed
    assert completed > 50


def test_each_lane_of_the_tape_agrees_with_the_event_loop():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        network, prices = random_network(rng, competing=False), random_prices(rng, LANES)
        source, target, on_start = network.edges()
        group, since = np.full((2, network.tasks), -1, np.int32)
        since[target[~on_start]] = source[~on_start]
        waiters = np.flatnonzero(since >= 0)
        group[waiters] = waiters % 4
        lanes = [
            Prices(prices.scale[:, k].copy(), prices.offset[:, k].copy()) for k in range(LANES)
        ]
        order = run_event_loop(network, lanes[0]).order
        finish, waiting = write_tape(network, order, Waits(group, since, 4)).play(prices)
        for lane, one in enumerate(lanes):
            outcome = run_event_loop(network, one)
            end = outcome.start + outcome.cost(network, one)
            waited = outcome.start[waiters] - end[since[waiters]]
            assert (finish[:, lane] == outcome.rank_finish).all()
            assert (waiting[:, lane] == np.bincount(group[waiters], waited, 4)).all()


def test_tape_keeps_only_the_frontier():
    draft = Draft(1)
    chain = draft.tasks(10_000, 1.0, FIXED)
    draft.after_end(chain[:-1], chain[1:])
    draft.finishing(chain, 0)
    assert write_tape(draft.network(), chain).slots <= 3


def test_slack_is_the_longest_harmless_delay():
    rng = np.random.default_rng(1)
    network, prices = random_network(rng, competing=False), random_prices(rng)
    order, cost = run_event_loop(network, prices).order, prices.cost(network.weight, network.price)
    start, _ = forward(network, order, cost)
    run_time = (start + cost).max()
    _, latest_end = latest_times(network, order, cost, run_time)
    for task in range(network.tasks):
        longer = cost.copy()
        longer[task] += 1000
        delayed = (forward(network, order, longer)[0] + longer).max()
        assert delayed - run_time == 1000 - (latest_end - start - cost)[task]


def flow_network(begin, size, cost, routes, capacity):
    draft = Draft(len(size))
    waits, flows = draft.tasks(len(size), begin, FIXED), draft.tasks(len(size), cost, FIXED)
    draft.after_end(waits, flows)
    draft.claim(flows, Role.FLOW, row=np.arange(len(size)))
    after = draft.tasks(len(size))
    draft.after_end(flows, after)
    draft.finishing(after, np.arange(len(size)))
    bounds = np.cumsum([0, *map(len, routes)])
    route = np.concatenate(routes).astype(np.int32)
    draft.parts["flows"] = Flows(np.array(size, float), bounds, route, np.array(capacity, float))
    return draft.network()


@pytest.mark.parametrize("run", [run_event_loop, lambda *given: SimpyReplay(*given).run()])
def test_flows_get_max_min_fair_rates(run):
    # Link 0 gives its three flows a third each, which leaves 5/3 of link 1 to the fourth.
    network = flow_network(0.0, [100] * 4, 1.0, [[0], [0], [0, 1], [1]], [1, 2])
    finish = run(network, random_prices(np.random.default_rng(0))).rank_finish
    assert finish == pytest.approx([300, 300, 300, 60])


def test_engines_agree_on_random_flows():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        routes = [rng.choice(6, rng.integers(0, 4), replace=False) for _ in range(20)]
        sizes, begin, cost = rng.integers(0, 9, (3, 20)) * 100.0
        network = flow_network(begin, sizes, cost, routes, rng.uniform(0.5, 2, 6))
        prices = random_prices(rng)
        reference = SimpyReplay(network, prices).run().rank_finish
        assert run_event_loop(network, prices).rank_finish == pytest.approx(reference, abs=1e-3)

"""The three evaluators against each other, on random DAGs that use every primitive."""

import numpy as np
import pytest

from simspt.engine.lower.builder import DagBuilder, PoolLayout
from simspt.engine.run.simpy_model import SimpyModel
from simspt.kernels import event_loop
from simspt.kernels.dag import FIXED, FREE, Costs, Flows, Locks, MatchSide, Role
from simspt.kernels.event_loop import run_event_loop
from simspt.kernels.passes import forward, freeze, latest_times, topological_order
from simspt.kernels.strand_loop import Braid, run_strands
from simspt.kernels.strands import write_strands
from simspt.kernels.tape import LANES, WaitSums, write_tape

CLASSES = 6


def random_costs(rng, *lanes):
    scale = rng.integers(0, 3, (CLASSES, *lanes)).astype(float)
    offset = rng.integers(-1, 3, (CLASSES, *lanes)).astype(float)
    scale[FREE], offset[FREE], scale[FIXED], offset[FIXED] = 0, 0, 1, 0
    return Costs(scale, offset)


def random_dag(rng, *, competing=True, early=False, arbiters=True):
    """Small whole numbers make ties the rule rather than the exception."""
    builder, count = DagBuilder(3, early_tickets=early), 120
    builder.cost_classes(2, None, second=lambda machine: (0, 0))
    tasks = builder.tasks(count, rng.integers(0, 4, count), rng.integers(0, 4, count))
    target = rng.integers(1, count, 130)
    source = np.maximum(target - rng.integers(1, 25, 130), 0)
    builder.after_end(source[:100], target[:100])
    builder.after_start(source[100:], target[100:])
    builder.finishing(tasks, rng.integers(0, 3, count))
    if not competing:
        return builder.build()
    builder.resources(5)
    users, offers, takes, holders = np.split(rng.permutation(tasks)[:85], [40, 55, 70])
    builder.use(users, rng.integers(-1, 3, 40), rng.choice([-1, 3, 4], 40))
    relays = builder.tasks(30, rng.integers(0, 3, 30), FIXED)
    followers = builder.tasks(30, 1, FIXED)
    builder.after_end(relays, followers)
    builder.use(followers, rng.integers(0, 3, 30))
    builder.queues(2)
    queues, rows = np.stack([np.zeros(15), rng.choice([-1, 1], 15)], axis=1), np.arange(15)
    needs = rng.integers(-1, 3, 15), rng.choice([-1, 3], 15)
    builder.add_to_mailboxes(Role.OFFER, MatchSide(offers, relays[:15], queues), rows, needs)
    taking = MatchSide(takes, relays[15:], rng.random((15, 1)) < 0.1)
    builder.add_to_mailboxes(
        Role.TAKE, taking, rows, (rng.integers(-1, 3, 15) if early else -1, -1)
    )
    if not arbiters:
        return builder.build()
    releases = builder.tasks(15)
    builder.after_end(holders, releases)
    lock = rng.integers(0, 2, 15)
    amount = np.where(lock == 0, rng.choice([1, 99], 15), 1)
    builder.add_locks(holders, releases, Locks(lock, amount, np.array([99, 2]), np.array([0, 3.0])))
    if early:
        return builder.build()
    # A mutex at which threads sleep, and three signals. Times are long enough to fall asleep in.
    asking, holding = (builder.tasks(13, rng.integers(0, 6, 13) * 200, FIXED) for _ in range(2))
    takes, gives = builder.tasks(13), builder.tasks(13)
    builder.after_end(np.append(asking, holding), np.append(takes, gives))
    builder.after_end(np.append(takes[:10], gives[:6]), np.append(holding[:10], asking[4:10]))
    builder.finishing(np.append(takes, gives), rng.integers(0, 3, 26))
    latency, waking, patience = rng.integers(1, 5, (3, 13)) * 200
    sleeping = np.append(np.zeros(10), [1, 2, 3]), np.ones(13), np.array([1, 0, 0, 0])
    builder.add_locks(
        takes, gives, Locks(*sleeping, latency=latency, waking=waking, patience=patience)
    )
    enlist, dismissal, start, done = (builder.tasks(n) for n in (5, 5, 12, 12))
    work = builder.tasks(12, rng.integers(0, 4, 12), FIXED)
    for before, after in ((rng.choice(tasks, 5), enlist), (rng.choice(tasks, 12), start)):
        builder.after_end(before, after)
    builder.after_end(np.append(start, work), np.append(work, done))
    builder.finishing(dismissal, rng.integers(0, 3, 5))
    pools = np.array([0, 0, 0, 1, 1]), rng.integers(0, 2, 12)
    polls = np.array([0, rng.integers(0, 3), 0, 0, 0])
    builder.add_pools(PoolLayout(pools[0], enlist, dismissal, pools[1], start, done, polls))
    dag = builder.build()
    shift = rng.integers(0, 3, 5, np.int32)
    return dag._replace(pools=dag.pools._replace(shift=shift, work_start=np.arange(13), work=work))


@pytest.mark.parametrize(("arbiters", "seeds"), [(True, 150), (False, 60)])
@pytest.mark.parametrize("early", [False, True])
def test_event_loop_and_frozen_order_agree_with_simpy(early, arbiters, seeds, monkeypatch):
    monkeypatch.setattr(event_loop, "_WORTH_A_LEAN_LOOP", 0)
    completed = 0
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        dag, costs = random_dag(rng, early=early, arbiters=arbiters), random_costs(rng)
        dag = dag._replace(precedence=rng.integers(0, 5, 70 * (seed % 3), np.uint32))
        reference, fast = SimpyModel(dag, costs).run(), run_event_loop(dag, costs)
        assert set(fast.order) == set(reference.order), seed
        assert (fast.start[fast.order] == reference.start[fast.order]).all(), seed
        assert (fast.partner == reference.partner).all(), seed
        assert (fast.worker == reference.worker).all(), seed
        if len(fast.order) < dag.tasks:
            continue
        completed += 1
        assert (fast.rank_finish == reference.rank_finish).all(), seed
        for outcome in (fast, reference):
            frozen, order = freeze(dag, costs, outcome)
            start, _ = forward(frozen, order, outcome.cost(frozen, costs))
            assert (start[: dag.tasks] == fast.start).all(), seed
    assert completed > seeds / 3


def threads_at_locks(rng, threads=4, holds=12):
    """A read-write lock, a semaphore and a mutex with sleepers, between random dependencies."""
    builder, count = DagBuilder(3), threads * holds
    builder.cost_classes(4, None)
    outside, entered, inside, left = (
        builder.tasks(count, rng.integers(0, 4, count), rng.integers(0, CLASSES, count))
        for _ in range(4)
    )
    gives, takes, lock = builder.tasks(count), builder.tasks(count), rng.integers(0, 3, count)
    latency, waking, patience = rng.integers([[1], [0], [0]], 3, (3, count)) * (lock == 2)
    builder.after_end(
        np.concatenate([outside, outside, takes, entered, inside, inside, gives[waking > 0]]),
        np.concatenate([takes, entered, entered, inside, gives, left, left[waking > 0]]),
    )
    builder.after_end(left[:-threads], outside[threads:])
    for wait in (builder.after_end, builder.after_start):
        later = rng.integers(8, count, 4)
        wait(inside[later - rng.integers(1, 8, 4)], outside[later])
    builder.finishing(left[-8:], rng.integers(0, 3, 8))
    amount = np.where(lock == 0, rng.choice([1, 99], count), 1)
    locks = Locks(lock, amount, np.array([99, 2, 1]), latency=latency, waking=waking)
    builder.add_locks(takes, gives, locks._replace(patience=patience))
    return builder.build()


def test_strands_agree_with_simpy():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        dag, costs = threads_at_locks(rng), random_costs(rng)
        strands = write_strands(dag)
        assert len(strands.first) < dag.tasks / 8
        slower = dag._replace(locks=dag.locks._replace(latency=dag.locks.latency * (1 + seed % 2)))
        found = run_strands(Braid.of(strands.steps, [strands]), costs, 1 + seed % 2)
        assert (found == SimpyModel(slower, costs).run().rank_finish).all(), seed


def test_strands_know_what_they_cannot_replay():
    rng = np.random.default_rng(0)
    assert write_strands(random_dag(rng)) is None
    dag = threads_at_locks(rng)
    strands = write_strands(dag._replace(locks=dag.locks._replace(capacity=np.zeros(3, np.int32))))
    assert run_strands(Braid.of(strands.steps, [strands]), random_costs(rng)) is None


def test_each_lane_of_the_tape_agrees_with_the_event_loop():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        dag, costs = random_dag(rng, competing=False), random_costs(rng, LANES)
        source, target, on_start = dag.edges()
        group, since = np.full((2, dag.tasks), -1, np.int32)
        since[target[~on_start]] = source[~on_start]
        waiters = np.flatnonzero(since >= 0)
        group[waiters] = waiters % 4
        lanes = [Costs(costs.scale[:, k].copy(), costs.offset[:, k].copy()) for k in range(LANES)]
        order = run_event_loop(dag, lanes[0]).order
        finish, waiting = write_tape(dag, order, WaitSums(group, since, 4)).play(costs)
        for lane, one in enumerate(lanes):
            outcome = run_event_loop(dag, one)
            end = outcome.start + outcome.cost(dag, one)
            waited = outcome.start[waiters] - end[since[waiters]]
            assert (finish[:, lane] == outcome.rank_finish).all()
            assert (waiting[:, lane] == np.bincount(group[waiters], waited, 4)).all()


def test_a_tape_plays_any_number_of_lanes_and_classes_that_share_costs():
    rng = np.random.default_rng(0)
    dag, costs = random_dag(rng, competing=False), random_costs(rng, 11)
    row_of = np.append(0, rng.integers(len(costs.scale), size=len(costs.scale) - 1))
    tape = write_tape(dag, topological_order(dag, depth_first=True))
    finish, _ = tape.play(costs, row_of)
    for lane in range(11):
        one = Costs(costs.scale[row_of, lane], costs.offset[row_of, lane])
        assert (finish[:, lane] == run_event_loop(dag, one).rank_finish).all()
    assert write_tape(dag, topological_order(dag), most_slots=1) is None


def test_tape_keeps_only_the_frontier():
    builder = DagBuilder(1)
    chain = builder.tasks(10_000, 1.0, FIXED)
    builder.after_end(chain[:-1], chain[1:])
    builder.finishing(chain, 0)
    assert write_tape(builder.build(), chain).slots <= 3


def test_slack_is_the_longest_harmless_delay():
    rng = np.random.default_rng(1)
    dag, costs = random_dag(rng, competing=False), random_costs(rng)
    order, cost = run_event_loop(dag, costs).order, costs.cost(dag.weight, dag.cost_class)
    start, _ = forward(dag, order, cost)
    run_time = (start + cost).max()
    _, latest_end = latest_times(dag, order, cost, run_time)
    for task in range(dag.tasks):
        longer = cost.copy()
        longer[task] += 1000
        delayed = (forward(dag, order, longer)[0] + longer).max()
        assert delayed - run_time == 1000 - (latest_end - start - cost)[task]


def flow_dag(begin, size, cost, routes, capacity):
    builder = DagBuilder(len(size))
    waits, flows = builder.tasks(len(size), begin, FIXED), builder.tasks(len(size), cost, FIXED)
    builder.after_end(waits, flows)
    after = builder.tasks(len(size))
    builder.after_end(flows, after)
    builder.finishing(after, np.arange(len(size)))
    bounds = np.cumsum([0, *map(len, routes)])
    route = np.concatenate(routes).astype(np.int32)
    builder.add_flows(flows, Flows(np.array(size), bounds, route, np.array(capacity)))
    return builder.build()


@pytest.mark.parametrize("run", [run_event_loop, lambda *given: SimpyModel(*given).run()])
def test_each_producer_keeps_its_own_locks_links_and_mailboxes(run):
    builder, rank = DagBuilder(12), np.arange(12).reshape(2, 3, 2)
    for producer, time in enumerate((10.0, 100.0)):
        holders, releases = builder.tasks(2, time, FIXED), builder.tasks(2)
        builder.after_end(holders, releases)
        builder.add_locks(holders, releases, Locks(np.zeros(2), np.ones(2), np.ones(1)))
        flows = builder.tasks(2, time, FIXED)
        builder.add_flows(flows, Flows(np.full(2, time), np.arange(3), np.zeros(2), np.ones(1)))
        offers, takes, taken = builder.tasks(2, time, FIXED), builder.tasks(2), builder.tasks(2)
        queue, none = np.full((2, 1), builder.queues(1)), np.full(2, -1)
        wider = np.tile(queue, 1 + producer) * [1, 0][: 1 + producer] - [0, 1][: 1 + producer]
        builder.add_to_mailboxes(Role.OFFER, MatchSide(offers, none, wider), none, (-1, -1))
        builder.add_to_mailboxes(Role.TAKE, MatchSide(takes, taken, queue), none, (-1, -1))
        builder.finishing(np.concatenate([holders, flows, taken]), rank[producer].ravel())
    finish = run(builder.build(), random_costs(np.random.default_rng(0))).rank_finish
    assert finish == pytest.approx([10, 20, 20, 20, 10, 10, 100, 200, 200, 200, 100, 100])


@pytest.mark.parametrize("run", [run_event_loop, lambda *given: SimpyModel(*given).run()])
def test_flows_get_max_min_fair_rates(run):
    # Link 0 gives its three flows a third each, which leaves 5/3 of link 1 to the fourth.
    dag = flow_dag(0.0, [100] * 4, 1.0, [[0], [0], [0, 1], [1]], [1, 2])
    finish = run(dag, random_costs(np.random.default_rng(0))).rank_finish
    assert finish == pytest.approx([300, 300, 300, 60])


def test_engines_agree_on_random_flows():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        routes = [rng.choice(6, rng.integers(0, 4), replace=False) for _ in range(20)]
        sizes, begin, cost = rng.integers(0, 9, (3, 20)) * 100.0
        dag = flow_dag(begin, sizes, cost, routes, rng.uniform(0.5, 2, 6))
        costs = random_costs(rng)
        reference = SimpyModel(dag, costs).run().rank_finish
        assert run_event_loop(dag, costs).rank_finish == pytest.approx(reference, abs=1e-3)


@pytest.mark.parametrize("ties", [False, True])
def test_a_change_of_rates_spreads_as_far_as_it_must(ties):
    """Long chains of full links, where the event loop re-shares only a part at each event."""
    for seed in range(8):
        rng, count = np.random.default_rng(seed), 60
        routes = [(rng.integers(24) + np.arange(rng.integers(1, 5))) % 24 for _ in range(count)]
        sizes, begin, cost = rng.uniform(1, 9, (3, count)) * 100
        capacity = rng.uniform(0.3, 2, 24)
        if ties:
            sizes, begin, capacity = sizes.round(-2), begin.round(-2), np.ones(24)
        dag = flow_dag(begin, sizes, sizes if ties else cost, routes, capacity)
        costs = random_costs(rng)
        reference = SimpyModel(dag, costs).run().rank_finish
        assert run_event_loop(dag, costs).rank_finish == pytest.approx(reference, rel=1e-8), seed


def test_engines_agree_on_cores_that_jobs_and_spins_share():
    stretched = 0
    for seed in range(30):
        rng, builder = np.random.default_rng(seed), DagBuilder(12)
        builder.cost_classes(4, None)
        work = builder.tasks(24, rng.uniform(1, 9, 24), rng.integers(1, CLASSES, 24))
        enlist, dismissal, start, done, spin, stop = map(builder.tasks, (5, 5, 12, 12, 6, 6))
        builder.after_end(np.append(start, work), np.append(work, done))
        builder.after_end(np.append(work[:6], spin), np.append(spin, stop))
        builder.after_end(rng.choice(work[:5], 6), stop)
        builder.finishing(done, np.arange(12))
        builder.add_pools(PoolLayout(np.zeros(5), enlist, dismissal, np.zeros(12), start, done))
        nodes = np.arange(3)
        cores = Flows(
            size=np.append(rng.choice([0, 0.3, 1], 24), rng.uniform(0.1, 1, 6)),
            route_start=np.arange(4),
            route=nodes,
            capacity=rng.uniform(0.5, 2, 3),
            domain=nodes,
            route_of=rng.choice(nodes, 30),
            job=np.where(rng.random(30) < 0.7, np.arange(30) % 12, -1),
            worker_route=rng.choice(nodes, 5),
            follows_cost=np.ones(30),
        )
        builder.add_flows(np.append(work, spin), cores, np.append(np.full(24, -1), stop))
        dag, costs = builder.build(), random_costs(rng)
        costs.scale[2:] += rng.random(CLASSES - 2) + 1  # No ties, which rounding could break.
        reference, fast = SimpyModel(dag, costs).run(), run_event_loop(dag, costs)
        assert fast.start == pytest.approx(reference.start), seed
        assert fast.cost(dag, costs) == pytest.approx(reference.cost(dag, costs)), seed
        stretched += (fast.cost(dag, costs) > costs.cost(dag.weight, dag.cost_class) + 1).sum()
    assert stretched > 100

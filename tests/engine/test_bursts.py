"""Gains from samples, against the gain worked out from the true time of each function."""

import numpy as np
import pytest

import simspt
from simspt.graph.draft import assemble
from simspt.graph.profile_tables import Samples
from simspt.graph.sites import SiteTable
from simspt.graph.tables import CollectiveKind, Members, OpKind, Ops, Threads

PERIOD = 1e6
RUN = 500e6


def sampled(f, g, seed=0, in_order=True):
    """Ranks meet after each burst. `f` and `g` are the functions' times, by rank and step."""
    rng, (ranks, steps), work = np.random.default_rng(seed), f.shape, (f + g).ravel()
    table, ends = SiteTable(), np.cumsum(work)
    call = table.call("MPI_Barrier")
    functions = np.array([table.add("function", name) for name in "fg"])
    time = (np.arange(int(ends[-1] / PERIOD)) + rng.random(int(ends[-1] / PERIOD))) * PERIOD
    op = np.searchsorted(ends, time)
    place = 1 - (ends[op] - time) / work[op]
    in_g = (place if in_order else rng.random(len(op))) * work[op] > f.ravel()[op]
    rows, row = np.unique(2 * op + in_g, return_inverse=True)
    count = np.bincount(row)
    samples = Samples(rows // 2, functions[rows % 2], count, place=np.bincount(row, place) / count)
    post = np.arange(len(work)).reshape(f.shape).T.ravel()
    return assemble(
        Threads(np.arange(ranks)),
        Ops(np.repeat(np.arange(ranks), steps), np.array(OpKind.MPI), call, work),
        sites=table.freeze(),
        samples=samples,
        members=Members(np.repeat(np.arange(steps), ranks), CollectiveKind.BARRIER, post, post),
    )


def gains(f, g, **how):
    """As shares of the run: the true gain of taking 75% off `f`, the predicted one, its bounds."""
    run = sampled(f, g, **how)
    result = simspt.predict(run, speedup={"f": "75%"}, source_machine="ideal")
    true = 1 - (f / 4 + g).max(axis=0).sum() / (f + g).max(axis=0).sum()
    times = np.array([result.predicted_s, *result.bounds_s[::-1]])
    return true, *(1 - times / result.baseline_s)


def share_of_f(pattern, rank, step, rng):
    return {
        "opposite turns": (rank + step) % 2,
        "turns in step": 0 * rank + step % 2,
        "every third": (rank + step) % 3 == 0,
        "opposite halves of the run": (rank + 2 * step // step.size) % 2,
        "one rank only": (rank == 0) + 0 * step,
        "mixed alike": 0.5 + 0 * (rank + step),
        "mixed unlike": 0.2 + 0.6 * (rank % 2) + 0 * step,
        "turns at random": rng.integers(2, size=(rank.size, step.size)),
    }[pattern]


def workload(pattern, burst, ranks=2):
    steps = np.arange(int(RUN / burst))[None]
    share = share_of_f(pattern, np.arange(ranks)[:, None], steps, np.random.default_rng(1))
    return burst * share.astype(float), burst * (1.0 - share)


@pytest.mark.parametrize("burst", [20e3, 400e3, 2e6, 40e6])
@pytest.mark.parametrize(
    "pattern",
    [
        "opposite turns",
        "turns in step",
        "every third",
        "opposite halves of the run",
        "one rank only",
        "mixed alike",
        "mixed unlike",
    ],
)
def test_bursts_borrow_only_from_their_like(pattern, burst):
    true, predicted, low, high = gains(*workload(pattern, burst))
    assert predicted == pytest.approx(true, abs=0.03)
    assert high - low < 0.03


@pytest.mark.parametrize("burst", [1.4e6, 3e6])
def test_bursts_with_a_few_samples_show_turns_that_have_no_period(burst):
    true, predicted, *_ = gains(*workload("turns at random", burst))
    assert predicted == pytest.approx(true, abs=0.03)


def test_turns_that_samples_cannot_show_are_within_the_bounds():
    true, predicted, low, _ = gains(*workload("turns at random", 20e3))
    assert predicted > true + 0.1
    assert low == pytest.approx(true, abs=0.03)


@pytest.mark.parametrize("burst", [1e6, 10e6])
def test_the_noise_of_samples_does_not_unbalance_many_ranks(burst):
    true, predicted, *_ = gains(*workload("mixed alike", burst, ranks=32), in_order=False)
    assert predicted == pytest.approx(true, abs=0.01)


@pytest.mark.parametrize("burst", [50e3, 5e6])
def test_rare_extra_work_is_told_by_its_length(burst):
    g = np.full((2, int(RUN / burst)), burst) * [[1], [2]]
    f = np.zeros_like(g)
    f[0, ::23] = 9 * burst
    true, predicted, *_ = gains(f, g)
    assert predicted == pytest.approx(true, abs=0.01)


@pytest.mark.parametrize("burst", [50e3, 1e6, 10e6])
def test_one_function_varies_and_the_other_does_not(burst):
    g = np.full((2, int(RUN / burst)), burst / 2)
    true, predicted, *_ = gains(g * np.random.default_rng(2).uniform(0, 2, g.shape), g)
    assert predicted == pytest.approx(true, abs=0.03)


def test_a_function_cannot_be_delayed():
    with pytest.raises(simspt.SimsptError, match="samples do not count visits"):
        simspt.predict(sampled(*workload("mixed alike", 40e6)), delay={"f": "1us"})


def test_bursts_that_a_samples_cost_left_empty_are_no_kind_of_their_own():
    f = np.full((1, 40_000), 5e3)
    run = sampled(f, f, in_order=False)
    samples, work = run.samples, run.ops.work.copy()
    is_f = samples.site == samples.site.min()
    work[samples.op[np.arange(len(samples)) % np.where(is_f, 2, 16) > 0]] = 0
    result = simspt.predict(
        run.with_op_columns(work=work), speedup={"f": "100%"}, source_machine="ideal"
    )
    assert result.predicted_s / result.baseline_s == pytest.approx(0.5, abs=0.08)

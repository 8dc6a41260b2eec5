import numpy as np
import pytest

import simspt
from simspt.engine.cost.bursts import Bursts
from simspt.graph.draft import assemble
from simspt.graph.sites import SiteTable
from simspt.graph.tables import OpKind, Ops, Samples, Threads


def sampled_run():
    """Two ranks with 100 bursts of 1 ms; rank 0 is 3/4 in `f`, and rank 1 is all in `g`."""
    table = SiteTable()
    call, f, g = table.call("MPI_Wtick"), table.add("function", "f"), table.add("function", "g")
    ops = Ops(np.repeat([0, 1], 100), np.full(200, OpKind.LOCAL), call, 1e6)
    sampled = np.arange(0, 200, 5)
    site = np.where((sampled < 100) & (sampled % 20 != 0), f, g)
    return assemble(
        Threads(np.arange(2)), ops, sites=table.freeze(), samples=Samples(sampled, site)
    )


def test_bursts_without_samples_take_the_profile_of_their_like():
    bursts = Bursts(sampled_run())
    assert bursts.site_time == pytest.approx([200e6, 75e6, 125e6])
    assert bursts.share_of(1) == pytest.approx(np.repeat([0.75, 0], 100))


def test_functions_share_a_burst():
    finish = simspt.predict(sampled_run(), speedup={"f": "20%", "g": "40%"}).rank_finish_s
    assert finish == pytest.approx([0.075 * 0.8 + 0.025 * 0.6, 0.1 * 0.6])


def test_a_function_cannot_be_delayed():
    with pytest.raises(simspt.SimsptError, match="samples do not count visits"):
        simspt.predict(sampled_run(), delay={"f": "1us"})

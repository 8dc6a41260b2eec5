import pytest
import simpy

import simspt


def two_ranks():
    builder = simspt.GraphBuilder(2)
    for rank, time in enumerate(("10ms", "8ms")):
        builder.compute(rank, time, "solve")
    builder.collective("barrier")
    return builder.build()


def predicted_ms(hook):
    result = simspt.predict(two_ranks(), hook=hook, source_machine="ideal")
    assert result.baseline_s == pytest.approx(0.010)
    return pytest.approx(result.predicted_s * 1e3)


def thief(rank):
    def steal(simulation):
        cpu = simulation.cpu(rank)

        def job():
            while True:
                yield simulation.timeout("3ms")
                with cpu.request(priority=-1) as turn:
                    yield turn
                    yield simulation.timeout("1ms")

        simulation.env.process(job())

    return steal


def test_a_background_job_delays_the_run_only_beyond_the_slack():
    assert predicted_ms(thief(0)) == 13
    assert predicted_ms(thief(1)) == 10


def test_a_hook_may_itself_be_the_process():
    def job(simulation):
        yield simulation.timeout("1ms")
        with simulation.cpu(1).request(priority=-1) as turn:
            yield turn
            yield simulation.timeout("5ms")

    assert predicted_ms(job) == 13


def test_sites_can_compete_for_a_resource():
    assert predicted_ms(lambda sim: sim.require("solve", simpy.Resource(sim.env))) == 18


def test_a_cpu_that_is_never_given_back_is_an_error():
    with pytest.raises(simspt.SimsptError, match="the hook holds a resource"):
        predicted_ms(lambda simulation: simulation.cpu(0).request(priority=-1))

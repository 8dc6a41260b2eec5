"""The way for users' own SimPy processes and resources into a replay."""

from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack
from functools import partial

import numpy as np
import simpy

from simspt.engine.bursts import Bursts
from simspt.engine.network import Outcome, Prices
from simspt.engine.prepared import Prepared
from simspt.engine.selection import select
from simspt.engine.simpy_engine import Process, SimpyReplay
from simspt.errors import DeadlockError, InputError
from simspt.graph.tables import NONE
from simspt.units import parse_time


class Simulation:
    """What a `hook` is given before the replay starts. `env` counts nanoseconds."""

    def __init__(self, prepared: Prepared, bursts: Bursts, prices: Prices) -> None:
        self._replay = SimpyReplay(prepared.network, prices)
        self._graph, self._bursts, self._work = prepared.graph, bursts, prepared.lowered.work
        self._needs: dict[int, list[simpy.Resource]] = defaultdict(list)
        self.env: simpy.Environment = self._replay.env
        self.ranks: int = prepared.graph.ranks
        self._cpus = [simpy.PreemptiveResource(self.env) for _ in range(len(self._graph.threads))]

    def timeout(self, time: str) -> simpy.Timeout:
        """An event that comes after `time`, such as `"5ms"`."""
        return self.env.timeout(parse_time(time))

    def cpu(self, rank: int, thread: int = 0) -> simpy.PreemptiveResource:
        """The CPU of a rank's thread, which its computation holds at priority 0.

        A request with a negative priority interrupts the computation, which resumes afterwards.
        """
        if not self._graph.ordered:
            raise InputError(
                "Only a run in program order has a CPU for each thread. Use `require`."
            )
        threads = np.flatnonzero(self._graph.threads.rank == rank)
        if not 0 <= thread < len(threads):
            raise InputError(f"The run has no rank {rank} with a thread {thread}.")
        return self._cpus[int(threads[thread])]

    def require(self, site: str, resource: simpy.Resource) -> None:
        """Every burst in which `site` has a share holds one unit of `resource` while it runs."""
        if self._replay.runners:
            raise InputError("Call `require` in the hook itself, before the replay starts.")
        chosen = np.zeros(len(self._work), bool)
        for target in select(self._graph, site):
            if target.visit is not None:
                raise InputError(
                    f"{site}: a resource is required at every visit. Leave out the visit."
                )
            on_rank = np.isin(self._graph.op_rank, target.ranks) if target.ranks else True
            chosen |= (self._bursts.share_of(target.site) > 0) & on_rank
        for op in np.flatnonzero(chosen).tolist():
            self._needs[op].append(resource)

    def _run(self) -> Outcome:
        graph = self._graph
        for op in np.flatnonzero(self._work != NONE).tolist():
            # The tasks of a schedule run side by side, on CPUs or workers that the engine deals.
            cpu = self._cpus[graph.ops.thread[op]] if graph.ordered else simpy.Resource(self.env)
            self._replay.runners[int(self._work[op])] = partial(self._compute, cpu, self._needs[op])
        outcome = self._replay.run()
        if not self._replay.finished:
            raise DeadlockError("The replay stalled: the hook holds a resource that the run needs.")
        return outcome

    def _compute(self, cpu: simpy.Resource, needs: list[simpy.Resource], left: float) -> Process:
        with ExitStack() as held:
            for resource in needs if left else ():
                yield held.enter_context(resource.request())
            while left > 0:
                began = None
                with cpu.request() as turn:
                    try:
                        yield turn
                        began = self.env.now
                        yield self.env.timeout(left)
                        return
                    except simpy.Interrupt:
                        left -= 0 if began is None else self.env.now - began


Hook = Callable[[Simulation], object]


def run_with_hook(prepared: Prepared, bursts: Bursts, prices: Prices, hook: Hook) -> Outcome:
    simulation = Simulation(prepared, bursts, prices)
    if isinstance(process := hook(simulation), Generator):
        simulation.env.process(process)
    return simulation._run()

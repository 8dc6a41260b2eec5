"""The way for users' own SimPy processes and resources into a replay."""

from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import numpy as np
import simpy

from simspt.engine.bursts import Bursts
from simspt.engine.network import Outcome, Prices
from simspt.engine.prepared import Prepared
from simspt.engine.selection import select
from simspt.engine.simpy_engine import SimpyReplay
from simspt.errors import DeadlockError, InputError
from simspt.graph.tables import NONE
from simspt.units import parse_time

_Process = Generator[simpy.Event, Any, None]


class Simulation:
    """What a `hook` is given before the replay starts. `env` counts nanoseconds."""

    def __init__(self, prepared: Prepared, bursts: Bursts, prices: Prices) -> None:
        self._replay = SimpyReplay(prepared.network, prices)
        self._graph, self._bursts, self._work = prepared.graph, bursts, prepared.lowered.work
        self._cpus: dict[int, simpy.PreemptiveResource] = {}
        self._needs: dict[int, list[simpy.Resource]] = defaultdict(list)
        self.env: simpy.Environment = self._replay.env
        self.ranks: int = prepared.graph.ranks

    def timeout(self, time: str) -> simpy.Timeout:
        """An event that comes after `time`, such as `"5ms"`."""
        return self.env.timeout(parse_time(time))

    def cpu(self, rank: int, thread: int = 0) -> simpy.PreemptiveResource:
        """The CPU of a rank's thread, which its computation holds at priority 0.

        A request with a negative priority interrupts the computation, which resumes afterwards.
        """
        threads = np.flatnonzero(self._graph.threads.rank == rank)
        if not 0 <= thread < len(threads):
            raise InputError(f"The run has no rank {rank} with a thread {thread}.")
        return self._cpus.setdefault(int(threads[thread]), simpy.PreemptiveResource(self.env))

    def require(self, site: str, resource: simpy.Resource) -> None:
        """Every burst in which `site` has a share holds one unit of `resource` while it runs."""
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
        threads = self._graph.ops.thread
        ops = np.union1d(np.flatnonzero(np.isin(threads, list(self._cpus))), list(self._needs))
        for op in ops.astype(int).tolist():
            if self._work[op] != NONE:
                runner = partial(self._compute, self._cpus.get(threads[op]), self._needs[op])
                self._replay.runners[int(self._work[op])] = runner
        outcome = self._replay.run()
        if not self._replay.finished:
            raise DeadlockError("The replay stalled: the hook holds a resource that the run needs.")
        return outcome

    def _compute(
        self, cpu: simpy.PreemptiveResource | None, needs: list[simpy.Resource], left: float
    ) -> _Process:
        with ExitStack() as held:
            for resource in needs if left else ():
                yield held.enter_context(resource.request())
            while left > 0:
                left = yield from self._spend(cpu.request() if cpu else None, left)

    def _spend(self, turn: Any, left: float) -> Generator[simpy.Event, Any, float]:
        """Compute until done or interrupted, and return what is left."""
        began = None
        context: AbstractContextManager[Any] = turn or ExitStack()
        with context:
            try:
                if turn:
                    yield turn
                began = self.env.now
                yield self.env.timeout(left)
            except simpy.Interrupt:
                return left if began is None else left - (self.env.now - began)
        return 0.0


Hook = Callable[[Simulation], object]


def run_with_hook(prepared: Prepared, bursts: Bursts, prices: Prices, hook: Hook) -> Outcome:
    simulation = Simulation(prepared, bursts, prices)
    if isinstance(process := hook(simulation), Generator):
        simulation.env.process(process)
    return simulation._run()

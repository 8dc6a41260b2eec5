"""What a target machine does to computation: its processor, slow nodes and accelerated sites."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from simspt.arrays import Array
from simspt.engine.bursts import Bursts
from simspt.engine.scenario import Change
from simspt.engine.selection import select
from simspt.errors import InputError
from simspt.machine.costs import work_factor
from simspt.machine.fabric import Fabric
from simspt.machine.machine import Machine


class Processors:
    """The run holds the source's own speeds already, so only differences from them count."""

    def __init__(self, bursts: Bursts, source: Machine) -> None:
        self._graph, self._source = bursts.graph, source
        self._select = cache(lambda site: select(bursts.graph, site))

    def slowness(self, machines: Sequence[Machine], rank: Array) -> Array:
        """A factor on the work of these ranks, with a column for each machine."""
        factors = np.array([work_factor(self._source, machine) for machine in machines])
        if not any(machine.node_speeds for machine in (self._source, *machines)):
            return factors
        before, *after = (
            Fabric(machine, self._graph.ranks).speeds()[rank]
            for machine in (self._source, *machines)
        )
        return np.asarray(factors * (before / np.array(after)).T)

    def with_site_changes(self, change: Change) -> Change:
        """`change` with its machine's site speeds and transfers as speedups and delays."""
        source, target = self._source, change.machine
        if target is None:
            return change
        before, after = dict(source.site_speeds), dict(target.site_speeds)
        for site in before | after:
            share = 1 - before.get(site, 1.0) / after.get(site, 1.0)
            change += Change(speedups=tuple((found, share) for found in self._select(site)))
        before, after = dict(source.site_transfers), dict(target.site_transfers)
        for site in before | after:
            ns = after.get(site, 0.0) - before.get(site, 0.0)
            visited = [
                t for t in self._select(site) if self._graph.sites[t.site].kind != "function"
            ]
            if not visited:
                raise InputError(
                    f"site_transfer: {site} is a sampled function, and samples do not count "
                    "visits. Name a region, or the call that follows it."
                )
            change += Change(delays=tuple((found, ns) for found in visited))
        return change

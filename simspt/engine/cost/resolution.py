"""From the words of a scenario to a change of one run."""

from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.work import delayed_ops
from simspt.engine.scenario import Change, Scenario, Target, select
from simspt.errors import InputError, Topic
from simspt.machine.machine import Machine
from simspt.machine.presets import resolve_machine
from simspt.machine.settings import with_settings
from simspt.machine.targets import completed
from simspt.text import counted
from simspt.units import parse_share, parse_time


def resolve(scenario: Scenario, bursts: Bursts, source: Machine) -> Change:
    machine = None
    if scenario.machine is not None:
        machine = completed(resolve_machine(scenario.machine), source)
    if scenario.set:
        machine = with_settings(machine or source, scenario.set)
    speedups = [_speedup(bursts, *option) for option in scenario.speedup.items()]
    delays = [_delay(bursts, *option) for option in scenario.delay.items()]
    return Change(sum(speedups, ()), sum(delays, ()), machine)


def _speedup(bursts: Bursts, site: str, text: str) -> tuple[tuple[Target, float], ...]:
    if (share := parse_share(text)) > 1:
        raise InputError(
            f"A speedup of {text} would remove more time than {site} takes. Use 100% or less."
        )
    targets = select(bursts.graph, site)
    if targets[0].visit is not None:
        targets = _visited(bursts, site, targets, "Leave out the visit.")
    return tuple((target, share) for target in targets)


def _delay(bursts: Bursts, site: str, text: str) -> tuple[tuple[Target, float], ...]:
    if (delay := parse_time(text)) < 0:
        raise InputError(f"A delay cannot be negative ({site}={text}). A speedup saves time.")
    remedy = "Slow it by a share instead, with a negative speedup."
    return tuple(
        (t, delay)
        for t in _visited(bursts, site, select(bursts.graph, site), remedy, Topic.NO_VISITS)
    )


def _visited(
    bursts: Bursts, site: str, targets: list[Target], remedy: str, topic: Topic | None = None
) -> list[Target]:
    """The targets whose visits are known."""
    graph = bursts.graph
    counted_targets = [t for t in targets if graph.sites[t.site].kind != "function"]
    if not counted_targets:
        raise InputError(
            f"{site} is a sampled function, and samples do not count visits. {remedy}", topic
        )
    first = counted_targets[0]
    if first.visit is not None and not any(len(delayed_ops(bursts, t)) for t in counted_targets):
        ops = delayed_ops(bursts, first._replace(visit=None, ranks=(first.ranks or (0,))[:1]))
        visits = counted(int(graph.ops.visits[ops].sum()), "visit")
        raise InputError(
            f"{site}: there is no visit {first.visit}. Visits count from 0, and that rank has "
            f"{visits} in the window."
        )
    return counted_targets

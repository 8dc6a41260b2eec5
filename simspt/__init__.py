"""Record one run of a parallel program, then find what limits it by replay."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Each name is imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "GraphBuilder": "graph.builder",
    "Machine": "machine.machine",
    "Program": "graph.program",
    "Scenario": "engine.scenario",
    "SimsptError": "support.errors",
    "Simulation": "engine.run.hook",
    "calibrate": "lab.calibrate",
    "compare": "analysis.compare",
    "convert": "analysis.convert",
    "demo": "views.demo",
    "explain": "analysis.explain",
    "info": "analysis.info",
    "load": "formats",
    "machines": "analysis.machines",
    "point": "markers",
    "predict": "analysis.predict",
    "record": "analysis.record",
    "region": "markers",
    "report": "views.reporting",
    "scale": "analysis.scale",
    "screen": "analysis.screen",
    "sites": "analysis.sites",
    "stability": "analysis.stability",
    "sweep": "analysis.sweep",
    "verify": "lab.verify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'simspt' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(f"simspt.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__

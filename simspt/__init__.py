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
    "SimsptError": "errors",
    "Simulation": "engine.hook",
    "calibrate": "lab.calibration",
    "compare": "analysis.comparison",
    "convert": "analysis.conversion",
    "demo": "views.demo",
    "explain": "analysis.explanation",
    "info": "analysis.summary",
    "load": "loading",
    "machines": "machine.presets",
    "point": "markers",
    "predict": "analysis.prediction",
    "record": "analysis.recording",
    "region": "markers",
    "report": "views.reporting",
    "scale": "analysis.scaling",
    "screen": "analysis.screening",
    "sites": "analysis.profile",
    "stability": "analysis.order_stability",
    "sweep": "analysis.sweeping",
    "verify": "lab.verification",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'simspt' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(f"simspt.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__

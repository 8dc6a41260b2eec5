"""Whether a real factorial experiment names the same top factor as the simulated one."""

from validation.common import building
from validation.common.study import Figures, Row, Setup
from validation.effects.cases import PROGRAMS, Program

PAGE = "accuracy.md"
_NAMES = ("halo", "transpose", "pipeline")


def measure(setup: Setup) -> Figures:
    setup.need("mpicc", "mpirun")
    names, runs = (_NAMES[:1], 8) if setup.quick else (_NAMES, 24)
    return {p.name: _experiment(p, runs) for p in PROGRAMS if p.name in names}


def _experiment(program: Program, runs: int) -> list[Figures]:
    command = program.built()
    result = building.verified(building.typical_recording(command), command, top=3, max_runs=runs)
    return [
        {
            "factor": row["what"],
            "predicted_ms": 1e3 * row["predicted_effect_s"],
            "real_ms": 1e3 * row["measured_effect_s"],
            "margin_ms": 1e3 * (row["interval_s"][1] - row["measured_effect_s"]),
            "verdict": row["verdict"],
        }
        for row in result["rows"]
    ]


def _agrees(factors: list[Figures]) -> bool | None:
    """None where the real leader's interval overlaps another factor's."""
    leader, *others = sorted(factors, key=lambda factor: -factor["real_ms"])
    low = leader["real_ms"] - leader["margin_ms"]
    if any(other["real_ms"] + other["margin_ms"] >= low for other in others):
        return None
    return leader is max(factors, key=lambda factor: factor["predicted_ms"])


def rows(figures: Figures) -> list[Row]:
    clear = [outcome for outcome in map(_agrees, figures.values()) if outcome is not None]
    met = bool(clear) and all(clear)
    return [
        Row("Real experiments that single out a top factor", f"{len(clear)} of {len(figures)}"),
        Row("The simulation names the same one", f"{sum(clear)} of {len(clear)}", "all", met),
    ]

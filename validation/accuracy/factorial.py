"""Whether a real factorial experiment names the same top factor as the simulated one."""

import tempfile
from pathlib import Path
from typing import Any

import simspt
from validation.accuracy import building, cases
from validation.accuracy.tables import ms, table, with_margin

_RUNS = 24


def study(quick: bool = False) -> dict[str, Any]:
    programs = [program for program in cases.PROGRAMS if program.name in cases.FACTORIALS]
    return {program.name: _experiment(program) for program in programs[: 1 if quick else None]}


def _experiment(program: cases.Program) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        command = building.launch_command(program, Path(folder))
        run = building.typical_recording(command, Path(folder))
        journal = Path(folder, "journal.jsonl")
        result = simspt.verify(
            run, command=command, top=3, max_runs=_RUNS, all_runs=True, journal=journal, quiet=True
        )
    return result.to_dict()["rows"]


def agrees(rows: list[dict[str, Any]]) -> bool | None:
    """None where the real leader's interval overlaps another factor's."""
    leader, *others = sorted(rows, key=lambda row: -row["measured_effect_s"])
    if any(other["interval_s"][1] >= leader["interval_s"][0] for other in others):
        return None
    return leader is max(rows, key=lambda row: row["predicted_effect_s"])


def met(results: dict[str, Any]) -> bool:
    return all(agrees(rows) is not False for rows in results.values())


def markdown(results: dict[str, Any]) -> str:
    outcomes = [agrees(rows) for rows in results.values()]
    separated = len(outcomes) - outcomes.count(None)
    cells = [
        (
            name,
            row["what"],
            ms(row["predicted_effect_s"]),
            with_margin(row["measured_effect_s"], row["interval_s"]),
            row["verdict"],
        )
        for name, rows in results.items()
        for row in rows
    ]
    return (
        f"The real runs separate a top factor in {separated} of {len(outcomes)} experiments, and "
        f"the simulation names the same one in {outcomes.count(True)}. Main effects are in ms.\n\n"
    ) + table(("Program", "Factor", "Simulated", "Real (95%)", "Verdict"), cells, "<<>><")

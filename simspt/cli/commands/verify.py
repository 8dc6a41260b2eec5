from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from simspt.cli import options
from simspt.cli.output import emit, say, say_command, table
from simspt.support.text import counted
from simspt.support.units import format_seconds

if TYPE_CHECKING:
    import pandas as pd

    from simspt.lab.verify import Verification

_MEANINGS = {
    "confirmed": "the real effect is within 15% of the prediction, or both are under 2% of the run",
    "refuted": "the real effect is not the predicted one; do not rely on the replay there",
    "inconclusive": "noise hides the answer; try a larger change or more --max-runs",
}


def command(
    run: Annotated[str | None, Argument(metavar="RUN", help="A recording of the program.")] = None,
    launch: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND...", help="The command that was recorded.")
    ] = None,
    delay: options.Delay = None,
    speedup: Annotated[
        list[str] | None, Option(metavar="SITE=N%", help="Checked as the matching slowdown.")
    ] = None,
    together: Annotated[
        bool, Option("--together", help="Apply them as one change, not a row each.")
    ] = False,
    top: Annotated[
        int | None, Option(metavar="N", help="Check the screen's leaders (default: 3).")
    ] = None,
    by: Annotated[
        str | None,
        Option(
            metavar="KIND",
            autocompletion=options.KINDS,
            help="For --top: function, region, call or lock.",
        ),
    ] = None,
    treatment: Annotated[
        str | None, Option(metavar="N%|TIME", help="For --top (default: 50% slower).")
    ] = None,
    max_runs: Annotated[
        int | None, Option(metavar="N", help="The budget (default: 40, or 7 rounds if more).")
    ] = None,
    all_runs: Annotated[bool, Option("--all-runs", help="Never stop early.")] = False,
    seed: Annotated[int | None, Option(metavar="N", help="For the order of runs.")] = None,
    journal: Annotated[
        Path | None, Option(metavar="FILE", help="Keep the runs here, and resume from it.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the plan.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Drop the program's standard output.")] = False,
    slurm: Annotated[
        Path | None, Option(metavar="DIR", help="Write a Slurm job array instead of running.")
    ] = None,
    from_: Annotated[
        Path | None, Option("--from", metavar="DIR|FILE", help="Analyse a job or a journal.")
    ] = None,
    mpicc: Annotated[
        str | None, Option(metavar="PATH", help="The compiler of the program's MPI.")
    ] = None,
    window: Annotated[str, Option(metavar="PART", help="What is timed: mpi or all.")] = "mpi",
    source_machine: options.SourceMachine = None,
    order: options.Order = "auto",
    as_json: options.Json = False,
    csv: options.Csv = None,
    plot: options.Plot = None,
) -> None:
    """Test predictions against real runs with real delays.

    Example: simspt verify run.sspt --speedup solve=50% -- mpirun -np 4 ./app
    """
    from simspt.lab.verify import verify

    result = verify(
        run,
        options.what_if(delay, speedup, None, None),
        command=launch or (),
        together=together,
        top=top,
        by=by,
        treatment=treatment,
        max_runs=max_runs,
        all_runs=all_runs,
        seed=seed,
        journal=journal,
        dry_run=dry_run,
        quiet=quiet,
        slurm=slurm,
        from_=from_,
        mpicc=mpicc,
        source_machine=source_machine,
        window=window,
        order=order,
    )
    emit(result, _show, as_json=as_json, csv=csv, main_table=_flat_rows, plot=plot)


def _flat_rows(result: Verification) -> pd.DataFrame:
    low, high = zip(*result.rows.interval_s, strict=True)
    return result.rows.drop(columns="interval_s").assign(low_s=low, high_s=high)


def _show(result: Verification) -> None:
    if result.runs:
        _show_rows(result)
    for note in result.notes:
        say(note)
    if result.script:
        folder = shlex.quote(str(Path(result.script).parent))
        say("Submit the job, and analyse it once it has run:")
        say_command(f"sbatch {shlex.quote(result.script)}")
        say_command(f"simspt verify --from {folder}")
    elif not result.runs:
        say("Nothing was run.")


def _show_rows(result: Verification) -> None:
    rows = result.rows
    columns = {
        "Change": rows.what,
        "Analytic": rows.analytic_effect_s.map(_time),
        "Simulated": rows.predicted_effect_s.map(_time),
        "Real (95%)": map(_with_margin, rows.measured_effect_s, rows.interval_s),
        "Verdict": rows.verdict,
    }
    if rows.analytic_effect_s.isna().all():
        del columns["Analytic"]
    table(list(columns), zip(*columns.values(), strict=True), f"<{'>' * (len(columns) - 2)}<")
    say()
    say(
        f"These are effects on a run time of {_time(result.measured_baseline_s)}, from "
        f"{counted(result.runs, 'real run')} ({result.design})."
    )
    for verdict, meaning in _MEANINGS.items():
        if (result.rows.verdict == verdict).any():
            say(f"{verdict.capitalize()}: {meaning}.")


def _time(seconds: float | None) -> str:
    return "-" if seconds is None or math.isnan(seconds) else format_seconds(seconds)


def _with_margin(effect: float, interval: list[float]) -> str:
    margin = interval[1] - effect
    return _time(effect) + ("" if math.isnan(margin) else f" ±{format_seconds(margin, 2)}")

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from simspt.cli import options
from simspt.cli.output import emit, say, table
from simspt.support.text import percent

if TYPE_CHECKING:
    from simspt.analysis.stability import Stability

_ROWS = 15


def command(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="One run to perturb, or several to compare.")
    ],
    jitter: Annotated[str, Option(metavar="N%", help="How far to vary computations.")] = "10%",
    samples: Annotated[int, Option(min=1, metavar="N", help="Perturbed replays.")] = 8,
    seed: Annotated[int, Option(min=0, metavar="N", help="Seed of the perturbations.")] = 0,
    source_machine: options.SourceMachine = None,
    loggops: options.Loggops = None,
    window: options.Window = "mpi",
    engine: options.Engine = "auto",
    as_json: options.Json = False,
    csv: options.Csv = None,
) -> None:
    """Check whether matches and lock grants depend on timing.

    Example: simspt stability first.sspt second.sspt
    """
    from simspt.analysis.stability import stability

    result = stability(
        runs,
        jitter=jitter,
        samples=samples,
        seed=seed,
        source_machine=source_machine,
        loggops=loggops,
        window=window,
        engine=engine,
    )
    emit(result, _show, as_json=as_json, csv=csv, main_table=lambda found: found.unstable_sites)


def _show(result: Stability) -> None:
    trial = f"between {result.recordings} recordings"
    if result.perturbations:
        trial = "when the timing is perturbed"
    decisions = f"{result.decisions:,} receives and lock grants"
    if result.stable:
        say(f"Stable (distance 0): none of {decisions} changes partner {trial}.")
        return
    shown = result.unstable_sites.head(_ROWS).itertuples()
    table(("Id", "Site", "Changed"), [(s.id, s.name, percent(s.distance)) for s in shown], "<<>")
    if (hidden := len(result.unstable_sites) - _ROWS) > 0:
        say(f"... and {hidden:,} more; --csv lists all.")
    say()
    say(
        f"Unstable (distance {result.distance:.2g}): {percent(result.distance)} of {decisions} "
        f"change partner {trial}. A replay cannot show what the program would do about other "
        "partners, so check its predictions with simspt verify."
    )

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from simspt.cli import options
from simspt.cli.output import emit, facts, say, table
from simspt.support.text import counted
from simspt.support.units import format_seconds, format_size

if TYPE_CHECKING:
    import pandas as pd

    from simspt.analysis.info import Summary

_PROVENANCE = ("format", "command", "host", "mpi", "date")


def command(run: options.Run, as_json: options.Json = False, csv: options.Csv = None) -> None:
    """Describe a run's size and origin, and any repairs.

    Example: simspt info melt.sspt
    """
    from simspt.analysis.info import info

    emit(info(run), show, as_json=as_json, csv=csv, main_table=_one_row)


def show(summary: Summary) -> None:
    facts(_facts(summary))
    if len(summary.unmodelled):
        say()
        say("These calls are not modelled, so they keep their recorded time in every replay:")
        rows = summary.unmodelled.itertuples(index=False)
        table(
            ["Call", "Count", "Time"],
            [(call, f"{count:,}", format_seconds(time)) for call, count, time in rows],
            "<>>",
        )
    say()
    if summary.ignored:
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in summary.ignored.items())
        say(f"Left out: {kinds}.")
    for repair in summary.repairs:
        say(f"Repaired: {repair}", indent=2)
    say(_verdict(summary))


def _facts(summary: Summary) -> list[tuple[str, str]]:
    threads = f" ({summary.threads:,} threads)" if summary.threads > summary.ranks else ""
    span = "not measured" if summary.span_s is None else format_seconds(summary.span_s)
    rows = [
        ("Ranks", f"{summary.ranks:,}{threads}"),
        ("Span", span),
        ("Computation", f"{format_seconds(summary.computation_s)} in all"),
        ("Operations", f"{summary.operations:,} at {counted(summary.sites, 'site')}"),
        ("Messages", f"{summary.messages:,} ({format_size(summary.bytes)})"),
    ]
    counts = {
        "Collectives": summary.collectives,
        "Locks": summary.locks,
        "Samples": summary.samples,
    }
    rows += [(label, f"{count:,}") for label, count in counts.items() if count]
    if summary.recordings > 1:
        rows.append(("Recordings", f"{summary.recordings}; the figures above are their means"))
    for key in _PROVENANCE:
        if value := summary.provenance.get(key):
            text = (
                shlex.join(map(str, value))
                if key == "command" and isinstance(value, list)
                else value
            )
            rows.append(("MPI" if key == "mpi" else key.capitalize(), str(text)))
    return rows


def _verdict(summary: Summary) -> str:
    if summary.unmatched:
        return (
            f"Sends and receives without a partner: {summary.unmatched:,}. "
            "A what-if cannot change any waiting in them."
        )
    return "To find what limits this run, give it to simspt screen or simspt explain."


def _one_row(summary: Summary) -> pd.DataFrame:
    import pandas as pd

    values = summary.to_dict().items()
    return pd.DataFrame([{k: v for k, v in values if not isinstance(v, list | dict)}])

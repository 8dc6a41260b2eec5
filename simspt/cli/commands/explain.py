from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

from simspt.cli import options
from simspt.cli.output import emit
from simspt.cli.what_if import Keywords, takes_what_if

if TYPE_CHECKING:
    import pandas as pd

    from simspt.analysis.explain import Explanation


def _detail(flag: str, help_text: str) -> object:
    return Option(flag, help=help_text)


@takes_what_if
def command(
    run: options.Run,
    path: Annotated[bool, _detail("--path", "The critical path, sensitivity and slack.")] = False,
    waits: Annotated[bool, _detail("--waits", "Waiting and its root causes.")] = False,
    cycles: Annotated[bool, _detail("--cycles", "Lost cycles by rank and region.")] = False,
    network: Annotated[bool, _detail("--network", "Tolerance of latency and bandwidth.")] = False,
    phases: Annotated[bool, _detail("--phases", "Phases and the iteration period.")] = False,
    everything: Annotated[bool, _detail("--all", "The diagnosis and all of those.")] = False,
    iterations: Annotated[
        str | None, Option(metavar="SITE", help="The site's time by rank and iteration.")
    ] = None,
    by: options.ChargedTo = None,
    top: options.Top = 10,
    as_json: options.Json = False,
    csv: options.Csv = None,
    *,
    shared: Keywords,
) -> None:
    """Say why a run takes as long as it does.

    With --delay, it follows that delay through the ranks.

    Example: simspt explain melt.sspt --waits
    """
    from simspt.analysis.explain import explain
    from simspt.cli.explain_text import show

    result = explain(run, by=by, network=network or everything, iterations=iterations, **shared)
    asked = {"diagnosis": False, "path": path, "waits": waits, "cycles": cycles, "phases": phases}
    sections = [name for name, wanted in asked.items() if wanted or everything]
    emit(
        result,
        lambda result: show(result, sections, top),
        as_json=as_json,
        csv=csv,
        main_table=lambda result: _main_table(result, sections),
    )


def _main_table(result: Explanation, sections: list[str]) -> pd.DataFrame:
    """That of the most particular question asked."""
    tables = {"path": result.critical_path, "cycles": result.ranks, "phases": result.phases}
    if result.iterations is not None:
        return result.iterations
    if len(sections) == 1:
        return tables.get(sections[0], result.root_causes)
    if not sections and result.network is not None:
        return result.network
    return result.delay.ranks if result.delay else result.root_causes

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from simspt.cli import options
from simspt.cli.output import emit, say, table
from simspt.support.errors import InputError
from simspt.support.text import listed, percent
from simspt.support.units import format_seconds

if TYPE_CHECKING:
    from simspt.analysis.scale import Scaling

_MOST_ROWS, _MOST_NAMED = 20, 4


def command(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="Three or more runs, or one Extra-P file.")
    ],
    at: Annotated[
        list[str] | None, Option(metavar="NAME=N[,N]", help="Where to predict, as in ranks=1024.")
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(metavar="RUN", help="A run of another implementation, or a quoted pattern."),
    ] = None,
    metric: Annotated[
        str | None, Option("--metric", metavar="NAME", help="The metric of an Extra-P file.")
    ] = None,
    delay: options.Delay = None,
    speedup: options.Speedup = None,
    set_: options.Set = None,
    machine: options.Machine = None,
    source_machine: options.SourceMachine = None,
    window: options.Window = "mpi",
    as_json: options.Json = False,
    csv: options.Csv = None,
    plot: options.Plot = None,
) -> None:
    """Predict more ranks or a larger problem from a few runs.

    Example: simspt scale p4.sspt p8.sspt p16.sspt p32.sspt --at ranks=1024
    """
    from simspt.analysis.scale import scale

    result = scale(
        runs,
        at=_targets(at or []),
        against=against or (),
        metric=metric,
        what_if=options.what_if(delay, speedup, set_, machine),
        source_machine=source_machine,
        window=window,
    )
    emit(
        result, _show, as_json=as_json, csv=csv, main_table=lambda result: result.models, plot=plot
    )


def _targets(given: list[str]) -> dict[str, list[Any]]:
    """`ranks=256,1024,n=4096`: a value without a name belongs to the last one named."""
    targets: dict[str, list[Any]] = {}
    for text in given:
        name = ""
        for part in text.split(","):
            new_name, _, value = (word.strip() for word in part.rpartition("="))
            if not (name := new_name or name):
                raise InputError(f"Cannot read --at {text}. Write it as in --at ranks=1024.")
            if len(value) > 1 and value.startswith("0") and value.isdigit():
                raise InputError(f"Cannot read --at {text}. Commas part values: write 1024.")
            targets.setdefault(name, []).append(value)
    return targets


def _show(result: Scaling) -> None:
    _show_program(result)
    if result.against is not None:
        say()
        say("Against:", "bold")
        _show_program(result.against)
        say()
        _show_crossovers(result)
    if len(result.predictions):
        say(
            "This assumes that nothing new sets in beyond the last measurement, such as a cache "
            "effect, another collective algorithm or a saturated network."
        )


def _show_program(result: Scaling) -> None:
    symbols = [f"{short} = {name}" for short, name in result.parameters.items() if short != name]
    part = "Category" if len(result.sites) else "Region"
    say(f"Seconds of run time{''.join(f', with {text}' for text in symbols)}:")
    rows = [
        (row.category.replace("_", " ") if len(result.sites) else row.category, *_cells(row))
        for row in result.models.itertuples()
    ]
    if len(rows) > _MOST_ROWS:
        rows = [rows[i] for i in result.models.predicted_s.nlargest(_MOST_ROWS).index]
    at_last = f"At {', '.join(_last_point(result))}"
    table((part, "Formula", at_last), rows, "<=>")
    if len(result.sites):
        say(f"Run time = {result.formula}")
    if "side(" in "".join([result.formula, *result.models.formula, *result.sites.formula]):
        say("side(p) is the mean side of the squarest 2-D grid: p^(1/2) for a square.")
    if len(rows) < len(result.models):
        say(f"These are the largest of {len(result.models):,}; --csv writes all.")
    if len(result.sites):
        say()
        tested = result.sites.trend.notna().any()
        trends = ", and how each effect changes with more ranks" if tested else ""
        say(f"Seconds on the critical path{trends}:")
        sites = [(row.name, *_cells(row), row.trend or "") for row in result.sites.itertuples()]
        table(("Site", "Formula", at_last, "Effect" if tested else ""), sites, "<=>=")
    say()
    _show_times(result)
    _show_changes(result)
    say()
    _show_limit(result)


def _cells(row: Any) -> tuple[str, str]:
    since = ", ".join(f"{name}={x:,.10g}" for name, x in (row.holds_from or {}).items())
    return f"{row.formula} (from {since})" if since else row.formula, format_seconds(
        row.predicted_s
    )


def _show_changes(result: Scaling) -> None:
    changes = result.regime_changes.groupby(["parameter", "before", "after"])["part"].agg(list)
    if len(changes):
        say()
    for (name, before, after), parts in changes.items():
        if len(result.sites):
            parts = [part.replace("_", " ") for part in parts]
        more = [f"{len(parts) - _MOST_NAMED:,} more"] * (len(parts) > _MOST_NAMED)
        named = listed([*parts[:_MOST_NAMED], *more])
        say(f"The regime of {named} changes between {name}={before:,.10g} and {after:,.10g}.")
    if len(changes):
        say("The formulas are those of the last regime.")


def _show_times(result: Scaling) -> None:
    names = list(result.parameters.values())
    rows = [
        (*_point(row, names), format_seconds(row["measured_s"]), format_seconds(row["model_s"]), "")
        for row in result.measurements.to_dict("records")[-_MOST_ROWS:]
    ]
    for row in result.predictions.to_dict("records"):
        interval = " to ".join(map(format_seconds, row["interval_s"]))
        rows.append((*_point(row, names), "", format_seconds(row["predicted_s"]), interval))
    table((*names, "Measured", "Formulas", "95% interval"), rows, ">" * (len(names) + 3))


def _point(row: Any, names: list[str]) -> list[str]:
    return [f"{row[name]:,.10g}" for name in names]


def _last_point(result: Scaling) -> list[str]:
    last = (result.predictions if len(result.predictions) else result.measurements).iloc[-1]
    return _point(last, list(result.parameters.values()))


def _show_limit(result: Scaling) -> None:
    names = result.parameters.values()
    where = ", ".join(map("=".join, zip(names, _last_point(result), strict=True)))
    if (limit := result.limit) is None:
        say(f"At {where} no time is lost.")
        return
    what, name = "region", limit.category
    if len(result.sites):
        what = "overhead"
        name = name.replace("_", " ").replace("computation", "computation that does not divide")
    share = percent(limit.share)
    say(f"At {where} the largest {what} is {name}{_doubt(limit.chance)}: {share} of the run.")
    if limit.site:
        say(f"The site that falls furthest behind is {limit.site}{_doubt(limit.site_chance)}.")


def _doubt(chance: float | None) -> str:
    return f" (only {chance:.0%} sure)" if chance is not None and chance < 0.9 else ""


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _show_crossovers(result: Scaling) -> None:
    assert result.crossovers is not None
    for row in result.crossovers.itertuples():
        winner = "The first program" if row.faster_beyond == "runs" else "The --against program"
        low, high = row.interval
        bounds = [
            f"{word} {_rounded(x)}"
            for word, x in (("above", low), ("below", high))
            if x is not None
        ]
        doubt = f"likely {' and '.join(bounds)}" if bounds else "but they are too close to be sure"
        say(f"{winner} becomes the faster at {row.parameter}={_rounded(row.value)} ({doubt}).")
    if result.crossovers_sought is None:
        say("There is no size at which both programs can be predicted.")
    else:
        start, end = map(_rounded, result.crossovers_sought)
        again = " again" * bool(len(result.crossovers))
        say(f"The formulas do not cross{again} between {start} and {end}, where the search ends.")

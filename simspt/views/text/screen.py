"""The text of `screen`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from simspt.support.text import counted, listed, percent, shorten
from simspt.support.units import format_seconds
from simspt.views.bounds import are_wide, not_shown, span
from simspt.views.text import say, say_command, say_rest, table, time_cell

if TYPE_CHECKING:
    import pandas as pd

    from simspt.analysis.screen import Screening

_PAIRS, _SYNCHRONISATIONS = 3, 5
_NAME_WIDTH = 40
_NOTABLE = 0.001  # Of the response: smaller interactions are left to --json.
_PAIRED_COLUMNS = {
    "_interval_s": ("_low_s", "_high_s"),
    "_bounds_s": ("_low_bound_s", "_high_bound_s"),
}


def show_screening(result: Screening, top: int = 10) -> None:
    _heading(result)
    _factors(result, top)
    _bounds(result, top)
    _idle_effects(result, top)
    _interactions(result)
    _plan(result)
    say()
    say(result.conclusion, "bold")


def screening_table(result: Screening) -> pd.DataFrame:
    if len(result.idle_effects):
        return result.idle_effects
    factors = result.factors.copy()
    for suffix, ends in _PAIRED_COLUMNS.items():
        for column in [name for name in factors if name.endswith(suffix)]:
            figure = column.removesuffix(suffix)
            factors[[figure + end for end in ends]] = factors.pop(column).tolist() or None
    return factors


def _heading(result: Screening) -> None:
    baseline = f"Run time {format_seconds(result.baseline_s)}"
    if result.baseline_interval_s:
        baseline += f" ({span(result.baseline_interval_s)} over {result.recordings} recordings)"
    if result.response != "run time":
        baseline += f"; {result.response} {format_seconds(result.response_s)}"
    say(f"{baseline}. Replayed {counted(result.scenarios, 'scenario')}.")
    say(f"Design: {result.design}. Method: {result.method}.", "dim")
    if result.prescreening:
        say(result.prescreening)


def _factors(result: Screening, top: int) -> None:
    factors = result.factors
    if not len(factors):
        return
    shown = factors.index < (top or len(factors))
    # What a profiler would put first belongs in the table, however little it gains.
    shown[factors.time_s.fillna(0).argmax()] = True
    rows = [
        (
            row.id,
            row.name,
            percent(row.time_share),
            _time(row.effect_s),
            _gain(row),
            _time(row.ceiling_s),
        )
        for row in factors[shown].itertuples()
    ]
    say()
    table(("Id", "Factor", "Share", "Effect", "Gain", "Ceiling"), rows, "<<>>>>")
    say_rest(len(factors) - len(rows))
    has_level = ((factors.kind == "parameter") & (factors["name"] != factors.id)).any()
    treatment = result.treatment + ", or of the level given" * int(has_level)
    say(f"Share: of all computation. Effect: on the {result.response}, of {treatment}.", "dim")
    say("Gain: saved by a 10% speedup alone. Ceiling: the most that any speedup saves.", "dim")
    if (factors.effect_s < 0).any() and result.aliasing_s:
        say(f"Effects below {format_seconds(result.aliasing_s)} may be only aliasing.", "dim")


def _bounds(result: Screening, top: int) -> None:
    """A table of its own, since a factor that may gain much can be far down the ranking."""
    in_doubt = [
        row
        for row in result.factors.itertuples()
        if are_wide(row.gain_bounds_s, result.response_s)
        or are_wide(row.ceiling_bounds_s, result.response_s)
    ]
    if not (result.bounds_from and in_doubt):
        return
    in_doubt.sort(key=lambda row: (-row.gain_bounds_s[1], -row.ceiling_bounds_s[1]))
    rows = [(r.id, r.name, span(r.gain_bounds_s), span(r.ceiling_bounds_s)) for r in in_doubt]
    say()
    say(f"The recording {not_shown(result.bounds_from)}, so these figures have bounds:")
    table(("Id", "Factor", "Gain", "Ceiling"), shown := rows[: top or None], "<<>>")
    say_rest(len(rows) - len(shown))


def _idle_effects(result: Screening, top: int) -> None:
    if not len(result.idle_effects):
        return
    places = result.synchronisations.head(_SYNCHRONISATIONS)
    effects = result.idle_effects.pivot(index="id", columns="at", values="effect_s")[places.id]
    largest = effects.abs().max(axis=1).nlargest(top or len(effects)).index
    names = result.factors.set_index("id").name
    letters = "ABCDE"[: len(places)]
    say()
    say("Effect on the idle time at each synchronisation:")
    rows = [(names[factor], *map(_time, effects.loc[factor])) for factor in largest]
    table(("Factor", *letters), rows, "<" + ">" * len(places))
    for letter, place in zip(letters, places.itertuples(), strict=True):
        say(f"{letter}: {shorten(place.name, 60)}, idle {_time(place.idle_s)}", "dim")
    say_rest(len(result.synchronisations) - len(places), "--csv lists all")


def _interactions(result: Screening) -> None:
    pairs = result.interactions.query("kind != 'overlap'")
    notable = pairs[pairs.effect_s.abs() > _NOTABLE * result.response_s].head(_PAIRS)
    if len(notable):
        say()
        say("Interactions:")
    for pair in notable.itertuples():
        names = f"{_short(pair.a_name)} and {_short(pair.b_name)}"
        say(f"- {names} ({_time(pair.effect_s)}): {pair.meaning}.", indent=2)


def _plan(result: Screening) -> None:
    if not len(result.plan):
        return
    say()
    say("Plan, with the total saved after each step:")
    for number, step in result.plan.groupby("step"):
        first = step.iloc[0]
        fixes = [
            f"{listed([_short(name) for name in alike.name])} by {speedup * 100:.3g}%"
            for speedup, alike in step.groupby("speedup", sort=False)
        ]
        ceilings = result.factors.ceiling_bounds_s[result.factors.id.isin(step.id)]
        probably = "probably " * any(are_wide(each, result.response_s) for each in ceilings)
        until = f", until that {probably}stops paying" if first.speedup < 1 else ""
        if isinstance(first.takes_over, str):
            until = f", until {_short(first.takes_over)} {probably}takes over"
        saved = first.cumulative_gain_s
        total = f"{_time(saved)} ({percent(saved, result.response_s)})"
        if are_wide(first.cumulative_gain_bounds_s, result.response_s):
            total += f", within bounds of {span(first.cumulative_gain_bounds_s)}"
        say(f"{number}. Speed up {listed(fixes)}{until}: {total}.", indent=3)
    if result.verify_command:
        say("Check it with real runs:")
        say_command(result.verify_command)


def _gain(row: Any) -> str:
    interval = getattr(row, "gain_interval_s", (0, 0))
    has_spread = interval[1] > interval[0]
    return f"{_time(row.gain_s)} ({span(interval)})" if has_spread else _time(row.gain_s)


def _time(seconds: float) -> str:
    return time_cell(seconds) if seconds else "0"


def _short(name: str) -> str:
    return shorten(name, _NAME_WIDTH)

"""What `predict` says about a noisy run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from simspt.cli.output import say, table
from simspt.support.text import counted, percent
from simspt.support.units import format_seconds

if TYPE_CHECKING:
    from simspt.analysis.predict import Prediction

_SITES_SHOWN = 8


def show_distribution(prediction: Prediction) -> None:
    spread = prediction.distribution
    assert spread
    if prediction.baseline_s == spread.noiseless_s:
        say(f"The what-if is the noise, as a mean over {counted(spread.samples, 'sample')}.")
    else:
        say(f"Both rows are means over the same {counted(spread.samples, 'noisy sample')}.")
    if spread.effect_interval_s:
        low, high = map(format_seconds, spread.effect_interval_s)
        say(f"The mean change lies between {low} and {high}, with 95% confidence.")
    say()
    times = [format_seconds(time, 4) for time in spread.percentiles_s.values()]
    table([f"{share}%" for share in spread.percentiles_s], [times], ">" * len(times))
    say()
    say(f"Without noise it takes {format_seconds(spread.noiseless_s, 4)}.")
    if spread.extreme_value_s is not None:
        estimate = format_seconds(spread.extreme_value_s, 4)
        say(f"As a series of fork-joins, extreme-value theory expects {estimate}.")
    say()
    rows = [
        (row.name, row.kind, percent(row.chance), format_seconds(row.critical_s))
        for row in spread.critical.head(_SITES_SHOWN).itertuples()
    ]
    if rows:
        table(("Site", "Kind", "Chance of being critical", "Mean on the path"), rows, "<<>>")
        say()

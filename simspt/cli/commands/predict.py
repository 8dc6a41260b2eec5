from __future__ import annotations

from typing import TYPE_CHECKING

from simspt.cli import options
from simspt.cli.noise_text import show_distribution
from simspt.cli.output import emit, say, table
from simspt.cli.what_if import Keywords, takes_what_if
from simspt.support.text import percent, signed_percent
from simspt.support.units import format_seconds

if TYPE_CHECKING:
    import pandas as pd

    from simspt.analysis.predict import Prediction


@takes_what_if
def command(
    run: options.Run,
    as_json: options.Json = False,
    csv: options.Csv = None,
    *,
    shared: Keywords,
) -> None:
    """Predict the run time with delays, speedups or another machine.

    Example: simspt predict run.sspt --speedup 'solve*=20%' --set latency=x10
    """
    from simspt.analysis.predict import predict

    prediction = predict(run, **shared)
    emit(prediction, _show, as_json=as_json, csv=csv, main_table=_by_rank)


def _by_rank(prediction: Prediction) -> pd.DataFrame:
    import pandas as pd

    times = {
        "baseline_s": prediction.baseline_rank_finish_s,
        "predicted_s": prediction.rank_finish_s,
    }
    return pd.DataFrame(times).rename_axis("rank").reset_index()


def _show(prediction: Prediction) -> None:
    baseline, effect = prediction.baseline_s, prediction.effect_s
    rows = [("baseline", format_seconds(baseline, 4), "")]
    if prediction.has_what_if:
        change = signed_percent(effect, baseline)
        rows.append(("what-if", format_seconds(prediction.predicted_s, 4), change))
    table(("", "run time", "change" * prediction.has_what_if), rows, "<>>")
    say()
    if not prediction.has_what_if:
        say("No what-if was given. Try --speedup, --delay, --set or --machine.")
    elif abs(effect) <= 1e-9 * baseline:
        say("The what-if leaves the run time as it is.")
    else:
        verb = "adds" if effect > 0 else "saves"
        amount = f"{format_seconds(abs(effect))}, {percent(abs(effect), baseline)} of the run"
        say(f"The what-if {verb} {amount}.")
    if prediction.interval_s:
        low, high = (format_seconds(limit, 4) for limit in prediction.interval_s)
        causes = " and the ".join(prediction.interval_from)
        say(f"95% interval: {low} to {high}, from the {causes}.")
    if prediction.distribution:
        show_distribution(prediction)
    say(f"Baseline machine: {prediction.source_machine}. Method: {prediction.method}.", "dim")

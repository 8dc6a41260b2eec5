from __future__ import annotations

from typing import TYPE_CHECKING

from simspt.cli import options as o
from simspt.cli.noise_text import show_distribution
from simspt.cli.output import emit, say, table
from simspt.text import percent, signed_percent
from simspt.units import format_seconds

if TYPE_CHECKING:
    import pandas as pd

    from simspt.analysis.prediction import Prediction


def command(
    run: o.Run,
    delay: o.Delay = None,
    speedup: o.Speedup = None,
    set_: o.Set = None,
    machine: o.Machine = None,
    source_machine: o.SourceMachine = None,
    loggops: o.Loggops = None,
    window: o.Window = "mpi",
    order: o.Order = "auto",
    engine: o.Engine = "auto",
    noise: o.Noise = None,
    samples: o.Samples = None,
    seed: o.Seed = 0,
    jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    as_json: o.Json = False,
    csv: o.Csv = None,
) -> None:
    """Predict the run time with delays, speedups or another machine.

    Example: simspt predict run.sspt --speedup 'solve*=20%' --set latency=x10
    """
    from simspt.analysis.prediction import predict

    prediction = predict(
        run,
        o.what_if(delay, speedup, set_, machine),
        source_machine=source_machine,
        loggops=loggops,
        window=window,
        order=order,
        engine=engine,
        noise=noise,
        samples=samples,
        seed=seed,
        jobs=jobs,
        scheduler=scheduler,
    )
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
        say(
            f"The what-if {verb} {format_seconds(abs(effect))}, {percent(abs(effect), baseline)} of the run."
        )
    if prediction.interval_s:
        low, high = (format_seconds(limit, 4) for limit in prediction.interval_s)
        say(
            f"95% interval: {low} to {high}, from the {' and the '.join(prediction.interval_from)}."
        )
    if prediction.distribution:
        show_distribution(prediction)
    say(f"Baseline machine: {prediction.source_machine}. Method: {prediction.method}.", "dim")

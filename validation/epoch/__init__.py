"""Public traces of EPOCH, against the figures that the POP project published with them."""

import json
from pathlib import Path

import simspt
from validation.common.study import Figures, Row, Setup, public_traces

PAGE = "accuracy.md"
_EFFICIENCIES = {
    "parallel": "Parallel efficiency",
    "load_balance": "Load balance",
    "communication": "Communication efficiency",
    "serialisation": "Serialization efficiency",
    "transfer": "Transfer efficiency",
}


def measure(setup: Setup) -> Figures:
    folder = public_traces()
    published = {
        folder / entry["path"]: entry["facts"]["published_pop"]
        for entry in json.loads((folder / "manifest.json").read_text())
        if "epoch" in entry["path"] and "published_pop" in entry["facts"]
    }
    beyond = simspt.scale(list(published), at={"ranks": 32}).to_dict()["predictions"][0]
    runs = simspt.compare(list(published), window="all").runs
    return {
        "scalabilities": [
            [100 * run[f"{name.lower()}_scalability"], theirs[f"{name} scalability"]]
            for run, theirs in zip(runs.to_dict("records"), published.values(), strict=True)
            for name in ("Computation", "Instruction", "IPC", "Frequency")
        ],
        "traces": [_compared(*trace) for trace in published.items()],
        "at_32_ranks": {key: beyond[key] for key in ("predicted_s", "interval_s")},
    }


def _compared(path: Path, published: dict[str, float]) -> Figures:
    run = simspt.load(path)
    ideal = simspt.predict(run, machine="ideal", window="all")
    ours = simspt.explain(run, window="all").efficiency
    return {
        "ranks": run.ranks,
        "run_s": ideal.baseline_s,
        "published_s": published["Runtime (ideal)"] / 1e6,
        "predicted_s": ideal.predicted_s,
        "efficiencies": {
            key: [100 * ours[key], published[name]] for key, name in _EFFICIENCIES.items()
        },
    }


def rows(figures: Figures) -> list[Row]:
    traces, beyond = figures["traces"], figures["at_32_ranks"]
    gaps = [abs(trace["predicted_s"] - trace["published_s"]) for trace in traces]
    time = max(gap / t["published_s"] for gap, t in zip(gaps, traces, strict=True))
    saved = max(gap / (t["run_s"] - t["published_s"]) for gap, t in zip(gaps, traces, strict=True))
    points = max(abs(a - b) for trace in traces for a, b in trace["efficiencies"].values())
    counted = max(abs(a - b) for a, b in figures["scalabilities"])
    low, high = beyond["interval_s"]
    return [
        Row("Worst gap on an ideal network", f"{saved:.1%} of the effect, {time:.3%} of run time"),
        Row("Worst gap in five efficiencies", f"{points:.2f} percentage points"),
        Row("Worst gap in four scalabilities of `compare`", f"{counted:.2f} percentage points"),
        Row(
            "`scale` at 32 ranks, unchecked",
            f"{beyond['predicted_s']:.2f} s ({low:.2f} to {high:.2f})",
        ),
    ]

"""How fast GOAL, Paraver and OTF2 traces load, and how their memory grows with their size."""

import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import simspt
from validation.common import measuring
from validation.common.measuring import ROUNDS, Timing, in_a_worker
from validation.common.pages import span
from validation.common.study import Figures, Row, Setup
from validation.readers import text

PAGE = "speed.md"
# Each has its writer, and its target in MB/s.
_TEXTS = {
    "GOAL": (text.write_goal, 200),
    "Paraver, eight counters": (text.write_paraver, 100),
    "Paraver, no counters": (partial(text.write_paraver, counters=""), 100),
}


def measure(setup: Setup) -> Figures:
    scales, rounds = ([0.01], 1) if setup.quick else ([0.25, 1], ROUNDS)
    figures = {
        name: [_text(write, 200 * scale, rounds) for scale in scales]
        for name, (write, _) in _TEXTS.items()
    }
    return figures | {"OTF2": [_archive(round(4e6 * scale), rounds) for scale in scales]}


def _text(write: Callable[[Path, float], None], megabytes: float, rounds: int) -> Figures:
    small, large = Path("small"), Path("large")
    write(small, 0.1)
    write(large, megabytes)
    timing = measuring.median([in_a_worker(_load, small, large) for _ in range(rounds)])
    size, operations = large.stat().st_size / 1e6, timing.answer["operations"]
    return {
        "megabytes": size,
        "operations": operations,
        "mb_per_s": size / timing.seconds,
        "bytes_each": timing.peak_bytes / operations,
    }


def _archive(events: int, rounds: int) -> Figures:
    from validation.readers import archives  # Only this part needs the OTF2 library.

    small, large = Path(f"small-{events}"), Path(f"large-{events}")
    in_a_worker(archives.write_ring, small, 300)
    in_a_worker(archives.write_ring, large, events)
    timings, python_rates = [], []
    for _ in range(rounds):
        timings.append(in_a_worker(_load, small, large))
        python_rates.append(archives.python_reader_rate(large))
    timing = measuring.median(timings)
    events = timing.answer["events"]
    return {
        "events": events,
        "million_a_second": events / timing.seconds / 1e6,
        "bytes_each": timing.peak_bytes / events,
        "times_python": events / timing.seconds / median(python_rates),
    }


def _load(warm_up: Path, path: Path) -> Timing:
    """One load, once the compiled code is in memory. The peak is what that load added."""
    simspt.load(warm_up)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    run = simspt.load(path)
    seconds = time.perf_counter() - began
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    if run.unmatched:
        raise RuntimeError(f"{path} was read with unmatched messages.")
    counts = {"operations": len(run.ops), "events": run.notes.provenance.get("events")}
    return Timing(seconds, 1024 * added, counts)


def rows(figures: Figures) -> list[Row]:
    def column(name: str, key: str) -> list[float]:
        return [size[key] for size in figures[name]]

    found = []
    for name, (_, target) in _TEXTS.items():
        rates, each = column(name, "mb_per_s"), column(name, "bytes_each")
        measured = f"{span(rates, '.0f')} MB/s, {span(each, '.0f')} bytes an operation"
        found.append(Row(name, measured, f"{target} MB/s", min(rates) >= target))
    rates, each = column("OTF2", "million_a_second"), column("OTF2", "bytes_each")
    measured = f"{span(rates, '.1f')} million events/s, {span(each, '.0f')} bytes an event"
    lead = f"{span(column('OTF2', 'times_python'), '.0f')} times as fast"
    return [
        *found,
        Row("OTF2", measured, "1 million", min(rates) >= 1),
        Row("Against OTF2's Python reader", lead),
    ]

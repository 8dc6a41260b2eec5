"""simspt's error and number of real runs beside those of Coz, the causal profiler."""

import re
import statistics
import subprocess
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import simspt
from validation.common.measuring import run
from validation.common.study import Figures, Row, Setup, progress
from validation.generated.cases import WORK_HEADER, Case
from validation.generated.trials import OF_GAIN, OF_RUN, built, predicted_gain, real_gain
from validation.threads.programs import Side, ThreadsCase, plain_part

PAGE = "accuracy.md"
COZ_REPEATS = 3
CHANGES = {"solve": 0.75, "pack": 0.5}
# `solve` is one long item, or the work under the hot lock. `pack` is the other items.
_LONG_FIRST = {"pattern": "long-first", "items": 101, "us": 6000, "share": 0.45}
_HOT = {"pattern": "even", "items": 8000, "us": 40, "functions": ("pack", "solve")}
PROGRAMS = {
    "Dynamic loop": plain_part({"idiom": "loop", "schedule": "dynamic"}, **_LONG_FIRST),
    "Tasks": plain_part({"idiom": "tasks", "spawning": "flat"}, **_LONG_FIRST),
    "Pool on a mutex": plain_part({"idiom": "pool", "taking": "mutex"}, **_LONG_FIRST),
    "Pool on atomics": plain_part({"idiom": "pool", "taking": "fetch-add"}, **_LONG_FIRST),
    "Hot lock": plain_part({"idiom": "hot"}, sides={"hold": Side("solve", 1.5)}, **_HOT),
    "Fixed partition": plain_part({"idiom": "balanced", "sum": "locked-sum"}, **_LONG_FIRST),
}


class Comparison(NamedTuple):
    """Gains are in milliseconds saved. simspt's is None if it gave no answer."""

    program: str
    change: str
    run_ms: float
    real_ms: float
    simspt_ms: float | None
    coz_ms: float

    def error(self, tool: str) -> float:
        """As a share of run time, since some real gains are nothing."""
        gain = getattr(self, f"{tool}_ms")
        return float("inf") if gain is None else abs(gain - self.real_ms) / self.run_ms

    def is_right(self, tool: str) -> bool:
        return self.error(tool) <= max(OF_GAIN * abs(self.real_ms) / self.run_ms, OF_RUN)


class _ReadableByCoz(ThreadsCase):
    @property
    def compiler(self) -> list[str]:
        return [*super().compiler, "-gdwarf-3"]


def measure(setup: Setup) -> Figures:
    setup.need("gcc", "coz")
    repeats, found = 1 if setup.quick else COZ_REPEATS, []
    for name, part in list(PROGRAMS.items())[: 1 if setup.quick else None]:
        case = _ReadableByCoz(0, "gcc", (part,), False, "solve", 0, run_us=0)
        command = built(case, folder := Path(name).absolute())
        with chdir(folder):
            simspt.record(command, "run.sspt", stdout=subprocess.DEVNULL)
            by_coz = _coz_gains(command, repeats)
            for function, speedup in CHANGES.items():
                changed = replace(case, function=function, speedup=speedup)
                real = real_gain(changed, command, Path(f"{function}.json"))
                gains = real["real_ms"], _simspt_gain(changed), by_coz[function]
                progress(str(each := Comparison(name, changed.change, real["run_ms"], *gains)))
                found.append(each._asdict())
    return {"coz_repeats": repeats, "cases": found}


def _simspt_gain(case: Case) -> float | None:
    try:
        return predicted_gain(case)["predicted_ms"]
    except simspt.InputError:
        return None


def _coz_gains(command: list[str], repeats: int) -> dict[str, float]:
    """From the median runs, which are taken in turns. All changes share those with no speedup."""
    experiments = [(next(iter(CHANGES)), 0), *CHANGES.items()]
    rounds = [[_coz_ms(command, *each) for each in experiments] for _ in range(repeats)]
    before, *after = map(statistics.median, zip(*rounds, strict=True))
    return {name: round(before - ms, 3) for name, ms in zip(CHANGES, after, strict=True)}


def _coz_ms(command: list[str], function: str, speedup: float) -> float:
    """The length of one run, less the pauses with which Coz stands in for the speedup."""
    before, _, _ = WORK_HEADER.read_text().partition(f"\nWORK({function},")
    line = f"{WORK_HEADER.name}:{len(before.splitlines()) + 1}"
    (profile := Path("profile.coz")).unlink(missing_ok=True)
    experiment = ["--fixed-line", line, "--fixed-speedup", round(100 * speedup)]
    run(["coz", "run", "--end-to-end", *experiment, "-o", profile, "---", *command], limit_s=60)
    text = profile.read_text()
    found = re.search(rf"{line}\t.*duration=(\d+)\tselected-samples=[1-9]", text)
    if not found:
        raise RuntimeError(f"Coz took no sample of {line}:\n{text}")
    return int(found[1]) / 1e6


def rows(figures: Figures) -> list[Row]:
    every = [Comparison(**case) for case in figures["cases"]]

    def both(figure: str, text) -> Row:
        return Row(figure, f"simspt {text('simspt')}, Coz {text('coz')}")

    def errors(tool: str) -> list[float]:
        return [each.error(tool) for each in every]

    def gains(each: Comparison) -> str:
        answer = "no answer" if each.simspt_ms is None else f"{each.simspt_ms:.0f}"
        real = f"Saves {each.real_ms:.0f} of {each.run_ms:.0f} ms"
        return f"{real}; simspt {answer}, Coz {each.coz_ms:.0f}"

    runs = {"simspt": 1, "coz": figures["coz_repeats"] * (len(CHANGES) + 1)}
    medians = {tool: statistics.median(errors(tool)) for tool in runs}
    median = both("Median error, of run time", lambda tool: f"{medians[tool]:.1%}")
    return [
        *(Row(f"{each.program}, `{each.change}`", gains(each)) for each in every),
        median._replace(target="below Coz's", met=medians["simspt"] < medians["coz"]),
        both("Worst error, of run time", lambda tool: f"{max(errors(tool)):.1%}"),
        both(
            f"Gains within {OF_GAIN:.0%} of the real gain or {OF_RUN:.0%} of run time",
            lambda tool: f"{sum(each.is_right(tool) for each in every)} of {len(every)}",
        ),
        both(f"Real runs of a program, for its {len(CHANGES)} changes", runs.get),
    ]

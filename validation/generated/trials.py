"""Building, recording, predicting and really changing one generated case, and the verdict on it."""

import json
import os
import re
import subprocess
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np

import simspt
from validation.common.measuring import run
from validation.generated.cases import Case

# A gain is right within the larger of these shares, of the real gain and of the run time.
OF_GAIN, OF_RUN = 0.1, 0.02
LARGE, NOTHING = 0.05, 0.005  # Shares of run time. The second is what rounds to 0%.
PAIRS = 6
_LIMIT = {"MPIEXEC_TIMEOUT": "120"}  # Both launchers end a job that hangs.


class Outcome(NamedTuple):
    """Gains are in milliseconds saved. A case with a `failure` has no prediction."""

    seed: int
    toolchain: str
    program: str
    change: str
    run_ms: float = 0
    real_ms: float = 0
    doubt_ms: float = 0  # How far apart the real runs are that count.
    one_pair_ms: float = 0  # The gain in the first pair of real runs alone.
    recorded_ms: float = 0
    predicted_ms: float = 0
    least_ms: float = 0
    most_ms: float = 0
    failure: str = ""

    @property
    def allowance_ms(self) -> float:
        return max(OF_GAIN * abs(self.real_ms), OF_RUN * self.run_ms)

    @property
    def error_ms(self) -> float:
        return abs(self.predicted_ms - self.real_ms)

    @property
    def is_right(self) -> bool:
        return not self.failure and self.error_ms <= self.allowance_ms

    @property
    def at_real_speed(self) -> "Outcome":
        return self._replace(predicted_ms=self.predicted_ms * self.run_ms / self.recorded_ms)

    @property
    def is_bounded(self) -> bool:
        beyond = max(self.least_ms - self.real_ms, self.real_ms - self.most_ms)
        return not self.failure and beyond <= self.allowance_ms

    @property
    def width(self) -> float:
        return 1 if self.failure else (self.most_ms - self.least_ms) / self.run_ms

    @property
    def denies_a_gain(self) -> bool:
        says_nothing = not self.failure and self.most_ms < NOTHING * self.run_ms
        return says_nothing and self.real_ms > LARGE * self.run_ms

    def __str__(self) -> str:
        faults = {"WRONG": not self.is_right, "UNBOUNDED": not self.is_bounded}
        faults["SAVES-NOTHING"] = self.denies_a_gain
        verdict = ",".join(word for word, applies in faults.items() if applies) or "right"
        answer = (
            f"predicted {self.predicted_ms:.1f} [{self.least_ms:.1f}, {self.most_ms:.1f}] "
            f"of {self.recorded_ms:.0f} ms"
        )
        return (
            f"{self.seed} {verdict} {self.toolchain} {self.change}: real {self.real_ms:.1f} "
            f"±{self.doubt_ms:.1f} of {self.run_ms:.0f} ms, {self.failure or answer} "
            f"| {self.program}"
        )


def tried(case: Case, folder: Path, record_again: bool = False) -> Outcome:
    """What `folder` holds of the same case is used again, so that only the prediction is new."""
    outcome = Outcome(case.seed, case.toolchain, case.program, case.change)
    try:
        command = built(case, folder)
        with chdir(folder):
            if record_again or not Path("run.sspt").exists():
                Path("run.sspt").unlink(missing_ok=True)
                simspt.record(command, "run.sspt", env=_LIMIT, stdout=subprocess.DEVNULL)
            outcome = outcome._replace(**real_gain(case, command, Path("pairs.json")))
            return outcome._replace(**predicted_gain(case))
    except Exception as error:  # A crash or a refusal is a miss, and the study goes on.
        return outcome._replace(failure=f"{type(error).__name__}: {' '.join(str(error).split())}")


def built(case: Case, folder: Path) -> list[str]:
    """The command that runs the case from `folder`. What another case left there is removed."""
    source = folder / "program.c"
    texts = {folder / header.name: header.read_text() for header in case.headers}
    texts[source] = str(case)
    if not all(path.exists() and path.read_text() == text for path, text in texts.items()):
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("program", "run.sspt", "pairs.json"):
            (folder / name).unlink(missing_ok=True)
        for path, text in texts.items():
            path.write_text(text)
    if not (folder / "program").exists():
        run([*case.compiler, "-O1", "-g", source, "-o", folder / "program", "-lm"])
    return [*case.launcher, "./program"]


def real_gain(case: Case, command: list[str], kept: Path) -> dict[str, float]:
    """From the shorter half of each kind. A busy host adds time, and the shortest run is luck."""
    if not kept.exists():
        words = [*command, case.function, 1 - case.speedup, PAIRS]
        printed, _ = run(words, env=os.environ | _LIMIT).answer
        pairs = re.findall(r"^pair (\S+) (\S+)$", printed, re.MULTILINE)
        kept.write_text(json.dumps([[1e3 * float(time) for time in pair] for pair in pairs]))
    first, *_ = times = json.loads(kept.read_text())
    shorter = np.sort(times, axis=0)[: (len(times) + 1) // 2]
    before, after = shorter.mean(axis=0).tolist()
    return _rounded(
        run_ms=before,
        real_ms=before - after,
        doubt_ms=float(np.ptp(shorter, axis=0).max()),
        one_pair_ms=first[0] - first[1],
    )


def predicted_gain(case: Case) -> dict[str, float]:
    answer = simspt.predict("run.sspt", speedup={case.function: f"{case.speedup:.0%}"})
    low, high = answer.bounds_s
    return _rounded(
        recorded_ms=1e3 * answer.baseline_s,
        predicted_ms=1e3 * (answer.baseline_s - answer.predicted_s),
        least_ms=1e3 * (answer.baseline_s - high),
        most_ms=1e3 * (answer.baseline_s - low),
    )


def _rounded(**times: float) -> dict[str, float]:
    return {name: round(time, 3) for name, time in times.items()}

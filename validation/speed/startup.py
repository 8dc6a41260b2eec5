"""`predict` on a small recording: with warm caches, and as the first call after installing."""

import os
import sys
from functools import partial
from pathlib import Path

from validation.speed.findings import Findings, Setup, Target, megabytes
from validation.speed.measuring import in_turns, run

RECORDING = Path(__file__).parents[2] / "simspt" / "lab" / "demo" / "coupled.sspt"
_COMMAND = (sys.executable, "-m", "simspt", "predict", RECORDING, "--set", "latency=x10")


def study(setup: Setup) -> Findings:
    first = run(_COMMAND, env=os.environ | {"NUMBA_CACHE_DIR": str(setup.folder / "kernels")})
    noted = "Compiling" in first.answer[1]
    run(_COMMAND)
    warm = in_turns({"warm": partial(run, _COMMAND)}, setup.budget_s(10), rounds=5)["warm"]
    text = (
        f"The demo's recording, with `--set latency=x10`, takes {megabytes(warm.peak_bytes)} MB, "
        f"and {megabytes(first.peak_bytes)} MB on the call that compiles."
    )
    targets = [
        Target("`predict` on a small run", "1.5 s", f"{warm.seconds:.2f} s", warm.seconds < 1.5),
        Target(
            "The first call after installing",
            "20 s, with a note",
            f"{first.seconds:.1f} s, {'with' if noted else 'without'} the note",
            first.seconds < 20 and noted,
        ),
    ]
    return Findings(text, targets)

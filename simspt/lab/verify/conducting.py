"""Carrying out an experiment's runs on this machine, one after another."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from simspt.capture.launching import input_rewinder, launch
from simspt.capture.session import Probe
from simspt.lab.verify import real_runs
from simspt.lab.verify.experiment import Plan, Slot, pending
from simspt.lab.verify.journal import Recorder
from simspt.support import progress
from simspt.support.errors import InputError, ProgramError
from simspt.support.masking import masked
from simspt.support.text import counted


def conduct(
    plan: Plan,
    injector: Probe,
    times: Mapping[Slot, float],
    record: Recorder,
    journal: Path,
    *,
    quiet: bool,
) -> None:
    """Do the runs that `times` lacks. `record` must add each of them to it."""
    rewind = input_rewinder()
    with progress.stage("Running", plan.rounds * len(plan.treatments)) as advance:
        advance(len(times))
        for slot in pending(plan, times):
            rewind()
            with _keeping_runs(times, journal):
                record(slot, *_run(plan, slot[1], injector, journal.parent, quiet))
            advance(1)


def _run(
    plan: Plan, treatment: int, injector: Probe, home: Path, quiet: bool
) -> tuple[float, list[str]]:
    # Beside the journal, as the ranks of other hosts cannot see this one's /tmp.
    with (
        tempfile.TemporaryDirectory(prefix=".simspt-verify-", dir=home) as scratch,
        Path(os.devnull).open("wb") as nowhere,
    ):
        folder = Path(scratch).resolve() / "run"
        real_runs.write_injection(plan, treatment, folder)
        output = nowhere.fileno() if quiet else 2
        settings = real_runs.settings(injector, plan.subject, folder)
        if status := launch(plan.command, [injector.core], settings, output=output):
            label = plan.treatments[treatment].label
            raise ProgramError(
                f"`{shlex.join(masked(plan.command))}` failed with status {status} ({label}).",
                status,
            )
        return real_runs.read_run(plan, treatment, folder)


@contextmanager
def _keeping_runs(times: Mapping[Slot, float], journal: Path) -> Iterator[None]:
    """Say in any error what has been kept, and how to go on."""
    kept = f"{journal} keeps {counted(len(times), 'finished run')}; the same command resumes."
    try:
        yield
    except (InputError, ProgramError) as error:
        if times:
            error.args = (f"{error}\n{kept}",)
        raise
    except KeyboardInterrupt:
        if times:
            progress.announce(kept)
        raise

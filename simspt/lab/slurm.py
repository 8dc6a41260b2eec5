"""An experiment as a Slurm job array, and its results read back.

Each task of the array is one round, so a treatment and its baseline share their nodes.
"""

import os
import shlex
from pathlib import Path

from simspt.capture.launching import preloading
from simspt.errors import InputError
from simspt.lab import journal, real_runs
from simspt.lab.experiment import Plan, Slot
from simspt.lab.journal import Journal
from simspt.text import counted

SCRIPT, JOURNAL = "job.sh", "journal.jsonl"

# Slurm reads the #SBATCH lines by rules of its own, so only numbers are put into them.
_TEMPLATE = """\
#!/bin/bash
#SBATCH --job-name=simspt-verify
#SBATCH --array=0-{last_round}
#SBATCH --ntasks={ranks}
# Add your account, partition, time limit and modules. Submit it again to redo what failed.

round=${{SLURM_ARRAY_TASK_ID:?Submit this with sbatch}}
runs={runs}
orders=({orders})
cd {directory} || exit

for treatment in ${{orders[round]}}; do
    run=$runs/$round-$treatment
    [ "$(cat "$run/status" 2>/dev/null)" = 0 ] && continue
    rm -f "$run"/report-* "$run/status"
    env {settings} SIMSPT_INJECT="$run" {command}
    status=$?
    echo $status > "$run/status"
    [ $status = 0 ] || exit $status
done
"""


def write_job(plan: Plan, library: Path, folder: Path) -> Path:
    """Fill `folder` with the plan and the script that runs it, and return the script."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Give --slurm a new or empty folder.")
    try:
        for slot in _slots(plan):
            real_runs.write_injection(plan, slot[1], _run_folder(folder, slot))
        (folder / JOURNAL).write_bytes(journal.header(plan))
        (folder / SCRIPT).write_bytes(os.fsencode(_script(plan, library, folder.resolve())))
    except OSError as error:
        raise InputError(f"Cannot write the job to {folder}: {error.strerror}.") from None
    return folder / SCRIPT


def _script(plan: Plan, library: Path, folder: Path) -> str:
    settings = preloading([library], real_runs.settings(plan.subject, folder))
    del settings["SIMSPT_INJECT"]
    orders = (" ".join(map(str, plan.order(round_))) for round_ in range(plan.rounds))
    return _TEMPLATE.format(
        last_round=plan.rounds - 1,
        ranks=plan.subject.ranks,
        runs=shlex.quote(str(folder / "runs")),
        orders=shlex.join(orders),
        directory=shlex.quote(str(Path.cwd())),
        settings=shlex.join(f"{name}={value}" for name, value in settings.items()),
        command=shlex.join(plan.command),
    )


def read_job(folder: Path) -> Journal:
    """The plan in `folder`, with the runs that have finished."""
    found = journal.read_journal(folder / JOURNAL)
    failed = []
    for slot in _slots(found.plan):
        status = _run_folder(folder, slot) / "status"
        text = status.read_text(errors="replace").strip() if status.exists() else ""
        if text == "0":
            found.add(slot, *real_runs.read_run(found.plan, status.parent))
        elif text:
            failed.append(f"task {slot[0]} with status {text}")
    if failed:
        found.warnings.append(
            f"{counted(len(failed), 'run')} failed, the first in {failed[0]}. "
            f"Submit {folder / SCRIPT} again to redo just what is missing."
        )
    if not found.times:
        advice = found.warnings[-1] if failed else f"Submit it with sbatch {folder / SCRIPT}."
        raise InputError(f"No run in {folder} has finished. {advice}")
    return found


def _slots(plan: Plan) -> list[Slot]:
    return [
        (round_, treatment) for round_ in range(plan.rounds) for treatment in plan.order(round_)
    ]


def _run_folder(folder: Path, slot: Slot) -> Path:
    return folder / "runs" / f"{slot[0]}-{slot[1]}"

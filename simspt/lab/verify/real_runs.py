"""Real runs under the injector: starting each, timing it, and checking that it was the program."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from simspt.capture.elf import build_id
from simspt.capture.jobs import began_ns, launches_of
from simspt.capture.launching import input_rewinder, launch
from simspt.capture.records import JobMember
from simspt.capture.session import Probe
from simspt.lab.verify.experiment import (
    ExperimentLog,
    ExperimentPlan,
    InjectionPoint,
    Subject,
    TreatmentCombination,
    keeping,
    pending,
)
from simspt.lab.verify.verdicts import HARMLESS
from simspt.support import progress
from simspt.support.errors import InputError, ProgramError
from simspt.support.masking import masked
from simspt.support.reading import read_bytes
from simspt.support.text import counted, listed
from simspt.support.units import NS_PER_S

_VISIT_TOLERANCE = 0.05
_LONGEST_REPORT = 16 << 20


@dataclass(kw_only=True)
class ProcessReport(JobMember):
    """What one process saw. The lists are by point."""

    window_ns: int
    program: str
    visits: list[int]
    modules: list[str]
    first_rank: int  # The one that chose its first treatment, perhaps before MPI gave `rank`.
    treated: list[int]  # How many of its visits were on the point's ranks and at its visit.
    pid: int = 0


def conduct(plan: ExperimentPlan, injector: Probe, journal: Path, *, quiet: bool) -> ExperimentLog:
    """Do the runs that `journal` lacks, in the order of the plan that began it."""
    rewind = input_rewinder()
    with keeping(journal, plan) as (log, record):
        plan, times = replace(plan, seed=log.plan.seed), log.times
        if times:
            progress.announce(f"Resuming after the {counted(len(times), 'run')} in {journal}.")
        with progress.stage("Running", plan.rounds * len(plan.treatments)) as advance:
            advance(len(times))
            for slot in pending(plan, times):
                rewind()
                with _keeping_runs(len(times), journal):
                    record(slot, *_run(plan, slot[1], injector, journal.parent, quiet))
                advance(1)
    return log


@contextmanager
def _keeping_runs(runs: int, journal: Path) -> Iterator[None]:
    """Say in any error what has been kept, and how to go on."""
    kept = f"{journal} keeps {counted(runs, 'finished run')}; the same command resumes."
    try:
        yield
    except (InputError, ProgramError) as error:
        if runs:
            error.args = (f"{error}\n{kept}",)
        raise
    except KeyboardInterrupt:
        if runs:
            progress.announce(kept)
        raise


def _run(
    plan: ExperimentPlan, treatment: int, injector: Probe, home: Path, quiet: bool
) -> tuple[float, list[str]]:
    # Beside the journal, as the ranks of other hosts cannot see this one's /tmp.
    with tempfile.TemporaryDirectory(prefix=".simspt-verify-", dir=home) as scratch:
        folder = Path(scratch).resolve() / "run"
        write_injection(plan, treatment, folder)
        output = subprocess.DEVNULL if quiet else 2
        env = settings(injector, plan.subject, folder)
        if status := launch(plan.command, [injector.core], env, output=output):
            label = plan.treatments[treatment].label
            raise ProgramError(f"{_quoted(plan)} failed with status {status} ({label}).", status)
        return read_run(plan, treatment, folder)


def settings(injector: Probe, subject: Subject, folder: Path) -> dict[str, str]:
    """The environment of a run whose plan and reports are in `folder`."""
    own = {"SIMSPT_RANKS": str(subject.ranks or 1), "SIMSPT_INJECT": str(folder)}
    return injector.variables(None) | own | ({"SIMSPT_TREE": "1"} if subject.is_tree else {})


def write_injection(plan: ExperimentPlan, treatment: int, folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "plan").write_bytes(os.fsencode(plan.treatments[treatment].injection))


def read_run(plan: ExperimentPlan, treatment: int, folder: Path) -> tuple[float, list[str]]:
    """The run's time in seconds, and warnings about it. It must show that it was treated.

    The time is the longest of any rank, so the clocks of different hosts need not agree.
    """
    subject = plan.subject
    everyone = [_read_report(path, subject) for path in sorted(folder.glob("report-*"))]
    choose = _recorded_tree if subject.is_tree else _recorded_job if subject.ranks else _longest_job
    reports = choose(plan, everyone)
    warnings = []
    for index, point in enumerate(subject.points):
        if problem := _point_mismatch(point, index, reports):
            raise _other_program(plan, problem)
        visits = sum(report.visits[index] for report in reports)
        if not subject.ranks and not visits:
            warnings.append(
                f"A run was never seen at {point.name}. This input spends little or no time there."
            )
        if point.visits and not point.visits_vary and is_far(visits, point.visits):
            warnings.append(
                f"Real runs visit {point.name} {'more' if visits > point.visits else 'less'} often "
                f"than the recording's {counted(point.visits, 'time')}. Is the input the same?"
            )
    if problem := _untreated(plan, plan.treatments[treatment], reports):
        raise InputError(f"A run of `{plan.treatments[treatment].label}` does not count: {problem}")
    return max(report.window_ns for report in reports) / NS_PER_S, warnings


def is_far(visits: int, recorded: int) -> bool:
    return abs(visits - recorded) > _VISIT_TOLERANCE * recorded


def _read_report(path: Path, subject: Subject) -> ProcessReport:
    content = read_bytes(path, "a run's report", _LONGEST_REPORT)
    try:
        head, *lines, end = os.fsdecode(content).split("\0")
        rank, window, program = head.split(" ", 2)
        count = len(subject.points)
        points = [line.split(" ", 1) for line in lines[:count]]
        visits, modules = [int(point[0]) for point in points], [point[1] for point in points]
        # In a job folder of an earlier release, a report ends with its points.
        tally, job, pid = [*lines[count:], "", "", ""][:3]
        first_rank, *treated = map(int, tally.split() or [rank, *(point[0] for point in points)])
        size, began, arguments, launch_name = (job or "0 0  ").split(" ", 3)
        if end or not count == len(points) == len(treated) or not 0 <= int(window) < 2**63:
            raise ValueError
        return ProcessReport(
            rank=int(rank),
            world_size=int(size) or subject.ranks or 1,
            launch=launch_name,
            arguments=arguments,
            began_ns=int(began),
            ended_ns=int(began) + int(window),
            window_ns=int(window),
            program=program,
            visits=visits,
            modules=modules,
            first_rank=first_rank,
            treated=treated,
            pid=int(pid or 0),
        )
    except (ValueError, IndexError):
        raise InputError(f"{path} is cut short. Is its disk full?") from None


def _recorded_tree(plan: ExperimentPlan, everyone: list[ProcessReport]) -> list[ProcessReport]:
    """All that began while the root lived, whose time is theirs."""
    subject = plan.subject
    programs = {p for p in {report.program for report in everyone} if _is_program(subject, p)}
    roots = sorted((r for r in everyone if r.program in programs), key=lambda r: r.began_ns)
    if not roots:
        raise _other_program(plan, _mismatch(subject, everyone, []))
    alike = [root for root in roots if plan.job and root.arguments == plan.job.own_arguments]
    root = (alike or roots)[0]
    end = max(report.began_ns + report.window_ns for report in everyone if report.pid == root.pid)
    inside = (report for report in everyone if root.began_ns <= report.began_ns <= end)
    return [replace(report, window_ns=end - root.began_ns) for report in inside]


def _recorded_job(plan: ExperimentPlan, everyone: list[ProcessReport]) -> list[ProcessReport]:
    """The reports of the job that the recording was, as the command may run others too."""
    subject = plan.subject
    reports = [report for report in everyone if _is_program(subject, report.program)]
    reports.sort(key=lambda report: report.began_ns)
    worlds = sorted(chain.from_iterable(launches_of(reports)), key=began_ns)
    ranks = list(range(subject.ranks))
    fitting = [
        world
        for world in worlds
        if world[0].world_size == subject.ranks and [report.rank for report in world] == ranks
    ]
    if not fitting:
        raise _other_program(plan, _mismatch(subject, everyone, worlds))
    if plan.job is None and len(fitting) == 1:
        return fitting[0]
    if plan.job and (picked := plan.job.pick(fitting)):
        return picked
    if len(fitting) == 1:
        raise _other_program(plan, "it ran another of the recorded command's jobs")
    raise InputError(
        f"{_quoted(plan)} ran {len(fitting)} jobs of {subject.program} with "
        f"{counted(subject.ranks, 'rank')}, and neither their arguments nor their order tells "
        "which one was recorded. Give the command of that job alone."
    )


def _longest_job(plan: ExperimentPlan, everyone: list[ProcessReport]) -> list[ProcessReport]:
    """Where no recording tells which of the command's jobs is meant."""
    subject = plan.subject
    reports = [
        report
        for report in sorted(everyone, key=lambda report: report.began_ns)
        if (_is_program(subject, report.program) if subject.program else any(report.modules))
    ]
    worlds = list(chain.from_iterable(launches_of(reports)))
    whole = [w for w in worlds if [report.rank for report in w] == [*range(w[0].world_size)]]
    if not whole:
        problem = "only some ranks of its job reported"
        if not worlds and subject.program:
            problem = _mismatch(subject, everyone, worlds)
        elif not worlds:
            problem = f"none of its programs loaded {subject.points[0].module} and ran to its end"
        raise _other_program(plan, problem)
    return max(whole, key=lambda world: max(report.window_ns for report in world))


def _is_program(subject: Subject, path: str) -> bool:
    if subject.build_id and (found := build_id(path)):  # A file on another host has none here.
        return found == subject.build_id
    return Path(path).name == subject.program


def _quoted(plan: ExperimentPlan) -> str:
    return f"`{shlex.join(masked(plan.command))}`"


def _other_program(plan: ExperimentPlan, problem: str) -> InputError:
    if not plan.recordings:
        return InputError(f"{_quoted(plan)} does not run the inspected code: {problem}.")
    return InputError(
        f"{_quoted(plan)} is not the recorded program: {problem}. "
        "Give the command that was recorded, or record this one."
    )


def _mismatch(
    subject: Subject, everyone: list[ProcessReport], worlds: list[list[ProcessReport]]
) -> str:
    """Why none of `worlds`, the jobs of the subject's program, can be the recorded one."""
    if not everyone:
        return (
            f"it ran no {subject.program}, or none that kept LD_PRELOAD and the SIMSPT_ variables "
            "and could write to this folder"
        )
    if not worlds:
        name = Path(everyone[0].program).name
        other = "another build of" if name == subject.program else f"{name} and not"
        return f"it ran {other} {subject.program}"
    if subject.ranks in (sum(map(len, worlds)), *map(len, worlds)):
        return (
            "its processes are not the ranks of one job, or their MPI could not be asked for "
            "want of its compiler (--mpicc)"
        )
    sizes = listed([counted(size, "rank") for size in sorted({*map(len, worlds)})])
    return f"it ran {'jobs of ' * (len(worlds) > 1)}{sizes}, and the recording has {subject.ranks}"


def _point_mismatch(point: InjectionPoint, index: int, reports: list[ProcessReport]) -> str | None:
    paths = {report.modules[index] for report in reports} - {""}
    if point.module and not paths:
        return f"it never loaded {point.module}"
    if point.build_id and {*map(build_id, paths)} - {None, "", point.build_id}:
        return f"it loaded another build of {point.module}"
    is_certain = point.is_hot or (point.visits and not point.visits_vary)
    if is_certain and not any(report.visits[index] for report in reports):
        return f"it never reached {point.name}"
    return None


def _untreated(
    plan: ExperimentPlan, treatment: TreatmentCombination, reports: list[ProcessReport]
) -> str | None:
    """Why the run is not one with this treatment, and the remedy."""
    if not treatment.points:
        return None
    if misled := next((report for report in reports if report.first_rank != report.rank), None):
        return (
            f"until MPI_Init returned, the launcher called rank {misled.rank} rank "
            f"{misled.first_rank}. Use --window mpi, or name no ranks."
        )
    missed = [i for i in treatment.points if not any(report.treated[i] for report in reports)]
    points, baseline_s = plan.subject.points, plan.treatments[0].predicted_s
    if sure := [index for index in missed if index in treatment.sure_points]:
        return (
            f"it never reached {points[sure[0]].name} on the ranks or at the visit asked for. "
            "Give it the input that was recorded."
        )
    if treatment.predicted_s is None or baseline_s is None:
        return None
    # Samples may fairly miss a function that is too brief to matter.
    is_brief = abs(treatment.predicted_s - baseline_s) < HARMLESS * baseline_s
    is_excused = is_brief and not any(points[index].visits for index in missed)
    if missed == treatment.points and not is_excused:
        return (
            f"nothing was injected, as it was never seen at {points[missed[0]].name}. "
            "Give it the input that was recorded, or choose a site that every run spends time at."
        )
    return None

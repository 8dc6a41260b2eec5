"""One real run under the injector: starting it, timing it, and checking that it was the program."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from simspt.capture.elf import build_id
from simspt.capture.session import Probe
from simspt.lab.verify.experiment import Plan, Point, Subject, Treatment
from simspt.lab.verify.verdicts import HARMLESS
from simspt.support.errors import InputError
from simspt.support.masking import masked
from simspt.support.reading import read_bytes
from simspt.support.text import counted
from simspt.support.units import NS_PER_S

_SAMPLE_NS = 250_000  # Short, so that a slowdown is spread as evenly as the model spreads it.
_VISIT_TOLERANCE = 0.05
_LONGEST_REPORT = 16 << 20


@dataclass(frozen=True)
class Report:
    """What one process saw. The lists are by point."""

    rank: int
    window_ns: int
    program: str
    visits: list[int]
    modules: list[str]
    first_rank: int  # The one that chose its first treatment, perhaps before MPI gave `rank`.
    treated: list[int]  # How many of its visits were on the point's ranks and at its visit.


def settings(injector: Probe, subject: Subject, folder: Path) -> dict[str, str]:
    """The environment of a run whose plan and reports are in `folder`."""
    return {
        **injector.variables(folder),
        "SIMSPT_FOLDER": "",  # Nothing is recorded.
        "SIMSPT_SAMPLE_NS": str(_SAMPLE_NS if subject.is_sampled else 0),
        "SIMSPT_RANKS": str(subject.ranks),
        "SIMSPT_INJECT": str(folder),
    }


def write_injection(plan: Plan, treatment: int, folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "plan").write_bytes(os.fsencode(plan.treatments[treatment].injection))


def read_run(plan: Plan, treatment: int, folder: Path) -> tuple[float, list[str]]:
    """The run's time in seconds, and warnings about it. It must show that it was treated.

    The time is the longest of any rank, so the clocks of different hosts need not agree.
    """
    subject = plan.subject
    everyone = [_read_report(path, subject) for path in sorted(folder.glob("report-*"))]
    reports = [report for report in everyone if _is_program(subject, report.program)]
    if problem := _mismatch(subject, everyone, reports):
        raise InputError(
            f"`{shlex.join(masked(plan.command))}` is not the recorded program: {problem}. "
            "Give the command that was recorded, or record this one."
        )
    if problem := _untreated(plan, plan.treatments[treatment], reports):
        raise InputError(f"A run of `{plan.treatments[treatment].label}` does not count: {problem}")
    warnings = []
    for index, point in enumerate(subject.points):
        visits = sum(report.visits[index] for report in reports)
        if point.visits and not point.visits_vary and is_far(visits, point.visits):
            warnings.append(
                f"Real runs visit {point.name} {'more' if visits > point.visits else 'less'} often "
                f"than the recording's {counted(point.visits, 'time')}. Is the input the same?"
            )
    return max(report.window_ns for report in reports) / NS_PER_S, warnings


def is_far(visits: int, recorded: int) -> bool:
    return abs(visits - recorded) > _VISIT_TOLERANCE * recorded


def _read_report(path: Path, subject: Subject) -> Report:
    content = read_bytes(path, "a run's report", _LONGEST_REPORT)
    try:
        head, *lines, end = os.fsdecode(content).split("\0")
        rank, window, program = head.split(" ", 2)
        count = len(subject.points)
        points = [line.split(" ", 1) for line in lines[:count]]
        visits, modules = [int(point[0]) for point in points], [point[1] for point in points]
        # In a job folder of an earlier release, a report ends with its points.
        tally = map(int, lines[count].split()) if lines[count:] else (int(rank), *visits)
        first_rank, *treated = tally
        if end or not count == len(points) == len(treated) or not 0 <= int(window) < 2**63:
            raise ValueError
        return Report(int(rank), int(window), program, visits, modules, first_rank, treated)
    except (ValueError, IndexError):
        raise InputError(f"{path} is cut short. Is its disk full?") from None


def _is_program(subject: Subject, path: str) -> bool:
    if subject.build_id and (found := _build_id(path)):
        return found == subject.build_id
    return Path(path).name == subject.program


def _build_id(path: str) -> str:
    """Empty also where the file is on another host."""
    return (build_id(path) or "") if os.access(path, os.R_OK) else ""


def _mismatch(subject: Subject, everyone: list[Report], reports: list[Report]) -> str | None:
    if not everyone:
        return (
            f"it ran no {subject.program}, or none that kept LD_PRELOAD and the SIMSPT_ variables "
            "and could write to this folder"
        )
    if not reports:
        name = Path(everyone[0].program).name
        other = "another build of" if name == subject.program else f"{name} and not"
        return f"it ran {other} {subject.program}"
    ranks = sorted(report.rank for report in reports)
    if len(ranks) != subject.ranks:
        return f"it ran {counted(len(ranks), 'rank')}, and the recording has {subject.ranks}"
    if ranks != list(range(subject.ranks)):
        return (
            "its processes are not the ranks of one job, or their MPI could not be asked for "
            "want of its compiler (--mpicc)"
        )
    problems = (_point_mismatch(point, i, reports) for i, point in enumerate(subject.points))
    return next(filter(None, problems), None)


def _point_mismatch(point: Point, index: int, reports: list[Report]) -> str | None:
    paths = {report.modules[index] for report in reports} - {""}
    if point.module and not paths:
        return f"it never loaded {point.module}"
    if point.build_id and any(_build_id(path) not in ("", point.build_id) for path in paths):
        return f"it loaded another build of {point.module}"
    is_certain = point.is_hot or (point.visits and not point.visits_vary)
    if is_certain and not any(report.visits[index] for report in reports):
        return f"it never reached {point.name}"
    return None


def _untreated(plan: Plan, treatment: Treatment, reports: list[Report]) -> str | None:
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
    # Samples may fairly miss a function that is too brief to matter.
    is_brief = abs(treatment.predicted_s - baseline_s) < HARMLESS * baseline_s
    is_excused = is_brief and not any(points[index].visits for index in missed)
    if missed == treatment.points and not is_excused:
        return (
            f"nothing was injected, as it was never seen at {points[missed[0]].name}. "
            "Give it the input that was recorded, or choose a site that every run spends time at."
        )
    return None

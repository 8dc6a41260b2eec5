"""One real run under the injector: starting it, timing it, and checking that it was the program."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from simspt.capture.elf import build_id
from simspt.errors import InputError
from simspt.lab.experiment import Plan, Point, Subject
from simspt.text import counted
from simspt.units import NS_PER_S

_SAMPLE_NS = 250_000  # Short, so that a slowdown is spread as evenly as the model spreads it.
_VISIT_TOLERANCE = 0.05


@dataclass(frozen=True)
class Report:
    """What one process saw. The lists are by point."""

    rank: int
    window_ns: int
    program: str
    visits: list[int]
    modules: list[str]


def settings(subject: Subject, folder: Path) -> dict[str, str]:
    """The environment of a run whose plan and reports are in `folder`."""
    period = _SAMPLE_NS if subject.is_sampled else 0
    return {"SIMSPT_INJECT": str(folder), "SIMSPT_SAMPLE_NS": str(period), "SIMSPT_FOLDER": ""}


def write_injection(plan: Plan, treatment: int, folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "plan").write_bytes(os.fsencode(plan.treatments[treatment].injection))


def read_run(plan: Plan, folder: Path) -> tuple[float, list[str]]:
    """The run's time in seconds, and warnings about it.

    The time is the longest of any rank, so the clocks of different hosts need not agree.
    """
    subject = plan.subject
    everyone = [_read_report(path, subject) for path in sorted(folder.glob("report-*"))]
    reports = [report for report in everyone if _is_program(subject, report.program)]
    if problem := _mismatch(subject, everyone, reports):
        raise InputError(
            f"`{shlex.join(plan.command)}` is not the recorded program: {problem}. "
            "Give the command that was recorded, or record this one."
        )
    warnings = []
    for index, point in enumerate(subject.points):
        visits = sum(report.visits[index] for report in reports)
        if point.visits and not point.visits_vary and _is_far(visits, point.visits):
            warnings.append(
                f"Real runs visit {point.name} {'more' if visits > point.visits else 'less'} often "
                f"than the recording's {counted(point.visits, 'time')}. Is the input the same?"
            )
    return max(report.window_ns for report in reports) / NS_PER_S, warnings


def _is_far(visits: int, recorded: int) -> bool:
    return abs(visits - recorded) > _VISIT_TOLERANCE * recorded


def _read_report(path: Path, subject: Subject) -> Report:
    try:
        head, *lines, end = os.fsdecode(path.read_bytes()).split("\0")
        rank, window, program = head.split(" ", 2)
        points = [line.split(" ", 1) for line in lines]
        if end or len(points) != len(subject.points):
            raise ValueError
        visits = [int(point[0]) for point in points]
        return Report(int(rank), int(window), program, visits, [point[1] for point in points])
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
        return f"it ran no {subject.program}, or none that could write to this folder"
    if not reports:
        name = Path(everyone[0].program).name
        other = "another build of" if name == subject.program else f"{name} and not"
        return f"it ran {other} {subject.program}"
    ranks = sorted(report.rank for report in reports)
    if len(ranks) != subject.ranks:
        return f"it ran {counted(len(ranks), 'rank')}, and the recording has {subject.ranks}"
    if ranks != list(range(subject.ranks)):
        return "its processes are not the ranks of one job"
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

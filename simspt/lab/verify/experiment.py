"""An experiment: its plan, fixed before any real run, what its runs so far show, and its journal.

A round runs each treatment once, in random order. Treatment 0 is the baseline.
"""

import hashlib
import json
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta

from simspt.capture.jobs import JobPosition
from simspt.lab.verify import verdicts
from simspt.lab.verify.verdicts import Estimate, Verdict
from simspt.support.arrays import Array
from simspt.support.errors import InputError
from simspt.support.journal import JournalContent, JournalFormat
from simspt.support.masking import masked

Slot = tuple[int, int]  # A round and a treatment.
Recorder = Callable[[Slot, float, list[str]], None]  # Takes a run's time and warnings.


@dataclass(frozen=True)
class TreatmentCombination:
    label: str
    predicted_s: float | None  # None without a recording.
    injection: str  # As the injector reads it.
    # The points that it lengthens, and those of them that every run must be seen to lengthen.
    points: list[int] = field(default_factory=list)
    sure_points: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Question:
    """One row of the result: the mean time of the treatments at +1 less that of those at -1."""

    what: str
    treatments: list[int]
    signs: list[int]
    predicted_effect_s: float | None
    analytic_effect_s: float | None = None
    bounds_s: tuple[float, float] | None = None  # Of the effect, if the recording leaves any doubt.


@dataclass(frozen=True)
class InjectionPoint:
    """A site that some treatment touches."""

    name: str
    module: str  # Empty for the program itself, and for a site without addresses.
    build_id: str
    visits: int  # As recorded; 0 where they are not counted, as for samples.
    visits_vary: bool  # As those of a poll do.
    is_hot: bool = False  # A function that runs too long for a real run's samples to miss it.


@dataclass(frozen=True)
class Subject:
    """What a real run must show to count as a run of the recorded program."""

    ranks: int  # 0 where no recording tells, so that any number will do.
    program: str  # Empty for whichever loads the points' libraries.
    build_id: str  # Empty where the binary has none.
    is_sampled: bool
    points: list[InjectionPoint]
    is_tree: bool = False  # Of processes, whose root is `program`.


@dataclass(frozen=True)
class ExperimentPlan:
    command: list[str]
    subject: Subject
    design: str
    treatments: list[TreatmentCombination]
    questions: list[Question]
    max_runs: int
    stops_early: bool
    seed: int
    notes: list[str]
    warnings: list[str]
    recordings: int = 1  # Whose mean the predictions are.
    job: JobPosition | None = None  # Among several of the command.
    bounds_from: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        known = range(len(self.treatments))
        for question in self.questions:
            half = len(question.treatments) // 2
            is_balanced = sorted(question.signs) == [-1] * half + [1] * half
            if not is_balanced or not set(question.treatments) <= set(known):
                raise ValueError(f"{question.what} is no contrast of the plan's treatments.")
        points = set(range(len(self.subject.points)))
        for treatment in self.treatments:
            if not {*treatment.points, *treatment.sure_points} <= points:
                raise ValueError(f"{treatment.label} names a point that the plan lacks.")
        predictions = [treatment.predicted_s for treatment in self.treatments]
        predictions += [question.predicted_effect_s for question in self.questions]
        if any((each is None) != (self.recordings == 0) for each in predictions):
            raise ValueError("A plan has predictions if and only if it has a recording.")
        if not self.questions or self.max_runs < len(known):
            raise ValueError("The plan has no round.")

    @property
    def rounds(self) -> int:
        return self.max_runs // len(self.treatments)

    @property
    def expected_s(self) -> float:
        return self.rounds * sum(or_nan(each.predicted_s) for each in self.treatments)

    @property
    def fingerprint(self) -> str:
        """The same for plans whose runs can stand in for each other."""
        injections = [treatment.injection for treatment in self.treatments]
        questions = [(q.what, f"{or_nan(q.predicted_effect_s):.6f}") for q in self.questions]
        subject = asdict(self.subject)
        if not self.subject.is_tree:  # Stored journals are named without it.
            del subject["is_tree"]
        essence: list[object] = [masked(self.command), subject, injections, questions]
        essence += [self.stops_early, asdict(self.job)] if self.job else [self.stops_early]
        return hashlib.sha256(json.dumps(essence).encode()).hexdigest()[:10]

    def continues(self, earlier: "ExperimentPlan") -> bool:
        """Whether it is the `earlier` experiment, perhaps now predicted from more recordings."""
        if self.recordings > earlier.recordings > 0:
            return self._real_runs == earlier._real_runs
        return self.fingerprint == earlier.fingerprint

    @property
    def _real_runs(self) -> tuple[object, ...]:
        treatments = [(treatment.label, treatment.injection) for treatment in self.treatments]
        program = self.subject.ranks, self.subject.program, self.subject.build_id
        return masked(self.command), program, self.job, treatments, self.stops_early

    def order(self, round_: int) -> list[int]:
        """The treatments of a round, in the order that they run."""
        draw = random.Random(f"{self.seed}/{round_}")
        return sorted(range(len(self.treatments)), key=lambda _: draw.random())

    def early_risks(self, question: Question) -> dict[int, float]:
        is_paired = len(question.treatments) == 2
        return verdicts.early_risks(self.rounds, paired=is_paired) if self.stops_early else {}


@dataclass(frozen=True)
class Conclusion:
    estimate: Estimate
    verdict: Verdict
    rounds: int

    @property
    def is_clear(self) -> bool:
        return self.verdict != "inconclusive"


def or_nan(predicted: float | None) -> float:
    return np.nan if predicted is None else predicted


def pending(plan: ExperimentPlan, times: Mapping[Slot, float]) -> Iterator[Slot]:
    """The runs still to do. Add each one's time to `times` before asking for the next."""
    unsettled = plan.questions
    for round_ in range(plan.rounds):
        unsettled = [q for q in unsettled if not _is_settled_after(round_, plan, q, times)]
        if not unsettled:
            return
        wanted = {treatment for question in unsettled for treatment in question.treatments}
        for treatment in plan.order(round_):
            if treatment in wanted and (round_, treatment) not in times:
                yield round_, treatment


def conclude(
    plan: ExperimentPlan, question: Question, times: Mapping[Slot, float], risk: float
) -> Conclusion:
    """The conclusion at the first look that was clear, or else from all rounds at this `risk`."""
    table = _whole_rounds(question, times)
    for rounds, early_risk in plan.early_risks(question).items():
        conclusion = _look(question, table[:rounds], early_risk)
        if rounds <= len(table) and conclusion.is_clear:
            return conclusion
    return _look(question, table, risk)


def _is_settled_after(
    rounds: int, plan: ExperimentPlan, question: Question, times: Mapping[Slot, float]
) -> bool:
    if not (risk := plan.early_risks(question).get(rounds)):
        return False
    table = _whole_rounds(question, times)[:rounds]
    return len(table) == rounds and _look(question, table, risk).is_clear


def _look(question: Question, table: Array, risk: float) -> Conclusion:
    estimate = verdicts.estimate(table, np.array(question.signs), risk)
    baseline = float(np.median(table[:, 0])) if len(table) else 0.0
    if question.predicted_effect_s is None:
        return Conclusion(estimate, verdicts.weigh(estimate, baseline), len(table))
    verdict = verdicts.judge(question.predicted_effect_s, estimate, baseline, question.bounds_s)
    return Conclusion(estimate, verdict, len(table))


def _whole_rounds(question: Question, times: Mapping[Slot, float]) -> Array:
    """By round and treatment, for the rounds that ran all of the question's treatments."""
    begun = sorted({round_ for round_, _ in times})
    cells = [times.get((r, t), np.nan) for r in begun for t in question.treatments]
    table = np.reshape(cells, (len(begun), len(question.treatments)))
    return np.asarray(table[~np.isnan(table).any(axis=1)])


@dataclass
class ExperimentLog:
    """A plan, and the runs of it that have finished."""

    plan: ExperimentPlan
    times: dict[Slot, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, slot: Slot, time_s: float, warnings: list[str]) -> None:
        self.times[slot] = time_s
        self.warnings += [warning for warning in warnings if warning not in self.warnings]


@dataclass(frozen=True)
class _PlanLine:
    plan: ExperimentPlan


@dataclass(frozen=True)
class _RunLine:
    round: Annotated[int, Meta(ge=0)]
    treatment: Annotated[int, Meta(ge=0)]
    time_s: Annotated[float, Meta(gt=0)]
    warnings: list[str]


_JOURNAL = JournalFormat(
    command="verify",
    name="simspt-journal",
    version=1,
    header=_PlanLine,
    entry=_RunLine,
    bad_header="no verify plan, or a damaged one. Name another file.",
    bad_entry="not a new run of this plan. Delete the line, and that run is done again.",
    most_bytes=64 << 20,
    most_lines=1_000_000,
)


def journal_header(plan: ExperimentPlan) -> bytes:
    return _JOURNAL.first_line(_PlanLine(replace(plan, command=masked(plan.command))))


def read_journal(path: Path) -> ExperimentLog:
    return _log_of(path, _JOURNAL.read(path))


@contextmanager
def keeping(path: Path, plan: ExperimentPlan) -> Iterator[tuple[ExperimentLog, Recorder]]:
    """Begin the journal of `plan`, or take it up again. Yields its runs and a way to add one."""
    with _JOURNAL.writing(path) as writer:
        content = _JOURNAL.read(path) if path.stat().st_size else None
        log = _log_of(path, content) if content else ExperimentLog(plan)
        if not plan.continues(log.plan):
            raise InputError(
                f"{path} is the journal of another command, recording or what-if. "
                "Name a new --journal, or read this one with --from."
            )
        writer.begin(content.whole_lines if content else journal_header(plan))

        def record(slot: Slot, time_s: float, warnings: list[str]) -> None:
            writer.append(_RunLine(*slot, time_s, warnings))
            log.add(slot, time_s, warnings)

        try:
            yield log, record
        finally:
            if not log.times:  # Nothing to keep, and the next try may need another plan.
                path.unlink()


def _log_of(path: Path, content: JournalContent[_PlanLine, _RunLine]) -> ExperimentLog:
    log = ExperimentLog(content.header.plan)
    for line, run in content.entries.items():
        slot = run.round, run.treatment
        if run.treatment >= len(log.plan.treatments) or slot in log.times:
            raise _JOURNAL.refusal(path, line)
        log.add(slot, run.time_s, run.warnings)
    if content.is_cut:
        log.warnings.append(f"The last line of {path} was cut short, and is left out.")
    return log

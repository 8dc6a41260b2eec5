"""An experiment: its plan, fixed before any real run, and what its runs so far show.

A round runs each treatment once, in random order. Treatment 0 is the baseline.
"""

import hashlib
import json
import random
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field

import numpy as np

from simspt.lab.verify import verdicts
from simspt.lab.verify.verdicts import Estimate, Verdict
from simspt.support.arrays import Array
from simspt.support.masking import masked

Slot = tuple[int, int]  # A round and a treatment.


@dataclass(frozen=True)
class Treatment:
    label: str
    predicted_s: float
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
    predicted_effect_s: float
    analytic_effect_s: float | None = None


@dataclass(frozen=True)
class Point:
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

    ranks: int
    program: str
    build_id: str  # Empty where the binary has none.
    is_sampled: bool
    points: list[Point]


@dataclass(frozen=True)
class Plan:
    command: list[str]
    subject: Subject
    design: str
    treatments: list[Treatment]
    questions: list[Question]
    max_runs: int
    stops_early: bool
    seed: int
    notes: list[str]
    warnings: list[str]
    recordings: int = 1  # Whose mean the predictions are.

    def __post_init__(self) -> None:
        known = range(len(self.treatments))
        for question in self.questions:
            is_balanced = sorted(question.signs) == sorted(
                [-1, 1] * (len(question.treatments) // 2)
            )
            if not is_balanced or not set(question.treatments) <= set(known):
                raise ValueError(f"{question.what} is no contrast of the plan's treatments.")
        for treatment in self.treatments:
            if not {*treatment.points, *treatment.sure_points} <= {
                *range(len(self.subject.points))
            }:
                raise ValueError(f"{treatment.label} names a point that the plan lacks.")
        if not self.questions or self.max_runs < len(known):
            raise ValueError("The plan has no round.")

    @property
    def rounds(self) -> int:
        return self.max_runs // len(self.treatments)

    @property
    def fingerprint(self) -> str:
        """The same for plans whose runs can stand in for each other."""
        injections = [treatment.injection for treatment in self.treatments]
        questions = [(q.what, f"{q.predicted_effect_s:.6f}") for q in self.questions]
        essence = json.dumps(
            [masked(self.command), asdict(self.subject), injections, questions, self.stops_early]
        )
        return hashlib.sha256(essence.encode()).hexdigest()[:10]

    def continues(self, earlier: "Plan") -> bool:
        """Whether it is the `earlier` experiment, perhaps now predicted from more recordings."""
        if self.recordings > earlier.recordings:
            return self._real_runs == earlier._real_runs
        return self.fingerprint == earlier.fingerprint

    @property
    def _real_runs(self) -> tuple[object, ...]:
        treatments = [(treatment.label, treatment.injection) for treatment in self.treatments]
        program = self.subject.ranks, self.subject.program, self.subject.build_id
        return masked(self.command), program, treatments, self.stops_early

    def order(self, round_: int) -> list[int]:
        """The treatments of a round, in the order that they run."""
        draw = random.Random(f"{self.seed}/{round_}")
        return sorted(range(len(self.treatments)), key=lambda _: draw.random())

    def early_risks(self, question: Question) -> dict[int, float]:
        is_paired = len(question.treatments) == 2
        return verdicts.early_risks(self.rounds, paired=is_paired) if self.stops_early else {}


@dataclass(frozen=True)
class Finding:
    estimate: Estimate
    verdict: Verdict
    rounds: int

    @property
    def is_clear(self) -> bool:
        return self.verdict != "inconclusive"


def pending(plan: Plan, times: Mapping[Slot, float]) -> Iterator[Slot]:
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


def conclude(plan: Plan, question: Question, times: Mapping[Slot, float], risk: float) -> Finding:
    """The finding at the first look that was clear, or else from all rounds at this `risk`."""
    table = _whole_rounds(question, times)
    for rounds, early_risk in plan.early_risks(question).items():
        if (
            rounds <= len(table)
            and (finding := _look(question, table[:rounds], early_risk)).is_clear
        ):
            return finding
    return _look(question, table, risk)


def _is_settled_after(
    rounds: int, plan: Plan, question: Question, times: Mapping[Slot, float]
) -> bool:
    if not (risk := plan.early_risks(question).get(rounds)):
        return False
    table = _whole_rounds(question, times)[:rounds]
    return len(table) == rounds and _look(question, table, risk).is_clear


def _look(question: Question, table: Array, risk: float) -> Finding:
    estimate = verdicts.estimate(table, np.array(question.signs), risk)
    baseline = float(np.median(table[:, 0])) if len(table) else 0.0
    verdict = verdicts.judge(question.predicted_effect_s, estimate, baseline)
    return Finding(estimate, verdict, len(table))


def _whole_rounds(question: Question, times: Mapping[Slot, float]) -> Array:
    """By round and treatment, for the rounds that ran all of the question's treatments."""
    begun = sorted({round_ for round_, _ in times})
    cells = [times.get((r, t), np.nan) for r in begun for t in question.treatments]
    table = np.reshape(cells, (len(begun), len(question.treatments)))
    return np.asarray(table[~np.isnan(table).any(axis=1)])

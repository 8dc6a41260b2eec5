"""The figures of many generated cases, with their table and their plot."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from validation.common.study import Figures, Row, progress
from validation.generated.cases import Case
from validation.generated.trials import LARGE, OF_GAIN, OF_RUN, Outcome, tried


def figures_of(cases: Iterable[Case], folder: Path, record_again: bool = False) -> Figures:
    found = []
    for case in cases:
        progress(str(outcome := tried(case, folder / str(case.seed), record_again)))
        found.append(outcome._asdict())
    return {"cases": found}


def outcomes(figures: Figures) -> list[Outcome]:
    return [Outcome(**case) for case in figures["cases"]]


def is_plausible(figures: Figures) -> bool:
    """An eighth of each gain is found, as a share of its own run, which a busy host stretches."""
    return all(
        not each.failure and each.predicted_ms / each.recorded_ms > each.real_ms / each.run_ms / 8
        for each in outcomes(figures)
    )


def judged(figures: Figures, widest: float) -> list[Row]:
    every = outcomes(figures)

    def at_least(figure: str, hits: int, percent: int) -> Row:
        measured = f"{hits / len(every):.1%} ({hits} of {len(every)})"
        return Row(figure, measured, f"{percent}%", 100 * hits >= percent * len(every))

    allowance = f"{OF_GAIN:.0%} of the real gain or {OF_RUN:.0%} of run time"
    width = float(np.median([each.width for each in every]))
    denied = sum(each.denies_a_gain for each in every)
    steady = np.mean([abs(e.one_pair_ms - e.real_ms) <= e.allowance_ms for e in every if e.run_ms])
    found = [
        Row("Cases", str(len(every)), "200 or more", len(every) >= 200),
        at_least(f"Gains within {allowance}", sum(each.is_right for each in every), 95),
        at_least(
            "Bounds that hold the truth, with that allowance", sum(e.is_bounded for e in every), 98
        ),
        Row(
            "Median width of the bounds",
            f"{width:.1%} of run time",
            f"under {widest:.0%}",
            width < widest,
        ),
        Row(f'"Saves nothing", of a real gain above {LARGE:.0%}', str(denied), "none", not denied),
        Row("For comparison: one pair of real runs is within the allowance", f"{steady:.1%}"),
        Row(
            "Crashes and refusals, which count as misses", str(sum(bool(e.failure) for e in every))
        ),
    ]
    if answered := [each for each in every if not each.failure]:
        median = np.median([each.error_ms / each.run_ms for each in answered])
        worst = max(answered, key=lambda each: each.error_ms / each.allowance_ms)
        gains = f"{worst.predicted_ms:.0f} ms predicted, {worst.real_ms:.0f} ms real"
        as_shares = np.mean([each.at_real_speed.is_right for each in answered])
        found += [
            Row("Right as shares of run time, which cancels the host's speed", f"{as_shares:.1%}"),
            Row("Median error", f"{median:.1%} of run time"),
            Row(
                "The worst case", f"{gains}, in a run of {worst.run_ms:.0f} ms (seed {worst.seed})"
            ),
        ]
    return found


def draw_gains(figures: Figures, canvas, labels: Mapping[str, str]) -> None:
    canvas.set_size_inches(5.5, 5.5)
    axes = canvas.add_subplot(aspect="equal")
    answered = [each for each in outcomes(figures) if not each.failure]
    for toolchain, label in labels.items():
        points = [
            np.array([each.real_ms, each.predicted_ms, each.least_ms, each.most_ms]) / each.run_ms
            for each in answered
            if each.toolchain == toolchain
        ]
        real, predicted, least, most = 100 * np.reshape(points, (-1, 4)).T
        reach = np.maximum([predicted - least, most - predicted], 0)
        axes.errorbar(real, predicted, reach, label=label, linestyle="", elinewidth=0.7)
    limits = (*axes.get_xlim(), *axes.get_ylim())
    line = np.linspace(min(limits), max(limits), 200)
    allowed = np.maximum(OF_GAIN * abs(line), 100 * OF_RUN)
    axes.fill_between(
        line, line - allowed, line + allowed, color="0.9", zorder=0, label="Allowance"
    )
    axes.set(xlim=line[[0, -1]], ylim=line[[0, -1]], xlabel="Real gain (% of run time)")
    axes.set_ylabel("Predicted gain, with its bounds (% of run time)")
    axes.legend(loc="lower right")

"""How well `scale` recovers planted formulas and changes of regime, and predicts program models.

Run: python validation/scaling_accuracy.py
"""

import sys

import numpy as np

import simspt
from simspt.analysis.scale.fit import FormulaFit, Observations, Scatter
from simspt.analysis.scale.regimes import Regimes
from simspt.formats.models import shipped_models

TARGET, TOLERANCE = 1024, 0.1
RANK_COUNTS = ((4, 8, 16, 32, 64), (2, 4, 8, 16, 32, 64))
PLANTED = (
    "3", "9 / p", "0.5 + 20 / p", "1 + 0.5 * log2(p)", "2 + 0.1 * p", "1 + 2 * p^(1/2)",
    "5 + 0.2 * p * log2(p)", "10 + 0.05 * p^2", "40 / p + 0.3 * log2(p)", "40 / p + 0.05 * p",
)  # fmt: skip
TRIALS, REGIME_TRIALS = 40, 5
# What multiplies a planted formula, from how far p is beyond the last point of the old regime.
CHANGES = {
    "jump x10": lambda beyond: np.where(beyond > 1, 10, 1),
    "jump x2": lambda beyond: np.where(beyond > 1, 2, 1),
    "drop to 1/3": lambda beyond: np.where(beyond > 1, 1 / 3, 1),
    "kink": lambda beyond: np.maximum(beyond, 1),
}


def evaluate(formula, p):
    return eval(formula.replace("^", "**"), {"log2": np.log2, "p": p}) + 0 * p


def planted(ranks):
    """The shares of noisy trials that find the form, land within 10%, and hold the truth."""
    p, far, outcomes = np.array(ranks, float), np.array([[float(TARGET)]]), []
    random = np.random.default_rng(0)
    for formula in PLANTED:
        form, truth = (
            FormulaFit(p[:, None], evaluate(formula, p)).formula.terms,
            evaluate(formula, TARGET),
        )
        for _ in range(TRIALS):
            fit = FormulaFit(p[:, None], evaluate(formula, p) * random.normal(1, 0.02, len(p)))
            low, high = np.quantile(fit.draws(far, random), [0.025, 0.975])
            near = abs(fit(far)[0] / truth - 1) < TOLERANCE
            outcomes.append((fit.formula.terms == form, near, low <= truth <= high))
    return np.mean(outcomes, axis=0)


def with_regimes(p, values):
    observed = Observations(p[:, None], values, np.zeros(len(p)), Scatter())
    return Regimes(observed, lambda stretch: FormulaFit(stretch.points, stretch.values))


def false_changes(points, noise):
    """The share of trials in which a smooth formula is split."""
    p, random = 2.0 ** np.arange(1, points + 1), np.random.default_rng(1)
    trials = (evaluate(f, p) * random.lognormal(0, noise, points) for f in PLANTED * REGIME_TRIALS)
    return np.mean([bool(with_regimes(p, values).changes) for values in trials])


def planted_changes(change, after):
    """With four points before it: the shares found, refused, and refused or in the interval."""
    p, random, outcomes = 2.0 ** np.arange(1, 5 + after), np.random.default_rng(1), []
    far = 4 * p[-1:, None]
    for formula in PLANTED * REGIME_TRIALS:
        values, truth = (evaluate(formula, x) * change(x / p[3]) for x in (p, far.item()))
        fit = with_regimes(p, values * random.normal(1, 0.02, len(p)))
        low, high = np.quantile(fit.draws(far, random), [0.025, 0.975])
        refused = fit.is_guess(far)[0]
        outcomes.append((bool(fit.changes), refused, refused or low <= truth <= high))
    return np.mean(outcomes, axis=0)


def print_regimes():
    print("Smooth formulas that are split, under 2%, 5%, 10% and 20% noise:")
    for points in (5, 8):
        shares = (false_changes(points, noise) for noise in (0.02, 0.05, 0.1, 0.2))
        print(f"  {points} points:", *(f"{share:.0%}" for share in shares))
    print("Changes found/refused/not wrong, with 1, 2 and 3 points after them:")
    for name, change in CHANGES.items():
        cells = (planted_changes(change, after) for after in (1, 2, 3))
        print(f"  {name:12}", *("/".join(f"{share:.0%}" for share in cell) for cell in cells))


def runs(model, ranks):
    return [f"model:{model},ranks={count}" for count in ranks]


def replayed(model, ranks):
    return simspt.predict(f"model:{model},ranks={ranks}").predicted_s


def replayed_crossover():
    """The first even rank count at which the pipelined FFT wins, by bisection."""
    low, high = 32, 512
    while high - low > 1:
        middle = (low + high) // 2
        wins = replayed("fft-pipelined", 2 * middle) < replayed("fft-transposed", 2 * middle)
        low, high = (low, middle) if wins else (middle, high)
    return 2 * high


def main():
    print(f"{len(PLANTED)} planted formulas under 2% noise, {TRIALS} trials each:")
    for ranks in ((4, 16, 64), RANK_COUNTS[0], (2, 4, 8, 16, 32, 64, 128)):
        form, near, held = planted(ranks)
        print(f"  {len(ranks)} points: form {form:.0%}, within 10% {near:.0%}, interval {held:.0%}")
    print_regimes()
    errors = []
    print(f"Error at {TARGET} ranks, fitted on {' and on '.join(map(str, RANK_COUNTS))}:")
    for model in shipped_models():
        truth = replayed(model, TARGET)
        results = [simspt.scale(runs(model, r), at={"ranks": TARGET}) for r in RANK_COUNTS]
        errors += [result.predictions.predicted_s[0] / truth - 1 for result in results]
        print(f"  {model:20}{errors[-2]:+8.1%}{errors[-1]:+8.1%}")
    fits = [runs(model, RANK_COUNTS[0]) for model in ("fft-transposed", "fft-pipelined")]
    (found,) = simspt.scale(fits[0], against=fits[1]).crossovers.value
    truth = replayed_crossover()
    print(f"The FFTs cross at {found:.0f} ranks by the formulas, and at {truth} by replay.")
    return max(map(abs, [*errors, found / truth - 1])) > TOLERANCE


if __name__ == "__main__":
    sys.exit(int(main()))

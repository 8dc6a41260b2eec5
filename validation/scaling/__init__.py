"""How well `scale` recovers planted formulas and changes of regime, and predicts program models."""

import numpy as np

import simspt
from simspt.analysis.scale.fit import FormulaFit, Observations, Scatter
from simspt.analysis.scale.regimes import Regimes
from validation.common.study import ROOT, Figures, Row, Setup, at_most

PAGE = "accuracy.md"
TARGET, TOLERANCE = 1024, 0.1
RANK_COUNTS = ((4, 8, 16, 32, 64), (2, 4, 8, 16, 32, 64))
PLANTED = (
    "3", "9 / p", "0.5 + 20 / p", "1 + 0.5 * log2(p)", "2 + 0.1 * p", "1 + 2 * p^(1/2)",
    "5 + 0.2 * p * log2(p)", "10 + 0.05 * p^2", "40 / p + 0.3 * log2(p)", "40 / p + 0.05 * p",
)  # fmt: skip
POINTS = ((4, 16, 64), (4, 8, 16, 32, 64), (2, 4, 8, 16, 32, 64, 128))
NOISES, POINTS_AFTER = (0.02, 0.05, 0.1, 0.2), (1, 2, 3)
MODELS = sorted(path.stem.replace("_", "-") for path in ROOT.glob("models/programs/*.py"))
# What multiplies a planted formula, from how far p is beyond the last point of the old regime.
CHANGES = {
    "jump x10": lambda beyond: np.where(beyond > 1, 10, 1),
    "jump x2": lambda beyond: np.where(beyond > 1, 2, 1),
    "drop to 1/3": lambda beyond: np.where(beyond > 1, 1 / 3, 1),
    "kink": lambda beyond: np.maximum(beyond, 1),
}


def measure(setup: Setup) -> Figures:
    trials, regime_trials = (1, 1) if setup.quick else (40, 5)  # Of each formula.
    return {
        "planted": {str(len(ranks)): planted(ranks, trials) for ranks in POINTS},
        "false_changes": {
            str(points): [false_changes(points, noise, regime_trials) for noise in NOISES]
            for points in (5, 8)
        },
        "changes": {
            name: [planted_changes(change, after, regime_trials) for after in POINTS_AFTER]
            for name, change in CHANGES.items()
        },
        "models": {model: model_errors(model) for model in (["halo"] if setup.quick else MODELS)},
        "crossover": None if setup.quick else [fitted_crossover(), replayed_crossover()],
    }


def evaluate(formula, p):
    return eval(formula.replace("^", "**"), {"log2": np.log2, "p": p}) + 0 * p


def planted(ranks, trials):
    """The shares of noisy trials that find the form, land within 10%, and hold the truth."""
    p, far, outcomes = np.array(ranks, float), np.array([[float(TARGET)]]), []
    random = np.random.default_rng(0)
    for formula in PLANTED:
        form, truth = (
            FormulaFit(p[:, None], evaluate(formula, p)).formula.terms,
            evaluate(formula, TARGET),
        )
        for _ in range(trials):
            fit = FormulaFit(p[:, None], evaluate(formula, p) * random.normal(1, 0.02, len(p)))
            low, high = np.quantile(fit.draws(far, random), [0.025, 0.975])
            near = abs(fit(far)[0] / truth - 1) < TOLERANCE
            outcomes.append((fit.formula.terms == form, near, low <= truth <= high))
    return np.mean(outcomes, axis=0).tolist()


def with_regimes(p, values):
    observed = Observations(p[:, None], values, np.zeros(len(p)), Scatter())
    return Regimes(observed, lambda stretch: FormulaFit(stretch.points, stretch.values))


def false_changes(points, noise, trials):
    """The share of trials in which a smooth formula is split."""
    p, random = 2.0 ** np.arange(1, points + 1), np.random.default_rng(1)
    series = (evaluate(f, p) * random.lognormal(0, noise, points) for f in PLANTED * trials)
    return np.mean([bool(with_regimes(p, values).changes) for values in series])


def planted_changes(change, after, trials):
    """With four points before it: the shares that are found, and refused or in the interval."""
    p, random, outcomes = 2.0 ** np.arange(1, 5 + after), np.random.default_rng(1), []
    far = 4 * p[-1:, None]
    for formula in PLANTED * trials:
        values, truth = (evaluate(formula, x) * change(x / p[3]) for x in (p, far.item()))
        fit = with_regimes(p, values * random.normal(1, 0.02, len(p)))
        low, high = np.quantile(fit.draws(far, random), [0.025, 0.975])
        outcomes.append((bool(fit.changes), fit.is_guess(far)[0] or low <= truth <= high))
    return np.mean(outcomes, axis=0).tolist()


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


def fitted_crossover():
    old, new = (runs(model, RANK_COUNTS[0]) for model in ("fft-transposed", "fft-pipelined"))
    (ranks,) = simspt.scale(old, against=new).crossovers.value
    return ranks


def model_errors(model):
    truth = replayed(model, TARGET)
    results = (simspt.scale(runs(model, ranks), at={"ranks": TARGET}) for ranks in RANK_COUNTS)
    return [result.predictions.predicted_s[0] / truth - 1 for result in results]


def rows(figures: Figures) -> list[Row]:
    models = figures["models"]
    worst = max(abs(error) for errors in models.values() for error in errors)
    held = min(held for changes in figures["changes"].values() for _, held in changes)
    found = [
        at_most(f"Worst error on {len(models)} program models", worst, TOLERANCE),
        Row("Planted changes: refused, or truth in the interval", f"{held:.0%} at worst"),
    ]
    if figures["crossover"]:
        fitted, real = figures["crossover"]
        measured, met = f"{fitted:.0f} ranks; {real} by replay", abs(fitted / real - 1) <= TOLERANCE
        found.insert(1, Row("Where two FFT models cross", measured, f"{TOLERANCE:.0%}", met))
    return found


def draw(figures: Figures, canvas) -> None:
    """Planted formulas and changes"""
    formulas, changes, splits = canvas.subplots(1, 3, sharey=True)
    counts, shares = list(figures["planted"]), 100 * np.array(list(figures["planted"].values()))
    formulas.plot(counts, shares, label=["Form found", "Within 10%", "Truth in the interval"])
    formulas.set(title="Planted formulas", xlabel="Points", ylabel="% of trials", ylim=(-3, 103))
    for name, outcomes in figures["changes"].items():
        changes.plot(POINTS_AFTER, [100 * found for found, _ in outcomes], label=name)
    changes.set(title="Planted changes found", xlabel="Points after it", xticks=POINTS_AFTER)
    for points, split in figures["false_changes"].items():
        noises = [f"{noise:.0%}" for noise in NOISES]
        splits.plot(noises, 100 * np.array(split), label=f"{points} points")
    splits.set(title="Changes found where none is", xlabel="Noise")
    for axes in canvas.axes:
        axes.legend(loc="upper left" if axes is splits else "lower right")

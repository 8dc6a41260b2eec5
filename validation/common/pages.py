"""Putting a study's recorded figures into its page under docs/."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType

from validation.common.study import ROOT, Figures, Record, Row

DOCS = ROOT / "docs"
# These colours stay apart for readers who are colour-blind.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"]
_STYLE = {
    "axes.prop_cycle": f"cycler(color={_COLOURS}) + cycler(marker={list('os^Dv')})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "figure.constrained_layout.use": True,
    "figure.figsize": (8, 3.6),
    "font.size": 9,
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "svg.hashsalt": "simspt",  # The same figures give the same file.
}


def publish(name: str) -> None:
    """Rewrite the text between the page's two comments that name the study, and its plot."""
    study = import_module(f"validation.{name}")
    page, begin, end = DOCS / study.PAGE, f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
    before, _, rest = page.read_text().partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} has no place for {name}.")
    page.write_text(f"{before}{begin}{section(name)}\n{end}{after}")
    if hasattr(study, "draw"):
        plot(study, Record.load(name).figures, DOCS / "plots" / f"{name}.svg")


def section(name: str) -> str:
    study, record = import_module(f"validation.{name}"), Record.load(name)
    parts = [table(study.rows(record.figures))]
    if hasattr(study, "draw"):
        parts.append(f"![{study.draw.__doc__}](plots/{name}.svg)")
    source = f"`python -m validation {record.arguments}`", record.hardware, record.date
    return "\n\n".join([*parts, f"*{', '.join(filter(None, source))}*"])


def table(rows: Iterable[Row]) -> str:
    cells = [("Figure", "Measured", "Target"), ("---",) * 3]
    for figure, measured, target, met in rows:
        cells.append((figure, measured, target and f"{target}: {'met' if met else '**missed**'}"))
    width = 3 if any(target for *_, target in cells[2:]) else 2
    return "\n".join(f"| {' | '.join(line[:width])} |" for line in cells)


def span(values: Iterable[float], style: str) -> str:
    """The least and the greatest, or one figure if they read the same."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(ordered[end], style) for end in (0, -1)))


def plot(study: ModuleType, figures: Figures, path: Path) -> None:
    import matplotlib as mpl  # Not before the measuring, whose children would inherit its memory.
    from matplotlib.figure import Figure

    with mpl.rc_context(_STYLE):
        study.draw(figures, canvas := Figure())
        canvas.savefig(path, metadata={"Date": None, "Creator": None})

"""`Result.plot` and `--plot`: making the figure, and saving it. plots.py draws in it."""

import io
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from simspt.analysis.results import Result
from simspt.support.errors import InputError
from simspt.support.files import PathLike
from simspt.support.outputs import Output, check_output, writing
from simspt.views.plots import draw

_FORMATS = {".png": Output.PNG, ".svg": Output.SVG, ".pdf": Output.PDF, ".html": Output.PAGE}


class Plot(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        return _encoded(self, "png", dpi=100)


def check_plot_file(path: PathLike) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"Cannot draw into {path}. End its name in one of {', '.join(_FORMATS)}.")
    check_output(path, _FORMATS[Path(path).suffix.lower()])


def plot(result: Result, path: PathLike | None) -> Figure:
    if path is not None:
        check_plot_file(path)
    # Without the setting, a name with two dollar signs would be read as a formula.
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Plot(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e1e6eb")
        axes.set_axisbelow(True)
        draw(result, axes)
    if path is not None:
        _save(figure, Path(path))
    return figure


def _save(figure: Figure, path: Path) -> None:
    kind = path.suffix.lower().removeprefix(".")
    content = _encoded(figure, "svg" if kind == "html" else kind, dpi=150)
    if kind == "html":
        head = b'<!doctype html>\n<meta charset="utf-8">\n<title>simspt</title>\n'
        content = head + content[content.index(b"<svg") :]
    with writing(path, _FORMATS[path.suffix.lower()]) as scratch:
        scratch.write_bytes(content)


def _encoded(figure: Figure, kind: str, dpi: int) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format=kind, dpi=dpi)
    return buffer.getvalue()

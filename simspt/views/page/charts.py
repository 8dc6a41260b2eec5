"""The report's charts, as plotly.js takes them. charts.js adds the style that they share.

No site's name goes into a chart, as plotly.js reads markup in text. The page has the legends.
"""

from typing import Any

import numpy as np
import pandas as pd

from simspt.analysis.explain.lost_cycles import CATEGORIES
from simspt.support.units import NS_PER_S, format_seconds, time_unit
from simspt.views.colours import CATEGORY_COLOURS, LEADER_COLOURS
from simspt.views.page.grids import MOST_ROWS, Grid, group_size
from simspt.views.page.sliders import Slider
from simspt.views.page.study import Study

Chart = dict[str, Any]

_RISING = [[0, "#f4f8fc"], [0.5, "#6aa5d4"], [1, "#0b3562"]]
_DIVERGING = [[0, "#0b66a8"], [0.5, "#f7f7f7"], [1, "#c2401b"]]


def charts(study: Study) -> dict[str, Chart]:
    """By the id of the element that each fills."""
    curves = study.sliders.curves
    found = {
        slider.factor.id: _network(slider, t) for slider, t in curves if slider.factor.parameter
    }
    if sites := [curve for curve in curves if curve[0].factor.target]:
        found["speedups"] = _speedups(sites)
    if study.shift:
        found["shift"] = _shift(study.shift)
    found["ranks"] = _lost_by_rank(study.explanation.ranks)
    return found | {f"iterations-{f.id}": _iterations(g) for f, g in study.iterations.items()}


def _in_natural_unit(seconds: Any) -> tuple[Any, str]:
    """`seconds` as lists of short numbers, in the unit that suits the largest."""
    values = np.asarray(seconds, float)
    unit = format_seconds(float(np.abs(np.nan_to_num(values)).max(initial=0))).split()[1]
    scaled = np.round(values * NS_PER_S / (time_unit(unit) or 1), 4)
    return np.where(np.isnan(scaled), np.array(None), scaled).tolist(), unit


def _axis(title: str, **settings: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **settings}


def _counting_axis(title: str, count: float, **settings: Any) -> dict[str, Any]:
    return _axis(title, **({"dtick": 1} if count <= 8 else {}), showgrid=False, **settings)


def _speedups(curves: list[tuple[Slider, list[float]]]) -> Chart:
    times, unit = _in_natural_unit([times for _, times in curves])
    traces = [
        {
            "x": [round(100 * (1 - cost)) for cost in slider.alone],
            "y": y,
            "mode": "lines+markers",
            "line": {"color": colour},
            "hovertemplate": f"%{{x}}% off: %{{y:.4~g}} {unit}<extra></extra>",
        }
        for (slider, _), y, colour in zip(curves, times, LEADER_COLOURS, strict=False)
    ]
    layout = {
        "xaxis": _axis("Share of the site's time removed", ticksuffix="%"),
        "yaxis": _axis(f"Run time ({unit})"),
    }
    return {"data": traces[::-1], "layout": layout}


def _network(slider: Slider, seconds: list[float]) -> Chart:
    times, unit = _in_natural_unit(seconds)
    decades = [cost for cost in slider.alone if np.log10(cost).is_integer()]
    trace = {
        "x": [slider.value(cost) for cost in slider.alone],
        "y": times,
        "text": [slider.label(cost) for cost in slider.alone],
        "mode": "lines+markers",
        "line": {"color": LEADER_COLOURS[0]},
        "hovertemplate": f"%{{text}}: %{{y:.4~g}} {unit}<extra></extra>",
    }
    ticks = {"tickvals": [*map(slider.value, decades)], "ticktext": [*map(slider.label, decades)]}
    now = {"type": "line", "x0": slider.base, "x1": slider.base, "yref": "paper", "y0": 0, "y1": 1}
    layout = {
        "xaxis": _axis(slider.factor.name.capitalize(), type="log", **ticks),
        "yaxis": _axis(f"Run time ({unit})", rangemode="tozero"),
        "shapes": [now | {"line": {"dash": "dot", "width": 1, "color": "#555"}}],
    }
    return {"data": [trace], "layout": layout}


def _lost_by_rank(ranks: pd.DataFrame) -> Chart:
    size = group_size(len(ranks), MOST_ROWS)
    groups = ranks.groupby(ranks["rank"] // size * size).sum()
    times = groups[[f"{category}_s" for category in CATEGORIES]]
    shares = (100 * times.div(times.sum(axis=1), axis=0)).fillna(0).round(2)
    traces = [
        {
            "type": "bar",
            "x": groups.index.tolist(),
            "y": shares[f"{category}_s"].tolist(),
            "marker": {"color": colour},
            "hovertemplate": f"rank %{{x}}: %{{y}}% {category.replace('_', ' ')}<extra></extra>",
        }
        for category, colour in CATEGORY_COLOURS.items()
    ]
    layout = {
        "barmode": "stack",
        "bargap": 0.2 if len(groups) <= 32 else 0,
        "xaxis": _counting_axis(_rank_title(size), len(ranks)),
        "yaxis": _axis("Share of its time", ticksuffix="%", range=[0, 100]),
    }
    return {"data": traces, "layout": layout}


def _rank_title(size: int) -> str:
    return "Rank" if size == 1 else f"Rank (in groups of {size:,})"


def _iterations(grid: Grid) -> Chart:
    title = "Iteration" + (f" (in groups of {grid.column_width:,})" * (grid.column_width > 1))
    axis = _counting_axis(title, grid.seconds.shape[1])
    return _heat_map(grid, axis, "iteration %{x}", dx=grid.column_width, colorscale=_RISING)


def _shift(grid: Grid) -> Chart:
    columns = grid.seconds.shape[1]
    x, unit = _in_natural_unit((np.arange(columns) + 0.5) * grid.column_width)
    axis = _axis(f"Time without the what-if ({unit})", showgrid=False)
    return _heat_map(grid, axis, f"at %{{x:.4~g}} {unit}", x=x, colorscale=_DIVERGING, zmid=0)


def _heat_map(grid: Grid, x_axis: dict[str, Any], where: str, **settings: Any) -> Chart:
    z, unit = _in_natural_unit(grid.seconds)
    ranks = len(z) * grid.ranks_per_row
    trace = {
        "type": "heatmap",
        "z": z,
        "y0": 0,
        "dy": grid.ranks_per_row,
        "colorbar": {"title": {"text": unit}, "thickness": 10, "outlinewidth": 0},
        "hovertemplate": f"rank %{{y}}, {where}: %{{z:.4~g}} {unit}<extra></extra>",
        "hoverongaps": False,
    }
    y_axis = _counting_axis(_rank_title(grid.ranks_per_row), ranks, autorange="reversed")
    layout = {"xaxis": x_axis, "yaxis": y_axis, "height": min(150 + 20 * len(z), 400)}
    return {"data": [trace | settings], "layout": layout}

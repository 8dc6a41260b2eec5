"""Filling the template. Users' names reach it only escaped, or inside packed JSON."""

import base64
import gzip
import json
import re
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from simspt import __version__
from simspt.support import text, units
from simspt.views.colours import CATEGORY_COLOURS, LEADER_COLOURS
from simspt.views.page.charts import charts
from simspt.views.page.study import Study
from simspt.views.page.trust import Checks, trust

_ASSETS = files(__package__) / "assets"
_SCRIPTS = (
    "format.js",
    "charts.js",
    "sliders.js",
    "lanes.js",
    "picture.js",
    "timeline.js",
    "main.js",
)
_MOST_SITES, _MOST_REGIONS = 12, 20


def render(study: Study, checks: Checks | None) -> str:
    data = {
        "charts": charts(study),
        "sliders": study.sliders.data() | {"command": _slider_command(study)},
        "timelines": study.timelines,
    }
    leaders = [slider.factor for slider, _ in study.sliders.curves if slider.factor.target]
    page = _environment().get_template("report.html")
    return page.render(
        study=study,
        graph=study.replay.graph,
        explanation=study.explanation,
        screening=study.screening,
        leaders=leaders,
        ranking=_ranking(study, [factor.id for factor in leaders]),
        regions=_regions(study.explanation.regions),
        checks=checks,
        trust=trust(study, checks),
        colour_of={f.id: colour for f, colour in zip(leaders, LEADER_COLOURS, strict=False)},
        categories=CATEGORY_COLOURS,
        version=__version__,
        style=_asset("report.css"),
        script=Markup("\n").join(map(_asset, _SCRIPTS)),
        data=_packed(json.dumps(data, separators=(",", ":"), allow_nan=False).encode()),
        plotly=_packed((files("plotly") / "package_data" / "plotly.min.js").read_bytes()),
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    environment.filters |= {
        "time": units.format_seconds,
        "rate": units.format_rate,
        "percent": text.percent,
        "change": text.signed_percent,
        "counted": text.counted,
        "short": text.shorten,
        "breakable": _breakable,
        "width": lambda part, whole: f"{100 * min(max(part / whole, 0), 1) if whole else 0:.2f}%",
    }
    return environment


def _visible(value: object) -> object:
    return text.printable(value) if type(value) is str else value


def _breakable(name: str) -> Markup:
    """Lets a line break after each scope of a name."""
    return Markup("<wbr>").join(re.split(r"(?<=:)(?!:)", text.printable(name)))


def _asset(name: str) -> Markup:
    return Markup((_ASSETS / name).read_text(encoding="utf-8"))


def _packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, compresslevel=5, mtime=0)).decode()


def _slider_command(study: Study) -> str | None:
    """None where `predict` would give another figure: it takes each name once, and all samples."""
    what_if = study.request.what_if
    clashes = {slider.factor.id for slider in study.sliders.joined} & {
        *what_if.set,
        *what_if.speedup,
    }
    return None if clashes or study.replay.sampler else study.request.predict_command


def _ranking(study: Study, leaders: list[str]) -> list[dict[str, Any]]:
    if study.screening is None:
        return []
    factors = study.screening.factors
    shown = factors[(factors.index < _MOST_SITES) | factors["id"].isin(leaders)]
    return list(shown.to_dict("records"))


def _regions(regions: pd.DataFrame) -> list[dict[str, Any]]:
    """The longest. A region includes those inside it, so each comes with its parent."""
    total = regions[[f"{category}_s" for category in CATEGORY_COLOURS]].sum(axis=1).astype(float)
    longest = regions.assign(total_s=total).nlargest(_MOST_REGIONS, "total_s")
    return list(longest.sort_index().to_dict("records"))

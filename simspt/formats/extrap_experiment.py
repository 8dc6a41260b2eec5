"""What an Extra-P file holds, in whichever form it is written."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from simspt.support.errors import InputError
from simspt.support.reading import quoted

MOST_POINTS, MOST_REGIONS = 2000, 10_000
LARGEST = 1e30

Point = tuple[float, ...]

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)


@dataclass
class ExtrapExperiment:
    parameters: list[str] = field(default_factory=list)
    # By metric ("" if the file names none), region and point: the repetitions.
    data: dict[str, dict[str, dict[Point, list[float]]]] = field(default_factory=dict)

    def add_parameters(self, names: Iterable[str]) -> None:
        self.parameters += names
        if len(set(self.parameters)) < len(self.parameters):
            raise InputError("A parameter is named twice. Name each once.")

    def add(self, metric: str, region: str, point: Point, values: Iterable[float]) -> None:
        regions = self.data.setdefault(metric, {})
        points = regions.setdefault(region, {})
        points.setdefault(point, []).extend(values)
        if len(regions) > MOST_REGIONS or len(points) > MOST_POINTS:
            raise InputError(
                f"The limit is {MOST_REGIONS:,} regions and {MOST_POINTS:,} points. Give fewer."
            )


def number(word: str) -> float:
    if not _NUMBER.fullmatch(word):
        raise InputError(f"{quoted(word)} is not a number. Write numbers like 4.1 or 2e-3.")
    if not math.fabs(value := float(word)) < LARGEST:
        raise InputError(f"{quoted(word)} is over the limit of {LARGEST:g}. Check the value.")
    return value

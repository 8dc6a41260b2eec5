"""Extra-P's text form: PARAMETER, POINTS, METRIC, REGION and DATA lines."""

import io
import re
from collections import Counter
from pathlib import Path

from simspt.formats.extrap_experiment import ExtrapExperiment, Point, number
from simspt.support.errors import InputError
from simspt.support.reading import line_error, quoted

_INNERMOST_BRACKETS = re.compile(r"\(\s*([^()\s]+)\s*\)")


def read_lines(text: str, path: Path) -> ExtrapExperiment:
    reader = _SectionReader()
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            reader.take(line.split())
        except InputError as error:
            raise line_error(path, line_number, str(error)) from None
    experiment = reader.experiment
    if not experiment.data:
        raise InputError(f"{path} has no DATA lines. Give one for each point under each REGION.")
    for (_, region), rows in reader.rows.items():
        if rows < len(reader.points):
            raise InputError(
                f"{path}: the region {quoted(region)} has DATA for {rows} of "
                f"{len(reader.points)} points. Give one DATA line for each point."
            )
    if empty := reader.regions.difference(*experiment.data.values()):
        raise InputError(f"{path}: the region {quoted(min(empty))} has no DATA lines. Add them.")
    return experiment


class _SectionReader:
    def __init__(self) -> None:
        self.experiment = ExtrapExperiment()
        self.points: list[Point] = []
        self.rows: Counter[tuple[str, str]] = Counter()  # DATA lines, by metric and region.
        self.regions: set[str] = set()
        self._metric = ""
        self._region: str | None = None

    def take(self, words: list[str]) -> None:
        if not words or words[0].startswith("#"):
            return
        keyword, rest = words[0].upper(), words[1:]
        if keyword not in ("PARAMETER", "POINTS", "METRIC", "REGION", "DATA"):
            raise InputError(
                f"{quoted(words[0])} is none of PARAMETER, POINTS, METRIC, REGION and DATA."
            )
        if not rest:
            raise InputError(f"Nothing follows {keyword}.")
        if keyword == "PARAMETER":
            self._parameters(rest)
        elif keyword == "POINTS":
            self._points(" ".join(rest))
        elif keyword == "METRIC":
            self._metric = " ".join(rest)
        elif keyword == "REGION":
            self._region = " ".join(rest)
            self.regions.add(self._region)
        else:
            self._data(rest)

    def _parameters(self, names: list[str]) -> None:
        if self.points:
            raise InputError("PARAMETER must come before POINTS.")
        self.experiment.add_parameters(names)

    def _points(self, text: str) -> None:
        if self.experiment.data:
            raise InputError("POINTS must come before DATA.")
        count = len(self.experiment.parameters)
        text = _INNERMOST_BRACKETS.sub(r" \1 ", text)  # A single coordinate may have its own.
        points = [point.split() for point in re.findall(r"\(([^()]*)\)", text)]
        loose = re.sub(r"\([^()]*\)", " ", text).split()
        if loose and (points or count > 1):
            raise InputError("Put each point in brackets, as in POINTS (4 100) (8 100).")
        for words in points or [[word] for word in loose]:
            if len(words) != count:
                raise InputError(f"The point {quoted(' '.join(words))} needs {count} coordinates.")
            self.points.append(tuple(map(number, words)))

    def _data(self, words: list[str]) -> None:
        if self._region is None or not self.points:
            raise InputError("DATA must come after POINTS and a REGION.")
        row = self.rows[self._metric, self._region]
        if row == len(self.points):
            raise InputError(
                f"The region {quoted(self._region)} already has DATA for all {row} points."
            )
        self.experiment.add(self._metric, self._region, self.points[row], map(number, words))
        self.rows[self._metric, self._region] += 1

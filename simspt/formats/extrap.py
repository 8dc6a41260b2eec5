"""Extra-P's text input: repeated measurements of regions at points of a parameter space."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from simspt.errors import InputError
from simspt.formats.streams import line_chunks, line_error, quoted

_START = re.compile(r"(?:\s|#[^\n]*+)*+PARAMETER\s", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_INNERMOST_BRACKETS = re.compile(r"\(\s*([^()\s]+)\s*\)")


@dataclass
class Experiment:
    parameters: list[str] = field(default_factory=list)
    points: list[list[float]] = field(default_factory=list)
    # By metric ("" if the file names none) and region: the repetitions at each point.
    data: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)


def is_extrap(path: Path) -> bool:
    if not path.is_file():
        return False
    _, head = next(line_chunks(path), (0, b""))
    return _START.match(head.decode(errors="replace")) is not None


def read_extrap(path: Path) -> Experiment:
    reader = _Reader()
    for first_line, chunk in line_chunks(path):
        for number, line in enumerate(chunk.split(b"\n")[:-1], first_line):
            try:
                reader.take(_decoded(line).split())
            except InputError as error:
                raise line_error(path, number, str(error)) from None
    experiment = reader.experiment
    if not experiment.data:
        raise InputError(f"{path} has no DATA lines. Give one for each point under each REGION.")
    for regions in experiment.data.values():
        for region, rows in regions.items():
            if len(rows) < len(experiment.points):
                raise InputError(
                    f"{path}: the region {quoted(region)} has DATA for {len(rows)} of "
                    f"{len(experiment.points)} points. Give one DATA line for each point."
                )
    if empty := reader.regions.difference(*experiment.data.values()):
        raise InputError(f"{path}: the region {quoted(min(empty))} has no DATA lines. Add them.")
    return experiment


class _Reader:
    def __init__(self) -> None:
        self.experiment = Experiment()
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
        known = self.experiment.parameters
        if self.experiment.points:
            raise InputError("PARAMETER must come before POINTS.")
        known += names
        if len(set(known)) < len(known):
            raise InputError("A parameter is named twice. Name each once.")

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
            self.experiment.points.append(_numbers(words))

    def _data(self, words: list[str]) -> None:
        if self._region is None or not self.experiment.points:
            raise InputError("DATA must come after POINTS and a REGION.")
        rows = self.experiment.data.setdefault(self._metric, {}).setdefault(self._region, [])
        if len(rows) == len(self.experiment.points):
            raise InputError(
                f"The region {quoted(self._region)} already has DATA for all {len(rows)} points."
            )
        rows.append(_numbers(words))


def _decoded(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")


def _numbers(words: list[str]) -> list[float]:
    for word in words:
        if not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
            raise InputError(f"{quoted(word)} is not a number. Write numbers like 4.1 or 2e-3.")
    return [float(word) for word in words]

"""Machine files: TOML with units, written to be read and edited. The presets are such files."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

import tomli_w

from simspt.machine import values
from simspt.machine.parameters import PLACEMENTS, parameters_of
from simspt.support.errors import InputError
from simspt.support.files import PathLike, models_folder
from simspt.support.reading import MAX_NESTING, parse_nested
from simspt.support.rows import read_lines
from simspt.support.text import printable

FORMAT_VERSION = 1
_LARGEST_FILE = 2**24
# tomllib needs quadratic time for these, so they are looked for before it runs.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_NESTING}}}")
_LONG_NUMBER = re.compile(r"(?<!\w)[0-9]\w{1000}")
_HEADER = """\
# A simspt machine. A message takes send_overhead + latency + startup + size / bandwidth
# + receive_overhead, by the piece that its size falls in. +/- gives a standard error.
"""


def read_parameters(path: PathLike) -> dict[str, Any]:
    parameters = _parse(path)
    version = parameters.pop("format", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format {version!r}, and this simspt reads format {FORMAT_VERSION}. "
            "Upgrade simspt."
        )
    if not parameters:
        raise InputError(f'{path} sets no parameter. Write lines such as latency = "5us".')
    placement = parameters.get("placement")
    if isinstance(placement, str) and values.word(placement) not in PLACEMENTS:
        parameters["placement"] = Path(path).parent / placement
    return {"name": Path(path).stem, **parameters}


def as_toml(machine: Any) -> str:
    parameters = {"format": FORMAT_VERSION, **parameters_of(machine)}
    comments = "".join(f"# {printable(note)}\n" for note in machine.notes)
    return f"{_HEADER}{comments}\n{tomli_w.dumps(parameters)}"


@cache
def preset_files() -> dict[str, Path]:
    paths = (models_folder() / "machines").glob("*.toml")
    return dict(sorted((path.stem, path) for path in paths))


def _parse(path: PathLike) -> dict[str, Any]:
    text = "\n".join(read_lines(Path(path), "a machine file", _LARGEST_FILE))
    for pattern, problem in (
        (_DEEP_KEY, f"a key nests deeper than the limit of {MAX_NESTING} levels"),
        (_LONG_NUMBER, "a number is over the limit of 1,000 digits"),
    ):
        if found := pattern.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(f"{path}, line {line}: {problem}.")
    try:
        return dict(parse_nested(tomllib.loads, text, path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write lines such as latency = "5us".'
        ) from None

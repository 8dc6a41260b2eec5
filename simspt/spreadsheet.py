"""CSV that a spreadsheet opens without running any of it."""

import pandas as pd

from simspt.files import PathLike
from simspt.outputs import Output, writing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(frame: pd.DataFrame, path: PathLike) -> None:
    """Write `frame` atomically. Text that would be read as a formula gets a leading quote."""
    safe = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        safe[name] = frame[name].astype(object).map(_inert)
    with writing(path, Output.TABLE) as scratch:
        safe.rename(columns=_inert).to_csv(scratch, index=False, errors="backslashreplace")


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell

"""The words that people use for a task's fields, in a table's header or a node's attributes."""

import re
import unicodedata
from dataclasses import dataclass

from simspt.units import time_unit

_SPELLINGS = {
    "id": "id|taskid|key|no|nr|number|#",
    "name": "name|names|task|tasks|taskname|job|jobname|step|activity|node|label",
    "duration": "duration|durations|taskduration|time|runtime|walltime|elapsed|elapsedtime"
    "|executiontime|exectime|dur",
    "predecessors": "predecessors|predecessor|pred|preds|dependencies|dependency|depends|dependson"
    "|deps|after|needs|requires|parents|parent|prerequisites|blockedby|upstream",
    "worker": "worker|workers|workerid|resource|assignedto",
    "category": "category",
}
_ROLES = {word: role for role, words in _SPELLINGS.items() for word in words.split("|")}
# These mean a duration only when they carry a unit of time, as in `cost_ms` or `Seconds`.
_WITH_A_UNIT = ("", "work", "cost", "weight", "length")
_CLOCK_PATTERN = re.compile(r"h{1,2}:mm:ss", re.IGNORECASE)
_LONG_UNITS = {
    "nanosecond": 1.0, "microsecond": 1e3, "millisecond": 1e6, "second": 1e9, "sec": 1e9,
    "minute": 6e10, "min": 6e10, "hour": 3.6e12, "hr": 3.6e12, "day": 8.64e13, "d": 8.64e13,
}  # fmt: skip


@dataclass(frozen=True)
class Field:
    role: str
    unit: float | None = None  # Nanoseconds, where the name of a duration states its unit.


def field_of(heading: str) -> Field | None:
    """What `Duration (ms)`, `depends_on` or the like stands for."""
    heading = _CLOCK_PATTERN.sub("", heading)
    words = re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", heading).casefold())
    if words and (unit := unit_of(words[-1])):
        rest = "".join(word for word in words[:-1] if word != "in")
        if rest in _WITH_A_UNIT or _ROLES.get(rest) == "duration":
            return Field("duration", unit)
    role = _ROLES.get("".join(words))
    return Field(role) if role else None


def unit_of(word: str) -> float | None:
    """Nanoseconds in a unit of time, short or spelled out."""
    word = unicodedata.normalize("NFKC", word).casefold().rstrip(".")
    return time_unit(word) or _LONG_UNITS.get(word.removesuffix("s"))

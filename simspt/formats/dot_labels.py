"""The name and the time in a drawn label, such as `solve\\n2h 15min` or `mesh (4.5 s)`."""

import re

from simspt.errors import InputError
from simspt.formats.task_fields import bare_number, field_of, parse_duration
from simspt.units import parse_time

_BREAK = re.compile(r"\\[nlrN]|[\n|{}()\[\];]|<\w+>")
_NUMBER_BEGINS = re.compile(r"(?:^|(?<=[\s=~≈])|(?<=\D:))(?:-?\.?|PT?)\d")
_SAYS_DURATION = {"t", "took", "takes", "cost", "weight", "work"}
_DIMENSIONS = re.compile(r"[1-4]d", re.IGNORECASE)
# Meant as a time, so that the reason why it is none should be told.
_DOUBTFUL_TIME = re.compile(r"\d+:\d\d|[\d.,]+ ?(m|m?s|h|min)")
_LONGEST_PART = 200


def name_in(label: str) -> str:
    return next((words for part in _parts(label) if (words := _split(part)[0])), "")


def duration_in(label: str, node: str, unit: float | None) -> float | None:
    """`unit` is that of bare numbers. Without it, they count only after a word such as `time`."""
    stated, implied = set(), set()
    for position, part in enumerate(_parts(label)):
        words, time = _split(part)
        field = field_of(words)
        if not time or time == node:
            continue
        if words.lower() in _SAYS_DURATION or (field and field.role == "duration"):
            stated.add(parse_duration(time, (field and field.unit) or unit))
        elif bare_number(time) is not None and not unit:
            continue
        elif not words or not position:  # On a later line, `timeout 5s` is something else.
            implied.add(parse_duration(time, unit))
    if len(times := stated or implied) > 1:
        raise InputError('Its label holds several times. Add the right one, as in duration="5s".')
    return next(iter(times), None)


def _parts(label: str) -> list[str]:
    """Lines, fields of a record, and whatever stands in brackets."""
    label = re.sub(r"\(([1-4]D)\)", r"\1", label)
    return [text for part in _BREAK.split(label) if (text := " ".join(part.split()))]


def _split(part: str) -> tuple[str, str]:
    """The words of a part, and the time that follows them, if any."""
    for start in _NUMBER_BEGINS.finditer(part if len(part) <= _LONGEST_PART else ""):
        words, time = part[: start.start()].rstrip(" :=~≈,-–"), part[start.start() :]
        follows_name = part[: start.start()].rstrip()[-1:].isalnum()
        # In `step 2` the number is an index, and `fft 2d` does not take two days.
        if follows_name and (bare_number(time) is not None or _DIMENSIONS.fullmatch(time)):
            break
        if bare_number(time) is not None or _is_time(time) or _DOUBTFUL_TIME.fullmatch(time):
            return words, time
    return part, ""


def _is_time(text: str) -> bool:
    try:
        parse_time(text)
    except InputError:
        return False
    return True

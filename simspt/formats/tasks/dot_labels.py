"""The names and durations in DOT's labels.

A label is written for people, so a time in it may as well be a limit, a range or an error bar.
It counts as a duration only where it can be nothing else.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from simspt.formats.tasks import bare_number, field_of, parse_duration, unit_of
from simspt.support.errors import InputError
from simspt.support.reading import quoted
from simspt.support.units import parse_time

_LONGEST_PART = 200
_BREAK = re.compile(r"\\[nlrN]|[\n|{}()\[\];]|<\w+>")
_NUMBER_BEGINS = re.compile(r"(?:^|(?<=[\s=~≈])|(?<=\D:))(?:-?\.?|PT?)\d")
_QUANTITY = re.compile(r"(?:\b|(?<=\dx))\d++ ?([^\W\d_]++)(?![^\W\d])")
# Meant as a time, so that the reason why it is none should be told.
_DOUBTFUL_TIME = re.compile(r"\d+:\d\d|[\d.,]+ ?(m|m?s|h|min)")
_DIMENSIONS = re.compile(r"\b[1-4]d\b", re.IGNORECASE)
_SAYS_DURATION = {"t", "took", "takes", "cost", "weight", "work"}
# Words before a time that make it a limit, a period or a moment.
_NO_DURATION = re.compile(
    r"\b(time-? ?outs?|limit|deadline|ttl|sla|interval|period|every|each|per|after|before|until"
    r"|within|since|at|by|from|last|over|under|than|least|most|max(imum)?|min(imum)?)\W*$",
    re.IGNORECASE,
)
# What makes the time after it a part of a range, a sum, a product or a longer number.
_LEADS_ON = re.compile(
    r"((?<!\+)\+|[±×*/<>≤≥&…]|\.\.|[<>]=|\+/?-"
    r"|\b(to|or|and|plus|times)|\d ?(x|[,~–-]))\s*$",
    re.IGNORECASE,
)
_THOUSANDS = re.compile(r"\d{3}(?!\d)")
_MULTIPLIES = re.compile(r"[x×*] ?\d+|\d+ ?([x×]|times)|(per |each\b|/).*", re.IGNORECASE)


class _Phrase(NamedTuple):
    """A line, a field of a record, or whatever stands in brackets."""

    text: str
    words: str
    time: str = ""  # What follows the words, if that is a time or a bare number.

    @property
    def says_duration(self) -> bool:
        field = field_of(self.words)
        return self.words.lower() in _SAYS_DURATION or bool(field and field.role == "duration")

    @property
    def is_plain(self) -> bool:
        """Whether it is a whole time, after nothing but a name."""
        lead = self.text.removesuffix(self.time)
        split_number = lead.rstrip()[-1:].isdigit() and _THOUSANDS.match(self.time)
        is_partial = split_number or _LEADS_ON.search(lead) or _mentions_time(lead)
        return bool(self.time) and not is_partial and not _NO_DURATION.search(lead)


class LabelReader:
    """Reads the labels of one graph. `unit` is that of bare numbers, if the graph states one."""

    def __init__(self, labels: Iterable[str], unit: float | None) -> None:
        self.unit = unit
        # `2d` may count dimensions, unless some label has days that cannot, such as `10d`.
        times = (part.time for label in labels for part in _parts(label, counts_days=True))
        self.counts_days = any(
            re.fullmatch(r"[\d.]+d", time) and not _DIMENSIONS.fullmatch(time) for time in times
        )

    def name(self, label: str) -> str:
        return next((part.words for part in _parts(label, self.counts_days) if part.words), "")

    def duration(
        self, label: str, node: str = "", *, named: bool = True, bare: bool = True
    ) -> float | None:
        """None if the label holds no time, and an error if it holds one that is not clear.

        The duration may follow a name only if `named`, and be a bare number only if `bare`.
        """
        # A label may repeat the node's id, which may be a number.
        parts = [part for part in _parts(label, self.counts_days) if part.time != node or not node]
        timed = [part for part in parts if part.time and part.says_duration]
        is_clear = not any(_MULTIPLIES.fullmatch(part.text) for part in parts)
        if not timed:
            if not (timed := [part for part in parts if self._holds_time(part)]):
                return None
            timed = [part for part in timed if not self._is_aside(part, parts[0])]
            # After words on a later line, as in `startup 5s`, a time may be just some detail.
            is_clear &= any(not part.words or (named and part is parts[0]) for part in timed)
            is_clear &= all(p.is_plain and (bare or bare_number(p.time) is None) for p in timed)
        if is_clear and len(times := set(map(self._time, timed))) == 1:
            return times.pop()
        problem = "holds several times" if is_clear else "may or may not give its duration"
        raise InputError(
            f'Its label {quoted(label)} {problem}. State the duration, as in duration="5s", or '
            "duration=0 for none."
        )

    def _holds_time(self, part: _Phrase) -> bool:
        if part.time and (self.unit or bare_number(part.time) is None):
            return True
        return _mentions_time(part.words)

    def _is_aside(self, part: _Phrase, first: _Phrase) -> bool:
        """Whether it gives way to a clear time, as `timeout 9s`, `24h report` and `(2d)` do."""
        if not part.time:
            return part is first
        is_dimensions = _DIMENSIONS.fullmatch(part.time) and not self.counts_days
        return bool(is_dimensions or _NO_DURATION.search(part.words))

    def _time(self, part: _Phrase) -> float:
        field = field_of(part.words)
        return parse_duration(part.time, (field and field.unit) or self.unit)


def _parts(label: str, counts_days: bool) -> list[_Phrase]:
    label = re.sub(r"\(([1-4]D)\)", r"\1", label)
    texts = (" ".join(piece.split()) for piece in _BREAK.split(label))
    return [_split(text, counts_days) for text in texts if text]


def _split(text: str, counts_days: bool) -> _Phrase:
    for start in _NUMBER_BEGINS.finditer(text if len(text) <= _LONGEST_PART else ""):
        lead, time = text[: start.start()], text[start.start() :]
        is_bare = bare_number(time) is not None
        is_dimensions = _DIMENSIONS.fullmatch(time) and not (counts_days and time.islower())
        # In `step 2` the number is an index, and `fft 2d` does not take two days.
        if lead.rstrip()[-1:].isalnum() and (is_bare or is_dimensions):
            break
        if is_bare or _is_time(time) or _DOUBTFUL_TIME.fullmatch(time):
            return _Phrase(text, lead.rstrip(" :=~≈,-–"), time)
    return _Phrase(text, text)


def _mentions_time(text: str) -> bool:
    return any(map(unit_of, _QUANTITY.findall(_DIMENSIONS.sub("", text))))


def _is_time(text: str) -> bool:
    try:
        parse_time(text)
    except InputError:
        return False
    return True

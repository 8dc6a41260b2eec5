"""The .pcf file beside a trace, which names its event types and their values."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from simspt.formats.streams import whole_text

MAX_LABELS = 2**26
_TYPE = re.compile(r"\d+\s+(\d{1,18})\s+(.*)", re.ASCII)
_VALUE = re.compile(r"(-?\d{1,19})\s+(.*)", re.ASCII)
_SHORTENED = re.compile(r"\S*\.\.\S* \[(.*)\]|.{8}\.\..{8} \[(.*)\]")
_PLACE = re.compile(r"([1-9]\d{0,8}) \(([^,)]+)(?:, ([^)]+))?\)", re.ASCII)
_UNKNOWN = ("Unresolved", "_NOT_Found")


@dataclass(frozen=True)
class Labels:
    types: dict[int, str] = field(default_factory=dict)
    values: dict[tuple[int, int], str] = field(default_factory=dict)

    def function(self, event_type: int, value: int) -> str | None:
        """A function's whole name. Extrae writes a long one as `abbre..viated [whole]`."""
        label = self.values.get((event_type, value))
        found = _SHORTENED.fullmatch(label or "")
        return None if label in _UNKNOWN else (found[1] or found[2] if found else label)

    def place(self, event_type: int, value: int) -> tuple[str | None, int | None, str | None]:
        """The file, line and binary in a label such as `71 (balance.F90, epoch2d)`."""
        label = self.values.get((event_type, value), "")
        found = _PLACE.search(label.rpartition(" [")[2])
        return (found[2], int(found[1]), found[3]) if found else (None, None, None)


def labels_path(trace: Path) -> Path:
    plain = trace.with_suffix("") if trace.suffix.lower() == ".gz" else trace
    return plain.with_suffix(".pcf")


def read_labels(path: Path) -> Labels:
    """Several types may share one list of values, and a type may be defined twice."""
    labels, section = Labels(), ""
    sharing: list[int] = []
    for line in map(str.strip, whole_text(path, "a .pcf file", MAX_LABELS).splitlines()):
        if line[:1].isalpha():
            section = line
            sharing = sharing if section == "VALUES" else []
        elif section == "EVENT_TYPE" and (found := _TYPE.fullmatch(line)):
            sharing.append(int(found[1]))
            labels.types.setdefault(int(found[1]), found[2])
        elif section == "VALUES" and (found := _VALUE.fullmatch(line)):
            for event_type in sharing:
                labels.values.setdefault((event_type, int(found[1])), found[2])
    return labels

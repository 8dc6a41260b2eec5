"""Extra-P's inputs: repeated measurements of regions at points of a parameter space."""

import re
from pathlib import Path

from simspt.formats.extrap_experiment import ExtrapExperiment
from simspt.formats.extrap_json import read_json
from simspt.formats.extrap_text import read_lines
from simspt.formats.streams import blocks
from simspt.support.errors import InputError
from simspt.support.reading import decode
from simspt.support.units import format_size

MOST_BYTES = 64 << 20

_TEXT = re.compile(r"(?:\s|#[^\n\r]*+)*+PARAMETER\s", re.IGNORECASE)
# The keys may come in any order. A comment or a fence is let through, for the parser to name.
_JSON = re.compile(
    r'\s*[{\[/#`](?!.*"(?:workflow|schemaVersion|traceEvents)"\s*:)(?!"simspt")'
    r'.*?"(?:measurements|callpaths|parameter_value_pairs|params)"\s*:',
    re.DOTALL,
)


def is_extrap(path: Path) -> bool:
    if not path.is_file():
        return False
    head = next(blocks(path), b"")
    # Both forms begin in ASCII, whichever mark or zero bytes their encoding adds.
    start = head.replace(b"\0", b"").decode("ascii", errors="ignore")
    return bool(_TEXT.match(start) or _JSON.match(start))


def read_extrap(path: Path) -> ExtrapExperiment:
    """The text form, either JSON form or JSON Lines, plain or gzipped."""
    content = bytearray()
    for block in blocks(path):
        content += block
        if len(content) > MOST_BYTES:
            raise InputError(
                f"{path} is over the limit of {format_size(MOST_BYTES)} for an Extra-P file. "
                "Leave out the metrics that are not to be fitted."
            )
    text = decode(bytes(content))
    return (read_lines if _TEXT.match(text) else read_json)(text, path)

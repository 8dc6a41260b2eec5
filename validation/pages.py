"""Putting measured figures into the pages under docs/."""

import datetime
import os
import re
from pathlib import Path

from simspt.support.files import replacing


def rewrite(page: Path, part: str, text: str) -> None:
    """Put `text` between the page's two comments that name `part`."""
    begin, end = f"<!-- {part} -->\n", f"<!-- /{part} -->\n"
    before, _, rest = page.read_text().partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} has no place for {part}.")
    with replacing(page) as scratch:
        scratch.write_text(f"{before}{begin}{text}\n{end}{after}")


def provenance(command: str, seconds: float) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = models[0] if models else os.uname().machine
    return (
        f"Measured by `{command}` in {seconds:.0f} s on "
        f"{datetime.date.today()}, on {os.cpu_count()} cores of {processor}."
    )

"""What is known of a recording before it starts, kept beside its records."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from simspt import __version__
from simspt.support.errors import InputError
from simspt.support.masking import masked

_PROVENANCE = "simspt.json"


def leave_provenance(folder: Path, command: Sequence[str], parameters: Mapping[str, float]) -> None:
    """Written now, so that the records can be merged even if this process is killed."""
    facts: dict[str, Any] = {
        "simspt": __version__,  # First, as it is how the folder is recognised.
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "parameters": dict(parameters),
    }
    if command:
        facts |= {"command": masked(command)}
    try:
        (folder / _PROVENANCE).write_text(json.dumps(facts))
    except OSError as error:
        raise InputError(f"Cannot write in {folder.parent}: {error.strerror}.") from error


def read_provenance(folders: Sequence[Path]) -> dict[str, Any]:
    for path in (folder / _PROVENANCE for folder in folders):
        try:
            return dict(json.loads(path.read_text()))
        except FileNotFoundError:
            continue
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged. Delete it to merge without it.") from error
    return {}

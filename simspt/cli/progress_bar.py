"""Progress on standard error, for a terminal only and only once work has lasted a while."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING

from simspt.cli.output import WORKING, console, tell
from simspt.support.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_PATIENCE_S = 1.5


class ProgressBar:
    def __init__(self) -> None:
        self._is_wanted = sys.stderr.isatty()
        self._display: Progress | None = None
        self._stages: dict[str, TaskID] = {}
        self._timer: threading.Timer | None = None

    def announce(self, text: str) -> None:
        tell(text)

    def advance(self, label: str, done: int, total: int) -> None:
        if not self._is_wanted:
            return
        if self._display is None:
            self._display = _new_display()
            self._timer = threading.Timer(_PATIENCE_S, self._display.start)
            self._timer.daemon = True
            self._timer.start()
        if label not in self._stages:
            self._stages[label] = self._display.add_task(printable(label), total=total or None)
            self._hide_the_general()
        self._display.update(self._stages[label], completed=done)

    def finish(self, label: str) -> None:
        if self._display is None or self._timer is None or label not in self._stages:
            return
        self._display.remove_task(self._stages.pop(label))
        self._hide_the_general()
        if not self._stages:
            self._timer.cancel()
            self._timer.join()
            self._display.stop()
            self._display = None

    def _hide_the_general(self) -> None:
        """The command's own stage shows only while no other has more to say."""
        if self._display is not None and WORKING in self._stages:
            self._display.update(self._stages[WORKING], visible=len(self._stages) == 1)


def _new_display() -> Progress:
    from rich.progress import (
        BarColumn,
        Progress,
        TextColumn,
        TimeElapsedColumn,
        TimeRemainingColumn,
    )

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )

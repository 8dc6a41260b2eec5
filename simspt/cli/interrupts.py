"""Stopping promptly and tidily on Ctrl-C, and when a batch system or a closed terminal says so.

Python acts on a signal only between its own instructions, and one sort of a large run, one
kernel or the compiler can keep it away for long. So a thread stands by to end the process.
"""

import os
import signal
import threading
import time
from types import FrameType
from typing import NoReturn

from simspt.support.files import discard_unfinished
from simspt.support.progress import unsaid
from simspt.support.text import printable

_GRACE_S = 1.0
_SHOW_CURSOR = b"\r\x1b[K\x1b[?25h"  # A progress bar hides it.


def _terminate(number: int, _frame: FrameType | None) -> NoReturn:
    raise Terminated(number)


class Terminated(BaseException):
    """What KeyboardInterrupt is to SIGINT."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


def heed_signals() -> None:
    """For the rest of the process. Signals that are ignored, as under nohup, stay so."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _terminate)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_stand_by, args=(reader,), daemon=True).start()


def _stand_by(signals: int) -> None:
    while True:
        (number,) = os.read(signals, 1)
        # Other handlers pass the signal to a launched program, whose records are then gathered.
        if signal.getsignal(number) in (signal.default_int_handler, _terminate):
            break
    time.sleep(_GRACE_S)
    try:
        discard_unfinished()
        if os.isatty(2):
            os.write(2, _SHOW_CURSOR)
        for text in unsaid():
            os.write(2, f"{printable(text)}\n".encode())
    finally:
        os._exit(128 + number)

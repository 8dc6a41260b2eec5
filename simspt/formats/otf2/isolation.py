"""Running the OTF2 library in a child process: a garbled file can make it abort, crash or spin."""

import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn, TypeVar

Item = TypeVar("Item")

# The first item needs only the tiny anchor file, whose claimed counts the library loops over.
_CPU_SECONDS_AT_FIRST, _CPU_SECONDS_AN_ITEM = 1, 60


class CrashError(Exception):
    """The child died without a word."""


def isolated(items: Iterator[Item]) -> Iterator[Item]:
    """What a generator that has not started yields or raises, when run in a child."""
    reader, writer = Pipe(duplex=False)
    with warnings.catch_warnings():
        # Python warns of forks beside threads. The child takes none of their locks.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        reader.close()
        _serve(items, writer)
    writer.close()
    try:
        while (item := _receive(reader)) is not None:
            if isinstance(item, Exception):
                raise item
            yield item  # type: ignore[misc]
    finally:
        reader.close()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _receive(reader: Connection) -> object:
    try:
        return reader.recv()
    except (EOFError, OSError):
        raise CrashError from None


def _serve(items: Iterator[object], writer: Connection) -> NoReturn:
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The library prints its own stack of errors.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_AT_FIRST)
        for item in items:
            writer.send(item)
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_AN_ITEM)
        writer.send(None)
    except Exception as error:
        writer.send(error)
    finally:
        os._exit(0)

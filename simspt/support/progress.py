"""How long work tells a front end that it is alive or was cut short. It prints nothing itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Listener(Protocol):
    def advance(self, label: str, done: int, total: int) -> None: ...
    def finish(self, label: str) -> None: ...
    def announce(self, text: str) -> None: ...


listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_unsaid: list[Callable[[], str]] = []


def announce(text: str) -> bool:
    """Say something that the user should know before the result is ready, if anyone listens."""
    if current := listener.get():
        current.announce(text)
    return current is not None


@contextmanager
def stage(label: str, total: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done. A `total` of 0 means unknown."""
    current, done = listener.get(), 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if current:
            current.advance(label, done, total)

    advance(0)
    try:
        yield advance
    finally:
        if current:
            current.finish(label)


@contextmanager
def if_interrupted(words: Callable[[], str]) -> Iterator[None]:
    """Say `words` if a signal ends the block, even where the process cannot unwind."""
    _unsaid.append(words)
    try:
        yield
    except BaseException as ending:
        if not isinstance(ending, Exception):
            say_with(ending, words())
        raise
    finally:
        _unsaid.remove(words)


def say_with(ending: BaseException, text: str) -> None:
    """To the front end, or else in the traceback."""
    if text and not announce(text):
        ending.add_note(text)


def unsaid() -> list[str]:
    """For a process that is about to end without unwinding."""
    return [text for words in list(_unsaid) if (text := words())]

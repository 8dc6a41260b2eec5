"""What the user must be told if the work is interrupted, such as where its data is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from simspt.progress import announce

_unsaid: list[Callable[[], str]] = []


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

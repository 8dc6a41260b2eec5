"""The errors that simspt raises on purpose."""

import difflib
from collections.abc import Iterable


class SimsptError(Exception):
    """Base of every error that simspt explains in words."""

    exit_status = 1


class InputError(SimsptError, ValueError):
    """A file, option or value that cannot be used as given."""

    exit_status = 2


class DeadlockError(InputError):
    """A replay that can make no more progress."""


class ProgramError(SimsptError):
    """A launched program failed; its status becomes ours."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to end an error with: the nearest choice, or else all of them."""
    names = list(choices)
    near = difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(names)}."

"""Markers for Python programs. They import little, and do nothing unless simspt runs them."""

import os
from collections.abc import Callable
from contextlib import ContextDecorator

_BEGIN, _END, _FROM_PYTHON = 1, 2, 4  # As in probe/markers.c.


def _find_hook() -> Callable[[int, str], None] | None:
    if "SIMSPT_FOLDER" not in os.environ and "SIMSPT_INJECT" not in os.environ:
        return None
    import ctypes

    hook = getattr(ctypes.PyDLL(None), "simspt_mark", None)
    if hook is None:
        return None
    hook.argtypes, hook.restype = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t), None

    def mark(what: int, name: str) -> None:
        text = name.encode(errors="backslashreplace")
        hook(what | _FROM_PYTHON, text, len(text))

    return mark


_mark = _find_hook()


def _refuse(name: object) -> TypeError:
    return TypeError(f'A marker takes a name, as in simspt.region("solve"), not {name!r}.')


class region(ContextDecorator):  # noqa: N801
    """Make a block or a function a site: `with simspt.region("solve"):`, or as a decorator."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise _refuse(name)
        self.name = name

    def __enter__(self) -> None:
        if _mark:
            _mark(_BEGIN, self.name)

    def __exit__(self, *exception: object) -> None:
        if _mark:
            _mark(_END, self.name)


def point(name: str) -> None:
    """Make this place a site of no length, at which a delay can be put."""
    if not isinstance(name, str):
        raise _refuse(name)
    if _mark:
        _mark(_BEGIN | _END, name)

"""numba's cache of compiled kernels, made quicker to load and unable to fail a command."""

import pickle
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from simspt.errors import InputError
from simspt.files import cache_folder

_DAMAGED = (EOFError, pickle.UnpicklingError)


class _Cache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba's own method first imports its whole compiler, and scipy.linalg with it. That is
        # a third of a small command's time, and compiled code needs only the runtime.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except (OSError, *_DAMAGED):
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # A full disk or quota only costs the next run its wait.
            try:
                super().save_overload(signature, compiled)
            except _DAMAGED:
                self.flush()
                super().save_overload(signature, compiled)


def keep_on_disk(kernel: Any) -> None:
    """Beside the source, else in the home folder, else in a temporary one, else nowhere."""
    if not hasattr(kernel, "py_func"):  # NUMBA_DISABLE_JIT
        return
    try:
        kernel._cache = _Cache(kernel.py_func)
    except RuntimeError:
        with suppress(OSError, InputError, RuntimeError):
            numba.config.CACHE_DIR = str(cache_folder("kernels"))
            kernel._cache = _Cache(kernel.py_func)

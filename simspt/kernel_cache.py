"""Compiled kernels on disk.

numba's own cache watches only the file that a kernel is written in, and so keeps old code after a
helper or a constant has changed. It also loads whatever it finds, whoever wrote it.
"""

import hashlib
import os
import pickle
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from simspt.cache import cache_folder, caching, is_cached


class _DiskCache(NullCache):  # type: ignore[misc]
    """A full disk or a damaged file only costs a compilation."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba's own method first imports its whole compiler, and scipy.linalg with it. That is
        # a third of a small command's time, and compiled code needs only the runtime.
        rtsys.initialize(context)
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            if is_cached(path := self._file(signature, context.codegen())):
                return CompileResult._rebuild(context, *pickle.loads(path.read_bytes()))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # Addresses hold in one process only.
            with suppress(OSError), caching(self._file(signature, compiled.codegen)) as scratch:
                scratch.write_bytes(dumps(compiled._reduce()))

    def _file(self, signature: Any, codegen: Any) -> Path:
        name = f"{self._function.__module__}.{self._function.__qualname__}"
        variant = repr((signature, codegen.magic_tuple(), numba.config.BOUNDSCHECK))
        folder = cache_folder("kernels", _sources(), root=os.environ.get("NUMBA_CACHE_DIR"))
        return folder / f"{name}-{hashlib.sha256(variant.encode()).hexdigest()[:20]}"


@cache
def _sources() -> str:
    """Changes with any code that can end up in a kernel, and with the compiler."""
    digest = hashlib.sha256(repr((sys.version, numba.__version__, np.__version__)).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def keep_on_disk(kernel: Any) -> None:
    _sources()  # Read now, as an upgrade may replace them while this process runs.
    if hasattr(kernel, "py_func"):  # Not so under NUMBA_DISABLE_JIT.
        kernel._cache = _DiskCache(kernel.py_func)

"""The decorators for compiled kernels."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from simspt.kernel_cache import keep_on_disk
from simspt.progress import announce

Function = TypeVar("Function", bound=Callable[..., Any])


class _CompilingNote(event.Listener):  # type: ignore[misc]
    """Explains the wait, once. numba raises this event only when its cache has no answer."""

    said = False

    def on_start(self, compiling: Any) -> None:
        if not self.said and compiling.data["dispatcher"].py_func.__module__.startswith("simspt"):
            self.said = announce("Compiling simspt's kernels. Later runs will skip this wait.")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _CompilingNote())


def kernel(function: Function) -> Function:
    """Compile on first use, without the GIL or fast-math, and keep the result on disk."""
    return _cached(function)


def _cached(function: Function, **options: bool) -> Function:
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    keep_on_disk(compiled)
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """A helper of kernels."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))


def hot_kernel(function: Function) -> Function:
    """A kernel that makes no arrays, and so runs without counting references to them."""
    return _cached(function, _nrt=False)


def step(function: Function) -> Function:
    """A helper of hot kernels. LLVM inlines it, which compiles faster than `inlined` does."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(Function, numba.njit(forceinline=True, _nrt=False, **options)(function))

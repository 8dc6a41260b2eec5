"""The one decorator for compiled kernels."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from simspt.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, without the GIL or fast-math, and keep the result on disk."""
    return _cached(function)


def _cached(function: Function, **options: bool) -> Function:
    compile_cached = numba.njit(cache=True, nogil=True, error_model="numpy", **options)
    try:
        return cast(Function, compile_cached(function))
    except RuntimeError:  # Neither the install nor the home folder can be written.
        numba.config.CACHE_DIR = str(cache_folder("kernels"))
        return cast(Function, compile_cached(function))


def inlined(function: Function) -> Function:
    """A helper of kernels. Keep it in their file: numba's cache watches no other."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))


def hot_kernel(function: Function) -> Function:
    """A kernel that makes no arrays, and so runs without counting references to them."""
    return _cached(function, _nrt=False)


def step(function: Function) -> Function:
    """A helper of hot kernels. LLVM inlines it, which compiles faster than `inlined` does."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(Function, numba.njit(forceinline=True, _nrt=False, **options)(function))

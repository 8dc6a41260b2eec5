"""How kernels are compiled and kept. All use of numba's and llvmlite's internals is here.

pyproject.toml bounds numba's version for that reason.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import intrinsic

from simspt.support.cache import cache_folder, caching, is_cached
from simspt.support.progress import announce

Function = TypeVar("Function", bound=Callable[..., Any])

_CACHE_LINE = 64
_READ_DATA_AND_KEEP = 0, 3, 1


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


class _DiskCache(NullCache):  # type: ignore[misc]
    """numba's own cache watches only a kernel's own file, and loads what anybody wrote.

    A full disk or a damaged file only costs a compilation.
    """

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
    here = Path(__file__).parent
    # Kernels import nothing else that has a value; import-linter checks that.
    for path in (*sorted(here.glob("*.py")), here.parent / "graph" / "tables.py"):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def keep_on_disk(kernel: Any) -> None:
    _sources()  # Read now, as an upgrade may replace them while this process runs.
    if hasattr(kernel, "py_func"):  # Not so under NUMBA_DISABLE_JIT.
        kernel._cache = _DiskCache(kernel.py_func)


def _pointer_type(kind: Any) -> Any:
    if numba.config.BOUNDSCHECK:
        return kind
    if isinstance(kind, types.Array) and kind.ndim == 1 and kind.layout == "C":
        return types.CPointer(kind.dtype)
    if isinstance(kind, types.BaseTuple):
        named = getattr(kind, "instance_class", None)
        return types.BaseTuple.from_types(list(map(_pointer_type, kind)), named)
    return kind


@intrinsic  # type: ignore[untyped-decorator]
def unchecked(typing: Any, value: Any) -> Any:
    """In a kernel: `value` with each flat array, also inside tuples, as a pointer.

    numba checks every index for being negative, and passes seven words for each array. The event
    loops cannot afford either. A pointer has no length and no negative indices, and lives only
    as long as its array. Under NUMBA_BOUNDSCHECK arrays stay arrays.
    """

    def convert(context: Any, builder: Any, kind: Any, held: Any) -> Any:
        wanted = _pointer_type(kind)
        if wanted == kind:
            return held
        if isinstance(kind, types.Array):
            return context.make_array(kind)(context, builder, held).data
        parts = enumerate(kind)
        items = [convert(context, builder, k, builder.extract_value(held, n)) for n, k in parts]
        return context.make_tuple(builder, wanted, items)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return convert(context, builder, value, arguments[0])

    return _pointer_type(value)(value), generate


@intrinsic  # type: ignore[untyped-decorator]
def prefetch_after(typing: Any, pointer: Any, index: Any) -> Any:
    """In a kernel: start to load the cache line after that of `pointer[index]`. It cannot fault."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if numba.config.BOUNDSCHECK:
            return
        item = builder.gep(arguments[0], [arguments[1]])
        address = cgutils.pointer_add(builder, item, _CACHE_LINE, cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(prefetch, [address, *map(cgutils.int32_t, _READ_DATA_AND_KEEP)])

    return types.void(pointer, index), generate

"""Bare pointers for the innermost loops.

numba checks every index for being negative, and passes seven words for each array. The event
loops cannot afford either.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_CACHE_LINE = 64
_READ_DATA_AND_KEEP = 0, 3, 1


def _pointer_type(kind: Any) -> Any:
    if isinstance(kind, types.Array) and kind.ndim == 1 and kind.layout == "C":
        return types.CPointer(kind.dtype)
    if isinstance(kind, types.BaseTuple):
        named = getattr(kind, "instance_class", None)
        return types.BaseTuple.from_types(list(map(_pointer_type, kind)), named)
    return kind


@intrinsic  # type: ignore[untyped-decorator]
def unchecked(typing: Any, value: Any) -> Any:
    """In a kernel: `value` with each flat array, also inside tuples, as a pointer.

    A pointer has no length and no negative indices, and lives only as long as its array.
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
        item = builder.gep(arguments[0], [arguments[1]])
        address = cgutils.pointer_add(builder, item, _CACHE_LINE, cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(prefetch, [address, *map(cgutils.int32_t, _READ_DATA_AND_KEEP)])

    return types.void(pointer, index), generate

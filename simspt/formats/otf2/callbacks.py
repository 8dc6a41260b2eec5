"""Event callbacks in machine code, since calls into Python would take 50 times as long.

They are built with LLVM, which numba brings, so no C compiler is needed. Each appends one row
to a buffer. Its user data points to the address of the next free row.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba.core.codegen import initialize_llvm

from simspt.formats.otf2.records import FIELDS, LAYOUTS, Field

ROW_WORDS = Field.FIRST + FIELDS

_WORD, _INT = ir.IntType(64), ir.IntType(32)
_CURSOR = _WORD.as_pointer().as_pointer()
# Location, time, position, user data and attributes come before a record's own fields.
_COMMON = (_WORD, _WORD, _WORD, _CURSOR, _WORD.as_pointer())


def callback_addresses(names: Sequence[str]) -> list[int]:
    """For each kind of record, a callback that writes its index in `names` as the kind."""
    engine = _compiled(tuple(names))
    return [engine.get_function_address(name) for name in names]


@cache  # Which also keeps the code alive.
def _compiled(names: tuple[str, ...]) -> Any:
    module = ir.Module()
    module.triple = binding.get_process_triple()
    for kind, name in enumerate(names):
        _define(module, name, kind, LAYOUTS.get(name, ()))
    initialize_llvm()
    machine = binding.Target.from_triple(module.triple).create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine


def _define(module: Any, name: str, kind: int, layout: Sequence[int]) -> None:
    # C lets a function leave out the trailing arguments that it does not use.
    signature = ir.FunctionType(_INT, [*_COMMON, *map(ir.IntType, layout)])
    function = ir.Function(module, signature, name)
    _, time, _, cursor, _, *fields = function.args
    code = ir.IRBuilder(function.append_basic_block())
    row = code.load(cursor)
    for column, value in enumerate([time, _WORD(kind), *fields]):
        code.store(code.zext(value, _WORD), code.gep(row, [_INT(column)]))
    code.store(code.gep(row, [_INT(int(ROW_WORDS))]), cursor)
    code.ret(_INT(0))  # OTF2_CALLBACK_SUCCESS

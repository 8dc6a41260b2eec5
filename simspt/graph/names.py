"""Names from recorded programs are bytes, which need not be text in any encoding."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_SURROGATE = re.compile("[\ud800-\udfff]")


def legible(value: _Value) -> _Value:
    r"""`value`, with each byte that is not UTF-8 spelled as `\xe9` in all the text that it holds.

    Python carries such bytes as lone surrogates, which no file, table or page can take.
    """
    result: Any = value
    if isinstance(value, str):
        result = value if value.isascii() else _SURROGATE.sub(_spelled, value)
    elif isinstance(value, Mapping):
        result = {legible(key): legible(item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        result = type(value)(map(legible, value))
    return result  # type: ignore[no-any-return]


def _spelled(surrogate: re.Match[str]) -> str:
    code = ord(surrogate[0])
    return f"\\x{code & 0xFF:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"

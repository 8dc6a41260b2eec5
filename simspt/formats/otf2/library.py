"""The few calls into the OTF2 library, whose binary comes with the `otf2` wheel."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_uint8, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from simspt.formats.otf2.callbacks import ROW_WORDS, callback_addresses
from simspt.formats.otf2.records import LAYOUTS
from simspt.support.arrays import Array
from simspt.support.errors import InputError

_ROWS_AT_ONCE = 2**16
_REF = c_uint32
# The leading fields of the definitions that are used.
_DEFINITIONS: dict[str, tuple[Any, ...]] = {
    "ClockProperties": (c_uint64,),
    "String": (_REF, c_char_p),
    "Region": (_REF, _REF, _REF, _REF, c_uint8, c_uint8, c_uint32, _REF, c_uint32),
    "CallingContext": (_REF, _REF),
    "LocationGroup": (_REF, _REF, c_uint8, _REF),
    "Location": (c_uint64, _REF, c_uint8, c_uint64, _REF),
    "Group": (_REF, _REF, c_uint8, c_uint8, c_uint32, c_uint32, POINTER(c_uint64)),
    "Comm": (_REF, _REF, _REF),
    "InterComm": (_REF, _REF, _REF, _REF),
}
RawDefinitions = dict[str, list[tuple[Any, ...]]]


class LibraryError(Exception):
    """The library's own words for what went wrong."""


class Library:
    """One archive, opened by `open`. The end of the process closes it."""

    def __init__(self, anchor: Path) -> None:
        try:
            import _otf2
        except ImportError:
            raise InputError(
                f"{anchor} is an OTF2 trace, which needs an extra: pip install 'simspt[otf2]'"
            ) from None
        self._binary, self._anchor = _otf2.Config.conf.lib, anchor
        known = re.findall(r"\bEvtReaderCallbacks_Set(\w+)Callback\b", " ".join(dir(_otf2)))
        self.record_names = [*LAYOUTS, *(name for name in known if name not in LAYOUTS)]
        addresses = zip(self.record_names, callback_addresses(self.record_names), strict=True)
        self._addresses = {name: address for name, address in addresses if name in known}

    def open(self) -> None:
        self._reader = self._new("Reader_Open", os.fsencode(self._anchor))
        self._call("Reader_SetSerialCollectiveCallbacks", self._reader)

    def creator(self) -> str:
        text = c_char_p()
        self._call("Reader_GetCreator", self._reader, byref(text))
        return (text.value or b"").decode(errors="replace")

    def definitions(self) -> RawDefinitions:
        found: RawDefinitions = {name: [] for name in _DEFINITIONS}
        callbacks, alive = self._new("GlobalDefReaderCallbacks_New"), []
        for name, fields in _DEFINITIONS.items():
            alive.append(ctypes.CFUNCTYPE(c_int, c_void_p, *fields)(_collector(name, found[name])))
            self._call(f"GlobalDefReaderCallbacks_Set{name}Callback", callbacks, alive[-1])
        source = self._new("Reader_GetGlobalDefReader", self._reader)
        self._call("Reader_RegisterGlobalDefCallbacks", self._reader, source, callbacks, None)
        self._call("Reader_ReadAllGlobalDefinitions", self._reader, source, byref(c_uint64()))
        return found

    def select(self, locations: list[int]) -> None:
        for location in locations:
            self._call("Reader_SelectLocation", self._reader, c_uint64(location))
        self._call("Reader_OpenDefFiles", self._reader)
        self._call("Reader_OpenEvtFiles", self._reader)
        self._callbacks = self._new("EvtReaderCallbacks_New")
        for name, address in self._addresses.items():
            self._call(f"EvtReaderCallbacks_Set{name}Callback", self._callbacks, c_void_p(address))

    def apply_local_definitions(self, location: int) -> None:
        """They hold the location's clock offsets and its own numbering of regions."""
        source = self._new("Reader_GetDefReader", self._reader, c_uint64(location))
        self._call("Reader_ReadAllLocalDefinitions", self._reader, source, byref(c_uint64()))
        self._call("Reader_CloseDefReader", self._reader, source)

    def events(self, location: int) -> Iterator[Array]:
        """Blocks of rows. Each is overwritten by the next."""
        rows = np.empty((_ROWS_AT_ONCE, ROW_WORDS), np.uint64)
        cursor, most, read = c_uint64(), c_uint64(_ROWS_AT_ONCE), c_uint64(_ROWS_AT_ONCE)
        source = self._new("Reader_GetEvtReader", self._reader, c_uint64(location))
        self._call(
            "Reader_RegisterEvtCallbacks", self._reader, source, self._callbacks, byref(cursor)
        )
        while read.value == _ROWS_AT_ONCE:
            cursor.value = rows.ctypes.data
            read_block = self._function("Reader_ReadLocalEvents", c_int)
            code = read_block(self._reader, source, most, byref(read))
            if filled := (cursor.value - rows.ctypes.data) // rows.strides[0]:
                yield rows[:filled]  # Even before an error, which can then name its record.
            self._check(code)
        self._call("Reader_CloseEvtReader", self._reader, source)

    def _function(self, name: str, returns: Any) -> Any:
        function = self._binary[f"OTF2_{name}"]
        function.restype = returns
        return function

    def _call(self, name: str, *arguments: Any) -> None:
        self._check(self._function(name, c_int)(*arguments))

    def _check(self, code: int) -> None:
        if code:
            raise LibraryError(self._function("Error_GetDescription", c_char_p)(code).decode())

    def _new(self, name: str, *arguments: Any) -> c_void_p:
        if not (address := self._function(name, c_void_p)(*arguments)):
            raise LibraryError("The OTF2 library cannot open it")
        return c_void_p(address)


def _collector(name: str, rows: list[tuple[Any, ...]]) -> Callable[..., int]:
    def collect(_: int, *fields: Any) -> int:
        if name == "Group":  # The members last only as long as this call.
            *fields, count, members = fields  # type: ignore[assignment]
            fields = (*fields, np.frombuffer(ctypes.string_at(members, 8 * count), np.int64))
        rows.append(fields)
        return 0

    return collect

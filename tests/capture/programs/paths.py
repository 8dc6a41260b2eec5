"""Python that calls native code, which calls Python."""

import ctypes
import os
import time
import zlib

DATA = os.urandom(100_000)


def pack():
    zlib.compress(DATA)  # packs


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
def compare(_one, _other):
    return sum(range(20_000)) % 1


def step():
    pack()
    ctypes.CDLL(None).qsort(ctypes.create_string_buffer(4), 4, 1, compare)  # sorts


end = time.process_time() + 0.2
while time.process_time() < end:
    step()

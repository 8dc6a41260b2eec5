"""C++ symbols as their authors wrote them."""

import re
import shutil
import subprocess
from collections.abc import Iterable

_MANGLED = re.compile(r"_Z\S{1,8000}")
_NAMES_AT_ONCE = 200


def demangled(names: Iterable[str]) -> dict[str, str]:
    """The readable form of each name. Without `c++filt`, that is the name itself."""
    readable = {name: name for name in names}
    mangled = sorted(filter(_MANGLED.fullmatch, readable)) if shutil.which("c++filt") else []
    # On standard input, c++filt takes a letter outside ASCII for the end of a name.
    for first in range(0, len(mangled), _NAMES_AT_ONCE):
        batch = mangled[first : first + _NAMES_AT_ONCE]
        done = subprocess.run(
            ["c++filt", *batch], capture_output=True, text=True, errors="backslashreplace"
        )
        if not done.returncode:
            readable.update(zip(batch, done.stdout.splitlines(), strict=False))
    return readable

"""From the symbols that compilers make up to the names in the source."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from simspt.support.text import demangled

FORTRAN_FILE = re.compile(r"\.f(or|tn|pp|\d\d)?$", re.IGNORECASE)
FORTRAN_PROGRAMS = ("MAIN__", "MAIN_", "_QQmain")
UNNAMED_OUTLINE = re.compile(r"\.omp[_.]|__omp_outlined__")  # Before 17, Clang names no parent.

# What a compiler adds to the names of the copies and pieces that it makes of a function.
_CLONE = re.compile(r"(\.(constprop|isra|part|cold|lto_priv|localalias|llvm)(\.\d+)?)+$")
_VARIANT = re.compile(
    r"(?<=\w)(\.(\d+|__uniq|specialized|simdclone|resolver|default|arch_\w+|(avx|sse|fma)\w*|[AVZ]))+$"
)
_OUTLINES = (
    re.compile(r"(.+?)\.(?:_omp_(?:cpy)?fn\.|omp_outlined|\.?omp_par|extracted|DIR\.OMP\.).*"),
    re.compile(r"L_(\w+?)_\d+__(?:par_(?:region|loop|section)|tree_reduce|task)[\d_.]+"),  # Intel
    re.compile(r"__nv_(\w+?)_F\d+L\d+_\d+_?"),  # NVIDIA
)
# The module, if any, and the procedure. One that another contains goes by its own name.
_FORTRAN = (
    re.compile(r"__(\w+?)(?:\.\w+)?_MOD_(\w+)"),  # GCC
    re.compile(r"_Q(?:M([a-z0-9_]+))?(?:[SF][a-z0-9_]*)*P([a-z0-9_]+)"),  # Flang
    re.compile(r"(?:([a-z]\w*?)_mp_)?(?:[a-z]\w*_IP_|MAIN_+IP_)([a-z]\w*)_"),  # Intel
    re.compile(r"([a-z]\w*?)(?:\.\w+)?_mp_([a-z]\w*)_"),
)
_EXTERNAL = re.compile(r"[a-z](\w*[a-z0-9])?_")
_OTHER_LANGUAGE = re.compile(r"\.(c|cc|cpp|cxx|cu|h|hh|hpp|rs)$", re.IGNORECASE)
_HASHES = re.compile(r"::h[0-9a-f]{16}$|(?<=\w)\[[0-9a-f]{4,16}\]|\[abi:\w+\]|^__GI_|@@?\w[\w.]*$")


class SourceName(NamedTuple):
    name: str
    aliases: tuple[str, ...] = ()  # What other tools call it, such as `dgemm_`.
    is_outlined: bool = False  # It is the body of an OpenMP construct in that function.


def parent_symbol(symbol: str) -> str:
    """That of the function which a copy, a piece or an outlined body was made of."""
    whole = _CLONE.sub("", symbol)
    found = next(filter(None, (form.fullmatch(whole) for form in _OUTLINES)), None)
    return _VARIANT.sub("", _CLONE.sub("", found[1] if found else whole))


def source_names(
    symbols: Iterable[tuple[str, str | None]],
) -> dict[tuple[str, str | None], SourceName]:
    """For each symbol, given with its source file if that is known."""
    forms = {
        (symbol, file): (_CLONE.sub("", symbol), parent_symbol(symbol)) for symbol, file in symbols
    }
    plain = demangled({form for pair in forms.values() for form in pair})
    names = {}
    for (symbol, file), (own, parent) in forms.items():
        name = _as_written(plain[parent], file)
        # The first is the name under which earlier versions showed it.
        aliases = [_without_module_mark(plain[own], file), *[own] * (plain[own] == own)]
        is_outlined = bool(UNNAMED_OUTLINE.match(own)) or any(f.fullmatch(own) for f in _OUTLINES)
        others = tuple(dict.fromkeys(alias for alias in aliases if alias != name))
        names[symbol, file] = SourceName(name, others, is_outlined)
    return names


def _as_written(name: str, file: str | None) -> str:
    if name in FORTRAN_PROGRAMS:
        return "main"
    if not _OTHER_LANGUAGE.search(file or ""):
        if found := next(filter(None, (form.fullmatch(name) for form in _FORTRAN)), None):
            return "::".join(filter(None, found.groups()))
        if _EXTERNAL.fullmatch(name) or (FORTRAN_FILE.search(file or "") and name.endswith("_")):
            return name[:-1]
    return _HASHES.sub("", name)


def _without_module_mark(name: str, file: str | None) -> str:
    if in_module := re.fullmatch(r"__(\w+?)_MOD_(\w+)", name):
        return f"{in_module[1]}::{in_module[2]}"
    is_external = FORTRAN_FILE.search(file or "") and not name.endswith("__")
    return name.removesuffix("_") if is_external else name

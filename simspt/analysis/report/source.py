"""A few lines of a loop's source, if the file at hand plausibly is the one that was recorded.

A run may come from somebody else, who can name any path in it, and a report gets sent on. So the
path only says where to look. The file must be source code that defines the function and has a loop
on that line, and no line outside that loop is given out.
"""

import os
import re
import socket
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from simspt.graph.sites import Site

_FORTRAN = (".f", ".for", ".ftn", ".f77", ".f90", ".f95", ".f03", ".f08")
_C = (".c", ".cc", ".cpp", ".cxx", ".c++", ".h", ".hh", ".hpp", ".hxx", ".inl", ".tcc", ".tpp")
_SUFFIXES = (*_FORTRAN, *_C, ".cu", ".cuh", ".hip", ".rs", ".py", ".pyx")
_LARGEST_FILE = 2**22
_LONGEST_LOOP = 400  # Lines.
_LONGEST_PATH = 40  # Folders.
_SLACK_S = 2  # A recording's date has whole seconds.
_LOOP = re.compile(r"^[^\"'#/!]*\b(for|while|do|loop|forall|where)\b", re.I)
_DIRECTIVE = re.compile(r"\s*(#\s*pragma |!\$)omp ", re.IGNORECASE)
_BRACKETED = re.compile(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}")
_LABEL = re.compile(r"^[ \d]*\d(?= )")
# None of these ends a loop. Nested loops are often written one below the other.
_NOT_A_STATEMENT = re.compile(r"\s*($|[{#!]|//|/\*|for\b|do\b)|[cC*]\s", re.IGNORECASE)


class SourceLines(NamedTuple):
    path: Path
    lines: dict[int, str]  # The loop, by line number.


class SourceFinder:
    """It looks at the recorded path if this is the recorded host, and below two folders."""

    def __init__(self, provenance: Mapping[str, Any], run: str | None) -> None:
        self._is_same_host = socket.gethostname() in str(provenance.get("host")).split(", ")
        self._recorded_at = float("inf")
        with suppress(ValueError, OverflowError):
            self._recorded_at = datetime.fromisoformat(str(provenance.get("date"))).timestamp()
        folders = [Path.cwd(), *([Path(run).resolve().parent] if run else [])]
        # From the home folder or above it, a path could lead into any project.
        self._folders = [f for f in dict.fromkeys(folders) if not Path.home().is_relative_to(f)]

    def loop(self, site: Site) -> SourceLines | None:
        if not (site.file and site.line and site.function):
            return None
        recorded = PurePath(os.path.normpath(site.file))
        if recorded.suffix.lower() not in _SUFFIXES:
            return None
        for path in self._candidates(recorded):
            with suppress(OSError, ValueError, RuntimeError):  # Unreadable, no text, or a circle.
                lines = self._read(path, recorded)
                if lines and _is_loop_of(lines, site.line, site.function, recorded):
                    return SourceLines(path, _body(lines, site.line))
        return None

    def _candidates(self, recorded: PurePath) -> Iterator[Path]:
        if self._is_same_host and recorded.is_absolute():
            yield Path(recorded)
        parts = [part for part in recorded.parts[-_LONGEST_PATH:] if part not in ("/", "//", "..")]
        for first in range(len(parts)):
            for folder in self._folders:
                path = folder.joinpath(*parts[first:])
                if "\0" not in str(path) and Path(os.path.realpath(path)).is_relative_to(folder):
                    yield path

    def _read(self, path: Path, recorded: PurePath) -> list[str] | None:
        real = path.resolve(strict=True)
        in_use = {part for folder in self._folders for part in folder.parts}
        is_hidden = any(part.startswith(".") and part not in in_use for part in real.parts)
        if real.name != recorded.name or is_hidden or not real.is_file():
            return None
        with os.fdopen(os.open(real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            status = os.fstat(file.fileno())
            # A copy is as new as the copying, so only the original's time shows an edit.
            is_edited = (
                real == Path(os.path.realpath(recorded))
                and status.st_mtime > self._recorded_at + _SLACK_S
            )
            if is_edited or not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
                return None
            content = file.read(_LARGEST_FILE)
        return None if b"\0" in content else content.decode(errors="replace").split("\n")


def _is_loop_of(lines: list[str], head: int, function: str, file: PurePath) -> bool:
    """Whether `function` begins above the line `head`, and a loop on it."""
    if not 0 < head <= len(lines):
        return False
    name, above = function[:1000], "\n".join(lines[:head])
    while _BRACKETED.search(name):
        name = _BRACKETED.sub(" ", name)
    # The last word may be that of a lambda, which the source does not spell.
    words = "|".join(re.findall(r"\b(?!const\b)[A-Za-z_]\w*", name)[-2:]) or "(?!)"
    if file.suffix.lower() in _FORTRAN:  # Any statement about arrays is a loop there.
        program = r"|^\s*program\b" * name.lower().startswith("main")
        begins = rf"\b(subroutine|function|program)\s+({words})\b{program}"
        return bool(re.search(begins, above, re.IGNORECASE | re.MULTILINE))
    is_defined = re.search(rf"\b(?!(?:for|while|if|switch)\b)({words})\s*[(<]", above)
    is_head = any(map(_LOOP.search, lines[max(head - 2, 0) : head]))
    return bool(is_defined and (is_head or _DIRECTIVE.match(lines[head - 1])))


def _body(lines: list[str], head: int) -> dict[int, str]:
    """From the head to where the indentation returns to that of the head."""
    code = [
        _LABEL.sub(lambda label: " " * len(label[0]), line.expandtabs())
        for line in lines[head - 1 : head - 1 + _LONGEST_LOOP]
    ]
    depths = [len(line) - len(line.lstrip()) for line in code]
    statements = [at for at in range(1, len(code)) if not _NOT_A_STATEMENT.match(code[at])]
    depth = depths[int(len(code) > 1 and bool(_DIRECTIVE.match(code[0])))]
    end = next((at for at in statements if depths[at] <= depth), len(code))
    closes = end < len(code) and re.match(r"\s*(\}|end ?do|continue)", code[end], re.I)
    last = head + end - (not closes)
    return {n: lines[n - 1].expandtabs().rstrip() for n in range(head, last + 1)}

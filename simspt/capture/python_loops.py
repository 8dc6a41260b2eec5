"""The `for` and `while` statements of Python's source files."""

import ast
import warnings
from collections import Counter
from pathlib import Path

_MOST_BYTES = 400_000  # Of source, in the files that most samples lie under.


def loops_by_file(weights: Counter[str]) -> dict[str, list[range]]:
    """The lines of each loop, outer loops first. A file that cannot be read has none."""
    found, size = {}, 0
    for file, _ in weights.most_common():
        try:
            if size < _MOST_BYTES and Path(file).is_file():
                size += len(source := Path(file).read_bytes())
                found[file] = _loops_in(source)
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
    return found


def _loops_in(source: bytes) -> list[range]:
    with warnings.catch_warnings(action="ignore"):  # They are about the user's code.
        nodes = ast.walk(ast.parse(source))
    return [
        range(node.lineno, (node.body[-1].end_lineno or node.lineno) + 1)
        for node in nodes
        if isinstance(node, ast.For | ast.AsyncFor | ast.While)
    ]

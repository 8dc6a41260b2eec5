"""What ends a loop of Python, read from its source. Nothing in that is run."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from simspt.capture.python_loops import syntax_tree
from simspt.capture.records import PythonPlace
from simspt.capture.wait_loops.repeats import LoopExit

_LARGEST_FILE = 1 << 22
_NAPS = re.compile(r"_?sleep|wait\w*|join|get|acquire|result|select")
_CLOCKS = re.compile(r"_?(time|monotonic|perf_counter|process_time)(_ns)?|(utc)?now|Wtime")
_OBSERVES = re.compile(
    r"is_\w+|isfile|isdir|exists|done|ready|running|poll|empty|full|qsize|locked|active_\w+"
    r"|len|any|all|sum|min|max|bool|int|float|round|values|items|keys|getattr|hasattr"
)
_REPORTS = re.compile(r"print|write|flush|format|debug|info|warning|suppress|release")
_TAKES = re.compile(r"pop\w*|remove|discard|append|add|next|read\w*")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)

_SourceLoop = ast.While | ast.For


class PythonSources:
    def __init__(self) -> None:
        self._parsed, self._functions = cache(_parsed), cache(_functions)

    def exit_of(self, place: PythonPlace, *, naps: bool) -> LoopExit:
        """A place with the first line of its function stands for any loop in that."""
        function = self._function(place)
        loops = [node for node in _within(function) if isinstance(node, _SourceLoop)]
        if around := [loop for loop in loops if _holds(loop, place.line)]:
            if not naps:
                return max(_exit(loop, naps) for loop in around)
            loops = [max(around, key=lambda loop: loop.lineno)]
        elif function is None or place.line > getattr(function, "lineno", 1):
            loops = []
        elif naps:
            nappers = [loop for loop in loops if any(map(_NAPS.fullmatch, _called([loop])))]
            loops = [loop for loop in nappers if set(nappers).isdisjoint(_within(loop))]
        exits = {_exit(loop, naps) for loop in loops} or {LoopExit.UNKNOWN}
        return exits.pop() if len(exits) == 1 else LoopExit.UNKNOWN

    def decides_a_loop(self, place: PythonPlace) -> bool:
        """Whether that line is part of a test that can end one."""
        loops = (node for node in _within(self._function(place)) if isinstance(node, _SourceLoop))
        return any(_holds(test, place.line) for loop in loops for test in _tests(loop))

    def _function(self, place: PythonPlace) -> ast.AST | None:
        module = self._parsed(place.file)
        names = [name for name in place.function.split(".") if not name.startswith("<")]
        if module is None or place.function == "<module>":
            return module
        around = [
            node
            for node in self._functions(module)
            if names[-1:] in ([], [node.name])  # A comprehension has no name of its own.
            if any(_holds(part, place.line) for part in (node, *node.decorator_list))
        ]
        return around[-1] if around else None if names else module


def _parsed(file: str) -> ast.Module | None:
    try:
        if not Path(file).is_file() or Path(file).stat().st_size > _LARGEST_FILE:
            return None
        return syntax_tree(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _functions(module: ast.Module) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    statements = _within(module, (ast.expr,))
    return [each for each in statements if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]


def _holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _within(node: ast.AST | None, apart: tuple[type, ...] = _SCOPES) -> list[ast.AST]:
    """All below `node`, but nothing below those that stand `apart`."""
    found = list(ast.iter_child_nodes(node)) if node else []
    for each in found:
        found += () if isinstance(each, apart) else ast.iter_child_nodes(each)
    return found


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _called(nodes: Iterable[ast.AST]) -> set[str]:
    return {_name(part) for node in nodes for part in ast.walk(node) if isinstance(part, ast.Call)}


def _tests(loop: _SourceLoop) -> Iterator[ast.expr]:
    if isinstance(loop, ast.While):
        yield loop.test
    for node in _within(loop, (*_SCOPES, ast.While, ast.For)):
        if isinstance(node, ast.If) and any(
            isinstance(part, ast.Break | ast.Return) for part in (*node.body, *node.orelse)
        ):
            yield node.test


def _clauses(test: ast.expr) -> Iterator[ast.expr]:
    if isinstance(test, ast.BoolOp):
        yield from (clause for value in test.values for clause in _clauses(value))
    elif isinstance(test, ast.UnaryOp):
        yield from _clauses(test.operand)
    elif not isinstance(test, ast.Constant):
        yield test


def _variables(node: ast.AST) -> set[str]:
    """Such as `self.done`, without `self`. A method's object counts as a variable."""
    if isinstance(node, ast.Name | ast.Attribute):
        return {ast.unparse(node)}
    if isinstance(node, ast.Call):
        parts = [*ast.iter_child_nodes(node.func), *node.args]
    else:
        parts = list(ast.iter_child_nodes(node))
    return set().union(*map(_variables, parts))


def _changes(node: ast.AST) -> Iterator[tuple[set[str], ast.AST | None]]:
    """The variables that it changes, and their new value, or None if that follows from the old."""
    if isinstance(node, ast.Assign):
        yield from ((_variables(target), node.value) for target in node.targets)
    elif isinstance(node, ast.NamedExpr):
        yield _variables(node.target), node.value
    elif isinstance(node, ast.AugAssign | ast.For):
        yield _variables(node.target), None
    elif isinstance(node, ast.Delete):
        yield _variables(node), None
    elif isinstance(node, ast.Call) and _TAKES.fullmatch(_name(node)):
        yield _variables(node.func.value if isinstance(node.func, ast.Attribute) else node), None


def _exit(loop: _SourceLoop, naps: bool) -> LoopExit:
    exits = [_clause_exit(loop, clause) for test in _tests(loop) for clause in _clauses(test)]
    if max(exits, key=lambda each: each or 0, default=None) in (None, LoopExit.OWN):
        return LoopExit.OWN
    is_counted = isinstance(loop, ast.For) or LoopExit.OWN in exits
    called = _called([loop])
    blocks = len([*filter(_NAPS.fullmatch, called)]) - naps + ("put" in called)
    has_lock = any(isinstance(node, ast.With) and not _only_looks(node) for node in _within(loop))
    if not naps and (blocks or has_lock):
        return LoopExit.OWN  # Work that comes in jobs.
    if not naps and (is_counted or LoopExit.ASKS in exits):
        return LoopExit.CAPPED if LoopExit.WATCHES in exits or _only_asks(loop) else LoopExit.OWN
    known = (_NAPS, _CLOCKS, _OBSERVES, _REPORTS)
    does_more = blocks > 0 or any(not any(each.fullmatch(n) for each in known) for n in called)
    return LoopExit.ASKS if is_counted or does_more or LoopExit.ASKS in exits else LoopExit.WATCHES


def _only_looks(held: ast.With) -> bool:
    changed = (name for node in _within(held) for names, _ in _changes(node) for name in names)
    is_local = all("." not in name for name in changed)
    steps = any(isinstance(node, ast.AugAssign) for node in _within(held))
    return is_local and not steps and all(map(_OBSERVES.fullmatch, _called(held.body)))


def _only_asks(loop: _SourceLoop) -> bool:
    """Whether a function that is told nothing can end it, as in `while not finished()`."""
    clauses = (clause for test in _tests(loop) for clause in _clauses(test))
    return any(isinstance(each, ast.Call) and not each.args for each in clauses)


def _clause_exit(loop: _SourceLoop, clause: ast.expr) -> LoopExit | None:
    """None for a deadline."""
    sometimes = (*_SCOPES, ast.If, ast.For, ast.While)
    always = {node for node in _within(loop, sometimes) if not isinstance(node, ast.For)} | {loop}
    changes = [(node, *each) for node in (loop, *_within(loop)) for each in _changes(node)]
    values: list[ast.AST] = [clause]
    found = LoopExit.WATCHES
    for value in values:
        for node, variables, new in changes:
            if not variables & _variables(value):
                continue
            is_step = new is None or (variables & _variables(new) and not _called([new]))
            if is_step and node in always:
                return LoopExit.OWN
            if is_step or new is value:
                found = LoopExit.ASKS
            elif new and new not in values:
                values.append(new)
    called = _called(values)
    if any(map(_CLOCKS.fullmatch, called)):
        return None
    return found if all(map(_OBSERVES.fullmatch, called)) else LoopExit.ASKS

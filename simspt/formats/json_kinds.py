"""Telling a WfFormat workflow from the other JSON that people hand over, by its keys."""
# ruff: noqa: E501

import json
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from simspt.formats.streams import CHUNK, blocks, whole_text
from simspt.support.errors import InputError
from simspt.support.reading import (
    MAX_NESTING,
    line_error,
    parse_nested,
    too_deep,
    without_byte_order_mark,
)

MAX_SEARCHED = 2**26  # The workflow must begin within this many bytes.

_TOKEN = re.compile(rb'"((?:[^"\\\n]++|\\.)*+)"?(?:\s*+(:)\s*+(?=(\[)?))?|([\[{])|([\]}])')
_DEEPEST_KEY = 4

USE_A_TRACE = "Give an OTF2 or Paraver trace, or make a run with simspt record."
LIST_THE_TASKS = "List the tasks with their durations in CSV or DOT."
# Sets of keys, one of which a kind of file has; what it is; and what to do with it.
_OTHER_KINDS = (
    ("traceEvents[]|[].ph", "a Chrome or Perfetto trace", USE_A_TRACE),
    ("measurements parameters[]|measurements[] parameters[]|callpaths[] parameters[]|params value|params value[]|parameters metric value", "Extra-P's JSON input", "Give it to simspt scale."),
    ("schema warnings[]", "a result that simspt printed with --json", "Give the run that it was made from."),
    ("format version plan", "the journal of simspt verify", "Give the run that it was made from."),
    ("format version study", "the journal of simspt sweep", "Give the run that it was made from."),
    ("nbformat|cells[].cell_type", "a Jupyter notebook", "Give a run, such as simspt record makes."),
    ("cwlVersion|on jobs|on[] jobs|workflow|workflow[]", "a workflow in another format than WfFormat", LIST_THE_TASKS),
    ("nodes[] links[]|nodes[] edges[]", "a graph in node-link JSON", LIST_THE_TASKS),
)  # fmt: skip
_UNKNOWN = "JSON that holds no run", "The only JSON that simspt reads is WfCommons' WfFormat."
_WORKFLOWS = "|".join(
    (
        "workflow.specification.tasks[]",
        "workflow.execution.tasks[]",
        "workflow.makespanInSeconds",
        *(
            f"workflow.{tasks}[]{sign}"
            for tasks in ("tasks", "jobs")
            for sign in (".runtime", ".runtimeInSeconds", ".parents[]", " workflow.makespan")
        ),
    )
)


def check_is_wfformat(path: Path) -> None:
    """Raise an error that says what else the JSON file is, unless it is a workflow."""
    with closing(blocks(path)) as source:
        stream = without_byte_order_mark(source)
        text = head = next(stream)
        text += b"".join(islice(stream, MAX_SEARCHED // CHUNK))
    keys: set[str] = set()
    # Only a file that may be a workflow is worth going through.
    for key in _keys(path, text if re.search(rb'"workflow"\s*:', text) else head):
        if key not in keys:
            keys.add(key)
            if key.startswith("workflow.") and _has(keys, _WORKFLOWS):
                return
    if len(text) == len(head) and b"schemaVersion" in head and b"workflow" in head:
        parse_json(path, whole_text(path))  # Damage may be what hides the keys.
    what, remedy = next((kind[1:] for kind in _OTHER_KINDS if _has(keys, kind[0])), _UNKNOWN)
    raise InputError(f"{path} is {what}; simspt does not read it as a run. {remedy}")


def _has(keys: set[str], choices: str) -> bool:
    return any(keys.issuperset(choice.split()) for choice in choices.split("|"))


def _keys(path: Path, text: bytes) -> Iterator[str]:
    """The paths of the outer keys, as in `workflow.tasks[].name`. The text may be cut short."""
    places, key = [""], ""
    for token in _TOKEN.finditer(text):
        name, colon, is_list, opening, closing_bracket = token.groups()
        if colon and len(places) <= _DEEPEST_KEY + 1:
            key = f"{places[-1]}.{name[:64].decode(errors='replace')}{'[]' * bool(is_list)}"
            yield (key := key.removeprefix("."))
        elif opening:
            places.append(key or places[-1] + "[]" * (opening == b"["))
            if len(places) > MAX_NESTING + 1:
                raise too_deep(path)
        elif closing_bracket and len(places) > 1:
            places.pop()
        key = key if colon else ""


def parse_json(path: Path, text: str) -> Any:
    try:
        return parse_nested(json.loads, text, path)
    except json.JSONDecodeError as error:
        problem = f"The JSON is damaged or cut short at column {error.colno}: {error.msg}."
        problem += " JSON allows no comments, single quotes or commas after a last item."
        raise line_error(path, error.lineno, problem) from None
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{path} holds a number of thousands of digits.") from None

"""A command's `--help`: options in groups, and an example that can be pasted."""

import inspect
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperOption

_EXAMPLE = "Example: "


def with_example_apart(docstring: str | None) -> str:
    """`docstring` with its example on a line of its own, which `\\b` keeps from being wrapped."""
    return inspect.cleandoc(docstring or "").replace(_EXAMPLE, "\b\nExample:\n  ")


class HelpPage(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [str(p.metavar) for p in self.params if isinstance(p, TyperArgument)]
        before = [name for name in arguments if not name.startswith("-- ")]
        return [*before, "[OPTIONS]", *arguments[len(before) :]]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperArgument):
                name = str(parameter.metavar).strip("[]").removeprefix("-- ")
                groups["Arguments"].append((name, _described(parameter)))
            elif isinstance(parameter, TyperOption) and (record := parameter.get_help_record(ctx)):
                group = groups.setdefault(parameter.rich_help_panel or "Options", [])
                group.append((record[0], _described(parameter)))
        for title, rows in groups.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _described(parameter: TyperArgument | TyperOption) -> str:
    text, default = parameter.help or "", parameter.default
    if parameter.required:
        return f"{text} Required." if isinstance(parameter, TyperOption) else text
    if default is None or isinstance(default, bool):
        return text
    return f"{text.removesuffix('.')} (default: {default})."

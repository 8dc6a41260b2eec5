"""The `simspt` command."""

import atexit
import gc
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from simspt import __version__
from simspt.cli import commands
from simspt.cli.help_page import HelpPage, with_example_apart
from simspt.cli.interrupts import Terminated, heed_signals
from simspt.cli.output import WORKING, tell
from simspt.cli.progress_bar import ProgressBar
from simspt.support import progress
from simspt.support.errors import InputError, SimsptError
from simspt.support.outputs import Output, check_output, guarding_inputs, note_input
from simspt.views.advice import advised

_FIRST = (
    *("demo", "record", "info", "sites", "screen", "predict", "sweep", "explain", "compare"),
    *("report", "verify", "stability", "scale", "calibrate", "machines"),
)


class _Command(HelpPage):
    @guarding_inputs()
    def invoke(self, ctx: Any) -> Any:
        _check_files(ctx.params)
        if self.name == "record":  # The terminal is its program's.
            return super().invoke(ctx)
        with progress.stage(WORKING):
            return super().invoke(ctx)


def _check_files(given: Mapping[str, Any]) -> None:
    """A table or a plot is written last, so its place is checked before the work."""
    for name in given.keys() - {"csv", "plot", "output"}:
        note_input(*(given[name] if isinstance(given[name], list | tuple) else [given[name]]))
    table, plot = given.get("csv"), given.get("plot")
    named = [Path(given[name]).resolve() for name in ("csv", "plot", "output") if given.get(name)]
    if len(set(named)) < len(named):
        raise InputError(f"Two outputs are both named {table or plot}. Give each its own file.")
    if table:
        check_output(table, Output.TABLE)
    if plot:
        from simspt.views.plotting import check_plot_file

        check_plot_file(plot)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"simspt {__version__}")
        raise typer.Exit


def _simspt(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Record one run of a parallel program, then find what limits it by replay.

    Example: simspt record -o run.sspt -- mpirun -np 4 ./app
      simspt screen run.sspt
    """
    if context.invoked_subcommand is None:
        tell(context.get_help(), wrap=False)
        raise typer.Exit(InputError.exit_status)


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_simspt,
        help=with_example_apart(_simspt.__doc__),
        invoke_without_command=True,
        subcommand_metavar="COMMAND ...",
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    found = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in sorted(found, key=lambda name: (*_FIRST, name).index(name)):
        command = import_module(f"{commands.__name__}.{name}").command
        app.command(name, cls=_Command, help=with_example_apart(command.__doc__))(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # The process is ours.
        heed_signals()
        atexit.register(gc.freeze)  # Searching numba's objects for cycles would delay the exit.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the locale.
    token = progress.listener.set(ProgressBar())
    try:
        sys.exit(build_app()(arguments, prog_name="simspt", standalone_mode=False) or 0)
    except typer.TyperException as error:
        tell(f"error: {_describe_usage(error)}")
        sys.exit(InputError.exit_status)
    except SimsptError as error:
        tell(f"error: {advised(error)}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Terminated as ending:
        sys.exit(ending.exit_status)
    except Exception as error:
        if os.environ.get("SIMSPT_DEBUG"):
            raise
        tell(f"error: {_describe(error)}")
        sys.exit(1)
    finally:
        progress.listener.reset(token)


def _describe_usage(error: typer.TyperException) -> str:
    context = getattr(error, "ctx", None)
    command = context.command_path if context else "simspt"
    text = error.format_message()
    if text.startswith("No such option") and context and "-- " in context.get_usage():
        text = f"{text.rstrip('.')}. If it is the launched command's, put -- before that command."
    return f"{text}{'' if text.endswith(('.', '?')) else '.'} See {command} --help."


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Choose a part of the run with --window START:END."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return (
        f"simspt has a fault ({type(error).__name__}: {error}). "
        "Please report it; SIMSPT_DEBUG=1 shows where it is."
    )

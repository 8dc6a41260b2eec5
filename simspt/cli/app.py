"""The `simspt` command."""

import atexit
import gc
import io
import os
import pkgutil
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

from simspt import __version__, progress
from simspt.cli import commands
from simspt.cli.interrupts import Terminated, heed_signals
from simspt.cli.output import tell
from simspt.cli.progress_bar import ProgressBar
from simspt.errors import SimsptError

_FIRST = ("demo", "record", "info", "sites", "screen", "predict", "sweep", "explain", "verify")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"simspt {__version__}")
        raise typer.Exit


def _simspt(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Record one run of a parallel program, then find what limits it by replay.

    Example: simspt record -o run.sspt -- mpirun -np 4 ./app && simspt screen run.sspt
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_simspt,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    found = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in sorted(found, key=lambda name: (*_FIRST, name).index(name)):
        app.command(name)(import_module(f"{commands.__name__}.{name}").command)
    return app


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # The process is ours.
        heed_signals()
        atexit.register(gc.freeze)  # Searching numba's objects for cycles would delay the exit.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the locale.
    token = progress.listener.set(ProgressBar())
    try:
        build_app()(arguments, prog_name="simspt")
    except SimsptError as error:
        tell(f"error: {error}")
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


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Choose a part of the run with --window START:END."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return (
        f"simspt has a fault ({type(error).__name__}: {error}). "
        "Please report it; SIMSPT_DEBUG=1 shows where it is."
    )

from pathlib import Path
from typing import Annotated

from typer import Option

import simspt


def command(
    folder: Annotated[
        bool, Option("--folder", help="Print its folder instead, for the compiler's -I.")
    ] = False,
) -> None:
    """Print simspt.h, to mark regions in C, C++ and Fortran.

    Example: simspt header > simspt.h
    """
    header = Path(simspt.__file__).with_name("include") / "simspt.h"
    print(header.parent if folder else header.read_text().rstrip())

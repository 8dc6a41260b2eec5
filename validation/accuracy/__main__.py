"""Rerun the accuracy study, and rewrite its figures in docs/accuracy.md.

python -m validation.accuracy                    every part
python -m validation.accuracy effects networks   some parts
python -m validation.accuracy --quick            a short check that writes nothing
"""

import argparse
import os
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

from validation.pages import provenance, rewrite

PARTS = ("effects", "factorial", "networks", "topologies", "partdiff")
PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--quick", action="store_true", help="loose tolerances; writes nothing")
    parser.add_argument("--program", action="append", help="its effects only; writes nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    os.environ.setdefault("OMPI_ALLOW_RUN_AS_ROOT", "1")
    os.environ.setdefault("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    is_trial = arguments.quick or bool(arguments.program)
    parts = arguments.parts or (PARTS[:1] if is_trial else PARTS)
    options = {"programs": arguments.program} if arguments.program else {}
    failed = []
    for part in parts:
        try:
            if not run_part(part, writes=not is_trial, quick=arguments.quick, **options):
                failed.append(f"{part} missed a target")
        except Exception:  # The other parts still deserve their turn.
            traceback.print_exc()
            failed.append(f"{part} could not run")
    print("; ".join(failed) or "No target was missed.")
    return bool(failed)


def run_part(part: str, *, writes: bool, **options: object) -> bool:
    """A part is a module with `study`, `markdown` and, if it has targets, `met`."""
    module, started = import_module(f"validation.accuracy.{part}"), time.monotonic()
    results = module.study(**options)
    source = provenance(f"python -m validation.accuracy {part}", time.monotonic() - started)
    text = f"{module.markdown(results).strip()}\n\n{source}"
    print(text, end="\n\n", flush=True)
    if writes:
        rewrite(PAGE, part, text)
    if writes and part == "effects":
        from validation.accuracy.plot import draw

        draw(results["cases"], PAGE.with_suffix(".svg"))
    return module.met(results) if hasattr(module, "met") else True


if __name__ == "__main__":
    sys.exit(main())

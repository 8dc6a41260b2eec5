"""Measure simspt beside the peers on PATH, and rewrite the figures in docs/speed.md.

python -m validation.speed                  every part but `huge`
python -m validation.speed startup huge     some parts
python -m validation.speed --quick          tiny inputs, to see that it runs; writes nothing
"""

import argparse
import compileall
import re
import resource
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from simspt.support.files import replacing
from validation.pages import provenance, rewrite
from validation.speed.findings import Setup, Target

USUAL_PARTS = ("startup", "peers", "batches", "growth")
PARTS = (*USUAL_PARTS, "huge")
ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "speed.md"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--quick", action="store_true", help="tiny inputs; writes nothing")
    parser.add_argument("--full", action="store_true", help="every case, peer and round; hours")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # SimGrid: one a rank.
    compileall.compile_dir(ROOT / "simspt", quiet=1)  # As installing does.
    targets, broken = [], []
    for part in arguments.parts or USUAL_PARTS:
        try:
            targets += run_part(part, arguments.quick, arguments.full)
        except Exception:  # The other parts still deserve their turn.
            traceback.print_exc()
            broken.append(f"{part} could not run.")
    print(*(target.row for target in targets), *broken, sep="\n")
    if arguments.quick:
        print("These inputs are far smaller than the targets' own, so the verdicts do not count.")
        return bool(broken)
    return bool(broken) or any(target.met is False for target in targets)


def run_part(part: str, quick: bool, full: bool) -> list[Target]:
    """A part is a module with a function `study`."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        findings = import_module(f"validation.speed.{part}").study(Setup(Path(folder), quick, full))
    command = f"python -m validation.speed {part}{' --full' * full}"
    text = f"{findings.text.strip()}\n\n{provenance(command, time.monotonic() - began)}"
    print(text, end="\n\n", flush=True)
    if not quick:
        rewrite(PAGE, part, text)
        rewrite_rows(PAGE, findings.targets)
    return findings.targets


def rewrite_rows(page: Path, targets: list[Target]) -> None:
    """Each part has some rows of the one table of targets."""
    text = page.read_text()
    for target in targets:
        row = re.search(rf"^\| {re.escape(target.work)} \|.*", text, re.MULTILINE)
        if not row:
            raise ValueError(f"{page} has no row for {target.work}.")
        text = text.replace(row[0], target.row)
    with replacing(page) as scratch:
        scratch.write_text(text)


if __name__ == "__main__":
    sys.exit(main())

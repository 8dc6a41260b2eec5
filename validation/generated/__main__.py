"""Try generated cases, to find and shrink those that simspt gets wrong. No figures are written."""

import argparse
import tempfile
from itertools import count
from pathlib import Path

from validation import generated, threads
from validation.__main__ import prepare_process
from validation.common import pages
from validation.common.study import progress, seed_list
from validation.generated.cases import Case
from validation.generated.figures import figures_of, outcomes
from validation.generated.shrinking import shrunk
from validation.generated.trials import tried


def main() -> None:
    parser = argparse.ArgumentParser("python -m validation.generated", None, __doc__)
    parser.add_argument("seeds", type=seed_list, help="such as 1-40,57")
    parser.add_argument("--threads", action="store_true", help="cases of the study `threads`")
    parser.add_argument("--keep", type=Path, help="keep cases in this folder, and use those there")
    parser.add_argument("--record-again", action="store_true", help="but keep the real times")
    how = parser.add_mutually_exclusive_group().add_argument
    how("--shrink", action="store_true", help="print the smallest program that is still wrong")
    how("--source", action="store_true", help="print each program, and run nothing")
    arguments = parser.parse_args()
    study = threads if arguments.threads else generated
    cases = [study.generate(seed) for seed in arguments.seeds]
    if arguments.source:
        print(*cases, sep="\n")
        return
    prepare_process()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        figures = figures_of(cases, folder, arguments.record_again)
        print(pages.table(study.rows(figures)))
        for case, outcome in zip(cases, outcomes(figures), strict=True):
            if arguments.shrink and not outcome.is_right:
                _shrink(case, folder)


def _shrink(case: Case, folder: Path) -> None:
    places = (folder / f"{case.seed}-simpler-{number}" for number in count())
    wrong = [folder / str(case.seed)]

    def fails(simpler: Case) -> bool:
        progress(f"  {(outcome := tried(simpler, place := next(places)))}")
        wrong.extend([place] * (not outcome.is_right))
        return not outcome.is_right

    smallest = shrunk(case, fails)
    print(f"\n{smallest.source}\n{tried(smallest, wrong[-1])}\nIts folder is {wrong[-1].name}.")


if __name__ == "__main__":
    main()

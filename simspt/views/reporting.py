"""`report`: a screening, a diagnosis and some what-ifs of one run, as one HTML file."""

import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Unpack

from simspt.analysis.ensemble import Options, split_options
from simspt.analysis.results import Result
from simspt.analysis.screen import Screening
from simspt.engine.options import in_one_order
from simspt.engine.scenario import Scenario
from simspt.formats import Run, load
from simspt.lab.verify import Verification
from simspt.support import progress
from simspt.support.errors import InputError
from simspt.support.files import PathLike
from simspt.support.outputs import Output, check_output, guarding_inputs, note_input, writing
from simspt.views.page.rendering import render
from simspt.views.page.request import Request
from simspt.views.page.study import make_study
from simspt.views.page.trust import read_checks


@dataclass(frozen=True, eq=False, kw_only=True)
class Report(Result):
    output: str
    bytes: int
    baseline_s: float
    predicted_s: float  # With the what-if. This is the run that the report describes.
    findings: list[str]
    aggregated: bool  # Whether the timeline shows shares of time instead of single operations.
    _screening: Screening | None = field(repr=False)


@guarding_inputs()
def report(
    run: Run,
    output: PathLike,
    what_if: Scenario | None = None,
    *,
    by: str | None = None,
    verify: Verification | PathLike | None = None,
    **options: Unpack[Options],
) -> Report:
    """Write one page about `run` that needs no other file and no network.

    `by` is the kind of site to rank. `verify` is a result of `verify`, or a file with its JSON or
    its journal. The other options are those of `predict`.
    """
    if not isinstance(output, str | os.PathLike):
        raise InputError('Name the file to write second, as in report(run, "run.html", what_if).')
    if Path(output).suffix == ".sspt":
        raise InputError(f"{output} is a name for a run. Name an .html file.")
    note_input(run, verify)
    check_output(output, Output.PAGE)
    path = os.fspath(run) if isinstance(run, str | os.PathLike) else None
    request = Request(path, *split_options(what_if, options), by)
    checks = None if verify is None else read_checks(verify)
    study = in_one_order(partial(make_study, load(run), request), request.options)
    with progress.stage("Writing the report"):
        page = render(study, checks).encode(errors="backslashreplace")
        with writing(output, Output.PAGE) as scratch:
            scratch.write_bytes(page)
    return Report(
        output=os.fspath(output),
        bytes=len(page),
        baseline_s=study.baseline_s,
        predicted_s=study.explanation.predicted_s,
        findings=study.findings,
        aggregated=study.is_aggregated,
        _screening=study.screening,
        warnings=study.warnings,
    )

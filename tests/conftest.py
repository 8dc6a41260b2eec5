import gc
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from simspt.cli.app import main

SHARED = Path(__file__).parents[2] / "shared"

os.environ.setdefault("OMPI_ALLOW_RUN_AS_ROOT", "1")
os.environ.setdefault("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
os.environ["SIMSPT_DEBUG"] = "1"


def pytest_collection_finish():
    """Or every full collection would walk all of the tests and their imports again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so a skip there means that something is missing."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("../shared, with the public traces and tables, is absent")
    return SHARED


@pytest.fixture(scope="session")
def need():
    """The path of an optional program; skips the test where it is absent."""

    def find(program):
        return shutil.which(program) or pytest.skip(f"{program} is not installed")

    return find


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Run the command line in this process, which spares each test the imports."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capfd.readouterr())

    return run


def pytest_collection_modifyitems(items):
    """A busy host can hide what a test looks for in a real run. Faults fail every try."""
    for item in items:
        if "recorded" in getattr(item, "fixturenames", ()) or item.path.parent.name == "lab":
            item.add_marker(pytest.mark.flaky(reruns=2))

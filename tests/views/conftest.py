import pytest

import simspt
from tests.views.browser import Chromium, Firefox

BROWSERS = {"chromium": Chromium, "firefox-esr": Firefox}


@pytest.fixture(scope="session", params=BROWSERS)
def browser(request, need):
    with BROWSERS[request.param](need(request.param)) as browser:
        yield browser


@pytest.fixture(scope="session")
def two_sides():
    """Ten steps in which rank 0 works for 4 ms and rank 1 for 3 ms, and then they swap data."""

    def build(slow="slow", quick="quick"):
        builder = simspt.GraphBuilder(2)
        for _ in range(10):
            for rank, (name, time) in enumerate([(slow, "4ms"), (quick, "3ms")]):
                builder.compute(rank, time, name=name)
                builder.send(rank, 1 - rank, 8, name=f"{name} out")
                builder.recv(rank, 1 - rank, name=f"{name} in")
        return builder.build()

    return build


@pytest.fixture
def show(browser, tmp_path):
    """Open the report of a run. Whatever the test then does must raise no error and no request."""
    page = tmp_path / "run.html"

    def open_report(run, width=1280, height=800, **options):
        result = simspt.report(run, page, **options)
        browser.open(page, width, height)
        return result

    yield open_report
    assert browser.errors == []
    assert browser.requests == []

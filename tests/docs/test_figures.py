"""The pages of measured figures say what the studies recorded, and a miss is called one."""

import shutil
from importlib import import_module

import pytest

from validation import __main__ as entry
from validation import effects, huge
from validation.common import pages, study
from validation.common.study import Record, Setup


@pytest.mark.parametrize("name", study.summaries())
def test_a_page_shows_the_recorded_figures(name):
    page = pages.DOCS / import_module(f"validation.{name}").PAGE
    assert f"<!-- {name} -->\n{pages.section(name)}\n<!-- /{name} -->" in page.read_text()


@pytest.fixture
def too_large(tmp_path, monkeypatch):
    """A copy of the speed page, and a study that takes more memory than its target."""
    (tmp_path / "huge").mkdir()
    shutil.copy(pages.DOCS / "speed.md", tmp_path)
    figures = Record.load("huge").figures | {"peak_mb": 17_000}
    monkeypatch.setattr(huge, "measure", lambda _: figures)
    monkeypatch.setattr(study, "STUDIES", tmp_path)
    monkeypatch.setattr(pages, "DOCS", tmp_path)
    return tmp_path / "speed.md"


def test_a_miss_fails_and_is_written_into_its_own_section(too_large):
    before, _, _ = too_large.read_text().partition("<!-- huge -->")
    assert not entry.conduct("huge", Setup())
    assert too_large.read_text().startswith(before)
    assert "17.0 GB | 16 GB: **missed**" in too_large.read_text()


@pytest.mark.parametrize("setup", [Setup(quick=True), Setup(missing={"LogGOPSim"})])
def test_a_quick_or_partial_run_writes_nothing(too_large, setup):
    before = too_large.read_text()
    entry.conduct("huge", setup)
    assert too_large.read_text() == before
    assert not list(too_large.parent.rglob("*.json"))


@pytest.mark.parametrize(("predicted", "passes"), [(100, True), (300, False), (0, False)])
def test_the_quick_check_of_effects_can_fail(predicted, passes):
    case = {"predicted_ms": predicted, "real_ms": 110, "margin_ms": 5}
    assert effects.is_plausible({"cases": [case]}) == passes

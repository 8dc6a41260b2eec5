import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import simspt
from simspt.errors import InputError
from simspt.lab.experiment import pending
from simspt.lab.journal import keeping, read_journal

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "journal-v1.jsonl"


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(VERSION_1, tmp_path))


@pytest.fixture
def plan():
    return read_journal(VERSION_1).plan


def test_version_1_is_read():
    result = simspt.verify(from_=VERSION_1)
    (row,) = result.rows.itertuples()
    times = result.measurements.groupby("treatment").time_s.mean()
    assert (result.runs, row.verdict, result.warnings) == (8, "confirmed", [])
    assert row.measured_effect_s == pytest.approx(times[row.what] - times["baseline"])


@pytest.mark.parametrize(("lost_bytes", "runs_left"), [(1, 8), (20, 7)])
def test_a_journal_that_was_cut_short_resumes(path, plan, lost_bytes, runs_left):
    path.write_bytes(path.read_bytes()[:-lost_bytes])
    with keeping(path, plan) as (journal, record):
        assert (len(journal.times), len(journal.warnings)) == (runs_left, 8 - runs_left)
        assert len(list(pending(plan, journal.times))[:1]) == 8 - runs_left
        record((9, 0), 1.5, ["odd"])
    again = read_journal(path)
    assert (len(again.times), again.times[9, 0], again.warnings) == (runs_left + 1, 1.5, ["odd"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2. Upgrade simspt"),
        ('"format"', "format", "line 1: no verify plan"),
        ('"signs": [-1, 1]', '"signs": [-1]', "line 1: no verify plan"),
        ('"max_runs": 40', '"max_runs": "40"', "line 1: no verify plan"),
        ('"predicted_s": ', '"predicted_s": null, "was": ', "line 1: no verify plan"),
        ('"round": 1', '"round": 0', "line 4: not a new run"),
        ('"time_s": ', '"time_s": -', "line 2: not a new run"),
    ],
)
def test_damage_is_an_error_and_nothing_is_overwritten(path, plan, old, new, message):
    path.write_text(damaged := path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message), keeping(path, plan):
        pass
    assert path.read_text() == damaged


def test_the_runs_of_another_experiment_are_not_used(path, plan):
    other = replace(plan, command=[*plan.command, "steps=9"])
    with pytest.raises(InputError, match="another command"), keeping(path, other):
        pass
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_two_experiments_cannot_share_a_journal(path, plan):
    with (
        keeping(path, plan),
        pytest.raises(InputError, match="Another verify"),
        keeping(path, plan),
    ):
        pass

"""Records that end anywhere still make a run that replays."""

import shutil

import numpy as np
import pytest

import simspt
from simspt.analysis.record import prepare
from simspt.capture.launching import launch


@pytest.fixture(scope="module")
def parts(compiled, mpirun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    command = [*mpirun(4), str(compiled("every_call.c")), str(folder / "written")]
    assert launch(command, env=prepare(folder / "parts", command).environment) == 0
    return folder / "parts"


@pytest.mark.parametrize("seed", range(12))
def test_any_truncation_is_cut_consistently(parts, tmp_path, seed):
    random = np.random.default_rng(seed)
    copy = shutil.copytree(parts, tmp_path / "parts")
    largest = sorted(copy.glob("*.records"), key=lambda path: path.stat().st_size)[-4:]
    for path in random.choice(largest, 1 + seed % 4, replace=False):
        content = path.read_bytes()
        path.write_bytes(content[: random.integers(len(content) // 10, len(content) - 2000)])
    run = simspt.load(copy)
    assert run.notes.provenance["partial"]
    assert run.unmatched == 0
    assert set(np.bincount(run.members.collective)) <= {2, 4}
    assert simspt.predict(run, simspt.Scenario(machine="ideal")).predicted_s > 0


def test_a_damaged_log_is_named(parts, tmp_path):
    copy = shutil.copytree(parts, tmp_path / "parts")
    log = next(log for log in copy.glob("*.log") if "cost\t" in log.read_text())
    log.write_text(log.read_text().replace("cost\t", "cost\tx"))
    with pytest.raises(simspt.SimsptError, match=rf"{log.name}, line \d+, is damaged"):
        simspt.load(copy)

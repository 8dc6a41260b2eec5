from validation import topologies
from validation.common.study import Setup


def test_random_traffic_takes_as_long_as_in_simgrid(need, tmp_path, monkeypatch):
    need("smpirun")
    monkeypatch.chdir(tmp_path)
    cases = topologies.measure(Setup(quick=True))["cases"]
    assert len(cases) == 3
    assert all(abs(case["gap"]) <= 0.1 for case in cases)

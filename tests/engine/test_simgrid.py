from validation.accuracy import topologies


def test_random_traffic_takes_as_long_as_in_simgrid(need):
    need("smpirun")
    cases = topologies.study(quick=True)["cases"]
    assert len(cases) == 3
    assert all(abs(topologies.gap(case)) <= 0.1 for case in cases)

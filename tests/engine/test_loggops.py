"""LogGOPSim's rules, against its own finish times and against the rules worked by hand."""

import json

import numpy as np
import pytest

import simspt


def finish_ns(run, **options):
    return np.array(simspt.predict(run, **options).rank_finish_s) * 1e9


@pytest.mark.parametrize("engine", ["fast", "simpy"])
def test_tie_free_schedules_finish_as_in_loggopsim(shared, engine):
    folder = shared / "data" / "loggops"
    entries = [e for e in json.loads((folder / "expected.json").read_text()) if e["tie_free"]]
    wrong = []
    for entry in entries:
        loggops = ",".join(f"{name}={value}" for name, value in entry["params"].items())
        finish = finish_ns(folder / entry["file"], loggops=loggops, engine=engine)
        if np.abs(finish - entry["finish_ns"]).max() > 0.01:
            wrong.append((entry["file"], loggops))
    assert entries
    assert not wrong

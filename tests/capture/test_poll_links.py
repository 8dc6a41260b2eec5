"""Which call a poll waited for, among those that the calls after it needed."""

from types import SimpleNamespace

import numpy as np
import pytest

from simspt.capture.trees.channels import poll_links


@pytest.mark.parametrize(("close_ms", "waker"), [(1, "kill"), (398, "close")])
def test_a_long_poll_follows_what_came_shortly_before_its_end(close_ms, waker):
    names = ["poll", "read", "waitpid", "close", "kill"]
    start = np.array([0, 401, 402, close_ms, 399]) * 1e6
    end = np.append(400e6, start[1:])
    events = SimpleNamespace(
        calls=SimpleNamespace(thread=np.array([0, 0, 0, 1, 2]), start=start, end=end),
        rank=np.array([0, 0, 0, 1, 2]),
        deeds=lambda _: SimpleNamespace(op=np.array([0])),
    )
    source, target = poll_links(events, (np.array([3, 4]), np.array([1, 2])), [])
    assert [(names[a], names[b]) for a, b in zip(source, target, strict=True)] == [(waker, "poll")]

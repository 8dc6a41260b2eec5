import numpy as np
import pytest

from simspt.support.arrays import group_ids, lookup, offsets, position_in_group, ranges


@pytest.mark.parametrize(
    "pool",
    [
        np.array([True, False]),
        np.array([-128, 0, 127], np.int8),
        np.array([-(2**30), 0, 2**29], np.int32),
        np.array([-(2**62), 5, 2**62]),
        np.array([2**64 - 1, 2**64 - 3], np.uint64),
        np.array([0.5, -1.5, 1e300]),
    ],
)
@pytest.mark.parametrize("columns", [1, 4])
def test_groups_are_numbered_as_sorted_tuples_would_be(pool, columns):
    keys = np.random.default_rng(columns).choice(pool, (columns, 60))
    rows = list(zip(*keys.tolist(), strict=True))
    distinct = sorted(set(rows))
    group, first = group_ids(*keys)
    assert group.tolist() == [distinct.index(row) for row in rows]
    assert first.tolist() == [rows.index(row) for row in distinct]


def test_positions_offsets_and_ranges():
    group = np.array([2, 0, 2, 2, 0])
    assert position_in_group(group).tolist() == [0, 0, 1, 2, 1]
    assert offsets(group, 4).tolist() == [0, 2, 2, 5, 5]
    assert ranges(np.array([7, 0, 3]), np.array([2, 0, 3])).tolist() == [7, 8, 3, 4, 5]


def test_lookup_keeps_the_missing_value_whatever_the_type():
    assert lookup(np.array([9], np.uint8), np.array([0, -1])).tolist() == [9, -1]
    assert lookup(np.zeros(0, int), np.array([-1]), np.inf).tolist() == [np.inf]


def test_no_rows_give_no_rows():
    none = np.zeros(0, int)
    results = [*group_ids(none), position_in_group(none), ranges(none, none), lookup(none, none)]
    assert [len(result) for result in results] == [0] * 5


def test_any_negative_index_is_missing():
    assert lookup(np.array([7]), np.array([0, -1, -2]), 5).tolist() == [7, 5, 5]

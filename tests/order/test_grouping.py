import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feeds.order.grouping import ordered_groups, spread_groups

chunk_rows = st.lists(st.integers(0, 50), max_size=60).map(lambda rows: np.array(rows, np.int64))


def listed(groups):
    return [groups[number] for number in range(len(groups))]


@given(chunk_rows, st.integers(1, 300))
def test_ordered_groups_keep_storage_order(rows, group_rows):
    groups = listed(ordered_groups(rows, group_rows))
    assert [chunk for group in groups for chunk in group] == list(range(len(rows)))
    assert all(rows[group[:-1]].sum() < group_rows for group in groups)


@given(chunk_rows, st.integers(1, 300), st.integers(0, 2**64), st.integers(0, 5))
def test_spread_groups_hold_every_chunk_once_and_one_of_each_stratum(rows, group_rows, seed, epoch):
    plan = spread_groups(rows, group_rows, seed, epoch)
    groups = listed(plan)
    assert sorted(chunk for group in groups for chunk in group) == list(range(len(rows)))
    for group in groups:
        assert [chunk // len(groups) for chunk in group] == list(range(len(group)))
    assert plan.sums(rows).tolist() == [rows[group].sum() for group in groups]


def test_each_epoch_and_seed_has_its_own_groups():
    plans = [listed(spread_groups(np.ones(40, int), 4, s, e)) for s in (0, 1) for e in (0, 1)]
    assert len(set(map(str, plans))) == 4

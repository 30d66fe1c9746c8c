import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feeds.order.merging import Merge, round_bounds

pool_sizes = st.lists(st.integers(0, 9000), min_size=1, max_size=9).filter(sum).map(np.array)


def pool_of_each_row(sizes):
    return Merge(sizes).turns(0 * sizes, sizes)


@given(pool_sizes, st.lists(st.floats(0, 1), min_size=1, max_size=5))
def test_any_start_of_the_order_has_each_pools_share(sizes, shares):
    positions = (np.array(shares) * sizes.sum()).astype(int)
    pools, taken = pool_of_each_row(sizes), Merge(sizes).taken(positions)
    assert taken.tolist() == [
        np.bincount(pools[:n], minlength=len(sizes)).tolist() for n in positions
    ]
    assert abs(taken - np.outer(positions / sizes.sum(), sizes)).max() <= len(sizes)


@given(pool_sizes, st.integers(1, 50))
def test_rounds_are_runs_of_the_order(sizes, rounds):
    bounds = np.array([round_bounds(size, rounds) for size in sizes]).T
    assert Merge(sizes).taken(bounds.sum(axis=1)).tolist() == bounds.tolist()


def test_the_turns_keep_time_with_no_batch_size():
    pools = pool_of_each_row(np.full(8, 4096))
    for period in range(2, 65):
        assert np.bincount(pools[::period]).max() < 1.5 * len(pools) / period / 8

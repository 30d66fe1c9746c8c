import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feeds.order.pools import default_layout, ordered_pools, spread_pools

chunk_rows = st.lists(st.integers(0, 50), max_size=60).map(lambda rows: np.array(rows, np.int64))
MB = 1 << 20


def listed(pools):
    return [pools[number] for number in range(len(pools))]


@given(chunk_rows, st.integers(1, 300))
def test_ordered_pools_keep_storage_order(rows, pool_rows):
    pools = listed(ordered_pools(rows, pool_rows))
    assert [chunk for pool in pools for chunk in pool] == list(range(len(rows)))
    assert all(rows[pool[:-1]].sum() < pool_rows for pool in pools)


@given(chunk_rows, st.integers(1, 300), st.integers(0, 2**64), st.integers(0, 5))
def test_spread_pools_hold_every_chunk_once_and_one_of_each_stratum(rows, pool_rows, seed, epoch):
    plan = spread_pools(rows, pool_rows, seed, epoch)
    pools = listed(plan)
    assert sorted(chunk for pool in pools for chunk in pool) == list(range(len(rows)))
    for pool in pools:
        assert [chunk // len(pools) for chunk in pool] == list(range(len(pool)))
    assert plan.sums(rows).tolist() == [rows[pool].sum() for pool in pools]


def test_each_epoch_and_seed_has_its_own_pools():
    plans = [listed(spread_pools(np.ones(40, int), 4, s, e)) for s in (0, 1) for e in (0, 1)]
    assert len(set(map(str, plans))) == 4


def chunks_per_pool(chunks, chunk_bytes, window):
    rows, nbytes = np.full(chunks, 1000), np.full(chunks, chunk_bytes)
    layout = default_layout(rows, nbytes, shuffled=True, window=window, widest_row=0)
    return set(map(len, listed(spread_pools(rows, layout.pool_rows, 0, 0))))


def test_a_window_is_rounded_up_to_whole_chunks_and_to_four():
    assert chunks_per_pool(24, MB, window=5001) == {6}
    assert chunks_per_pool(24, MB, window=1) == {4}


def test_huge_chunks_are_not_pooled_four_at_a_time():
    assert chunks_per_pool(24, 200 * MB, window=None) == {2}
    assert chunks_per_pool(24, 1000 * MB, window=None) == {1}


def test_only_a_huge_chunk_is_cut_into_sections():
    def section_rows(nbytes):
        rows = np.array([1_000_000])
        layout = default_layout(rows, np.array([nbytes]), shuffled=True, window=None, widest_row=0)
        return layout.section_rows

    assert section_rows(100_000_000) == 0
    assert section_rows(1_000_000_000) == 128 * MB // 1000

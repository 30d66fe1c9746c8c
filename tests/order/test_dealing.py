import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feeds.order.dealing import Seating, last_bucket_steps, split_batches, steps_in_epoch


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 60), st.integers(0, 60))
def test_a_rank_finds_its_residue_in_one_block(ranks, width, units, before):
    seating = Seating(ranks, min(width, ranks))
    for rank in range(ranks):
        seat = seating.class_of(rank, before)
        block = seating.units_of_block(units, seat // seating.width)
        own = block[seating.units_of_class(seat)] + before
        assert own.tolist() == [i for i in range(before, before + units) if i % ranks == rank]


@given(st.integers(1, 8), st.integers(1, 8), st.integers(0, 500))
def test_a_node_pulls_at_most_twice_its_share(nodes, per_node, before):
    seating = Seating(nodes * per_node, per_node)
    for node in range(nodes):
        ranks = range(node * per_node, (node + 1) * per_node)
        assert len({seating.class_of(rank, before) // seating.width for rank in ranks}) <= 2


def test_steps_follow_the_tail():
    assert [steps_in_epoch(23, 10, 3, tail) for tail in ("keep", "drop", "pad")] == [3, 2, 3]
    assert [steps_in_epoch(22, 10, 3, tail) for tail in ("keep", "drop", "pad")] == [2, 2, 3]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.data())
def test_split_batches_only_adds_cuts(sizes, data):
    count = data.draw(st.integers(len(sizes), sum(sizes)))
    pieces = split_batches(sizes, count)
    assert len(pieces) == count
    assert min(pieces) >= 1
    assert set(np.cumsum(sizes)) <= set(np.cumsum(pieces))
    assert sum(pieces) == sum(sizes)


def test_the_last_bucketed_step_borrows_rows_from_the_one_before():
    assert last_bucket_steps([4, 4, 4], [5], 3, may_grow=False) == [[4, 4, 4], [1, 2, 2]]
    assert last_bucket_steps([4, 4, 4], [1], 3, may_grow=False) == [[4, 4, 2], [1, 1, 1]]
    assert last_bucket_steps([1, 1, 1], [1], 3, may_grow=True) == [[1, 1, 2]]
    assert last_bucket_steps([1, 1, 1], [1], 3, may_grow=False) is None

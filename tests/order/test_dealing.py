from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feeds.order.dealing import (
    Seating,
    last_bucket_steps,
    places_in_runs,
    split_batches,
    steps_in_epoch,
)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 60), st.integers(0, 60))
def test_a_rank_finds_its_residue_in_one_block(ranks, width, units, before):
    seating = Seating(ranks, min(width, ranks))
    for rank in range(ranks):
        seat = seating.class_of(rank, before)
        block = seating.units_of_block(units, seat // seating.width)
        first, stop = seating.ranks_beside(seat)
        own = block[seat - first :: stop - first] + before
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


@given(st.integers(1, 9), st.integers(1, 9), st.lists(st.integers(0, 40), min_size=2, max_size=5))
def test_runs_give_each_unit_to_one_rank_and_each_node_a_run(ranks, width, gaps):
    seating, bounds = Seating(ranks, min(width, ranks)), np.cumsum(gaps)
    own = [places_in_runs(bounds, rank, seating) for rank in range(ranks)]
    for step, (start, stop) in enumerate(pairwise(bounds)):
        of_ranks = [np.split(places, np.cumsum(counts))[step].tolist() for places, counts in own]
        in_turns = [sum(i % ranks == rank for i in range(start, stop)) for rank in range(ranks)]
        assert list(map(len, of_ranks)) == in_turns
        nodes = [
            of_ranks[first : first + seating.width] for first in range(0, ranks, seating.width)
        ]
        runs = [sorted(unit for units in node for unit in units) for node in nodes]
        assert [unit for run in runs for unit in run] == list(range(start, stop))

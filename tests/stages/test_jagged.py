from unittest import mock

import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds.order import layout
from tests.reading import batches
from tests.stages.cutting import by_every_route, cuts, lists, sequences, stored

THREE = feeds.from_columns({"a": [[1, 2], [], [3]], "b": [[4], [5, 6], []], "c": [7, None, 8]})


def test_values_and_lengths_go_key_by_key_within_each_batch():
    assert by_every_route(THREE.jagged("ids", ["a", "b", "c"]).batch(2)) == [
        {"ids_values": [1, 2, 4, 5, 6, 7], "ids_lengths": [2, 0, 1, 2, 1, 0]},
        {"ids_values": [3, 8], "ids_lengths": [1, 0, 1]},
    ]


@settings(max_examples=15)
@given(rows=sequences, cut=cuts, size=st.integers(1, 7), is_early=st.booleans())
def test_each_rank_gets_the_lists_of_its_own_rows(rows, cut, size, is_early):
    keys = [rows, [row[1:] for row in reversed(rows)]]
    table = pa.table({"a": lists(keys[0]), "b": lists(keys[1], "int64"), "id": range(len(rows))})
    with stored(table, cut) as feed:
        feed = feed.jagged("k", ["a", "b"]).shuffle() if is_early else feed.shuffle()
        feed = feed if is_early else feed.jagged("k", ["a", "b"])
        made = [
            b for one in feed.batch(size, tail="pad").shards(2, local=True) for b in batches(one)
        ]
    assert {id for batch in made for id in batch["id"]} == set(range(len(rows)))
    for batch in made:
        own = [key[id] for key in keys for id in batch["id"]]
        assert batch["k_lengths"] == list(map(len, own))
        assert batch["k_values"] == [value for one in own for value in one]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_layout_survives_the_merge_of_several_pools(ranks):
    keys = [[[id] * (id % 3) for id in range(40)], [[-id] * (id % 5) for id in range(40)]]
    table = pa.table({"a": lists(keys[0]), "b": lists(keys[1]), "id": range(40)})
    with stored(table, ([], 5)) as feed, mock.patch.object(layout, "POOL_ROWS", 10):
        feed = feed.shuffle().jagged("k", ["a", "b"]).batch(4)
        made = [batch for one in feed.shards(ranks, local=True) for batch in batches(one)]
    assert len(made) == 10
    for batch in made:
        own = [key[id] for key in keys for id in batch["id"]]
        assert batch["k_lengths"] == list(map(len, own))
        assert batch["k_values"] == [value for one in own for value in one]


def test_long_lists_keep_their_lengths_beside_short_ones():
    rows = [[1] * length for length in (255, 256, 0, 70_000)]
    with stored(pa.table({"a": rows}), ([1, 3], 1)) as feed:
        (batch,) = by_every_route(feed.jagged("k", "a").batch(4))
    assert batch["k_lengths"] == [255, 256, 0, 70_000]
    assert len(batch["k_values"]) == 70_511


def test_large_ids_stay_whole_beside_small_ones():
    with stored(pa.table({"a": [[1], [2**40], [-1]]}), ([1, 2], 1)) as feed:
        assert by_every_route(feed.jagged("k", "a").batch(3))[0]["k_values"] == [1, 2**40, -1]


def test_hashed_ids_go_into_an_embedding_bag():
    hashed = THREE.select(["a", "b"]).hash(["a", "b"], 50)
    batch, plain = hashed.jagged("k", ["a", "b"]).peek(), hashed.peek()
    assert (batch["k_values"].dtype, batch["k_lengths"].dtype) == (torch.int64, torch.int32)
    bag = torch.nn.EmbeddingBag(50, 4, mode="sum")
    pooled = bag(batch["k_values"], batch["k_lengths"].cumsum(0) - batch["k_lengths"])
    expected = [bag.weight[ids].sum(0) for key in "ab" for ids in plain[key]]
    torch.testing.assert_close(pooled, torch.stack(expected))


def test_later_stages_keep_the_layout():
    feed = THREE.map(lambda rows: rows, columns=["a"]).jagged("k", ["a", "b"])
    batch = feed.cast({"k_values": "float32", "k_lengths": "int64"}).fill_null(0).peek()
    assert batch["k_values"].tolist() == [1, 2, 3, 4, 5, 6]
    assert batch["k_lengths"].tolist() == [2, 0, 1, 1, 2, 0]
    assert (batch["k_values"].dtype, batch["k_lengths"].dtype) == (torch.float32, torch.int64)
    assert feed.fill_null(0).select("c").peek()["c"].tolist() == [7, 0, 8]


def test_what_it_cannot_hold_is_refused(tmp_path):
    odd = feeds.from_columns({"t": [["x"]], "f": [[0.5]], "i": [[1, None]], "deep": [[[1]]]})
    for columns, message in [("t", "hash first"), (["f", "i"], "keep ids"), ("deep", "a list of")]:
        with pytest.raises(feeds.RecipeError, match=message):
            odd.jagged("k", columns)
    with pytest.raises(feeds.DataError, match=r"column 'i'.* has 1 nulls"):
        odd.jagged("k", "i").peek()
    with pytest.raises(feeds.RecipeError, match="cannot follow jagged"):
        THREE.jagged("k", "a").map(lambda rows: rows)
    with pytest.raises(feeds.RecipeError, match="its batch"):
        THREE.jagged("k", "a").write_parquet(tmp_path / "out", local=True)

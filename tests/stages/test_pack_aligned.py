import warnings
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds.stages import pack
from tests.reading import batches
from tests.stages.cutting import by_every_route, cuts, joined, lists, sequences, stored

THREE = feeds.from_columns(
    {
        "x": [[1, 2, 3], [4, 5, 6, 7, 8], [9]],
        "labels": [[-1, -2, -3], [-4, -5, -6, -7, -8], [-9]],
        "doc": ["a", "b", "c"],
    }
)


def test_columns_are_cut_at_the_same_places_and_padded_with_their_own_values():
    feed = THREE.pack(["x", "labels"], 4, value={"labels": -100}, keep="doc")
    assert by_every_route(feed.batch(3)) == [
        {
            "x": [[1, 2, 3, 4], [5, 6, 7, 8], [9, 0, 0, 0]],
            "labels": [[-1, -2, -3, -4], [-5, -6, -7, -8], [-9, -100, -100, -100]],
            "x_mask": [[1, 1, 1, 1], [1, 1, 1, 1], [1, 0, 0, 0]],
            "x_segment": [[1, 1, 1, 2], [1, 1, 1, 1], [1, 0, 0, 0]],
            "x_position": [[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 0, 0]],
            "doc": [["a", "b"], ["b"], ["c"]],
        }
    ]
    assert feed.schema["doc"] == feeds.Field("string", (None,))


@settings(max_examples=15)
@given(rows=sequences.filter(any), cut=cuts, split=st.booleans())
def test_each_token_stays_beside_its_partner_and_its_kept_value(rows, cut, split):
    owners = [[number] * len(row) for number, row in enumerate(rows)]
    table = pa.table({"x": lists(rows), "y": lists(owners), "id": range(len(rows))})
    with stored(table, cut) as feed, mock.patch.multiple(pack, STRETCH_CELLS=1, MIN_STRETCH_ROWS=2):
        both = feed.pack(["x", "y"], 9, split=split, keep="id").batch(4)
        made = joined(batches(both.loader(local=True)))
        alone = joined(batches(feed.pack("x", 9, split=split).batch(4).loader(local=True)))
    assert {name: made[name] for name in alone} == alone
    found = [[] for _ in rows]
    for x, y, segments, ids in zip(*map(made.get, ["x", "y", "x_segment", "id"]), strict=True):
        assert len(ids) == max(segments)
        for token, owner, segment in zip(x, y, segments, strict=True):
            if segment:
                assert ids[segment - 1] == owner
                found[owner].append(token)
    assert found == rows


@pytest.mark.parametrize(
    ("too_long", "expected", "dropped"),
    [
        ("truncate", [[4, 5, 6, 7], [1, 2, 3, 9]], {}),
        ("drop", [[1, 2, 3, 9]], {"too_long": 1}),
    ],
)
def test_a_long_sequence_is_cut_or_dropped(too_long, expected, dropped):
    feed = THREE.pack(["x", "labels"], 4, split=False, too_long=too_long, value=-100)
    loader = feed.batch(4).loader(local=True)
    (batch,) = batches(loader)
    assert sorted(batch["x"]) == sorted(expected)
    assert batch["labels"] == [[-token for token in row] for row in batch["x"]]
    assert loader.stats()["dropped"] == dropped


def test_a_later_column_can_be_the_only_one_in_use():
    feed = THREE.pack(["x", "labels"], 5, value=-100, keep="doc").batch(2)
    ((labels,),) = feed.loader(local=True, as_tuple=["labels"])
    assert labels.tolist() == [[-1, -2, -3, -4, -5], [-6, -7, -8, -9, -100]]


def test_a_state_stays_valid_when_a_column_is_kept():
    loader = THREE.pack(column="x", length=4).batch(1).loader(local=True)
    next(iter(loader))
    resumed = THREE.pack(["x"], 4, keep="doc").batch(1).loader(local=True)
    resumed.load_state_dict(loader.state_dict())
    assert [batch["doc"] for batch in resumed] == [[["b"]], [["c"]]]
    assert str(pack.Pack(["x"], 4, value=1)) == "pack('x', 4, split=True)"


def test_labels_that_would_be_padded_with_a_token_are_warned_of():
    with pytest.warns(feeds.FeedWarning, match="pads 'labels' with 0"):
        THREE.pack(["x", "labels"], 4)
    with warnings.catch_warnings(action="error"):
        THREE.pack(["x", "labels"], 4, value={"labels": 0})


def test_bad_calls_and_rows_are_refused():
    with pytest.raises(feeds.DataError, match="2 items in 'x' and 1 in 'y'"):
        feeds.from_columns({"x": [[1], [2, 3]], "y": [[1], [2]]}).pack(["x", "y"], 4).peek()
    with pytest.raises(feeds.DataError, match='too_long="truncate"'):
        THREE.pack("x", 4, split=False).peek()
    for options, message in [
        ({"value": {"lables": -100}}, "'lables', which is not one of its columns"),
        ({"keep": "x"}, "a second column 'x'"),
        ({"keep": "dock"}, "no column 'dock'"),
        ({"too_long": "cut"}, "too_long"),
        ({"column": "x"}, "not both"),
    ]:
        with pytest.raises(feeds.RecipeError, match=message):
            THREE.pack("x", 4, **options)

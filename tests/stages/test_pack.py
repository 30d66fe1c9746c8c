from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds.columns.arrow import rows_from_arrow
from feeds.columns.objects import rows_to_numpy
from feeds.columns.rows import concat_rows
from feeds.core.tally import Tally
from feeds.order.bins import rows_of_sequences
from feeds.stages import pack
from feeds.stages.base import Calls, Context
from tests.reading import batches
from tests.stages.cutting import by_every_route, cuts, joined, lists, sequences, stored

some_tokens = sequences.filter(any)


def packed(rows, length, value):
    tokens = np.concatenate(rows).astype(int)
    owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    made = {"x": [], "x_mask": [], "x_segment": [], "x_position": []}
    for start in range(0, len(tokens), length):
        own = owners[start : start + length]
        padding = length - len(own)
        made["x"].append([*tokens[start : start + length], *[value] * padding])
        made["x_mask"].append([True] * len(own) + [False] * padding)
        made["x_segment"].append([*np.unique(own, return_inverse=True)[1] + 1, *[0] * padding])
        made["x_position"].append(
            [*np.arange(len(own)) - np.searchsorted(own, own)] + [0] * padding
        )
    return made


def unpacked(made):
    return [
        tuple(np.array(row)[np.array(segments) == segment])
        for row, segments in zip(made["x"], made["x_segment"], strict=True)
        for segment in range(1, max(segments) + 1)
    ]


def short_stretches():
    return mock.patch.multiple(pack, STRETCH_CELLS=1, MIN_STRETCH_ROWS=2)


@settings(max_examples=25)
@given(rows=some_tokens, cut=cuts, length=st.integers(1, 12), value=st.integers(-1, 3))
def test_pack_equals_plain_numpy(rows, cut, length, value):
    with short_stretches(), stored(pa.table({"x": lists(rows)}), cut) as feed:
        made = by_every_route(feed.pack("x", length, value=value).batch(3))
    assert joined(made) == packed(rows, length, value)


@settings(max_examples=25)
@given(rows=some_tokens, cut=cuts, length=st.integers(9, 20))
def test_without_split_every_sequence_stays_whole(rows, cut, length):
    with short_stretches(), stored(pa.table({"x": lists(rows)}), cut) as feed:
        made = joined(by_every_route(feed.pack("x", length, split=False, value=-1).batch(3)))
    assert Counter(unpacked(made)) == Counter(tuple(row) for row in rows if row)
    for number in range(len(made["x"])):
        row = {name: values[number : number + 1] for name, values in made.items()}
        assert row == packed(unpacked(row), length, -1)


@settings(max_examples=25)
@given(rows=some_tokens, size=st.integers(1, 7), split=st.booleans())
def test_the_rows_do_not_depend_on_how_the_pool_is_cut(rows, size, split):
    whole = rows_from_arrow(pa.table({"x": lists(rows)}))
    context = Context(
        epoch=0, place=(0,), calls=Calls(most_rows=5, first_rows=5), tally=Tally(), quota={}
    )

    def run(pieces):
        made = concat_rows(list(pack.Pack("x", 9, split=split).run(pieces, context)))
        return {name: values.tolist() for name, values in rows_to_numpy(made).items()}

    with short_stretches():
        assert run(whole.slices(size)) == run(iter([whole]))


def test_a_sequence_goes_on_in_the_next_row():
    feed = feeds.from_columns({"x": [[1, 2], [], [3, 4, 5, 6]], "id": [0, 1, 2]}).pack("x", 4)
    loader = feed.batch(2).loader(local=True)
    assert batches(loader) == [
        {
            "x": [[1, 2, 3, 4], [5, 6, 0, 0]],
            "x_mask": [[True] * 4, [True, True, False, False]],
            "x_segment": [[1, 1, 2, 2], [1, 1, 0, 0]],
            "x_position": [[0, 1, 0, 1], [0, 1, 0, 0]],
        }
    ]
    assert loader.stats()["dropped"] == {"empty_sequence": 1}


def test_the_order_of_whole_sequences_is_pinned():
    assert rows_of_sequences(np.array([2, 5, 1, 6, 3, 3, 4]), 8).tolist() == [
        1, 0, 2, 1, 2, 0, 2,
    ]  # fmt: skip


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.lognormal(4.3, 0.8, 20_000),
        lambda rng: rng.uniform(1, 513, 20_000),
        lambda rng: rng.uniform(1, 20, 20_000),
    ],
)
def test_whole_sequences_leave_little_padding_and_no_trend(draw):
    lengths = np.clip(draw(np.random.default_rng(0)), 1, 512).astype(np.int64)
    rows = rows_of_sequences(lengths, 512)
    filled = np.bincount(rows, lengths)
    assert filled.max() <= 512
    assert filled.mean() > 0.97 * 512
    assert abs(np.corrcoef(rows, lengths)[0, 1]) < 0.05


def test_rows_keep_their_trailing_shape():
    frames = [np.full((n, 2), n, np.float32) for n in (1, 2)]
    batch = feeds.from_columns({"x": frames}).pack("x", 2).peek()
    assert batch["x"].tolist() == [[[1, 1], [2, 2]], [[2, 2], [0, 0]]]


def test_windows_are_expanded_a_few_at_a_time():
    windows = feeds.from_columns({"x": np.arange(10**6, dtype=np.int32)}).rolling("x", 10**5)
    assert windows.pack("x", 4).batch(2).peek()["x"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_sequence_that_cannot_stay_whole_is_an_error():
    with pytest.raises(feeds.DataError, match=r"'x'.* length 3.*split=True"):
        feeds.from_columns({"x": [[1, 2, 3]]}).pack("x", 2, split=False).peek()


def test_bad_recipes_are_refused():
    feed = feeds.from_columns({"x": lists([[1]], "uint8"), "text": ["a"]})
    with pytest.raises(feeds.RecipeError, match="cannot hold -100"):
        feed.pack("x", 4, value=-100)
    with pytest.raises(feeds.RecipeError, match="tokenize first"):
        feed.pack("text", 4)
    with pytest.raises(feeds.RecipeError, match="a column name or a list"):
        feed.pack(3, 4)
    with pytest.raises(feeds.RecipeError, match="already padded"):
        feed.pad("x").pack("x", 4).peek()
    with pytest.raises(feeds.RecipeError, match="already padded"):
        feed.pad("x", 2).pack("x", 4)


def test_long_rows_of_short_sequences_are_nearly_full():
    short = feeds.from_columns({"x": np.ones((20_000, 50), np.int32)}).shuffle()
    assert short.pack("x", 8192).count(local=True) * 8192 < 1.02 * 20_000 * 50

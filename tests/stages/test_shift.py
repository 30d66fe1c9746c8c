import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds.stages.shift import Shift
from tests.stages.cutting import by_every_route, joined, lists


def test_windows_of_17_become_a_pair_of_tensors():
    feed = feeds.from_columns({"x": np.arange(100)}).rolling("x", 17, stride=16).shift("x")
    inputs, targets = next(iter(feed.batch(4).loader(local=True, as_tuple=("input", "target"))))
    assert inputs.shape == targets.shape == (4, 16)
    assert inputs.is_contiguous()
    inputs += 1  # the two share no memory
    assert inputs.tolist() == targets.tolist() == np.arange(1, 65).reshape(4, 16).tolist()


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 7), min_size=1, max_size=12),
    split=st.booleans(),
    kept=st.sets(st.sampled_from(["x_segment", "x_position"])),
)
def test_after_pack_a_target_is_valid_only_within_its_sequence(lengths, split, kept):
    rows = [[100 * (i + 1) + j for j in range(length)] for i, length in enumerate(lengths)]
    feed = feeds.from_columns({"x": rows}).pack("x", 7, split=split)
    made = joined(by_every_route(feed.select(["x", "x_mask", *kept]).shift("x").batch(3)))
    follows = np.array(made["target"]) == np.array(made["input"]) + 1
    assert made["target_mask"] == follows.tolist()


@pytest.mark.parametrize("kept", ["x_segment", "x_position"])
def test_a_function_may_stand_between_pack_and_shift(kept):
    feed = feeds.from_columns({"x": [[1], [2], [3, 4]]}).pack("x", 5)
    feed = feed.map(lambda c: {name: c[name] for name in ("x", "x_mask", kept)})
    assert feed.shift("x").peek()["target_mask"].tolist() == [[False, False, True, False]]


def test_the_companions_shift_too():
    feed = feeds.from_columns({"x": [[1, 2], [3]]}).pack("x", 4).shift("x", into=("a", "b"))
    assert by_every_route(feed.batch(1)) == [
        {
            "a": [[1, 2, 3]],
            "b": [[2, 3, 0]],
            "a_mask": [[True, True, True]],
            "b_mask": [[True, False, False]],
            "a_segment": [[1, 1, 2]],
            "b_segment": [[1, 2, 0]],
            "a_position": [[0, 1, 0]],
            "b_position": [[1, 0, 0]],
        }
    ]
    assert list(feed.schema) == list(feed.peek())
    assert feed.select("b_mask").peek()["b_mask"].tolist() == [[True, False, False]]


@pytest.mark.parametrize("length", [None, 3])
def test_after_pad_no_target_is_predicted_from_padding(length):
    feed = feeds.from_columns({"x": lists([[1, 2, 3], [4, None]])}).pad("x", length, side="left")
    feed = feed.shift("x").fill_null(5).cast({"input": "int8", "target": "int64"}).batch(2)
    assert by_every_route(feed) == [
        {
            "input": [[1, 2], [0, 4]],
            "target": [[2, 3], [4, 5]],
            "input_mask": [[True, True], [False, True]],
            "target_mask": [[True, True], [False, True]],
        }
    ]
    assert (feed.peek()["input"].dtype, feed.peek()["target"].dtype) == (torch.int8, torch.int64)


def test_ragged_rows_shift_one_by_one():
    feed = feeds.from_columns(
        {
            "x": [[1, 2, 3], [], [4], [5, 6]],
            "x_mask": [[True] * 3, [], [True], [True] * 2],
            "x_segment": [[1, 2, 2], [], [1], [1, 1]],
        }
    )
    (batch,) = by_every_route(feed.shift("x").batch(4))
    assert (batch["input"], batch["target"]) == ([[1, 2], [], [], [5]], [[2, 3], [], [], [6]])
    assert batch["target_mask"] == [[False, True], [], [], [True]]


def test_a_token_budget_counts_the_shifted_width():
    feed = feeds.from_columns({"x": [[1, 2, 3, 4, 5]] * 2}).pad("x").shift("x")
    assert feed.batch(max_tokens=8, bucket="input").peek()["input"].shape == (2, 4)


def test_bad_recipes_are_refused():
    feed = feeds.from_columns({"x": [[1, 2]], "n": [1], "input": [1], "y": [[1]], "y_mask": [1]})
    with pytest.raises(feeds.RecipeError, match="at least 2 items"):
        feed.shift("n")
    with pytest.raises(feeds.RecipeError, match="second column 'input'"):
        feed.shift("x")
    with pytest.raises(feeds.RecipeError, match="inputs and the targets"):
        feed.shift("x", into="ab")
    with pytest.raises(feeds.RecipeError, match="does not describe 'y'"):
        feed.shift("y", into=("a", "b"))
    with pytest.raises(feeds.DataError, match="differ in length"):
        feeds.from_columns({"x": [[1, 2]], "x_mask": [[True]]}).shift("x").peek()


def test_the_stage_shifts_anyones_batch():
    assert Shift("x")({"x": np.array([[1, 2, 3]])})["target"].tolist() == [[2, 3]]
    assert Shift("x")(pa.table({"x": [[1, 2]]})).to_pydict() == {"input": [[1]], "target": [[2]]}

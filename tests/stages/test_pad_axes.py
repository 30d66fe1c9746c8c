import numpy as np
import pyarrow as pa
import pytest

import feeds
from tests.reading import batches, rows

GRIDS = [np.array([[1, 2, 3]]), np.array([[4], [5]])]


def padded(values, *arguments, **options):
    batch = feeds.from_columns({"x": values}).pad("x", *arguments, **options).peek()
    return batch["x"].tolist(), batch["x_mask"].int().tolist()


def test_each_axis_is_padded_to_the_batchs_largest():
    assert padded(GRIDS, axes=(0, 1), value=9) == (
        [[[1, 2, 3], [9, 9, 9]], [[4, 9, 9], [5, 9, 9]]],
        [[[1, 1, 1], [0, 0, 0]], [[1, 0, 0], [1, 0, 0]]],
    )


def test_lengths_sides_and_cuts_go_for_each_axis():
    assert padded(GRIDS, (None, 2), axes=(0, 1), side="left", truncate="left") == (
        [[[0, 0], [2, 3]], [[0, 4], [0, 5]]],
        [[[0, 0], [1, 1]], [[0, 1], [0, 1]]],
    )
    assert padded(GRIDS, axes=(0, 1), max_length=1, truncate="right")[0] == [[[1]], [[4]]]
    with pytest.raises(feeds.DataError, match="on axis 1, has a row of length 3"):
        padded(GRIDS, 2, axes=(0, 1))


def test_the_mask_has_only_the_padded_axes():
    spectrograms = [np.ones((2, 1), np.float32), np.ones((2, 3), np.float32)]
    values, mask = padded(spectrograms, axes=-1, multiple_of=4)
    assert values == [[[1, 0, 0, 0]] * 2, [[1, 1, 1, 0]] * 2]
    assert mask == [[1, 0, 0, 0], [1, 1, 1, 0]]
    assert padded(np.ones((1, 2, 1), int), 2, axes=1) == ([[[1, 0], [1, 0]]], [[1, 0]])


def test_boxes_that_are_stored_as_lists_of_lists():
    boxes = pa.array([[[1, 2], [3, 4]], [], [[5, 6]]])
    assert padded(boxes, axes=0) == (
        [[[1, 2], [3, 4]], [[0, 0], [0, 0]], [[5, 6], [0, 0]]],
        [[1, 1], [0, 0], [1, 0]],
    )


def test_buckets_go_by_the_first_padded_axis_after_a_shuffle_and_a_cast():
    feed = feeds.from_columns({"x": [np.full((2, 1 + n % 2 * 4), n) for n in range(8)]})
    feed = feed.pad("x", axes=1).cast({"x": "int8"}).shuffle().batch(4, bucket="x")
    with feed.loader(local=True) as loader:
        found = {np.shape(b["x"]): sorted(x[0][0] for x in b["x"]) for b in batches(loader)}
    assert found == {(4, 2, 1): [0, 2, 4, 6], (4, 2, 5): [1, 3, 5, 7]}


def test_fixed_lengths_go_into_parquet(tmp_path):
    feeds.from_columns({"x": GRIDS}).pad("x", (2, 3), axes=(0, 1)).write_parquet(
        tmp_path, local=True
    )
    assert rows(feeds.read_parquet(tmp_path), "x") == padded(GRIDS, axes=(0, 1))[0]


def test_what_cannot_be_padded_is_refused():
    with pytest.raises(feeds.DataError, match="rows of 1 and of 2 on axis 0, which is not padded"):
        padded(GRIDS, axes=1)
    with pytest.raises(feeds.DataError, match="inner lists differ in length"):
        padded(pa.array([[[1], [2, 3]]]), axes=(0, 1))
    for options, message in [
        ({}, "with axes="),
        ({"axes": 2}, "must be axes of a row"),
        ({"axes": (1, 0)}, "in rising order"),
        ({"axes": "x"}, "whole number or several"),
        ({"axes": 0, "length": (1, 2)}, "one for each of axes"),
    ]:
        with pytest.raises(feeds.RecipeError, match=message):
            padded(GRIDS, **options)

import numpy as np
import pytest
import torch

import feeds
from feeds.columns.objects import rows_from_user
from feeds.loader.devices import Accelerator, Host
from feeds.stages import Normalize

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6), np.uint8)
EXPECTED = (IMAGES / 255 - MEAN[:, None, None]) / STD[:, None, None]


@pytest.mark.parametrize("unit", [1, 255])
def test_uint8_takes_figures_on_either_scale(unit):
    found = feeds.from_columns({"x": IMAGES}).normalize("x", MEAN * unit, STD * unit).peek()["x"]
    assert found.dtype == torch.float32
    np.testing.assert_allclose(found, EXPECTED, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_uint8_travels_and_a_device_gives_the_same_bits(dtype):
    column = Normalize("x", MEAN, STD, dtype=dtype).apply(rows_from_user({"x": IMAGES}))["x"]
    assert column.nbytes == IMAGES.nbytes
    assert torch.equal(Accelerator(torch.device("cpu")).tensor(column), Host().tensor(column))
    np.testing.assert_allclose(Host().tensor(column).double(), EXPECTED, atol=0.02)


def test_floats_are_taken_as_they_are():
    feed = feeds.from_columns({"x": [[1.0, 3.0], [5.0]], "y": [2.0, 4.0]})
    batch = feed.normalize("x", 1, 0.5).normalize("y", 1, 0.5).peek()
    assert ([x.tolist() for x in batch["x"]], batch["y"].tolist()) == ([[0, 4], [8]], [2, 6])


def test_images_of_varying_size_before_and_after_padding():
    feed = feeds.from_columns({"x": [IMAGES[0], IMAGES[1, :, :2, :3]]})
    early = feed.normalize("x", MEAN, STD).pad("x", axes=(1, 2)).peek()["x"]
    late = feed.pad("x", (5, 6), axes=(1, 2)).normalize("x", MEAN, STD)
    for found in (early, late.peek()["x"], torch.stack(list(late.map(dict.copy).peek()["x"]))):
        np.testing.assert_allclose(found[0], EXPECTED[0], atol=1e-6)
        np.testing.assert_allclose(found[1, :, :2, :3], EXPECTED[1, :, :2, :3], atol=1e-6)
    assert not early[1, :, 2:].any()
    with pytest.raises(feeds.DataError, match="has 2 means"):
        feed.normalize("x", [0, 0], 1).peek()


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [
        ([0, 0], 1, "has 2 means"),
        (0, 0, "above 0"),
        ([0, 0], [1] * 3, "for each"),
        ("a", 1, "a mean"),
    ],
)
def test_wrong_figures_are_refused(mean, std, message):
    with pytest.raises(feeds.RecipeError, match=message):
        feeds.from_columns({"x": IMAGES}).normalize("x", mean, std)

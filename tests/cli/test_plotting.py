import matplotlib.image
import numpy as np
import pytest
from PIL import Image

import feeds
from feeds.cli import plotting
from tests.image_files import encoded


@pytest.mark.parametrize(
    "stages",
    [
        lambda feed: feed,
        lambda feed: feed.take(2).decode_image("image"),
        lambda feed: feed.take(2).decode_image("image").pad("image", axes=(1, 2)),
    ],
    ids=["encoded", "of varying size", "padded"],
)
def test_images_are_drawn_as_pictures(tmp_path, stages):
    red, blue = Image.new("RGB", (30, 20), "red"), Image.new("RGB", (20, 30), "blue")
    feed = feeds.from_columns({"image": [encoded(red, "PNG"), encoded(blue, "PNG"), b"junk"]})
    plotting.draw(stages(feed).peek(), tmp_path / "plot.png")
    pixels = matplotlib.image.imread(tmp_path / "plot.png")[..., :3]
    for colour in ((1, 0, 0), (0, 0, 1)):
        assert np.all(pixels == colour, axis=2).mean() > 0.02

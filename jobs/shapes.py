"""Made-up photos for the jobs on images: a folder for each shape."""

import io

import fsspec
import numpy as np
from PIL import Image, ImageDraw

CORNERS = {"triangle": 3, "square": 4, "disc": 40}


def write_shapes(place: str, count: int) -> None:
    rng = np.random.default_rng(0)
    filesystem, root = fsspec.core.url_to_fs(place)
    for name, corners in CORNERS.items():
        filesystem.makedirs(f"{root}/{name}", exist_ok=True)
        files = {
            f"{root}/{name}/{n}.jpg": _photo(corners, rng) for n in range(count // len(CORNERS))
        }
        filesystem.pipe(files)


def _photo(corners: int, rng: np.random.Generator) -> bytes:
    width, height = rng.integers(96, 128, 2).tolist()
    image = Image.fromarray(rng.integers(0, 90, (4, 4, 3), np.uint8)).resize((width, height))
    x, y, radius = rng.uniform((0.45, 0.45, 0.25), (0.55, 0.55, 0.35)).tolist()
    circle = (x * width, y * height, radius * min(width, height))
    colour = tuple(rng.integers(130, 256, 3).tolist())
    ImageDraw.Draw(image).regular_polygon(circle, corners, rng.uniform(-15, 15), colour)
    image.save(out := io.BytesIO(), "JPEG")
    return out.getvalue()

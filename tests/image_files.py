"""Small images for tests."""

import io

import numpy as np
from PIL import Image


def picture(width=40, height=30, seed=0):
    """Smooth blots, so that JPEG keeps it and no two parts are alike."""
    blots = np.random.default_rng(seed).integers(0, 256, (height // 6 + 2, width // 6 + 2, 3))
    return Image.fromarray(blots.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", **options):
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def write_files(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder

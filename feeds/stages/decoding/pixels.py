"""One image: opened by Pillow, and decoded and resized by faster libraries where they agree."""

import contextlib
import io
import math
import os
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from feeds.core.warning import warn
from feeds.order.arrays import Array
from feeds.stages.decoding.crops import Box

MAX_PIXELS = 120_000_000
# Pillow knows more, and hands some of those to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
MAX_QUICK_SHRINK = 2.25  # up to here, a blur over three pixels stands in for Pillow's filter
DRAFT_MARGIN = 3  # a JPEG is decoded smaller only while the crop stays this many times the result

# Ray sets this to a task's CPUs. OpenCV would start a thread for every core, in every worker.
if (_threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
    cv2.setNumThreads(int(_threads))


class Opened(NamedTuple):
    """An image of which only the header has been read."""

    data: Any
    image: Image.Image
    orientation: int  # EXIF's; 1 for upright

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, once it is upright."""
        width, height = self.image.size
        return (height, width) if self.orientation >= 5 else (width, height)

    @property
    def is_plain_jpeg(self) -> bool:
        image = self.image
        return image.format == "JPEG" and image.mode != "CMYK" and self.orientation == 1


def opened(data: Any) -> Opened:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"it has {image.width:,} × {image.height:,} pixels, and the limit is {MAX_PIXELS:,}"
        )
    if image.format == "TIFF":  # Pillow turns these itself
        image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return Opened(data, image, orientation if orientation in range(2, 9) else 1)


def whole(file: Opened, mode: str) -> Array:
    """uint8 (height, width, channels), or (height, width) for grey."""
    if mode == "RGB" and file.is_plain_jpeg:
        # It refuses more than Pillow does, and Pillow has the last word.
        with contextlib.suppress(ValueError):
            pixels: Array = simplejpeg.decode_jpeg(file.data)
            return pixels
    return np.asarray(_converted(file, mode))


def resized(file: Opened, mode: str, box: Box, size: tuple[int, int]) -> Array:
    """The same of a box, brought to `size`, which is a width and a height."""
    left, top, right, bottom = box
    shrinks = (right - left) / size[0], (bottom - top) / size[1]
    if mode != "RGBA" and max(shrinks) <= MAX_QUICK_SHRINK:
        pixels = whole(file, mode)[top:bottom, left:right]
        if max(shrinks) > 1:
            across, down = map(_blur, shrinks)
            pixels = cv2.sepFilter2D(pixels, -1, across, down, borderType=cv2.BORDER_REPLICATE)
        return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
    image, scale = file.image, 1.0
    if file.is_plain_jpeg and (spare := min(shrinks) / DRAFT_MARGIN) >= 2:
        width = image.width
        if drafted := image.draft(
            None, (math.ceil(width / spare), math.ceil(image.height / spare))
        ):
            scale = drafted[1][2] / width
    scaled = left * scale, top * scale, right * scale, bottom * scale
    return np.asarray(_converted(file, mode).resize(size, Image.Resampling.BILINEAR, scaled))


def by_channel(pixels: Array, *, flip: bool) -> Array:
    """(channels, height, width)."""
    pixels = cv2.flip(pixels, 1) if flip else pixels
    out = np.empty((math.prod(pixels.shape[2:]), *pixels.shape[:2]), np.uint8)
    cv2.split(pixels, list(out))
    return out


def _converted(file: Opened, mode: str) -> Image.Image:
    image = file.image if file.orientation == 1 else ImageOps.exif_transpose(file.image)
    if image.mode[0] in "IF" and np.asarray(image).max() > 255:
        warn(
            "decode_image cuts off values above 255 in 16-bit and 32-bit grey images, as Pillow "
            "does. To keep their range, decode them with a function of your own."
        )
    return image if image.mode == mode else image.convert(mode)


def _blur(shrink: float) -> Array:
    """With linear interpolation after it, it spreads a pixel as far as Pillow's triangle does."""
    side = max(shrink * shrink - 1, 0) / 12
    return np.array([side, 1 - 2 * side, side], np.float32)

"""An image's pixels: from Pillow, or from faster libraries where those agree with it."""

import contextlib
import math
import os

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from feeds.core.warning import warn
from feeds.order.arrays import Array
from feeds.stages.decoding.crops import Box
from feeds.stages.decoding.opening import OpenedImage

MAX_QUICK_SHRINK = 2.25  # up to here, a blur over three pixels stands in for Pillow's filter
DRAFT_MARGIN = 3  # a JPEG is decoded smaller only while the crop stays this many times the result

# Ray sets this to a task's CPUs. OpenCV would start a thread for every core, in every worker.
if (_threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
    cv2.setNumThreads(int(_threads))


def whole(file: OpenedImage, mode: str) -> Array:
    """uint8 (height, width, channels), or (height, width) for grey."""
    if mode == "RGB" and file.is_plain_jpeg:
        # It refuses more than Pillow does, and Pillow has the last word.
        with contextlib.suppress(ValueError):
            pixels: Array = simplejpeg.decode_jpeg(file.data)
            return pixels
    return np.asarray(_converted(file, mode))


def resized(file: OpenedImage, mode: str, box: Box, size: tuple[int, int]) -> Array:
    """The same of a box, brought to `size`, which is a width and a height."""
    left, top, right, bottom = box
    shrinks = (right - left) / size[0], (bottom - top) / size[1]
    if mode != "RGBA" and max(shrinks) <= MAX_QUICK_SHRINK:
        pixels = whole(file, mode)[top:bottom, left:right]
        if max(shrinks) > 1:
            across, down = map(_blur, shrinks)
            pixels = cv2.sepFilter2D(pixels, -1, across, down, borderType=cv2.BORDER_REPLICATE)
        return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))
    image, scale = file.image, 1.0
    if file.is_plain_jpeg and (spare := min(shrinks) / DRAFT_MARGIN) >= 2:
        width = image.width
        if drafted := image.draft(
            None, (math.ceil(width / spare), math.ceil(image.height / spare))
        ):
            scale = drafted[1][2] / width
    scaled = np.array(box) * scale
    x, y = np.floor(scaled[:2]).tolist()
    part = _converted(file, mode).crop((x, y, *np.ceil(scaled[2:]).tolist()))
    inside = tuple((scaled - (x, y, x, y)).tolist())
    return np.asarray(part.resize(size, Image.Resampling.BILINEAR, inside))


def by_channel(pixels: Array, *, flip: bool) -> Array:
    """(channels, height, width)."""
    pixels = cv2.flip(pixels, 1) if flip else pixels
    out = np.empty((math.prod(pixels.shape[2:]), *pixels.shape[:2]), np.uint8)
    cv2.split(pixels, list(out))
    return out


def _converted(file: OpenedImage, mode: str) -> Image.Image:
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

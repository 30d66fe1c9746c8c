"""Encoded images as uint8 (channels, height, width)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feeds.columns.arrays import arrays_of
from feeds.columns.base import Column, Dense
from feeds.columns.memory import empty
from feeds.core.errors import RecipeError, flag, one_of, whole_number
from feeds.core.schema import Field, Schema
from feeds.order.arrays import Array
from feeds.order.seeds import Purpose, bits
from feeds.stages.base import Context
from feeds.stages.decoding import crops
from feeds.stages.decoding.base import DecodingStage

CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}
MAX_SIDE = 16_384
STREAM = 1 << 31  # where a user's function has its epoch, so that none gets the same draws


class DecodeImage(DecodingStage):
    call, extra, modules = "decode_image", "image", ("PIL", "cv2", "simplejpeg")

    def __init__(
        self,
        column: str,
        size: int | Sequence[int] | None = None,
        *,
        crop: str | None = None,
        flip: bool = False,
        mode: str = "RGB",
        on_error: str = "raise",
        seed: int = 0,
    ) -> None:
        super().__init__(column, on_error)
        one_of("decode_image's crop", crop, (None, "center", "random"))
        one_of("decode_image's mode", mode, CHANNELS)
        if crop and size is None:
            raise RecipeError(f"decode_image: crop={crop!r} needs a size, such as 224.")
        self._size = None if size is None else _height_and_width(size)
        self._crop, self._flip, self._mode = crop, flag("decode_image's flip", flip), mode
        seed = whole_number("decode_image's seed", seed, least=0)
        self.seed = seed if self._flip or crop == "random" else None

    def fields(self) -> Schema:
        shape = (CHANNELS[self._mode], *self._size) if self._size else (None, None, None)
        return {self._column: Field("uint8", shape)}

    def decoder(self, context: Context) -> Callable[[Any], Array]:
        from feeds.stages.decoding import opening, pixels

        place = (STREAM, context.epoch, *context.place, *context.feed)
        rng = np.random.Generator(bits(self.seed or 0, Purpose.USER, *place))

        def decode(data: Any) -> Array:
            # A bad file takes its draws too, so that it changes no other row's.
            side, *draws = rng.random(1 + crops.DRAWS).tolist()
            file = opening.opened(data)
            if self._size:
                box = self._box(*file.size, draws)
                found = pixels.resized(file, self._mode, box, (self._size[1], self._size[0]))
            else:
                found = pixels.whole(file, self._mode)
            return pixels.by_channel(found, flip=self._flip and side < 0.5)

        return decode

    def columns(self, decoded: list[Array]) -> dict[str, Column]:
        cells = empty((sum(image.size for image in decoded),), np.dtype(np.uint8))
        np.concatenate([image.reshape(-1) for image in decoded], out=cells)
        if self._size:
            return {self._column: Dense(cells.reshape(-1, *decoded[0].shape))}
        return {self._column: arrays_of(Dense(cells), np.array([one.shape for one in decoded]))}

    def _box(self, width: int, height: int, draws: list[float]) -> crops.Box:
        assert self._size
        if self._crop == "random":
            return crops.random_box(width, height, draws)
        if self._crop == "center":
            return crops.center_box(width, height, self._size[1] / self._size[0])
        return 0, 0, width, height

    def __str__(self) -> str:
        return (
            f"decode_image({self._column!r}, {self._size}, crop={self._crop!r}, flip={self._flip}, "
            f"mode={self._mode!r}, on_error={self._on_error!r}, seed={self.seed or 0})"
        )


def _height_and_width(size: Any) -> tuple[int, int]:
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    if len(sides) != 2:
        raise RecipeError(f"decode_image's size is a side, or (height, width); not {size!r}.")
    height, width = (whole_number("decode_image's size", side) for side in sides)
    if max(height, width) > MAX_SIDE:
        raise RecipeError(f"decode_image's size can be at most {MAX_SIDE:,}, not {size!r}.")
    return height, width

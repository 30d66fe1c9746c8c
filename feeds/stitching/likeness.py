"""What a stitched array takes from the one that it was made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from feeds.core.errors import DataError, RecipeError
from feeds.formats.tiledb.address import Address, twice
from feeds.formats.tiledb.buffers import CellType
from feeds.formats.tiledb.coverage import box_shape
from feeds.formats.tiledb.version import ArrayVersion
from feeds.storage.base import AccessError
from feeds.windows import sliding
from feeds.windows.sliding import SlidingWindow

OWN_KEYS = "feeds."  # these describe how that array is stored, and would be wrong on another


class Dimension(NamedTuple):
    name: str
    first: int
    dtype: str = "int64"


@dataclass(frozen=True)
class Likeness:
    """On each of the window's axes, the dimension and the length; None where the array has none."""

    uri: str
    dimensions: tuple[Dimension | None, ...]
    shape: tuple[int, ...]
    metadata: dict[str, object]

    @classmethod
    def of(cls, like: object, config: object, window: SlidingWindow) -> "Likeness":
        address = Address.of(like, config, "Stitcher's like")
        version = twice(lambda: ArrayVersion.take(address, None), AccessError)
        types = version.pinned.read_once(_dimension_types)
        if version.box is None:
            raise DataError(f"Stitcher: like={address.uri} is empty, so it has no shape to lend.")
        own, lengths = sliding.for_rank(window, len(types)), box_shape(version.box)
        sliding.check_fit(own, lengths, f"Stitcher: like={address.uri}")
        axes = dict(zip(sliding.cut_axes(window), sliding.cut_axes(own), strict=True))
        axes = {at: at for at in range(len(types))} if own.size == window.size else axes
        dimensions: list[Dimension | None] = [None] * len(window.size)
        shape = [0] * len(window.size)
        for at, axis in axes.items():
            kind = types[axis]
            dimensions[at] = Dimension(kind.name, version.box[axis][0], kind.time or kind.dtype)
            shape[at] = lengths[axis]
        metadata = {k: v for k, v in version.metadata.items() if not k.startswith(OWN_KEYS)}
        return cls(address.uri, tuple(dimensions), tuple(shape), metadata)

    def lent(
        self, axes: Sequence[int | None], scales: Sequence[Fraction]
    ) -> list[Dimension | None]:
        """For a result with these of the window's axes."""
        found = [
            one._replace(first=one.first * scale // 1, dtype="int64") if one and scale != 1 else one
            for one, scale in zip(self.dimensions, scales, strict=True)
        ]
        return [None if axis is None else found[axis] for axis in axes]


def _dimension_types(array: Any) -> list[CellType]:
    if array.schema.sparse:
        raise RecipeError(f"Stitcher: like= takes a dense array, but {array.uri} is sparse.")
    return [CellType.of(dimension) for dimension in array.schema.domain]

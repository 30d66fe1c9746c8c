"""A new order for the rows of a pool."""

from collections.abc import Iterator
from dataclasses import dataclass

from feeds.columns.base import Permutation
from feeds.columns.compiled import kernels_for
from feeds.columns.rows import Rows, permute_rows
from feeds.core.schema import Schema
from feeds.order.arrays import Array
from feeds.order.seeds import Purpose, bits, permutation
from feeds.stages.base import UNTOUCHED, Context, NativeStage, Spec


@dataclass(frozen=True, kw_only=True)
class Shuffle(NativeStage):
    """The first shuffle of a recipe also decides which chunks share a pool."""

    seed: int
    window: int | None
    ordinal: int

    rows = "shuffled"

    def spec(self, schema: Schema) -> Spec:
        return UNTOUCHED

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        parts = list(pieces)
        if count := sum(map(len, parts)):
            place = (context.epoch, self.ordinal, *context.place)
            order = Permutation(self._destinations(count, place))
            parts = [permute_rows(parts, order)]  # frees the pieces
            del order
            yield parts.pop()

    def _destinations(self, count: int, place: tuple[int, ...]) -> Array:
        if kernels := kernels_for(count):
            quick: Array = kernels.permutation(count, bits(self.seed, Purpose.ROWS, *place))
            return quick
        return permutation(count, self.seed, Purpose.ROWS, *place)

    def __str__(self) -> str:
        window = "" if self.window is None else f", window={self.window}"
        return f"shuffle(seed={self.seed}{window})"

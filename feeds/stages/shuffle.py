"""A new order for the rows of a pool."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from feeds.columns.base import Permutation
from feeds.columns.compiled import kernels_for
from feeds.columns.rows import Rows, permute_rows
from feeds.columns.scattering import first_after_permuting, permute_as_they_come
from feeds.core.errors import RecipeError
from feeds.core.schema import Schema
from feeds.order.seeds import Purpose, bits, permutation
from feeds.stages.base import UNTOUCHED, Context, NativeStage, Spec

AFTER_MIX = 1 << 20  # the ordinal of a shuffle that follows those which it gave a mix's feeds
UNITS = {
    f"{letter}{i}b": base ** (n + 1)
    for n, letter in enumerate("kmgt")
    for i, base in (("", 1000), ("i", 1024))
}


def size_in_bytes(window: str) -> int:
    if window == "all":
        return 2**62
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) *([kmgt]i?b)", window.strip().lower())
    if not found or not (nbytes := int(float(found[1]) * UNITS[found[2]])):
        raise RecipeError(
            f'shuffle\'s window is a number of rows, a size such as "16GiB", or "all"; '
            f"not {window!r}."
        )
    return nbytes


@dataclass(frozen=True, kw_only=True)
class Shuffle(NativeStage):
    """The first shuffle of a recipe also decides which chunks share a window."""

    seed: int
    window: int | str | None  # rows, a size such as "16GiB", or "all"
    ordinal: int

    rows = "shuffled"

    @property
    def window_bytes(self) -> int | None:
        return size_in_bytes(self.window) if isinstance(self.window, str) else None

    def spec(self, schema: Schema) -> Spec:
        return UNTOUCHED

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        shuffled = self._shuffled(pieces, context)
        while shuffled:
            yield shuffled.pop()  # so that nothing here holds the rows

    def _shuffled(self, pieces: Iterator[Rows], context: Context) -> list[Rows]:
        if context.first_rows is not None:
            order = self._order(context.rows, context)
            return [first_after_permuting(pieces, order, context.first_rows)]
        if context.rows:
            parts = permute_as_they_come(pieces, self._order(context.rows, context))
            if isinstance(parts, Rows):
                return [parts]
        else:
            parts = list(pieces)
        count = sum(map(len, parts))
        return [permute_rows(parts, self._order(count, context))] if count else []

    def _order(self, count: int, context: Context) -> Permutation:
        place = (context.epoch, self.ordinal, *context.place)
        if kernels := kernels_for(count, is_slight=True):
            return Permutation(kernels.permutation(count, bits(self.seed, Purpose.ROWS, *place)))
        return Permutation(permutation(count, self.seed, Purpose.ROWS, *place))

    def __str__(self) -> str:
        window = "" if self.window is None else f", window={self.window!r}"
        return f"shuffle(seed={self.seed}{window})"

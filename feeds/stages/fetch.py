"""The bytes of files that no stage has asked for."""

from collections.abc import Iterator

from feeds.columns.base import Column
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.core.schema import Schema
from feeds.stages.base import UNTOUCHED, Context, Spec
from feeds.stages.measured import MeasuredStage

PIECE_BYTES = 16 << 20


class Fetch(MeasuredStage):
    """It ends a recipe, so that tasks fetch them and no loader does."""

    rows = "same"

    def spec(self, schema: Schema) -> Spec:
        return UNTOUCHED

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        for piece in pieces:
            if not any(map(_may_wait, piece.columns.values())):
                yield piece
                continue
            for rows in piece.slices_within(PIECE_BYTES):
                fetched = rows.each(lambda one: one.expand() if _may_wait(one) else one)
                yield self.measured(fetched, context)

    def __str__(self) -> str:
        return "fetch"


def _may_wait(column: Column) -> bool:
    """Files, or lists of them."""
    return column.field.dtype == "bytes" and not isinstance(column, Text)

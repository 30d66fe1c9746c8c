"""Text as ids."""

from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.derived import widened
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.core.errors import DataError, RecipeError, one_of
from feeds.core.schema import Field, Schema
from feeds.core.warning import warn
from feeds.order.arrays import Array, offsets_of
from feeds.stages.base import RowStage, Spec, in_place
from feeds.stages.fitted.encoders import encoder_of
from feeds.stages.fitted.splitting import require_text, text_slices


class Tokenize(RowStage):
    """Replaces text by int64 ids. `vocab` is a `feeds.Vocab` or a Hugging Face tokenizer.

    No special token is added but those that `bos` and `eos` ask for. Null text is empty.
    """

    is_costly = True

    def __init__(self, column: str, vocab: Any, *, bos: bool = False, eos: bool = False) -> None:
        if not isinstance(column, str):
            raise RecipeError(f"tokenize takes one column's name first, not {column!r:.80}.")
        self._column, self._encoder = column, encoder_of(vocab)
        self._bos = _special_id("bos", bos, self._encoder.bos_id)
        self._eos = _special_id("eos", eos, self._encoder.eos_id)

    def spec(self, schema: Schema) -> Spec:
        require_text(schema, self._column, "tokenize")
        return in_place({self._column: Field("int64", (None,))})

    def apply(self, rows: Rows) -> Rows:
        if (name := self._column) not in rows.columns:
            return rows
        if isinstance(texts := rows[name], Text) and texts.values.null_count:
            empty = '""' if texts.field.dtype == "string" else 'b""'
            warn(
                f"tokenize: column {name!r} has null text, which is taken as empty. Add "
                f'.fill_null({{"{name}": {empty}}}) to accept that, or filter those rows out.'
            )
        try:
            return rows.with_columns(rows.columns | {name: self._ids(rows[name])})
        except DataError as error:
            raise DataError(f"tokenize: column {name!r}{rows.where} {error}") from error.__cause__

    def _ids(self, column: Column) -> Ragged:
        parts = [self._framed(*self._encoder.encode(texts)) for texts in text_slices(column)]
        ids, lengths = (np.concatenate(same) for same in zip(*parts, strict=True))
        return Ragged.of_lengths(widened(Dense(ids), "int64"), lengths)

    def _framed(self, ids: Array, lengths: Array) -> tuple[Array, Array]:
        """With the start and end tokens, and in the narrow type in which they travel."""
        largest = max(self._encoder.size - 1, int(ids.max(initial=0)))
        ids = ids.astype(np.min_scalar_type(-largest - 1))
        if self._bos is not None:
            ids, lengths = np.insert(ids, offsets_of(lengths)[:-1], self._bos), lengths + 1
        if self._eos is not None:
            ids, lengths = np.insert(ids, offsets_of(lengths)[1:], self._eos), lengths + 1
        return ids, lengths

    def __str__(self) -> str:
        bos, eos = self._bos is not None, self._eos is not None
        return f"tokenize({self._column!r}, vocab {self._encoder.digest}, {bos=}, {eos=})"


def _special_id(option: str, is_wanted: bool, known: int | None) -> int | None:
    one_of(f"tokenize's {option}", is_wanted, (True, False))
    if is_wanted and known is None:
        raise RecipeError(
            f"tokenize: {option}=True, but the tokenizer has no such token. Add one to it."
        )
    return known if is_wanted else None

"""Text to tokens, with Arrow's kernels."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.base import Column
from feeds.columns.text import Text, text_buffers
from feeds.core.errors import DataError, RecipeError, one_of
from feeds.core.schema import Schema, field_named
from feeds.order.arrays import Array, offsets_of

SLICE_BYTES = 4 << 20  # tokens take many times the room of their text until they are ids
BYTE_ORDER_MARK = "\ufeff"

Tokens = Literal["words", "characters"] | Callable[[str], Iterable[str]]


@dataclass(frozen=True)
class Splitter:
    tokens: Tokens
    lower: bool

    def __post_init__(self) -> None:
        if not callable(self.tokens) and self.tokens not in ("words", "characters"):
            raise RecipeError(
                f'tokens must be "words", "characters" or a function, not {self.tokens!r}.'
            )
        one_of("lower", self.lower, (True, False))

    def __call__(self, texts: pa.Array) -> tuple[pa.Array, Array]:
        """The tokens of all texts, one text after another, and how many each has."""
        texts = self._normal(texts)
        if self.tokens == "characters":
            return _characters(texts)
        if callable(self.tokens):
            return _without_empty(_called(self.tokens, texts))
        return _without_empty(pc.utf8_split_whitespace(texts))

    def never_makes(self, tokens: pa.Array) -> list[str]:
        """Those of the tokens that splitting does not give, or only by a stray byte-order mark."""
        normal = self._normal(tokens)
        is_odd = pc.match_substring_regex(tokens, f"(?s)^{BYTE_ORDER_MARK}.")
        if callable(self.tokens):  # it may make markers of its own, such as <URL>
            is_marker = pc.match_substring_regex(tokens, r"^[<\[].*[>\]]$")
            normal = pc.if_else(is_marker, tokens, normal)
            is_split = pc.match_substring_regex(tokens, r"\w[\r\n]+$")
        elif self.tokens == "characters":
            is_split = pc.not_equal(pc.utf8_length(tokens), 1)
        else:
            is_split = pc.not_equal(pc.list_value_length(pc.utf8_split_whitespace(tokens)), 1)
        odd = pc.or_(pc.or_(is_odd, is_split), pc.not_equal(normal, tokens))
        found: list[str] = tokens.filter(odd).to_pylist()
        return found

    def _normal(self, texts: pa.Array) -> pa.Array:
        if text_buffers(texts)[0].max(initial=0) <= 127:
            return pc.ascii_lower(texts) if self.lower else texts
        texts = _composed(texts)
        return pc.utf8_lower(texts) if self.lower else texts


def _composed(texts: pa.Array) -> pa.Array:
    """In the form NFC. Up to pyarrow 25 at least, its kernel takes accents apart instead."""
    if _arrow_composes():
        return pc.utf8_normalize(texts, "NFC")
    composed = [text and unicodedata.normalize("NFC", text) for text in texts.to_pylist()]
    return pa.array(composed, texts.type)


@cache
def _arrow_composes() -> bool:
    return len(pc.utf8_normalize("e\u0301", "NFC").as_py()) == 1


def require_text(schema: Schema, name: str, call: str) -> None:
    field = field_named(schema, name, call)
    if not field.is_text or field.shape:
        raise RecipeError(f"{call} needs one text a row, but column {name!r} holds {field}.")


def text_slices(column: Column) -> Iterator[pa.Array]:
    """A few megabytes at a time, with nulls as empty text and no byte-order marks. Never none."""
    plain = column.expand()
    assert isinstance(plain, Text)
    starts = text_buffers(plain.values)[1][:-1]
    firsts = np.flatnonzero(np.diff(starts // SLICE_BYTES)) + 1
    for start, stop in pairwise([0, *firsts.tolist(), len(plain)]):
        try:
            texts = plain.values.slice(start, stop - start).cast(pa.large_string()).fill_null("")
            texts.validate(full=True)  # a file may call any bytes a string
        except pa.ArrowInvalid:
            raise DataError("holds bytes that are not UTF-8. Decode them in a map.") from None
        has_mark = pc.any(pc.starts_with(texts, BYTE_ORDER_MARK)).as_py()
        yield pc.utf8_ltrim(texts, BYTE_ORDER_MARK) if has_mark else texts


def _characters(texts: pa.Array) -> tuple[pa.Array, Array]:
    data, bounds = text_buffers(texts)
    starts = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))  # 10xxxxxx continues one
    buffers = [None, pa.py_buffer(starts), pa.py_buffer(data)]
    characters = pa.Array.from_buffers(pa.large_string(), len(starts) - 1, buffers)
    return characters, np.diff(np.searchsorted(starts, bounds))


def _called(function: Callable[[str], Iterable[str]], texts: pa.Array) -> pa.Array:
    lists = []
    for text in texts.to_pylist():
        try:
            tokens = function(text) if text else ()
            lists.append(tokens if isinstance(tokens, str) else list(tokens))
        except Exception as error:
            raise DataError(
                f"holds {text!r:.80}, for which the tokens function raised {error!r}."
            ) from error
        if isinstance(tokens, str) or not all(isinstance(token, str) for token in lists[-1]):
            raise DataError(
                f"holds {text!r:.80}, for which the tokens function gave {lists[-1]!r:.80}. It "
                "must return a list of strings."
            )
    return pa.array(lists, pa.large_list(pa.large_string()))


def _without_empty(lists: pa.Array) -> tuple[pa.Array, Array]:
    tokens, lengths = lists.flatten(), pc.list_value_length(lists).to_numpy().astype(np.int64)
    is_filled = pc.binary_length(tokens).to_numpy() > 0
    if is_filled.all():
        return tokens, lengths
    return tokens.filter(is_filled), np.diff(offsets_of(is_filled)[offsets_of(lengths)])

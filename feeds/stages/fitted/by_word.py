"""A Hugging Face tokenizer's own ids, with each distinct word put through it only once.

Most of its time goes to finding words that it has seen before. A word here begins with the white
space or the punctuation that ends the one before it. `word_rules` tells which tokenizers
cut text there.
"""

import string
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.columns.text import binary_array, text_buffers
from feeds.order.arrays import Array, offsets_of

Encode = Callable[[pa.Array], tuple[Array, Array]]  # all texts' ids, and how many each has

MAX_WORDS, MAX_WORD_BYTES = 1 << 18, 64  # that are remembered: about 40 MB of English
CALL_BYTES = 20  # the tokenizer takes as long to start on a text as it does for so many bytes
# What new words may cost, against the whole text. Until the memory fills, they are an investment.
FIRST_COST, LATER_COST = 2.0, 1.0
ID = np.dtype(np.uint32)

# A gap begins a word after any byte that ends no white space; a mark only after a letter or digit.
GAP, MARK = 1, 2
_MAY_FOLLOW = np.where(np.arange(256) > ord(" "), GAP, 0).astype(np.uint8)
_MAY_FOLLOW[[*range(0x80, 0x8B), 0x8E, 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]] = 0
_MAY_FOLLOW[list((string.ascii_letters + string.digits).encode())] = GAP | MARK


class ByWord:
    def __init__(self, encode: Encode, kinds: Array) -> None:
        """`kinds` tells of each byte whether it is a gap or a mark."""
        self._encode, self._kinds, self._most_cost = encode, kinds, FIRST_COST
        self._known: dict[bytes, bytes] = {}  # each word's ids

    def __reduce__(self) -> tuple[Any, ...]:
        return ByWord, (self._encode, self._kinds)

    def __call__(self, texts: pa.Array) -> tuple[Array, Array]:
        data, bounds = text_buffers(texts)
        is_start = np.zeros(len(data) + 1, bool)
        is_start[1:-1] = _MAY_FOLLOW.take(data[:-1]) & self._kinds.take(data[1:])
        is_start[bounds] = True
        starts = np.flatnonzero(is_start)
        coded = binary_array(data, starts).dictionary_encode()
        words, codes = coded.dictionary, coded.indices.to_numpy()
        found = pa.array(
            map(self._known.get, words.to_pylist()), pa.large_binary(), size=len(words)
        )
        if found.null_count:
            new = np.flatnonzero(found.is_null())
            if (_sizes(words)[new] + CALL_BYTES).sum() > self._most_cost * len(data):
                self._learn(words.take(new[np.bincount(codes)[new] > 1]))
                return self._encode(texts)
            places = np.arange(len(words))
            places[new] = len(words) + np.arange(len(new))
            found, codes = pa.concat_arrays([found, self._learn(words.take(new))]), places[codes]
        ids, ends = text_buffers(found.take(codes))
        return ids.view(ID), np.diff(ends[np.searchsorted(starts, bounds)]) // ID.itemsize

    def _learn(self, words: pa.Array) -> pa.Array:
        """The bytes of each one's ids."""
        ids, lengths = self._encode(words.view(pa.large_string()))
        made = binary_array(ids.astype(ID, copy=False), offsets_of(lengths) * ID.itemsize)
        if len(self._known) > MAX_WORDS:  # common words are among the first to come
            self._known = dict(islice(self._known.copy().items(), MAX_WORDS // 2))
            self._most_cost = LATER_COST
        short = np.flatnonzero(_sizes(words) <= MAX_WORD_BYTES)
        pairs = zip(words.take(short).to_pylist(), made.take(short).to_pylist(), strict=True)
        self._known.update(pairs)
        return made


def _sizes(words: pa.Array) -> Array:
    return np.diff(text_buffers(words)[1])

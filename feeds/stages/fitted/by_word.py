"""A Hugging Face tokenizer's own ids, with each distinct word put through it only once.

Most of its time goes to finding words that it has seen before. A word here begins with the white
space or the punctuation that ends the one before it. Only tokenizers that are known to cut text
there take this route.
"""

import json
import string
import unicodedata
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.columns.text import text_buffers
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

# No match of these goes on past a gap or a mark, and none looks back.
_PATTERNS = [  # Llama 3's and Qwen's
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]
_DROP_SPACES = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_CUT_FURTHER = {"ByteLevel", "Digits", "Punctuation", "Split"}
_KEEP_SPACES = {"NFC"}  # normalizers that neither make nor join white space
_GO_BY_CHARACTER = {"NFC", "NFD", "BertNormalizer", "Lowercase", "StripAccents"}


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
        coded = _strings(data, starts).dictionary_encode()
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
        made = _strings(ids.astype(ID, copy=False), offsets_of(lengths) * ID.itemsize)
        if len(self._known) > MAX_WORDS:  # common words are among the first to come
            self._known = dict(islice(self._known.copy().items(), MAX_WORDS // 2))
            self._most_cost = LATER_COST
        short = np.flatnonzero(_sizes(words) <= MAX_WORD_BYTES)
        pairs = zip(words.take(short).to_pylist(), made.take(short).to_pylist(), strict=True)
        self._known.update(pairs)
        return made


def _sizes(words: pa.Array) -> Array:
    return np.diff(text_buffers(words)[1])


def _strings(data: Array, bounds: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(bounds.astype(np.int64, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def quickest(encode: Encode, tokenizer: Any) -> Encode:
    """`encode` is that of this `tokenizers.Tokenizer`."""
    cutters = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    while cutters and cutters[0]["type"] == "Digits":
        del cutters[0]
    if not _goes_by_word(tokenizer, cutters):
        return encode
    kind, kinds = cutters[0]["type"], np.zeros(256, np.uint8)
    kinds[ord(" ")] = GAP
    if not cutters[0].get("add_prefix_space"):  # which any other word would get
        kinds[ord("\n")] = MARK if kind == "Split" else GAP  # its patterns join it to punctuation
        if kind not in ("Whitespace", "WhitespaceSplit"):
            added = tokenizer.get_added_tokens_decoder().values()
            inside = (unicodedata.normalize("NFD", token.content)[1:] for token in added)
            joinable = "<=>" if tokenizer.normalizer else ""  # with a stroke that follows
            marks = set(string.punctuation).difference(joinable, *inside)
            kinds[list(map(ord, marks))] = MARK
    return ByWord(encode, kinds)


def _goes_by_word(tokenizer: Any, cutters: list[dict[str, Any]]) -> bool:
    if not cutters or any(step["type"] not in _CUT_FURTHER for step in cutters[1:]):
        return False
    keeps_spaces = _cuts_before_spaces(cutters[0])
    if not keeps_spaces and cutters[0]["type"] not in _DROP_SPACES:
        return False
    normalizers = {step["type"] for step in _steps(tokenizer.normalizer, "normalizers")}
    is_random = any(getattr(tokenizer.model, name, None) for name in ("dropout", "alpha"))
    added = tokenizer.get_added_tokens_decoder().values()
    framings = _steps(tokenizer.post_processor, "processors")
    templates = [step["single"] for step in framings if step["type"] == "TemplateProcessing"]
    return (
        normalizers <= (_KEEP_SPACES if keeps_spaces else _GO_BY_CHARACTER)
        and not is_random
        and all(sum("Sequence" in piece for piece in template) == 1 for template in templates)
        and not any(token.rstrip or token.single_word for token in added)
        and all(_is_within_a_word(token.content, keeps_spaces) for token in added)
    )


def _cuts_before_spaces(step: dict[str, Any]) -> bool:
    if step["type"] == "ByteLevel":
        return bool(step["use_regex"])
    is_plain = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    return is_plain and step["pattern"].get("Regex") in _PATTERNS


def _is_within_a_word(token: str, keeps_spaces: bool) -> bool:
    if set(token) == {" "}:
        return keeps_spaces
    return not any(map(str.isspace, token)) and (keeps_spaces or token.isascii())


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    step = json.loads(part.__getstate__())
    return list(step[key]) if step["type"] == "Sequence" else [step]

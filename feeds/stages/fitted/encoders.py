"""The kinds of vocabulary that `tokenize` takes, behind one interface. None is imported here."""

import array
import contextlib
import copy
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.core.errors import DataError, RecipeError
from feeds.order.arrays import Array
from feeds.stages.fitted.by_word import Encode
from feeds.stages.fitted.saving import digest
from feeds.stages.fitted.vocab import Vocab
from feeds.stages.fitted.word_rules import quickest

# For tokenizers whose template adds no such token.
START_NAMES = ("<s>", "<bos>", "[BOS]", "[CLS]", "<|begin_of_text|>", "<|endoftext|>")
END_NAMES = ("</s>", "<eos>", "[EOS]", "[SEP]", "<|end_of_text|>", "<|endoftext|>")


@dataclass(frozen=True, kw_only=True)
class Encoder:
    encode: Encode
    size: int  # above every id
    bos_id: int | None
    eos_id: int | None
    digest: str


class UnpickledOnce:
    """A function that holds a tokenizer, which is built once in a process, and only if called."""

    def __init__(self, function: Callable[..., Any] | None, pickled: bytes = b"") -> None:
        self._function, self._pickled = function, pickled

    def __call__(self, *arguments: Any) -> Any:
        self._function = self._function or _unpickled(self._pickled)
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        self._pickled = self._pickled or pickle.dumps(self._function)
        return UnpickledOnce, (None, self._pickled)


def encoder_of(vocab: Any) -> Encoder:
    if isinstance(vocab, Vocab):
        return Encoder(
            encode=vocab._encode_all,
            size=len(vocab),
            bos_id=vocab.bos_id,
            eos_id=vocab.eos_id,
            digest=digest(vocab._content()),
        )
    if type(vocab).__module__.partition(".")[0] == "tokenizers":
        vocab = getattr(vocab, "_tokenizer", vocab)  # in a class such as ByteLevelBPETokenizer
        if hasattr(vocab, "no_padding"):  # before 1.0 these are settings, and not arguments
            return _of_tokenizers(_bare(vocab, vocab.encode_special_tokens))
        if hasattr(vocab, "compile"):
            vocab = vocab.compile()
        if hasattr(vocab, "encode_batch"):
            return _of_tokenizers(_Backend(vocab, {"padding": None, "truncation": None}))
    if callable(vocab) and hasattr(vocab, "get_vocab"):
        return _of_transformers(vocab)
    raise RecipeError(
        f"tokenize takes a feeds.Vocab or a Hugging Face tokenizer, not {vocab!r:.80}. Make one "
        "with fit_vocab or Vocab.load."
    )


@dataclass(frozen=True)
class _Backend:
    """A tokenizer of the `tokenizers` library, which neither pads nor truncates.

    Padding would depend on which texts share a call, and truncation would lose tokens unseen.
    """

    tokenizer: Any
    uncut: dict[str, None]
    splits_special: bool = False  # which the tokenizer forgets when it is copied

    def __call__(self, texts: list[str]) -> list[list[int]]:
        if self.splits_special:
            self.tokenizer.encode_special_tokens = True
        # The fast one works out no offsets.
        encode = getattr(self.tokenizer, "encode_batch_fast", self.tokenizer.encode_batch)
        return [one.ids for one in encode(texts, add_special_tokens=False, **self.uncut)]

    def encode(self) -> Encode:
        whole = partial(_flattened, self)
        return UnpickledOnce(whole if self.uncut else quickest(whole, self.tokenizer))


def _bare(tokenizer: Any, splits_special: bool) -> _Backend:
    (bare := copy.deepcopy(tokenizer)).no_padding()
    bare.no_truncation()
    return _Backend(bare, {}, splits_special)


def _of_tokenizers(backend: _Backend) -> Encoder:
    known = backend.tokenizer.get_vocab()
    probe = partial(backend.tokenizer.encode, "a", **backend.uncut)
    try:
        bare, framed = probe(add_special_tokens=False).ids, probe().ids
    except Exception:  # it has neither this letter nor an unknown token
        bare = framed = []
    starts = [known.get(name) for name in START_NAMES]
    ends = [known.get(name) for name in END_NAMES]
    if bare and framed[0] != bare[0]:
        starts.insert(0, framed[0])
    if bare and framed[-1] != bare[-1]:
        ends.insert(0, framed[-1])
    return _encoder(backend.encode(), known, starts, ends)


def _of_transformers(tokenizer: Any) -> Encoder:
    starts = [getattr(tokenizer, name, None) for name in ("bos_token_id", "cls_token_id")]
    ends = [getattr(tokenizer, name, None) for name in ("eos_token_id", "sep_token_id")]
    encode: Encode = partial(_flattened, with_tokenizer(_encode_called, tokenizer))
    if _only_calls_its_backend(tokenizer):  # so that a task need not import transformers and torch
        with contextlib.suppress(Exception):  # a part that is written in Python cannot be copied
            encode = _bare(tokenizer.backend_tokenizer, tokenizer.split_special_tokens).encode()
    return _encoder(encode, tokenizer.get_vocab(), starts, ends)


def with_tokenizer(function: Callable[..., Any], tokenizer: Any) -> Callable[..., Any]:
    """`function`, with a transformers tokenizer as its first argument."""
    bound = partial(function, tokenizer)
    # A class of the user's may need Ray's own pickler.
    return UnpickledOnce(bound) if type(tokenizer).__module__.startswith("transformers.") else bound


def _only_calls_its_backend(tokenizer: Any) -> bool:
    steps = ("__call__", "_encode_plus", "_batch_encode_plus")
    homes = [getattr(tokenizer, step).__module__ for step in steps if hasattr(tokenizer, step)]
    is_stock = all(home.startswith("transformers.tokenization_utils") for home in homes)
    return is_stock and hasattr(tokenizer, "backend_tokenizer")


def _encoder(
    encode: Encode,
    known: dict[str, int],
    starts: list[int | None],
    ends: list[int | None],
) -> Encoder:
    bos_id, eos_id = (next((id for id in ids if id is not None), None) for ids in (starts, ends))
    return Encoder(
        encode=encode,
        size=max(*known.values(), bos_id or 0, eos_id or 0) + 1,
        bos_id=bos_id,
        eos_id=eos_id,
        digest=digest(sorted(known.items())),
    )


def _flattened(
    lists_of: Callable[[list[str]], list[list[int]]], texts: pa.Array
) -> tuple[Array, Array]:
    try:
        lists = lists_of(texts.to_pylist()) if len(texts) else []
    except Exception as error:
        raise DataError(f"holds text for which the tokenizer raised {error!r}.") from error
    ids = array.array("I")
    deque(map(ids.fromlist, lists), maxlen=0)  # several times as fast as numpy's fromiter
    return np.asarray(ids), np.fromiter(map(len, lists), np.int64, len(lists))


def _encode_called(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    encoded = tokenizer(texts, add_special_tokens=False, padding=False, truncation=False)
    return list(map(list, encoded["input_ids"]))


@lru_cache(8)
def _unpickled(pickled: bytes) -> Any:
    return pickle.loads(pickled)

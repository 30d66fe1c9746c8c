"""The kinds of vocabulary that `tokenize` takes, behind one interface. None is imported here."""

import copy
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.core.errors import DataError, RecipeError
from feeds.order.arrays import Array
from feeds.stages.fitted.saving import digest
from feeds.stages.fitted.vocab import Vocab

# For tokenizers whose template adds no such token.
START_NAMES = ("<s>", "<bos>", "[BOS]", "[CLS]", "<|begin_of_text|>", "<|endoftext|>")
END_NAMES = ("</s>", "<eos>", "[EOS]", "[SEP]", "<|end_of_text|>", "<|endoftext|>")


@dataclass(frozen=True, kw_only=True)
class Encoder:
    encode: Callable[[pa.Array], tuple[Array, Array]]  # all texts' ids, and how many each has
    size: int  # above every id
    bos_id: int | None
    eos_id: int | None
    digest: str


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
        if hasattr(vocab, "no_padding"):  # before 1.0 these are settings, and not arguments
            (bare := copy.deepcopy(vocab)).no_padding()
            bare.no_truncation()
            return _of_tokenizers(bare, {})
        if hasattr(vocab, "compile"):
            vocab = vocab.compile()
        if hasattr(vocab, "encode_batch"):
            return _of_tokenizers(vocab, {"padding": None, "truncation": None})
    if callable(vocab) and hasattr(vocab, "get_vocab"):
        return _of_transformers(vocab)
    raise RecipeError(
        f"tokenize takes a feeds.Vocab or a Hugging Face tokenizer, not {vocab!r:.80}. Make one "
        "with fit_vocab or Vocab.load."
    )


# Padding would depend on which texts share a call, and truncation would lose tokens unseen.
def _of_tokenizers(compiled: Any, uncut: dict[str, None]) -> Encoder:
    known = compiled.get_vocab()
    probe = partial(compiled.encode, "a", **uncut)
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
    return _encoder(partial(_encode_compiled, pickle.dumps(compiled), uncut), known, starts, ends)


def _of_transformers(tokenizer: Any) -> Encoder:
    starts = [getattr(tokenizer, name, None) for name in ("bos_token_id", "cls_token_id")]
    ends = [getattr(tokenizer, name, None) for name in ("eos_token_id", "sep_token_id")]
    return _encoder(partial(_encode_called, tokenizer), tokenizer.get_vocab(), starts, ends)


def _encoder(
    lists_of: Callable[[list[str]], Sequence[Sequence[int]]],
    known: dict[str, int],
    starts: list[int | None],
    ends: list[int | None],
) -> Encoder:
    bos_id, eos_id = (next((id for id in ids if id is not None), None) for ids in (starts, ends))
    return Encoder(
        encode=partial(_flattened, lists_of),
        size=max(*known.values(), bos_id or 0, eos_id or 0) + 1,
        bos_id=bos_id,
        eos_id=eos_id,
        digest=digest(sorted(known.items())),
    )


def _flattened(
    lists_of: Callable[[list[str]], Sequence[Sequence[int]]], texts: pa.Array
) -> tuple[Array, Array]:
    try:
        lists = lists_of(texts.to_pylist()) if len(texts) else []
    except Exception as error:
        raise DataError(f"holds text for which the tokenizer raised {error!r}.") from error
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.fromiter(chain.from_iterable(lists), np.int64, lengths.sum()), lengths


def _encode_compiled(pickled: bytes, uncut: dict[str, None], texts: list[str]) -> list[list[int]]:
    encode = _compiled(pickled).encode_batch
    return [e.ids for e in encode(texts, add_special_tokens=False, **uncut)]


def _encode_called(tokenizer: Any, texts: list[str]) -> Any:
    return tokenizer(texts, add_special_tokens=False, padding=False, truncation=False)["input_ids"]


@lru_cache(4)
def _compiled(pickled: bytes) -> Any:
    """Unpickling compiles it again, so that happens once in a process and not in every task."""
    return pickle.loads(pickled)

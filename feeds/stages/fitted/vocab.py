"""A vocabulary: how tokens become numbers, and back.

Version 1 of its file has "tokens" ("words", "characters" or "function"), "lower", and "entries",
whose places are their ids.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.rows import Rows
from feeds.columns.scan import Scan
from feeds.columns.text import Text
from feeds.core.errors import DataError, RecipeError, whole_number
from feeds.core.tally import Tally
from feeds.core.warning import warn, warning_into
from feeds.order.arrays import Array
from feeds.stages.fitted import saving
from feeds.stages.fitted.checks import ids_below
from feeds.stages.fitted.counts import Counts
from feeds.stages.fitted.splitting import Splitter, Tokens, require_text, text_slices

SPECIAL = ("<pad>", "<unk>", "<bos>", "<eos>")
SHOWN = 10  # entries in a warning


class Vocab:
    """Tokens and their ids. `Feed.fit_vocab` makes one, and `Feed.tokenize` uses it.

    The first four ids are padding, the unknown token, and the start and the end of a text. The
    `entries` follow. `tokens` and `lower` say how text is split, as in `fit_vocab`.
    """

    pad_id: Final = 0
    unk_id: Final = 1
    bos_id: Final = 2
    eos_id: Final = 3

    def __init__(
        self, entries: Iterable[str], *, tokens: Tokens = "words", lower: bool = False
    ) -> None:
        self._splitter = Splitter(tokens, lower)
        given = list(entries) if isinstance(entries, Iterable) else [entries]
        if tuple(given[: len(SPECIAL)]) == SPECIAL:
            del given[: len(SPECIAL)]
        seen = set(SPECIAL)
        for entry in given:
            if not isinstance(entry, str) or not entry or entry in seen:
                raise RecipeError(
                    f"A Vocab's entries are different, non-empty strings, unlike {entry!r:.80}."
                )
            seen.add(entry)
        self._known = pa.array(given, pa.large_string())
        if unmatched := self._splitter.never_makes(self._known):
            _warn_of(unmatched, lower)

    @cached_property
    def entries(self) -> tuple[str, ...]:
        """Every token, in the order of the ids."""
        return (*SPECIAL, *self._known.to_pylist())

    def __len__(self) -> int:
        return len(SPECIAL) + len(self._known)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def __getitem__(self, token: str) -> int:
        """The token's id, or `unk_id`."""
        if not isinstance(token, str):
            raise RecipeError(f"vocab[...] takes a token, not {token!r}. For an id, use entries.")
        return self._ids.get(token, self.unk_id)

    def encode(self, text: str) -> list[int]:
        """The ids that `tokenize` gives one text."""
        if not isinstance(text, str):
            raise RecipeError(f"encode takes one string, not {text!r:.80}.")
        (texts,) = text_slices(Text(pa.array([text], pa.large_string())))
        tokens = self._splitter(texts)[0].to_pylist()
        return [self.unk_id if token in SPECIAL else self[token] for token in tokens]

    def decode(self, ids: Any, *, special: bool = False) -> Any:
        """The text of a row of ids, or a list of texts for a batch of rows.

        Padding, start and end tokens are shown only with `special`.
        """
        if isinstance(ids, list | tuple) and ids and _is_row(ids[0]):  # they may differ in length
            return [self.decode(row, special=special) for row in ids]
        found = np.atleast_1d(ids_below(ids, len(self), "this Vocab"))
        if found.ndim > 1:
            return [self.decode(row, special=special) for row in found]
        shown = found if special else found[(found == self.unk_id) | (found >= len(SPECIAL))]
        between = "" if self._splitter.tokens == "characters" else " "
        return between.join(self.entries[one] for one in shown.tolist())

    def save(self, path: saving.Location, *, storage_options: saving.StorageOptions = None) -> None:
        """Writes JSON to a local or `gs://` path. A `tokens` function is not saved."""
        saving.save("vocab", self._content(), path, storage_options)

    @classmethod
    def load(
        cls,
        path: saving.Location,
        *,
        tokens: Tokens | None = None,
        storage_options: saving.StorageOptions = None,
    ) -> "Vocab":
        """Reads what `save` wrote. If a function split the text, pass it again as `tokens`."""
        with saving.loading("vocab", path, storage_options) as saved:
            kind, entries = saved["tokens"], saved["entries"]
            if tuple(entries[: len(SPECIAL)]) != SPECIAL:
                raise ValueError(f"its entries do not begin with {SPECIAL}")
            stand_in: Tokens = tokens if callable(tokens) else str.split
            vocab = cls(
                entries, tokens=stand_in if kind == "function" else kind, lower=saved["lower"]
            )
        if kind == "function" and not callable(tokens):
            raise RecipeError(f"A function split the text of {str(path)!r}. Pass it as tokens=.")
        if kind != "function" and tokens not in (None, kind):
            raise RecipeError(f"{str(path)!r} is a vocabulary of {kind}. Leave tokens= out.")
        return vocab

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocab) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self.entries)

    def __repr__(self) -> str:
        first = ", ".join(f"{token!r}: {id}" for id, token in enumerate(self.entries[:10]))
        return f"Vocab({len(self):,} tokens: {first}{', ...' if len(self) > 10 else ''})"

    def __getstate__(self) -> dict[str, Any]:
        """Without the caches, as every task gets a copy."""
        return {"_splitter": self._splitter, "_known": self._known}

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: id for id, token in enumerate(self.entries)}

    def _content(self) -> dict[str, Any]:
        tokens = self._splitter.tokens
        return {
            "tokens": "function" if callable(tokens) else tokens,
            "lower": bool(self._splitter.lower),
            "entries": self.entries,
        }

    def _encode_all(self, texts: pa.Array) -> tuple[Array, Array]:
        tokens, lengths = self._splitter(texts)
        places = pc.index_in(tokens, self._known).fill_null(self.unk_id - len(SPECIAL))
        return places.to_numpy() + len(SPECIAL), lengths


def fit_vocab(
    scan: Scan, column: str, *, tokens: Tokens, lower: bool, min_count: int, max_size: int | None
) -> Vocab:
    require_text(scan.schema, column, "fit_vocab")
    job = partial(_count_tokens, Splitter(tokens, lower), column)
    min_count = whole_number("fit_vocab's min_count", min_count)
    if max_size is not None:
        what = "fit_vocab's max_size, which counts the 4 special tokens,"
        max_size = whole_number(what, max_size, least=len(SPECIAL) + 1)
    counts = Counts()
    for found in scan.map(job, "counting tokens"):
        counts.add(found)
    entries = [str(one) for one in counts.commonest(min_count, max_size) if one not in SPECIAL]
    if not entries:
        raise DataError(
            f"fit_vocab: no token occurs {min_count} time(s) in column {column!r}. Check the "
            "column, or lower min_count."
        )
    with warning_into(Tally()):  # however odd an entry looks, the text gave it
        return Vocab(entries[: max_size and max_size - len(SPECIAL)], tokens=tokens, lower=lower)


def _warn_of(unmatched: list[str], lower: bool) -> None:
    # Escaped where they would look like the tokens that they fail to match.
    shown = (
        repr(one) if unicodedata.is_normalized("NFC", one) else ascii(one) for one in unmatched
    )
    more = f" and {len(unmatched) - SHOWN:,} more" if len(unmatched) > SHOWN else ""
    warn(
        f"No text can match the Vocab's entries {', '.join(islice(shown, SHOWN))}{more}. Make each "
        f"one token, {'in lower case and ' if lower else ''}in Unicode form NFC, with no line end "
        "or byte-order mark."
    )


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _count_tokens(splitter: Splitter, name: str, pool: int, pieces: Iterator[Rows]) -> Counts:
    counts = Counts()
    for rows in pieces:
        try:
            for texts in text_slices(rows[name]):
                counts.count(splitter(texts)[0])
        except DataError as error:
            raise DataError(f"fit_vocab: column {name!r}{rows.where} {error}") from error.__cause__
    counts.merge()
    return counts

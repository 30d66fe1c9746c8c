"""Conversations as ids, with labels for the assistant's turns."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.columns.base import Dense
from feeds.columns.derived import widened
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.stored import stored_table
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, Schema, field_named, require_unused, structs_of
from feeds.core.warning import warn
from feeds.order.arrays import Array, offsets_of
from feeds.stages.base import RowStage, Spec
from feeds.stages.fitted.chat_templates import Message, encode_chats
from feeds.stages.fitted.encoders import with_tokenizer
from feeds.stages.fitted.saving import digest

IGNORED = -100  # the label that torch's cross entropy leaves out
CALL_BYTES = 1 << 20  # tokens and their offsets take many times the room of their text


class TokenizeChat(RowStage):
    """Replaces lists of role and content structs by `input_ids` and `labels`.

    The ids are those of the chat template. Outside the assistant's turns, labels are -100.
    """

    is_costly = True

    def __init__(self, column: str, tokenizer: Any) -> None:
        if not isinstance(column, str):
            raise RecipeError(f"tokenize_chat takes one column's name first, not {column!r:.80}.")
        template, known = _template(tokenizer), tokenizer.get_vocab()
        self._column, self._encode = column, with_tokenizer(encode_chats, tokenizer)
        self._narrow = np.min_scalar_type(-max(known.values()) - 1)
        self._digest = digest([template, sorted(known.items())])

    def spec(self, schema: Schema) -> Spec:
        name = self._column
        members = structs_of(schema).get(name, [])
        if not members:
            field_named(schema, name, "tokenize_chat")
        role = schema.get(f"{name}.role", Field("bool"))
        has_content = any(member.split(".")[name.count(".") + 1] == "content" for member in members)
        if not (has_content and role.dtype == "string" and len(role.shape) == 1):
            found = ", ".join(f"{one!r} is {schema[one]}" for one in members or [name])
            raise RecipeError(
                'tokenize_chat needs a list of {"role": ..., "content": ...} a row, but '
                f"{found}. Make that in a map, or rename the fields."
            )
        writes = dict.fromkeys(["input_ids", "labels"], Field("int64", (None,)))
        require_unused(schema, writes, "tokenize_chat")
        return Spec(reads=members, writes=writes, drops=members)

    def apply(self, rows: Rows) -> Rows:
        if f"{self._column}.role" not in rows.columns:  # nothing uses the result
            return rows
        given = rows.only(structs_of(rows.columns)[self._column])
        try:
            calls = list(given.slices_within(CALL_BYTES)) or [given]
            parts = [self._encoded(self._chats(part)) for part in calls]
        except DataError as error:
            subject = f"tokenize_chat: column {self._column!r}{rows.where}"
            raise DataError(f"{subject} {error}") from error.__cause__
        ids, is_learnt, lengths = (np.concatenate(same) for same in zip(*parts, strict=True))
        offsets = offsets_of(lengths)
        is_learnt[offsets[:-1][lengths > 0]] = False  # in a packed row, it follows another's token
        if (np.diff(offsets_of(is_learnt)[offsets])[lengths > 0] == 0).any():
            warn(
                f"tokenize_chat: column {self._column!r} has conversations without a turn whose "
                'role is "assistant", so all their labels are -100. Rename the role in a map, or '
                "filter those rows out."
            )
        columns = {name: c for name, c in rows.columns.items() if name not in given.columns}
        for name, values in {"input_ids": ids, "labels": np.where(is_learnt, ids, IGNORED)}.items():
            columns[name] = Ragged(widened(Dense(values.astype(self._narrow)), "int64"), offsets)
        return rows.with_columns(columns)

    def _chats(self, given: Rows) -> list[list[Message]]:
        columns, schema, depth = {}, {}, self._column.count(".")
        for name, field in given.schema.items():
            own = "chat" + name.removeprefix(self._column)
            inner = field.nesting[depth + 1 :] or ("struct",) * (own.count(".") - 1)
            columns[own], schema[own] = given[name], replace(field, nesting=("list struct", *inner))
        chats = stored_table(given.with_columns(columns), schema)["chat"]
        if pa.types.is_struct(chats.type):
            raise DataError("has a row whose fields, such as roles and contents, differ in number.")
        return [_without_nulls(chat or []) for chat in chats.to_pylist()]

    def _encoded(self, chats: list[list[Message]]) -> tuple[Array, Array, Array]:
        lengths = np.zeros(len(chats), np.int64)
        if not (filled := [number for number, chat in enumerate(chats) if chat]):
            return np.zeros(0, np.int64), np.zeros(0, bool), lengths
        if not all({"role"} < message.keys() for chat in chats for message in chat):
            raise DataError(
                "has a message with a null role or content. Add fill_null, or a filter."
            )
        try:
            ids, is_learnt, lengths[filled] = self._encode([chats[number] for number in filled])
        except DataError:
            raise
        except Exception as error:
            raise DataError(
                f"holds a conversation for which the template raised {error!r}."
            ) from error
        return ids, is_learnt, lengths

    def __str__(self) -> str:
        return f"tokenize_chat({self._column!r}, tokenizer {self._digest})"


def _template(tokenizer: Any) -> str:
    if not hasattr(tokenizer, "apply_chat_template") or not getattr(tokenizer, "is_fast", False):
        raise RecipeError(
            f"tokenize_chat takes a fast transformers tokenizer, not {tokenizer!r:.80}. Load one "
            "with AutoTokenizer.from_pretrained."
        )
    if not tokenizer.chat_template:
        raise RecipeError(
            "tokenize_chat: the tokenizer has no chat template. Use that of a chat model, or set "
            "tokenizer.chat_template."
        )
    if getattr(tokenizer, "sanitize_control_tokens", False):
        raise RecipeError(
            "tokenize_chat: transformers cannot tell the assistant's tokens while it sanitizes "
            "control tokens. Set tokenizer.sanitize_control_tokens = False."
        )
    return str(tokenizer.get_chat_template())


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the fields of all, and templates ask which ones a message has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value

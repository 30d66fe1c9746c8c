"""Conversations through a tokenizer's chat template, and which tokens are the assistant's."""

import re
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from os.path import commonprefix
from typing import Any

import numpy as np

from feeds.core.errors import DataError
from feeds.order.arrays import Array, offsets_of

Message = dict[str, Any]
Span = tuple[int, int]  # of characters

MARKED = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def encode_chats(tokenizer: Any, chats: list[list[Message]]) -> tuple[Array, Array, Array]:
    """All their ids, whether the assistant wrote each, and how many each conversation has."""
    if MARKED.search(tokenizer.get_chat_template()):
        made = tokenizer.apply_chat_template(
            chats, return_dict=True, return_assistant_tokens_mask=True
        )
        ids, lengths = _flat(made["input_ids"])
        return ids, _flat(made["assistant_masks"])[0] > 0, lengths
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    made = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    ids, lengths = _flat(made["input_ids"])
    spans_of = partial(_assistant_spans, tokenizer, cache(partial(_closing, tokenizer)))
    spans = list(map(spans_of, chats, texts))
    # From here on, characters count from the start of the first text.
    firsts = offsets_of(np.array([len(text) + 1 for text in texts]))[:-1]
    tokens = _from(firsts, [encoding.offsets for encoding in made.encodings])
    turns = np.append(_from(firsts, spans), [[2**62, 2**62]], axis=0)
    next_to_end = np.searchsorted(turns[:, 1], tokens[:, 0], "right")
    return ids, tokens[:, 1] > turns[next_to_end, 0], lengths


def _assistant_spans(
    tokenizer: Any, find_closing: Callable[[], str], chat: list[Message], text: str
) -> list[Span]:
    """What the model would have to write: from the end of each prompt to the end of its turn."""

    def rendered(count: int, *, prompts: bool = False) -> str:
        made: str = tokenizer.apply_chat_template(
            chat[:count], tokenize=False, add_generation_prompt=prompts
        )
        return made

    spans = []
    for turn in (n for n, message in enumerate(chat) if message["role"] == "assistant"):
        answered = text if turn + 1 == len(chat) else rendered(turn + 1)
        if not turn:  # no template renders a conversation without messages
            start = answered.rfind(str(chat[0].get("content", "")).strip())
        elif text.startswith(prompt := rendered(turn, prompts=True)):
            start = len(prompt)
        else:  # the prompt may open a thought that the stored answer lacks
            start = len(commonprefix([prompt, text]))  # noqa: RUF071
            start = start if text.startswith(rendered(turn)) else -1
        if text.startswith(answered):
            stop = len(answered.rstrip())
        else:  # the last turn is written in another way, so go by the token that ends turns
            closing = find_closing()
            found = text.find(closing, start) if closing else -1
            stop = found + len(closing) if found >= 0 else -1
        if min(start, stop) < 0:
            raise DataError(
                "holds a conversation whose earlier turns the template rewrites, so the "
                "assistant's cannot be found. In tokenizer.chat_template, put them between "
                "{% generation %} and {% endgeneration %}."
            )
        spans.append((start, stop))
    return spans


def _closing(tokenizer: Any) -> str:
    """The token that follows an earlier answer, if it is one of those added to the vocabulary."""
    question = {"role": "user", "content": "?"}
    chat = [question, {"role": "assistant", "content": "Answer."}, question]
    after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("Answer.")[2].lstrip()
    added: list[str] = [token.content for token in tokenizer.added_tokens_decoder.values()]
    return max(filter(after.startswith, added), key=len, default="")


def _flat(lists: list[Any]) -> tuple[Array, Array]:
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.fromiter(chain.from_iterable(lists), np.int64, lengths.sum()), lengths


def _from(firsts: Array, spans: list[list[Span]]) -> Array:
    """(spans, 2), with those of text i moved by `firsts[i]`."""
    bounds = np.fromiter(chain.from_iterable(chain.from_iterable(spans)), np.int64).reshape(-1, 2)
    moved: Array = bounds + np.repeat(firsts, list(map(len, spans)))[:, None]
    return moved

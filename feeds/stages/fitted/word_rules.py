"""Which Hugging Face tokenizers give a text the ids of its words, and where those words begin."""

import json
import string
import unicodedata
from typing import Any

import numpy as np

from feeds.stages.fitted.by_word import GAP, MARK, ByWord, Encode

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


def quickest(encode: Encode, tokenizer: Any) -> Encode:
    """`encode` is that of this `tokenizers.Tokenizer`."""
    cutters = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    while cutters and cutters[0]["type"] == "Digits":
        del cutters[0]
    added = list(tokenizer.get_added_tokens_decoder().values())
    if not _goes_by_word(tokenizer, cutters, added):
        return encode
    kind, kinds = cutters[0]["type"], np.zeros(256, np.uint8)
    kinds[ord(" ")] = GAP
    if not cutters[0].get("add_prefix_space"):  # which any other word would get
        kinds[ord("\n")] = MARK if kind == "Split" else GAP  # its patterns join it to punctuation
        if kind not in ("Whitespace", "WhitespaceSplit"):
            inside = (unicodedata.normalize("NFD", token.content)[1:] for token in added)
            joinable = "<=>" if tokenizer.normalizer else ""  # with a stroke that follows
            marks = set(string.punctuation).difference(joinable, *inside)
            kinds[list(map(ord, marks))] = MARK
    return ByWord(encode, kinds)


def _goes_by_word(tokenizer: Any, cutters: list[dict[str, Any]], added: list[Any]) -> bool:
    if not cutters or any(step["type"] not in _CUT_FURTHER for step in cutters[1:]):
        return False
    keeps_spaces = _cuts_before_spaces(cutters[0])
    if not keeps_spaces and cutters[0]["type"] not in _DROP_SPACES:
        return False
    normalizers = {step["type"] for step in _steps(tokenizer.normalizer, "normalizers")}
    is_random = any(getattr(tokenizer.model, name, None) for name in ("dropout", "alpha"))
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

"""Whichever route a tokenizer takes, the ids are its own."""

import pickle
import string
import sys

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feeds.stages.fitted import by_word, word_rules
from feeds.stages.fitted.encoders import encoder_of
from tests.hub import CHAT_MODEL, downloaded

tokenizers = pytest.importorskip("tokenizers")
if hasattr(tokenizers, "CompiledTokenizer"):
    pytest.skip("tokenizers 1 gets whole texts", allow_module_level=True)

Added, cutters, normal = tokenizers.AddedToken, tokenizers.pre_tokenizers, tokenizers.normalizers
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPACES = [c for c in map(chr, range(sys.maxunicode)) if c.isspace()]
PARTS = [
    *[" ", " ", " ", "  ", "\n", "\n", "\r\n", "\t", "\xa0", "\x85", "\u3000", "\u2003", "\u180e"],
    *[
        "a",
        "b",
        "a b",
        "The",
        "'s",
        "'",
        "1",
        "2024",
        ".",
        "!?",
        "_",
        "a.b",
        "(",
        "a=\u0338b",
        ";",
        "\x00",
        "\x7f",
        "\u0301",
        "é",
    ],
    *["я", "Σ", "İ", "中文", "🙂", "\u200b", "<x>", "<mask>", "[SEP]", "<|endoftext|>", "x" * 101],
]
texts = st.lists(
    st.lists(st.sampled_from(PARTS), max_size=14).map("".join), min_size=1, max_size=30
)
CORPUS = [a + b + c + d for a in PARTS for b in PARTS for c in " \n" for d in " \na"]


def split(pattern):
    bytewise = cutters.ByteLevel(add_prefix_space=False, use_regex=False)
    return cutters.Sequence([cutters.Split(tokenizers.Regex(pattern), "isolated"), bytewise])


def trained(cutter=None, normalizer=None, added=(), template=None):
    """It merges whatever its pre-tokenizer leaves together, so that any wrong cut shows."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = cutter or cutters.ByteLevel(add_prefix_space=False)
    tokenizer.normalizer = normalizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=4000, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(list(added))
    tokenizer.post_processor = template and tokenizers.processors.TemplateProcessing(template)
    return tokenizer


def real(model):
    return tokenizers.Tokenizer.from_file(
        str(downloaded(model, "tokenizer.json") / "tokenizer.json")
    )


BY_WORD = {
    "GPT-2": lambda: real("openai-community/gpt2"),
    "RoBERTa": lambda: real("FacebookAI/roberta-base"),
    "BERT": lambda: real("google-bert/bert-base-uncased"),
    "SmolLM2": lambda: real(CHAT_MODEL),
    "bytes": trained,
    "a space in front": lambda: trained(cutters.ByteLevel(add_prefix_space=True), added=["<x>"]),
    "digits first": lambda: trained(cutters.Sequence([cutters.Digits(True), cutters.ByteLevel()])),
    "Llama 3": lambda: trained(split(LLAMA_3)),
    "Qwen": lambda: trained(split(LLAMA_3.replace("{1,3}", "")), normal.NFC()),
    "added spaces": lambda: trained(added=["  ", "   ", Added("<x>", lstrip=True)]),
    "an added name": lambda: trained(added=["a.b"]),
    "a composed sign": lambda: trained(cutters.BertPreTokenizer(), normal.NFC()),
    "composed added tokens": lambda: trained(None, normal.NFC(), ["a≠b", "a\u037e"]),
    "spaces alone": lambda: trained(cutters.WhitespaceSplit()),
    "whitespace": lambda: trained(
        cutters.Whitespace(), normal.Sequence([normal.NFD(), normal.StripAccents()]), ["<x>"]
    ),
}
WHOLE = {
    "a template that repeats": lambda: trained(template="$A $A"),
    "no regex": lambda: trained(cutters.ByteLevel(use_regex=False)),
    "another regex": lambda: trained(split(r"\S+ ?|\s+")),
    "metaspace": lambda: trained(cutters.Metaspace(split=False)),
    "a later metaspace": lambda: trained(
        cutters.Sequence([cutters.WhitespaceSplit(), cutters.Metaspace(prepend_scheme="first")])
    ),
    "stripped": lambda: trained(normalizer=normal.Strip()),
    "accents that vanish": lambda: trained(normalizer=normal.StripAccents()),
    "a replaced phrase": lambda: trained(cutters.Whitespace(), normal.Replace("a b", "1")),
    "an added phrase": lambda: trained(added=["a b"]),
    "a token that eats spaces": lambda: trained(added=[Added("<x>", rstrip=True)]),
}


def require_own_ids(encode, tokenizer, some):
    expected = [one.ids for one in tokenizer.encode_batch(some, add_special_tokens=False)]
    ids, lengths = encode(pa.array(["before", *some], pa.large_string())[1:])
    assert lengths.tolist() == [len(one) for one in expected]
    assert ids.tolist() == [id for one in expected for id in one]


@pytest.mark.parametrize("name", BY_WORD | WHOLE)
def test_the_ids_are_the_tokenizers_own(name, monkeypatch):
    monkeypatch.setattr(by_word, "CALL_BYTES", 0)  # or short texts would go whole
    encode = encoder_of(tokenizer := (BY_WORD | WHOLE)[name]()).encode
    assert isinstance(encode._function, by_word.ByWord) == (name in BY_WORD)
    require_own_ids(encode, tokenizer, CORPUS)
    require_own_ids(encode, tokenizer, [f"a{mark}1{mark}{mark}s" for mark in string.printable])
    require_own_ids(encode, tokenizer, [f"a{space}{gap} b" for space in SPACES for gap in " \n"])

    @settings(max_examples=25)
    @given(texts)
    def check(some):
        require_own_ids(encode, tokenizer, some)

    check()


def test_a_tokenizer_that_draws_is_asked_every_time():
    (tokenizer := trained()).model.dropout = 0.5
    _, lengths = encoder_of(tokenizer).encode(pa.array(["The"] * 999, pa.large_string()))
    assert len(set(lengths.tolist())) > 1


def counting(tokenizer):
    asked, whole = [], encoder_of(tokenizer).encode._function._encode

    def encode(some):
        asked.extend(some.to_pylist())
        return whole(some)

    return asked, word_rules.quickest(encode, tokenizer)


def test_a_word_is_tokenized_once():
    asked, encode = counting(tokenizer := trained())
    require_own_ids(encode, tokenizer, ["a b a b\nThe"] * 50)
    require_own_ids(encode, tokenizer, ["a 1 b"] * 50)
    assert asked == ["a", " b", " a", "\nThe", " 1"]


def test_text_whose_words_do_not_repeat_goes_whole():
    asked, encode = counting(tokenizer := trained())
    require_own_ids(encode, tokenizer, some := [f"{n} {n} {n + 999}" for n in range(100)])
    assert asked == some


def test_the_memory_is_bounded_and_does_not_travel(monkeypatch):
    monkeypatch.setattr(by_word, "MAX_WORDS", 50)
    encode = encoder_of(tokenizer := trained()).encode._function
    size = len(pickle.dumps(encode))
    for first in range(0, 400, 20):
        require_own_ids(
            encode, tokenizer, [f"a {n} {'x' * 70}" for n in range(first, first + 20)] * 9
        )
        assert 20 <= len(encode._known) <= 50 + 21
        assert max(map(len, encode._known)) < 70
    assert len(pickle.dumps(encode)) == size

import unicodedata
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds.stages.fitted import counts, splitting
from feeds.stages.tokenize import Tokenize
from tests.reading import rows, write_parts
from tests.stages.cutting import cuts, stored


def texts(*values):
    return feeds.from_columns({"text": pa.array(values, pa.string())})


def fitted(*values, **options):
    return texts(*values).fit_vocab("text", local=True, **options)


@settings(max_examples=25)
@given(
    values=st.lists(st.none() | st.text("abBÉe\u0301猫😀 \t\r\n\u3000", max_size=12), max_size=20),
    cut=cuts,
    tokens=st.sampled_from(["words", "characters"]),
    lower=st.booleans(),
)
def test_ids_equal_plain_python_however_the_files_are_cut(values, cut, tokens, lower):
    values = ["a", *values]
    clean = [unicodedata.normalize("NFC", value or "") for value in values]
    clean = [value.lower() if lower else value for value in clean]
    split = [value.split() if tokens == "words" else list(value) for value in clean]
    seen = Counter(token for row in split for token in row)
    ranked = sorted(seen, key=lambda token: (-seen[token], token))
    with (
        mock.patch.object(splitting, "SLICE_BYTES", 16),
        mock.patch.object(counts, "MIN_MERGED_ROWS", 4),
        stored(pa.table({"text": values}), cut) as feed,
    ):
        vocab = feed.shuffle().fit_vocab("text", tokens=tokens, lower=lower, local=True)
        ids = rows(feed.tokenize("text", vocab), "text")
    assert vocab.entries == ("<pad>", "<unk>", "<bos>", "<eos>", *ranked)
    assert ids == [[4 + ranked.index(token) for token in row] for row in split]
    assert ids == [vocab.encode(value or "") for value in values]


def test_messy_text_gives_no_empty_tokens_and_keeps_empty_rows():
    feed = texts("\ufeffThe  café\r\n", "", None, " \t", "the cafe\u0301 猫")
    vocab = feed.fit_vocab("text", lower=True, local=True)
    assert vocab.entries[4:] == ("café", "the", "猫")
    batch = feed.tokenize("text", vocab).pad("text", 3).peek()
    assert batch["text"].dtype == torch.int64
    assert batch["text_mask"].sum(1).tolist() == [2, 0, 0, 0, 3]
    assert vocab.decode(batch["text"]) == ["the café", "", "", "", "the café 猫"]


def test_rare_and_unseen_tokens_are_unknown():
    assert fitted("a a a b b c", min_count=2).encode("a b c d") == [4, 5, 1, 1]
    small = fitted("a a a b b c", max_size=5)
    assert (len(small), small.decode(small.encode("a b"))) == (5, "a <unk>")


def test_start_and_end_tokens_frame_every_row():
    vocab = feeds.Vocab(["a"])
    feed = texts("a", "", "", "a a").tokenize("text", vocab, bos=True, eos=True)
    assert rows(feed, "text") == [[2, 4, 3], [2, 3], [2, 3], [2, 4, 4, 3]]
    assert vocab.decode(feed.peek()["text"], special=True)[:2] == ["<bos> a <eos>", "<bos> <eos>"]


def test_text_that_spells_a_special_token_is_unknown():
    vocab = fitted("<pad> <pad> <unk> <unk> <eos> <eos> a b", max_size=6)
    assert vocab.entries[4:] == ("a", "b")
    assert rows(texts("<pad> <eos> a").tokenize("text", vocab), "text") == [[1, 1, 4]]
    assert vocab.encode("<pad> <eos> a") == [1, 1, 4]


@pytest.mark.parametrize("size", [124, 125, 32764, 32765])
def test_the_last_id_survives_the_narrow_type(size):
    vocab = feeds.Vocab(map(str, range(size)))
    assert rows(texts(str(size - 1)).tokenize("text", vocab), "text") == [[size + 3]]


def test_a_function_splits_the_text(tmp_path):
    def by_comma(text):
        return text.split(",")

    vocab = fitted("A b,,c", None, "c", tokens=by_comma, lower=True)
    assert vocab.entries[4:] == ("c", "a b")
    vocab.save(tmp_path / "vocab.json")
    assert feeds.Vocab.load(tmp_path / "vocab.json", tokens=by_comma).encode("c,a B") == [4, 5]
    with pytest.raises(feeds.RecipeError, match="Pass it as tokens="):
        feeds.Vocab.load(tmp_path / "vocab.json")


@pytest.mark.parametrize(
    ("function", "message"),
    [(str.upper, "list of strings"), (lambda _: [1], "list of strings"), (int, "ValueError")],
)
def test_a_bad_function_is_reported_with_the_text(function, message):
    with pytest.raises(feeds.DataError, match=f"'text'.*'some words'.*{message}"):
        fitted("some words", tokens=function)


def test_bytes_are_read_as_utf8(tmp_path):
    write_parts(tmp_path, text=[["é".encode()], [b"\xe9"]])
    feed = feeds.read_parquet(tmp_path)
    assert feed.take(1).fit_vocab("text", local=True).entries[4:] == ("é",)
    with pytest.raises(feeds.DataError, match=r"'text' in .*part-1.*not UTF-8"):
        feed.fit_vocab("text", local=True)


def test_a_vocab_shows_how_words_became_numbers():
    vocab = fitted("b a b")
    assert repr(vocab).startswith("Vocab(6 tokens: '<pad>': 0, ")
    assert (vocab["a"], vocab["z"], "a" in vocab, "z" in vocab) == (5, 1, True, False)
    assert vocab.decode(np.array([4, 5])) == vocab.decode(list(torch.tensor([4, 5]))) == "b a"
    assert (vocab.decode(4), vocab.decode([]), vocab.decode([[4], []])) == ("b", "", ["b", ""])
    with pytest.raises(feeds.DataError, match="-100 is not an id"):
        vocab.decode([-100])
    with pytest.raises(feeds.RecipeError, match="whole numbers"):
        vocab.decode(torch.rand(3))


def test_bad_calls_are_refused():
    with pytest.raises(feeds.DataError, match="no token occurs"):
        fitted("", None)
    with pytest.raises(feeds.RecipeError, match='"words", "characters" or a function'):
        fitted("a", tokens="letters")
    with pytest.raises(feeds.RecipeError, match="counts the 4 special"):
        fitted("a", max_size=4)
    with pytest.raises(feeds.RecipeError, match="one text a row"):
        feeds.from_columns({"n": [1]}).fit_vocab("n")
    with pytest.raises(feeds.RecipeError, match="or a Hugging Face tokenizer"):
        texts("a").tokenize("text", {"a": 1})
    with pytest.raises(feeds.RecipeError, match="unlike 'a'"):
        feeds.Vocab(["a", "a"])


def test_the_stage_tokenizes_anyones_batch():
    stage = Tokenize("text", feeds.Vocab(["a"]))
    assert stage(pa.table({"text": ["a b"]})).to_pydict() == {"text": [[4, 1]]}
    assert stage(pa.table({"text": pa.array([], pa.string())})).num_rows == 0
    assert stage({"text": np.array(["a"])})["text"][0].tolist() == [4]

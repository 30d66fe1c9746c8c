import pickle

import numpy as np
import pytest

import feeds
from feeds.stages.fitted import encoders
from feeds.stages.fitted.encoders import encoder_of
from feeds.stages.tokenize import Tokenize
from tests.reading import rows

tokenizers = pytest.importorskip("tokenizers")
IS_1 = hasattr(tokenizers, "CompiledTokenizer")  # transformers needs an earlier version

PIECES = ["[PAD]", "[UNK]", "play", "##ing", "ball"]
FEED = feeds.from_columns({"text": ["playing ball", None, "\ufeffball game"]})


def word_pieces(*more):
    known = {piece: id for id, piece in enumerate([*PIECES, *more])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(known))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def compiled():
    return word_pieces().compile() if IS_1 else pytest.skip("needs tokenizers 1")


def of_transformers():
    if IS_1:
        pytest.skip("transformers needs an earlier tokenizers")
    from transformers import PreTrainedTokenizerFast

    special = {"cls_token": "ball", "eos_token": "[PAD]"}
    return PreTrainedTokenizerFast(tokenizer_object=word_pieces(), **special)


def framed(tokenizer):
    return rows(FEED.tokenize("text", tokenizer, bos=True, eos=True), "text")[1]


@pytest.mark.parametrize("make", [word_pieces, compiled, of_transformers])
def test_hugging_face_tokenizers_give_their_own_ids(make):
    feed = pickle.loads(pickle.dumps(FEED.tokenize("text", make())))
    assert rows(feed, "text") == [[2, 3, 4], [], [4, 1]]


def test_a_tokenizers_own_padding_and_truncation_are_off():
    tokenizer = word_pieces()
    if IS_1:
        tokenizer.padding = tokenizers.Padding(length=2)
        tokenizer.truncation = tokenizers.Truncation(max_length=2)
    else:
        tokenizer.enable_padding(length=2)
        tokenizer.enable_truncation(max_length=2)
    assert rows(FEED.tokenize("text", tokenizer), "text") == [[2, 3, 4], [], [4, 1]]
    assert None not in (tokenizer.padding, tokenizer.truncation)


def test_start_and_end_tokens_are_the_tokenizers_own():
    templated, template = word_pieces("<begin>", "<end>"), tokenizers.processors.TemplateProcessing
    if IS_1:
        templated.post_processor = template([{"ids": [5]}, {"seq": "A"}, {"ids": [6]}])
    else:
        special = [("<begin>", 5), ("<end>", 6)]
        templated.post_processor = template("<begin> $A <end>", special_tokens=special)
    assert framed(templated) == [5, 6]
    assert rows(FEED.tokenize("text", templated), "text")[1] == []
    assert framed(word_pieces("</s>", "<s>")) == [6, 5]
    with pytest.raises(feeds.RecipeError, match="bos=True, but the tokenizer has no such"):
        framed(word_pieces())


def test_a_transformers_tokenizer_names_its_start_and_end_tokens():
    assert framed(of_transformers()) == [4, 0]


def test_a_state_knows_a_tokenizer_by_its_vocabulary_in_every_version():
    tokenizer = word_pieces()
    tokenizer.add_special_tokens(["<extra>"])
    assert encoder_of(tokenizer).digest == "5410cf7760e2"
    assert str(Tokenize("text", word_pieces())) != str(Tokenize("text", word_pieces("game")))


@pytest.mark.parametrize("make", [word_pieces, of_transformers])
def test_a_tokenizer_is_built_once_in_a_process_however_many_tasks_bring_it(make):
    pickled = pickle.dumps(FEED.tokenize("text", make()))
    encoders._unpickled.cache_clear()
    for _ in range(3):
        assert rows(pickle.loads(pickled), "text")[0] == [2, 3, 4]
    assert encoders._unpickled.cache_info().misses == 1


def test_special_tokens_in_the_text_are_split_if_the_tokenizer_says_so():
    tokenizer, wrapped = word_pieces(), of_transformers()
    tokenizer.add_special_tokens(["[PAD]"])
    tokenizer.encode_special_tokens = wrapped.split_special_tokens = True
    for one in (tokenizer, wrapped):
        feed = feeds.from_columns({"text": ["[PAD]"]}).tokenize("text", one)
        assert rows(pickle.loads(pickle.dumps(feed)), "text") == [[1, 1, 1]]


@pytest.mark.parametrize("packs", [False, True])
def test_the_first_batch_needs_only_a_few_of_the_windows_texts(packs):
    seen = []
    vocab = feeds.Vocab(["a"], tokens=lambda text: seen.append(text) or ["a"])
    feed = feeds.from_columns({"text": ["a" * 2000] * 20_000}).shuffle(window="all")
    feed = feed.tokenize("text", vocab)
    seen.clear()
    (feed.pack("text", 8) if packs else feed).peek()
    assert 0 < len(seen) < 5000


@pytest.mark.skipif(IS_1, reason="needs an earlier tokenizers")
def test_a_ready_made_class_gives_its_own_ids():
    pieces = {piece: id for id, piece in enumerate([*PIECES, "[CLS]", "[SEP]"])}
    feed = feeds.from_columns({"text": ["Playing ball"]})
    tokenizer = tokenizers.BertWordPieceTokenizer(pieces)
    assert rows(feed.tokenize("text", tokenizer, bos=True), "text") == [[5, 2, 3, 4]]


@pytest.mark.parametrize("row", [tuple, np.array])
def test_a_tokenizer_of_ones_own_may_return_any_sequences(row):
    class Lengths:
        def get_vocab(self):
            return {"long": 9}

        def __call__(self, texts, **options):
            return {"input_ids": [row([len(word) for word in text.split()]) for text in texts]}

    feed = feeds.from_columns({"text": ["a ball", ""]}).tokenize("text", Lengths())
    assert rows(feed, "text") == [[1, 4], []]

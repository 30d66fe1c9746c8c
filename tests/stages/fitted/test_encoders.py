import pickle

import pytest

import feeds
from feeds.stages.tokenize import Tokenize
from tests.reading import rows

tokenizers = pytest.importorskip("tokenizers")

PIECES = ["[PAD]", "[UNK]", "play", "##ing", "ball"]
FEED = feeds.from_columns({"text": ["playing ball", None, "\ufeffball game"]})


def word_pieces(*more):
    known = {piece: id for id, piece in enumerate([*PIECES, *more])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(known))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


class LikeTransformers:
    """The part of a `transformers` tokenizer's interface that `tokenize` uses."""

    bos_token_id, cls_token_id, eos_token_id = None, 7, 0

    def get_vocab(self):
        return {piece: id for id, piece in enumerate(PIECES)}

    def __call__(self, texts, add_special_tokens=True, padding=False, truncation=None):
        frame = [self.cls_token_id] if add_special_tokens else []
        return {"input_ids": [frame + e.ids for e in word_pieces().compile().encode_batch(texts)]}


@pytest.mark.parametrize("make", [word_pieces, lambda: word_pieces().compile(), LikeTransformers])
def test_hugging_face_tokenizers_give_their_own_ids(make):
    feed = pickle.loads(pickle.dumps(FEED.tokenize("text", make())))
    assert rows(feed, "text") == [[2, 3, 4], [], [4, 1]]


def test_a_tokenizers_own_padding_and_truncation_are_off():
    tokenizer = word_pieces()
    tokenizer.padding = tokenizers.Padding(length=2)
    tokenizer.truncation = tokenizers.Truncation(max_length=2)
    assert rows(FEED.tokenize("text", tokenizer), "text") == [[2, 3, 4], [], [4, 1]]


def test_start_and_end_tokens_are_the_tokenizers_own():
    def framed(tokenizer):
        return rows(FEED.tokenize("text", tokenizer, bos=True, eos=True), "text")[1]

    templated = word_pieces("<begin>", "<end>")
    templated.post_processor = tokenizers.processors.TemplateProcessing(
        [{"ids": [5]}, {"seq": "A"}, {"ids": [6]}]
    )
    assert framed(templated) == [5, 6]
    assert rows(FEED.tokenize("text", templated), "text")[1] == []
    assert framed(word_pieces("</s>", "<s>")) == [6, 5]
    assert framed(LikeTransformers()) == [7, 0]
    with pytest.raises(feeds.RecipeError, match="bos=True, but the tokenizer has no such"):
        framed(word_pieces())


def test_a_state_knows_a_tokenizer_by_its_vocabulary():
    same, other = (str(Tokenize("text", word_pieces(*more))) for more in ([], ["game"]))
    assert str(Tokenize("text", word_pieces().compile())) == same != other

import numpy as np
import pytest

import feeds

PAIR = ["chosen", "rejected"]


def pairs(count=300):
    lengths = np.random.default_rng(0).integers(1, 40, (2, count))
    lists = {name: [[1] * n for n in own] for name, own in zip(PAIR, lengths, strict=True)}
    return feeds.from_columns({"id": np.arange(count), **lists}).pad(PAIR)


@pytest.mark.parametrize("size", [None, 6])
def test_max_tokens_caps_the_padded_cells_of_all_the_columns(size):
    batches = list(pairs().batch(size, max_tokens=400, bucket=PAIR).loader(local=True))
    cells = [batch["chosen"].numel() + batch["rejected"].numel() for batch in batches]
    assert 380 < max(cells) <= 400
    assert size is None or max(len(batch["id"]) for batch in batches) == size
    assert sorted(id for batch in batches for id in batch["id"].tolist()) == list(range(300))


def test_columns_count_even_if_they_are_not_yielded():
    feed = pairs().batch(max_tokens=400, bucket=PAIR)
    ids = [ids.tolist() for (ids,) in feed.loader(local=True, as_tuple=["id"])]
    assert ids == [batch["id"].tolist() for batch in feed.loader(local=True)]


def test_a_state_knows_its_columns_and_a_list_of_one_is_that_column():
    def loader(bucket):
        return pairs().batch(max_tokens=400, bucket=bucket).loader(local=True)

    state = loader("chosen").state_dict()
    assert loader(["chosen"]).state_dict() == state
    with pytest.raises(feeds.StateError, match="rejected"):
        loader(PAIR).load_state_dict(state)


def test_a_pair_above_max_tokens_is_an_error():
    with pytest.raises(feeds.DataError, match=r"'chosen' with 'rejected'.* above max_tokens=50"):
        pairs().batch(max_tokens=50, bucket=PAIR).peek()

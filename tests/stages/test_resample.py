from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import feeds
from feeds.columns.arrow import rows_from_arrow
from feeds.core.tally import Tally
from feeds.stages import resample
from feeds.stages.base import Calls, Context
from tests.reading import batches, rows, steps

COUNT = 3000
TABLE = pa.table({"id": np.arange(COUNT), "label": np.arange(COUNT) % 3})
FEED = feeds.from_columns(TABLE)
RATES = {0: 0.25, 1: 2.5}


def epoch(loader):
    return [id for batch in batches(loader) for id in batch["id"]]


def test_rows_come_as_often_as_their_rate_and_drops_are_counted():
    feed = FEED.resample("label", RATES)
    loader = feed.batch(500).loader(local=True)
    times = np.bincount(epoch(loader), minlength=COUNT).reshape(-1, 3)
    assert [set(column) for column in times.T.tolist()] == [{0, 1}, {2, 3}, {1}]
    assert times.mean(axis=0) == pytest.approx([0.25, 2.5, 1], abs=0.05)
    assert loader.stats()["dropped"] == {"resample": (times == 0).sum()}
    assert feed.count(local=True) == times.sum()


def test_each_epoch_and_seed_draws_anew_and_every_run_the_same():
    def two_epochs(seed):
        loader = FEED.take(20).resample("label", RATES, seed=seed).batch(50).loader(local=True)
        return epoch(loader), epoch(loader)

    first, second = two_epochs(0)
    assert first == [
        1,
        1,
        2,
        4,
        4,
        5,
        7,
        7,
        8,
        10,
        10,
        10,
        11,
        12,
        13,
        13,
        14,
        16,
        16,
        17,
        18,
        19,
        19,
    ]
    assert first != second
    assert two_epochs(0) == (first, second) != two_epochs(1)


def test_two_stages_with_one_seed_draw_apart():
    feed = FEED.resample("label", {0: 0.5}).resample("label", {1: 0.5})
    assert Counter(rows(feed, "label")) == pytest.approx({0: 500, 1: 500, 2: 1000}, abs=50)


def test_the_rows_do_not_depend_on_how_pieces_are_cut(monkeypatch):
    def run(size):
        context = Context(epoch=0, place=(0,), calls=Calls(most_rows=5), tally=Tally(), quota={})
        made = resample.Resample("label", RATES).run(rows_from_arrow(TABLE).slices(size), context)
        return [id for part in made for id in part["id"].array().tolist()], context.tally.trail

    whole = run(COUNT)
    monkeypatch.setattr(resample, "PIECE_BYTES", 1)
    assert run(77) == whole


def test_a_later_shuffle_parts_the_repeats_and_an_earlier_one_is_warned_of():
    ids = np.array(rows(FEED.resample("label", {1: 5}).shuffle(), "id"))
    assert (ids[1:] == ids[:-1]).mean() < 0.01
    with pytest.warns(feeds.FeedWarning, match="before shuffle"):
        FEED.shuffle().resample("label", RATES)


@pytest.mark.parametrize(
    "feed", [FEED.resample("label", RATES).shuffle(), FEED.shuffle().resample("label", {0: 0.5})]
)
def test_it_resumes_on_other_ranks(feed):
    feed = feed.batch(global_size=300)
    loader = feed.loader(local=True)
    whole = [sorted(batch["id"]) for batch in batches(feed.loader(local=True))]
    next(iter(loader))
    ranks = feed.shards(2, local=True)
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    assert [sorted(a + b) for a, b in steps(ranks)] == whole[1:]


@pytest.mark.parametrize(
    ("values", "rates"),
    [
        (["a", "b", None], {"a": 0, None: 2}),
        ([True, False, None], {True: 0, None: 2}),
        (np.array([0.1, 1, np.nan], "float32"), {0.1: 0, None: 2}),
        (np.array([2**63 + 1, 2**63, 5], "uint64"), {2**63 + 1: 0, np.int8(5): 2}),
    ],
)
def test_values_of_every_kind_match(values, rates):
    feed = feeds.from_columns({"x": values, "id": range(3)}).resample("x", rates)
    assert rows(feed.select("id"), "id") == [1, 2, 2]


@pytest.mark.parametrize(
    "rates", [{}, [1], {0: -1}, {0: np.nan}, {0: 1e9}, {0: "2"}, {"0": 2}, {0.5: 2}]
)
def test_bad_rates_are_refused(rates):
    with pytest.raises(feeds.RecipeError, match="resample"):
        FEED.resample("label", rates)

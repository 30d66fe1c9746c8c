"""`repeat(steps=)`: a run of full batches across epochs."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from tests.loader.test_steps import ids, merged, recipes, tails, tiny_rounds  # noqa: F401
from tests.reading import batches, local_ranks, rows, steps

pytestmark = pytest.mark.usefixtures("tiny_rounds")


def id_lists(loader):
    return [batch["id"] for batch in batches(loader)]


@settings(max_examples=8)
@given(recipes(), st.integers(1, 4), st.integers(1, 4), st.integers(0, 12), tails)
def test_steps_are_full_and_resume_anywhere(feed, before, after, done, tail):
    order = rows(feed.repeat(8), "id")
    feed = feed.batch(global_size=13, tail=tail).repeat(steps=12)
    whole = steps(local_ranks(feed, after))
    assert list(map(merged, whole)) == [sorted(order[n : n + 13]) for n in range(0, 156, 13)]
    loaders = local_ranks(feed, before)
    steps([islice(loader, done) for loader in loaders])
    state = json.loads(json.dumps(loaders[-1].state_dict()))
    resumed = local_ranks(feed, after)
    for loader in resumed:
        loader.load_state_dict(state)
    assert (len(resumed[0]), state["steps"]) == (12, done)
    assert steps(resumed) == whole[done:]


def test_a_step_may_hold_several_epochs_and_the_next_loop_goes_on():
    loader = ids(3).repeat(steps=2).batch(4, tail="pad").loader(local=True)
    assert batches(loader)[1] == {"id": [1, 2, 0, 1], "valid": [True] * 4}
    assert (loader.epoch, id_lists(loader)) == (2, [[2, 0, 1, 2], [0, 1, 2, 0]])
    again = ids(3).repeat(steps=2).batch(4).loader(local=True, restart=True)
    assert id_lists(again) == id_lists(again)


def test_a_finished_run_can_be_made_longer():
    feed = ids(10).batch(4)
    short, long = (feed.repeat(steps=n).loader(local=True) for n in (2, 3))
    batches(short)
    long.load_state_dict(short.state_dict())
    assert id_lists(long) == [[8, 9, 0, 1]]


@pytest.mark.parametrize("done", [0, 3, 4, 9])
def test_bucketed_batches_are_dealt_on_across_epochs(done):
    texts = feeds.from_columns({"id": np.arange(20), "x": [[1] * (n % 7 + 1) for n in range(20)]})
    feed = texts.shuffle().batch(3, bucket="x")
    alone = id_lists(feed.repeat(3).loader(local=True))
    loaders = local_ranks(feed.repeat(steps=9), 2)
    first = steps([islice(loader, done) for loader in loaders])
    resumed = local_ranks(feed.repeat(steps=9), 2)
    for loader in resumed:
        loader.load_state_dict(loaders[0].state_dict())
    assert first + steps(resumed) == [alone[n : n + 2] for n in range(0, 18, 2)]


@pytest.mark.parametrize("done", [2, 5])
def test_a_dataloader_has_the_length_and_resumes(done):
    feed = ids(10).shuffle().batch(4).repeat(steps=5)
    loader = feed.loader(local=True)
    whole, second = id_lists(loader), id_lists(loader)
    one, other = feed.dataloader(local=True), feed.dataloader(local=True)
    assert (len(one), id_lists(islice(one, done))) == (5, whole[:done])
    other.load_state_dict(one.state_dict())
    assert id_lists(other) == whole[done:]
    assert id_lists(other) == id_lists(one) == second


def test_accumulated_gradients_are_the_same_at_any_world_size():
    x = np.random.default_rng(0).normal(size=(100, 3))
    data = feeds.from_columns({"x": x, "y": x @ [1.0, 2.0, 3.0]}).shuffle()

    def weights(ranks, accumulated):
        weight = torch.zeros(3, dtype=torch.float64, requires_grad=True)
        found = []
        loaders = local_ranks(data.batch(3).repeat(steps=10 * accumulated), ranks)
        for number, step in enumerate(zip(*loaders, strict=True), 1):
            sum(((b["x"] @ weight - b["y"]) ** 2).mean() for b in step).backward()
            if number % accumulated == 0:
                weight = (weight - 0.01 * weight.grad).detach().requires_grad_()
                found.append(weight.tolist())
        assert (len(found), loaders[0].epoch) == (10, 2)
        return found

    np.testing.assert_allclose(weights(1, 8), weights(2, 4), rtol=1e-12)


def test_mistakes_are_refused():
    for build in (
        lambda: ids(3).repeat(2, steps=2),
        lambda: ids(3).repeat(2).repeat(steps=2),
        lambda: ids(3).repeat(steps=2).repeat(),
        lambda: ids(3).repeat(steps=0),
    ):
        with pytest.raises(feeds.RecipeError, match="repeat"):
            build()
    with pytest.raises(feeds.DataError, match="has no rows"):
        batches(ids(3).filter(lambda c: c["id"] < 0).batch(2).repeat(steps=2).loader(local=True))

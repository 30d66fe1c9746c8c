import json
import pickle
import warnings
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import feeds

FEED = feeds.from_columns({"id": np.arange(12)}).shuffle(seed=1).batch(3)


def values(loader):
    return [batch["id"].tolist() for batch in loader]


@pytest.fixture(scope="module")
def epochs():
    loader = FEED.loader(local=True)
    return [values(loader) for _ in range(6)]


def loaded(state, feed=FEED):
    loader = feed.dataloader(local=True)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def test_it_is_a_dataloader_whose_loops_are_the_epochs(epochs):
    loader, random = FEED.dataloader(local=True), torch.get_rng_state()
    assert isinstance(loader, DataLoader)
    assert len(loader) == 4
    assert [(loader.epoch, values(loader)) for _ in range(3)] == list(enumerate(epochs[:3]))
    assert (loader.global_rows, loader.stats()["rows"]) == (3, 36)
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize("steps", [2, 4])
def test_after_a_break_comes_a_new_pass(epochs, steps):
    loader = FEED.dataloader(local=True)
    assert [values(islice(loader, steps)) for _ in range(3)] == [e[:steps] for e in epochs[:3]]


def test_with_restart_a_pass_that_was_left_comes_again(epochs):
    loader = FEED.dataloader(local=True, restart=True)
    assert values(islice(loader, 2)) == values(islice(loader, 2)) == epochs[0][:2]
    assert [values(loader), values(loader)] == epochs[:2]


def test_a_look_at_one_batch_changes_nothing_before_or_in_a_loop(epochs):
    loader, seen = FEED.dataloader(local=True), []
    next(iter(loader))
    for batch in loader:
        seen.append(batch["id"].tolist())
        state = loader.state_dict()
        next(iter(loader))
        assert loader.state_dict() == state
    assert [seen, values(loader)] == epochs[:2]


def test_a_loop_goes_on_after_a_whole_pass_within_it(epochs):
    loader = FEED.dataloader(local=True)
    assert [b["id"].tolist() for b in loader if len(values(loader)) == 4] == epochs[0]


def test_set_epoch_chooses_the_pass_as_on_a_sampler(epochs):
    loader = FEED.dataloader(local=True)
    loader.sampler.set_epoch(3)
    assert values(loaded(loader.state_dict())) == values(loader) == epochs[3]
    loader.set_epoch(3)
    assert [values(loader), values(loader)] == epochs[3:5]


@pytest.mark.parametrize("sets_epoch", [True, False])
@pytest.mark.parametrize("steps", [1, 3, 4])
def test_a_state_from_within_a_loop_continues_that_loop(epochs, steps, sets_epoch):
    loader = FEED.dataloader(local=True)
    values(loader), values(islice(loader, steps))
    resumed, seen = loaded(loader.state_dict()), []
    assert resumed.state_dict() == loader.state_dict()
    if steps < 4:
        next(iter(resumed))
    for epoch in range(resumed.epoch, 3):
        if sets_epoch:
            resumed.set_epoch(epoch)
        seen.append(values(resumed))
    assert seen == [epochs[1][steps:], epochs[2]]


def test_a_state_from_after_a_loop_starts_the_next_pass(epochs):
    values(loader := FEED.dataloader(local=True))
    assert values(loaded(loader.state_dict())) == epochs[1]


def test_states_pass_between_a_loader_and_a_dataloader(epochs):
    values(islice(loader := FEED.loader(local=True), 2))
    values(islice(resumed := loaded(loader.state_dict()), 1))
    loader.load_state_dict(resumed.state_dict())
    assert values(loader) == epochs[0][3:]


def test_a_pass_is_all_the_epochs_of_repeat(epochs):
    loader = (feed := FEED.repeat(3)).dataloader(local=True)
    steps = [step for epoch in epochs for step in epoch]
    assert (len(loader), values(loader)) == (12, steps[:12])
    assert values(loaded(loader.state_dict(), feed)) == []
    assert values(islice(loader, 5)) == steps[12:17]
    assert values(loaded(loader.state_dict(), feed)) == steps[17:]


def test_an_endless_feed_is_one_pass_that_every_loop_continues(epochs):
    loader = (feed := FEED.repeat()).dataloader(local=True)
    with pytest.raises(TypeError, match="no end"):
        len(loader)
    seen = values(islice(loader, 3)) + values(islice(loader, 3))
    (resumed := loaded(loader.state_dict(), feed)).set_epoch(0)
    assert seen + values(islice(resumed, 2)) == epochs[0] + epochs[1]


def test_a_pickled_one_keeps_a_state_that_was_loaded(epochs):
    values(islice(loader := FEED.dataloader(local=True), 2))
    assert values(pickle.loads(pickle.dumps(loaded(loader.state_dict())))) == epochs[0][2:]


def test_a_bad_recipe_or_group_is_refused_at_the_call():
    with pytest.raises(feeds.RecipeError, match="no batch size"):
        feeds.from_columns({"id": [1]}).dataloader()
    with pytest.raises(feeds.RecipeError, match=r"torch\.distributed group that this rank is in"):
        FEED.dataloader(group=-100)
    with pytest.raises(feeds.RecipeError, match="Give one"):
        FEED.loader(group=object(), distributed=False)


class Wrapped(IterableDataset):
    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        try:
            yield values(self.loaders[torch.utils.data.get_worker_info().id % len(self.loaders)])
        except feeds.RecipeError as error:  # torch takes 10 s to end workers that have raised
            yield str(error)


def in_workers(dataset):
    return list(DataLoader(dataset, batch_size=None, num_workers=2))


@pytest.mark.parametrize("call", ["loader", "dataloader"])
def test_a_dataloader_around_it_is_refused(call):
    loader = getattr(FEED, call)(local=True)
    assert ["Use feed.dataloader()" in error for error in in_workers(Wrapped(loader))] == [True] * 2
    with pytest.raises(feeds.RecipeError, match=r"Use feed\.dataloader\(\) in that DataLoader's"):
        next(iter(DataLoader(loader)))


def test_a_shard_for_each_dataloader_worker_still_gives_every_row_once():
    shards = in_workers(Wrapped(*FEED.shards(2, local=True)))
    assert sorted(row for shard in shards for batch in shard for row in batch) == list(range(12))


@pytest.mark.parametrize("call", ["loader", "dataloader"])
def test_one_of_several_processes_is_warned_that_it_gets_every_row(call, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(feeds.FeedWarning, match="one of 2.*distributed=False") as caught:
        assert len(values(getattr(FEED, call)(local=True))) == 4
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error", category=feeds.FeedWarning):
        values(getattr(FEED, call)(local=True, distributed=False))

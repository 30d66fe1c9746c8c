import contextlib
import gc
import pickle
import threading
import time
import weakref
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import feeds
from feeds.core.tally import Tally
from feeds.loader import meter
from feeds.loader.devices import Host
from feeds.tasks.rounds import Round
from tests.reading import batches, write_parts


def ids(count=10):
    return feeds.from_columns({"id": np.arange(count)})


def values(loader):
    return [batch["id"].tolist() for batch in loader]


def test_a_loop_continues_where_the_last_one_stopped():
    loader = ids().batch(3).loader(local=True)
    assert values(islice(loader, 1)) == [[0, 1, 2]]
    for _ in loader:
        break
    assert values(loader) == [[6, 7, 8], [9]]
    assert values(loader)[0] == [0, 1, 2]


def test_after_the_last_batch_the_next_epoch_has_begun():
    loader = ids().batch(4).loader(local=True)
    assert [(loader.epoch, loader.global_rows) for _ in loader] == [(0, 4), (0, 4), (1, 2)]


def test_reset_and_set_epoch():
    loader = ids().shuffle().batch(5).loader(local=True)
    epochs = [values(loader) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    loader.set_epoch(1)
    assert values(islice(loader, 1)) == epochs[1][:1]
    loader.set_epoch(1)
    assert values(loader) == epochs[1][1:]
    next(iter(loader))
    loader.reset()
    assert values(loader) == epochs[2]


def test_a_move_inside_a_loop_takes_effect_at_the_next_batch():
    loader, seen = ids(12).batch(2).loader(local=True), []
    for batch in loader:
        seen += batch["id"].tolist()
        if len(seen) == 4:
            assert (loader.stats()["steps"], loader.stats()["rows"]) == (2, 4)
            loader.reset()
    assert seen == [0, 1, 2, 3, *range(12)]
    assert (loader.stats()["steps"], loader.stats()["rows"]) == (8, 16)


def test_used_batches_are_freed_off_the_training_thread():
    threads = []
    with ids(10_000).batch(2).loader(local=True) as loader:
        for step, batch in enumerate(loader):
            if step % 128 == 5 and step < 2000:
                weakref.finalize(batch["id"], lambda: threads.append(threading.current_thread()))
        assert len(threads) == 16
        assert threading.current_thread() not in threads


def test_repeat_runs_several_epochs_in_one_loop_and_resumes_within_them():
    feed = ids(4).batch(2).repeat(3)
    loader = feed.loader(local=True)
    assert len(values(islice(loader, 3))) == 3
    resumed = feed.loader(local=True)
    resumed.load_state_dict(loader.state_dict())
    assert values(resumed) == [[2, 3], [0, 1], [2, 3]]
    assert len(values(resumed)) == 6
    assert len(values(islice(ids(4).repeat().batch(2).loader(local=True), 50))) == 50


def test_len_is_the_steps_or_names_what_hides_them():
    def odd(columns):
        return columns["id"] % 2 == 1

    assert len(ids().batch(3).loader(local=True)) == 4
    assert len(ids().shuffle().take(5).batch(3, tail="drop").loader(local=True)) == 1
    assert len(ids().filter(odd).take(4).batch(3).loader(local=True)) == 2
    hidden = ids().filter(odd).batch(3).loader(local=True)
    with pytest.raises(TypeError, match=r"filter\(odd\) hides"):
        len(hidden)
    assert hidden
    assert len(list(hidden)) == 2


def test_as_tuple_gives_tensors_in_that_order():
    feed = feeds.from_columns({"x": [1, 2], "y": [3, 4], "unused": [None, 1]}).batch(3, tail="pad")
    y, valid, x = next(iter(feed.loader(local=True, as_tuple=("y", "valid", "x"))))
    assert (x.tolist(), y.tolist(), valid.tolist()) == ([1, 2, 1], [3, 4, 3], [True, True, False])
    with pytest.raises(feeds.RecipeError, match=r"no column 'X'\. Did you mean 'x'"):
        feed.loader(local=True, as_tuple=("X",))


def test_a_batch_is_the_callers():
    table = np.arange(24, dtype=np.float32).reshape(6, 4)
    feed = feeds.from_columns({"x": table.T.copy().T, "r": [[1], [2, 3]] * 3}).batch(2)
    loader = feed.loader(local=True)
    first, second, _ = loader
    assert first["x"].is_contiguous()
    weight = torch.ones(4, requires_grad=True)
    loss = (first["x"] * weight).sum()
    second["x"].zero_()
    second["r"][0].zero_()
    loss.backward()
    assert weight.grad.tolist() == [4, 6, 8, 10]
    assert batches(loader)[1] == {"x": table[2:4].tolist(), "r": [[1], [2, 3]]}


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")]
)
def test_the_mode_in_which_one_batch_was_taken_does_not_stay_on_the_next(mode):
    loader = feeds.from_columns({"x": np.arange(8.0)}).batch(2).loader(local=True)
    with mode():
        next(iter(loader))
    x, weight = next(iter(loader))["x"], torch.ones(2, requires_grad=True)
    x += weight
    (x * weight).sum().backward()
    assert weight.grad.tolist() == [4, 5]


def test_text_and_ragged_rows_are_lists():
    data = {"s": ["a", None], "b": [b"", b"\xff"], "words": [["x"], []], "n": [[[1], []], [[2, 3]]]}
    assert batches(feeds.from_columns(data).batch(2).loader(local=True)) == [data]


def test_a_pickled_loader_keeps_its_place():
    loader = ids().batch(4).loader(local=True)
    next(iter(loader))
    assert values(pickle.loads(pickle.dumps(loader))) == [[4, 5, 6, 7], [8, 9]]


def test_an_error_comes_after_the_rows_before_it_and_loses_none():
    broken = [True]

    def flaky(columns):
        if broken[0] and 600 in columns["id"]:
            raise OSError("not now")
        return columns

    loader, seen = ids(1000).map(flaky).batch(100).loader(local=True), []
    with pytest.raises(feeds.DataError, match=r"map\(flaky\) raised OSError: not now"):
        seen.extend(row for batch in loader for row in batch["id"].tolist())
    assert seen == list(range(500))
    broken[0] = False
    assert [row for batch in values(loader) for row in batch] == list(range(500, 1000))


def test_no_thread_outlives_its_loader():
    gc.collect()
    before = set(threading.enumerate())
    closed, dropped = (ids(1000).batch(1).loader(local=True) for _ in range(2))
    next(iter(closed))
    next(iter(dropped))
    closed.close()
    del dropped
    assert set(threading.enumerate()) <= before
    assert values(islice(closed, 1)) == [[1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefetch": -1}, "prefetch must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"device": "gpu"}, "not a torch device"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(feeds.RecipeError, match=message):
        ids().batch(2).loader(local=True, **options)


def test_a_loader_needs_a_batch_size_that_fits_its_ranks():
    with pytest.raises(feeds.RecipeError, match=r"Add \.batch"):
        ids().loader(local=True)
    with pytest.raises(feeds.RecipeError, match="each of 3 ranks"):
        ids().batch(global_size=2).shards(3, local=True)


def test_a_trainer_that_is_kept_waiting_is_told_why_once(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    gauge, tally = meter.Meter(None), Tally()
    tally.seconds.update({"read": 1.0, "map(decode)": 3.0})

    def train():
        for _ in range(50):
            clock[0] += 2
            gauge.received(tally, waited=1)

    with pytest.warns(feeds.FeedWarning, match=r"50% of the time.*75%.*map\(decode\)") as caught:
        train()
    assert len(caught) == 1


def test_a_small_feed_is_read_only_a_few_epochs_ahead():
    calls = []
    with (
        ids().map(lambda columns: calls.append(1) or columns).batch(10).loader(local=True) as loader
    ):
        ahead = [len(calls) - epoch for epoch in range(200) for _ in loader]
    assert max(ahead) <= 6


@pytest.mark.parametrize("fails", [False, True])
def test_a_closed_loader_lets_go_of_its_blocks_without_the_collector(fails):
    def slow(columns):
        if columns["id"][0] >= 256:
            time.sleep(0.2)  # so that the loader's threads are waiting when it is closed
            assert not fails
        return columns

    def blocks():
        return sum(type(thing) is Round for thing in gc.get_objects())

    gc.collect()
    before = blocks()
    gc.disable()
    try:
        with (
            contextlib.suppress(feeds.DataError),
            ids(4096).map(slow).batch(100).loader(local=True) as loader,
        ):
            values(islice(loader, 3 if fails else 1))
        assert blocks() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("is_in_loop", [True, False])
def test_a_state_from_the_end_of_repeat_has_no_steps_left(is_in_loop):
    feed = ids(4).batch(2).repeat(3)
    loader, resumed = feed.loader(local=True), feed.loader(local=True)
    assert len(values(islice(loader, 6) if is_in_loop else loader)) == 6
    resumed.load_state_dict(loader.state_dict())
    assert values(pickle.loads(pickle.dumps(resumed))) == values(resumed) == []
    assert len(values(pickle.loads(pickle.dumps(loader)))) == len(values(resumed)) == 6


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("looks", [1, 2])
def test_a_loop_ends_with_its_epoch_when_a_look_inside_it_takes_the_last_batch(times, looks):
    loader, seen = ids(6).batch(2).repeat(times).loader(local=True), []
    for batch in loader:
        seen += batch["id"].tolist()
        if len(seen) == 6 * times - 2:
            assert [next(iter(loader))["id"][0] for _ in range(looks)] == [4, 0][:looks]
    assert seen == ([0, 1, 2, 3, 4, 5] * times)[:-2]


def test_with_restart_every_loop_starts_its_epoch_again():
    feed = ids(12).shuffle().batch(3)
    plain, loader = feed.loader(local=True), feed.loader(local=True, restart=True)
    first, second = values(plain), values(plain)
    assert values(islice(loader, 2)) == values(islice(loader, 2)) == first[:2]
    assert [values(loader), values(loader)] == [first, second]


def test_with_restart_a_look_inside_a_loop_leaves_the_loop_alone():
    loader = ids(6).batch(2).loader(local=True, restart=True)
    seen = [(batch["id"].tolist(), next(iter(loader))["id"].tolist()) for batch in loader]
    assert seen == [([0, 1], [0, 1]), ([2, 3], [0, 1]), ([4, 5], [0, 1])]


@pytest.mark.parametrize("call", ["loader", "dataloader"])
@pytest.mark.parametrize("name", ["local", "distributed", "restart", "sparse", "expand_late"])
def test_text_is_no_flag(call, name):
    with pytest.raises(feeds.RecipeError, match=f"{name} must be True or False, not 'false'"):
        getattr(ids().batch(2), call)(**{"local": True, name: "false"})


def test_text_is_no_flag_for_a_state():
    loader = ids().batch(2).loader(local=True)
    with pytest.raises(feeds.RecipeError, match="strict must be True or False"):
        loader.load_state_dict(loader.state_dict(), strict="no")


def test_a_local_loader_calls_a_function_from_one_thread_at_a_time(tmp_path):
    inside, overlaps = threading.Lock(), []

    def careful(columns):
        if not inside.acquire(blocking=False):
            overlaps.append(columns["id"][0])
            return columns
        time.sleep(0.002)
        inside.release()
        return columns

    path = write_parts(tmp_path, id=np.arange(6400).reshape(64, 100).tolist())
    feed = feeds.read_parquet(path).map(careful).shuffle(window=3200).batch(100)
    with feed.loader(local=True) as loader:
        assert loader._layout.pools > 1
        assert [sum(map(len, values(loader))) for _ in range(2)] == [6400, 6400]
    assert not overlaps


def test_a_loader_may_be_collected_on_a_thread_that_makes_its_batches(monkeypatch):
    held, is_due, has_ended, tensor = [], threading.Event(), threading.Event(), Host.tensor

    def collecting(host, column):
        if column.array()[0] == 5 and is_due.wait(60) and held:
            held.pop().close()  # as its finalizer would
            has_ended.set()
        return tensor(host, column)

    monkeypatch.setattr(Host, "tensor", collecting)
    held.append(ids().batch(1).loader(local=True, prefetch=7))
    next(iter(held[0]))
    is_due.set()
    assert has_ended.wait(60)

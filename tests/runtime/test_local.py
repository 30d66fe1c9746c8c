"""What a loader without Ray reads ahead, and on which threads."""

import math
import threading

import numpy as np
import pytest
import torch

import feeds
from feeds.runtime import local, local_slices, sparing
from feeds.stages.decoding.image import DecodeImage
from feeds.tasks.rounds import Key
from tests.image_files import encoded, picture
from tests.reading import write_parts

ALWAYS_QUICK, NEVER_QUICK = 1e-9, math.inf


@pytest.mark.parametrize(
    ("bytes_per_s", "first_epoch", "expected"),
    [
        (ALWAYS_QUICK, 1, [{1}, {2}]),
        (NEVER_QUICK, 1, [{1}, {2, 3}]),
        (NEVER_QUICK, 7, [{7}, {8, 9}]),
    ],
)
def test_only_a_slow_loop_past_its_first_epoch_gets_a_window_read_ahead(
    tmp_path, monkeypatch, bytes_per_s, first_epoch, expected
):
    monkeypatch.setattr(local, "QUICK_BYTES_PER_S", bytes_per_s)
    monkeypatch.setattr(sparing, "WAITS", 10**9)
    asked, start = [], local._Read._start
    monkeypatch.setattr(
        local._Read, "_start", lambda read, pools: (asked.extend(pools), start(read, pools))
    )
    feed = feeds.read_parquet(write_parts(tmp_path, id=list(np.arange(16_000).reshape(8, -1))))
    feed._recipe.listed.manifest.nbytes[:] = 100 << 20
    loader = feed.shuffle().batch(100).loader(local=True)
    next_round = local.LocalServer(loader._delivery).reading(loader._layout, threading.Event())
    key, epochs = Key(first_epoch, 0), []
    for _ in expected:
        asked.clear()
        while not (header := next_round(key).header).ends_epoch:
            key = header.next_key
        key = header.next_key
        epochs.append({pool.window.epoch for pool in asked})
    assert epochs == expected


def photos(count, bad=None):
    files = [encoded(picture(seed=n % 5)) if n != bad else b"no image" for n in range(count)]
    table = feeds.from_columns({"id": np.arange(count), "image": files})
    return table.shuffle().decode_image("image", 8, crop="random", flip=True)


def test_decoders_run_side_by_side_and_keep_the_order(monkeypatch):
    feed = photos(700).batch(50)
    monkeypatch.setattr(local_slices, "DECODERS", 1)
    expected = list(feed.loader(local=True))
    second_is_done, decoder = threading.Event(), DecodeImage.decoder

    def held_back(stage, context):
        start = context.place[1:2]  # of a slice; a probe has none
        if start == (0,):
            assert second_is_done.wait(60)
        elif start > (128,):
            second_is_done.set()
        return decoder(stage, context)

    monkeypatch.setattr(local_slices, "DECODERS", 2)
    monkeypatch.setattr(DecodeImage, "decoder", held_back)
    torch.testing.assert_close(list(feed.loader(local=True)), expected, rtol=0, atol=0)


def test_the_batches_before_a_bad_file_come_before_its_error():
    order = photos(700).batch(700).peek()["id"].tolist()
    seen = []
    with pytest.raises(feeds.DataError, match="cannot decode"):
        seen.extend(one["id"] for one in photos(700, order[520]).batch(50).loader(local=True))
    assert torch.cat(seen).tolist() == order[:500]


def test_a_function_beside_a_decoder_stays_on_one_thread():
    threads = set()

    def noting(columns):
        threads.add(threading.get_ident())
        return columns

    assert len(list(photos(700).map(noting).batch(50).loader(local=True))) == 14
    assert len(threads) == 1

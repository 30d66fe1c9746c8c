"""What a loader without Ray reads ahead of the window that it is in."""

import math
import threading

import numpy as np
import pytest

import feeds
from feeds.runtime import local, sparing
from feeds.tasks.rounds import Key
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

"""The default sizes of windows and pools."""

import numpy as np
import pytest

import feeds
from feeds.order.grouping import spread_groups
from tests.reading import write_parts

MB = 1 << 20


class Declared(feeds.Source):
    """Chunks that are never read."""

    schema = {"x": "int64"}  # noqa: RUF012
    fingerprint = ""

    def __init__(self, count, nbytes, rows=1000):
        self._chunks = [feeds.Chunk(n, rows, nbytes) for n in range(count)]

    def chunks(self):
        return self._chunks

    def read(self, key, columns):
        raise AssertionError


def window_of(chunks, nbytes, window=None, before=lambda feed: feed):
    """The sizes of its windows in chunks, and their pools."""
    feed = before(feeds.from_source(Declared(chunks, nbytes))).shuffle(window=window)
    layout = feed._recipe.default_layout()
    windows = spread_groups(np.full(chunks, 1000), layout.window_rows, 0, 0)
    return {len(windows[number]) for number in range(len(windows))}, layout.pools


@pytest.mark.parametrize(
    ("chunks", "nbytes", "window", "expected"),
    [
        (200, 2 * MB, None, ({200}, 8)),  # an even number of pools
        (1024, 2 * MB, None, ({256}, 8)),
        (20, 2 * MB, None, ({20}, 2)),  # an epoch's only window is read on two cores
        (10, 2 * MB, None, ({10}, 1)),
        (4096, 32 << 10, None, ({2048}, 4)),  # at least 64 MiB, in pools of up to a million rows
        (512, 16 * MB, None, ({128}, 16)),  # at most 2 GiB, and pools past the eighth double
        (131_072, 16 * MB, None, ({256}, 8)),  # 2 TiB have larger windows and pools
        (24, 200 * MB, None, ({8}, 8)),
        (48, 32 * MB, "all", ({48}, 12)),
        (48, 32 * MB, "0.5 GiB", ({16}, 8)),
        (48, 32 * MB, "512MB", ({12}, 6)),
        (24, MB, 5001, ({6}, 1)),  # rounded up to whole chunks
        (24, MB, 1e0, ({4}, 1)),  # and to four
        (24, 1000 * MB, None, ({1}, 1)),
    ],
)
def test_the_chunks_and_pools_of_a_window(chunks, nbytes, window, expected):
    assert window_of(chunks, nbytes, window) == expected


def test_a_function_before_the_shuffle_gets_many_pools_of_a_smaller_window():
    assert window_of(512, 16 * MB, before=lambda feed: feed.map(dict)) == ({16}, 16)
    assert window_of(512, 16 * MB, before=lambda feed: feed.filter(dict)) == ({128}, 32)


def test_a_function_before_the_shuffle_runs_on_parts_of_one_chunk(tmp_path):
    calls = []

    def odd(columns):
        calls.append(int(columns["id"][0]))
        return columns["id"] % 2 == 1

    stored = feeds.read_parquet(write_parts(tmp_path, id=[range(8000)]))
    with stored.filter(odd).shuffle().batch(100).loader(local=True) as loader:
        assert sorted(row for batch in loader for row in batch["id"].tolist()) == [
            *range(1, 8000, 2)
        ]
        assert loader.state_dict()["layout"][1] == 16
        assert loader.stats()["dropped"] == {"filter": 4000}
    assert set(range(0, 8000, 500)) <= set(calls)


def test_only_a_huge_chunk_is_cut_into_sections():
    def section_rows(nbytes):
        source = Declared(1, nbytes, rows=1_000_000)
        return feeds.from_source(source).shuffle()._recipe.default_layout().section_rows

    assert section_rows(100_000_000) == 0
    assert section_rows(1_000_000_000) == 128 * MB // 1000


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ("big", "a size such as"),
        ("16", "a size such as"),
        ("0GiB", "a size"),
        ("all", "limit is 256"),
    ],
)
def test_a_bad_window_is_refused(window, message):
    with pytest.raises(feeds.RecipeError, match=message):
        feeds.from_source(Declared(20_000, 16 * MB)).shuffle(window=window)

"""The route that a GPU takes, run on the CPU; and on CUDA, where there is one."""

import threading
import time

import numpy as np
import pytest
import torch

import feeds
from feeds.loader import loader as loaders
from feeds.loader.devices import Accelerator
from tests.device_memory import usage_of
from tests.reading import batches

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
rng = np.random.default_rng(0)
table = feeds.from_columns(
    {
        "a": rng.integers(0, 60_000, 500, np.uint16),
        "b": rng.integers(0, 99, 500, np.int8),
        "on": rng.random(500) < 0.5,
        "tokens": [rng.integers(0, 60_000, n, np.uint16) for n in rng.integers(0, 9, 500)],
        "name": [str(n) for n in range(500)],
    }
)
FEEDS = {
    "widened": lambda: table.stack("x", ["a", "b"], dtype="int64").cast({"on": "float32"}),
    "windows": lambda: table.rolling(["a", "on"], 5, horizon=2).cast({"a": "int64"}),
    "padded": lambda: table.pad("tokens", 8).shift("tokens"),
    "unsigned mask": lambda: table.pad("tokens", 8).cast({"tokens_mask": "uint16"}).shift("tokens"),
    "padded left": lambda: table.pad("tokens", 6, side="left", truncate="left", value=65_000),
    "padded vectors": lambda: feeds.from_columns(
        {"x": [np.full((n % 4, 2), n, np.float32) for n in range(200)]}
    ).pad("x", value=-1.5),
    "padded to the batch": lambda: table.pad("tokens").cast({"tokens": "int64"}),
}


def dtypes(loader):
    return {name: getattr(value, "dtype", None) for name, value in next(iter(loader)).items()}


@pytest.mark.parametrize("name", FEEDS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_expanding_on_the_device_gives_the_same_batches(name, device, monkeypatch):
    feed = FEEDS[name]().shuffle(window=100).batch(32)
    on_host = feed.loader(local=True, expand_late=False)
    if device == "cpu":
        monkeypatch.setattr(loaders, "target_for", Accelerator)
    on_device = feed.loader(local=True, device=device)
    assert batches(on_device) == batches(on_host)
    assert dtypes(on_device) == dtypes(on_host)
    for value in next(iter(on_device)).values():
        assert isinstance(value, list) or (value.is_contiguous() and value.device.type == device)


@pytest.mark.parametrize("count", [1, 9])
def test_only_the_narrow_form_is_uploaded(monkeypatch, count):
    uploaded = []

    class Counting(Accelerator):
        def upload(self, values):
            uploaded.append(values.nbytes)
            return super().upload(values)

    monkeypatch.setattr(loaders, "target_for", Counting)
    columns = {f"x{n}": np.zeros((40_000, 9 // count), np.float32) for n in range(count)}
    series = feeds.from_columns(columns).rolling(list(columns), 96)
    with series.shuffle().batch(256).loader(local=True, prefetch=1) as loader:
        delivered = sum(tensor.nbytes for batch in loader for tensor in batch.values())
    assert sum(uploaded) < delivered / 20


@pytest.mark.parametrize(
    ("cap", "rows", "width", "most"),
    [(100_000, 4000, 250, 125_000), (None, 400, 250_000, 158 << 20)],
)
def test_prefetch_bytes_bounds_what_waits_on_the_device(monkeypatch, cap, rows, width, most):
    made = []

    class Counting(Accelerator):
        def tensor(self, column):
            made.append(column.expanded_bytes)
            return super().tensor(column)

    monkeypatch.setattr(loaders, "target_for", Counting)
    feed = feeds.from_columns({"x": np.zeros((rows, width), np.float32)}).batch(10)
    waiting = []
    with feed.loader(local=True, prefetch_bytes=cap) as loader:
        for step, batch in enumerate(loader, 1):
            time.sleep(0 if step > 1 else 0.5)  # lets the prefetch fill
            waiting.append(sum(made) - step * batch["x"].nbytes)
    assert max(waiting) <= most


@pytest.mark.parametrize("cap", [400_000, 8_000_000])
@pytest.mark.parametrize("cut", ["rolling", "slide"])
def test_the_cells_of_windows_are_bounded_too_and_freed_by_close(monkeypatch, cut, cap):
    values = rng.random((100_000, 8), np.float32)
    if cut == "rolling":
        feed = feeds.from_columns({"x": values}).rolling("x", 32, stride=8)
    else:
        feed = feeds.from_columns({"x": values.reshape(10, -1)})
        feed = feed.slide("x", feeds.SlidingWindow(256, stride=64))
    feed = feed.shuffle().batch(32)
    used = usage_of(feed.loader(local=True, prefetch_bytes=cap))
    assert used.peak <= 2 * (cap + used.batch)
    assert used.held == 0
    expected = [batch["x"].sum().item() for batch in feed.loader(local=True)]
    monkeypatch.setattr(loaders, "target_for", Accelerator)
    with feed.loader(local=True, prefetch_bytes=cap) as loader:
        assert [batch["x"].sum().item() for batch in loader] == expected


@pytest.mark.parametrize("name", ["padded", "windows"])
def test_expanding_narrow_cells_takes_little_room_beside_the_batch(name):
    cells = feeds.from_columns({"x": np.ones(5000, np.uint8), "ids": [np.ones(9, np.int16)] * 5000})
    feed = (
        cells.select("ids").pad("ids", 200)
        if name == "padded"
        else cells.select("x").rolling("x", 600)
    )
    used = usage_of(feed.batch(1000).loader(local=True, prefetch_bytes=600_000))
    assert used.batch == 600_000
    assert used.peak <= 2 * (600_000 + used.batch)


def test_a_rank_does_not_upload_the_cells_of_its_nodes_other_ranks():
    raster = feeds.from_columns({"x": np.ones((4, 256, 256), np.float32)})
    feed = raster.slide("x", feeds.SlidingWindow((16, 16))).shuffle().batch(8)
    used = usage_of(feed.shards(8, ranks_per_node=8, local=True)[0])
    assert used.uploaded < 4 * 256 * 256 * 4 / 2  # it has read an epoch or two ahead


@needs_cuda
def test_a_graph_can_be_captured_while_the_loader_works():
    """The loader's thread is held back until the capture has begun, and must then allocate."""
    capturing = threading.Event()

    def held(columns):
        if columns["id"][0] >= 1024:
            assert capturing.wait(60)
        return columns

    ids = np.arange(4096)
    rows = feeds.from_columns({"id": ids, "x": np.ones((4096, 4096), np.float32)})
    feed = rows.map(held, batch_size=64).batch(64)
    with feed.loader(device="cuda", local=True) as loader:
        steps = iter(loader)
        static, graph = next(steps)["id"].clone(), torch.cuda.CUDAGraph()
        found = [static * 2]
        with torch.cuda.graph(graph):
            before = torch.cuda.memory_allocated()
            capturing.set()
            time.sleep(2)
            grown = torch.cuda.memory_allocated() - before
            doubled = static * 2
        for batch in steps:
            static.copy_(batch["id"])
            graph.replay()
            found.append(doubled.clone())
    assert grown > 0
    assert torch.cat(found).tolist() == (2 * ids).tolist()


@needs_cuda
def test_close_gives_all_gpu_memory_back():
    before = torch.cuda.memory_allocated()
    with FEEDS["windows"]().shuffle().batch(32).loader(device="cuda", local=True) as loader:
        next(iter(loader))
    assert torch.cuda.memory_allocated() == before


@needs_cuda
def test_batches_stay_right_while_the_gpu_lags_behind():
    values = np.arange(2_000_000, dtype=np.int32).reshape(-1, 100)
    loader = feeds.from_columns({"x": values}).batch(100).loader(device="cuda", local=True)
    busy, sums = torch.rand(2048, 2048, device="cuda"), []
    for batch in loader:
        busy @ busy
        sums.append(batch["x"].sum())
    assert torch.stack(sums).tolist() == values.reshape(200, -1).sum(axis=1).tolist()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_is_an_error():
    with pytest.raises(feeds.RecipeError, match="finds no GPU"):
        table.batch(2).loader(local=True, device="cuda")

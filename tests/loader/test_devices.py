"""The route that a GPU takes, run on the CPU; and on CUDA, where there is one."""

import time
import weakref

import numpy as np
import pytest
import torch

import feeds
from feeds.loader import loader as loaders
from feeds.loader.devices import Accelerator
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
    alive, peaks = {}, []

    def noted(tensor):
        if id(storage := tensor.untyped_storage()) not in alive:
            alive[id(storage)] = storage.nbytes()
            weakref.finalize(storage, alive.pop, id(storage))
        peaks.append(sum(alive.copy().values()))
        return tensor

    class Watched(Accelerator):
        def upload(self, values):
            return noted(super().upload(values))

        def tensor(self, column):
            return noted(super().tensor(column))

    values = rng.random((100_000, 8), np.float32)
    if cut == "rolling":
        feed = feeds.from_columns({"x": values}).rolling("x", 32, stride=8)
    else:
        feed = feeds.from_columns({"x": values.reshape(10, -1)})
        feed = feed.slide("x", feeds.SlidingWindow(256, stride=64))
    feed = feed.shuffle().batch(32)
    expected = [batch["x"].sum().item() for batch in feed.loader(local=True)]
    monkeypatch.setattr(loaders, "target_for", Watched)
    with feed.loader(local=True, prefetch_bytes=cap) as loader:
        assert [batch["x"].sum().item() for batch in loader] == expected
    assert max(peaks) <= 2 * (cap + 32 * 1024)
    assert not alive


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

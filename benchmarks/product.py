"""The four workloads as feeds: the public interface, with default settings."""

import warnings
from pathlib import Path
from typing import Any

import feeds
from benchmarks import conversions
from benchmarks import workloads as w
from benchmarks.peers import Epoch

# These consumers are meant to outrun the feed.
warnings.filterwarnings("ignore", "The training loop has waited", feeds.FeedWarning)


def rows(
    workload: str, path: Path | str, cache_folder: Path | None = None, **options: Any
) -> feeds.Feed:
    def shuffled(feed: feeds.Feed) -> feeds.Feed:
        return (feed.cache(cache_folder) if cache_folder else feed).shuffle()

    if workload == "pages":
        pages = feeds.read_tiledb(path).unflatten("features", w.PAGE_FEATURES)
        return shuffled(pages.rename({"page": "id"}))
    table = feeds.read_parquet(path, **options)
    if workload == "tabular":
        return shuffled(
            table.stack("numeric", w.NUMERIC, dtype="float32")
            .stack("categorical", w.CATEGORICAL, dtype="int64")
            .cast({"label": "int64"})
        )
    if workload == "text":
        return shuffled(table).pad("tokens", w.TEXT_MAX)
    return shuffled(table.stack("x", w.CHANNELS, dtype="float32").rolling("x", w.SERIES_WINDOW))


def feed(workload: str, path: Path | str, **options: Any) -> feeds.Feed:
    return rows(workload, path, **options).batch(w.BATCH[workload])


def unread_epoch(loader: feeds.Loader) -> feeds.Loader:
    """Jumps past what the loader has read ahead, so that it has no head start."""
    loader.set_epoch(loader.epoch + 100)
    return loader


def epochs(workload: str, path: Path, cores: int, device: str, local: bool = False) -> Epoch:
    """The product, in the form of a peer."""
    loader = feed(workload, path).loader(device=device, local=local)
    return lambda: iter(loader)


def cached_epochs(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """With `cache`, and without Ray. conversions.py has run the epoch that fills it."""
    cached = feed(workload, path, cache_folder=conversions.folder("feeds", path))
    loader = cached.loader(device=device, local=True)
    return lambda: iter(loader)

"""Fast, exact, resumable data feeds for distributed PyTorch training.

The public interface is `__all__`, with the `__all__` of `feeds.stages` and of `feeds.train`.
"""

from typing import TYPE_CHECKING

from feeds.core.errors import (
    DataError,
    FeedError,
    FeedWarning,
    RecipeError,
    StateError,
    StorageError,
)
from feeds.core.lazy import lazy_names

if TYPE_CHECKING:
    from feeds import stages, train
    from feeds.api.feed import Feed
    from feeds.api.files import read_files
    from feeds.api.memory import from_columns, from_source
    from feeds.api.mix import mix
    from feeds.api.parquet import read_parquet
    from feeds.api.tables import read_delta, read_iceberg
    from feeds.api.text import read_csv, read_jsonl
    from feeds.api.tiledb import read_tiledb
    from feeds.api.windows import read_tiledb_windows
    from feeds.core.schema import Field
    from feeds.formats.source import Chunk, Source
    from feeds.loader.loader import Loader
    from feeds.stages.base import Spec, Stage
    from feeds.stages.fitted.categories import Categories
    from feeds.stages.fitted.scaler import Scaler
    from feeds.stages.fitted.vocab import Vocab
    from feeds.stitching.stitcher import Stitcher
    from feeds.windows.sliced import Sliced
    from feeds.windows.sliding import SlidingWindow

__all__ = [
    "Categories",
    "Chunk",
    "DataError",
    "Feed",
    "FeedError",
    "FeedWarning",
    "Field",
    "Loader",
    "RecipeError",
    "Scaler",
    "Sliced",
    "SlidingWindow",
    "Source",
    "Spec",
    "Stage",
    "StateError",
    "Stitcher",
    "StorageError",
    "Vocab",
    "from_columns",
    "from_source",
    "mix",
    "read_csv",
    "read_delta",
    "read_files",
    "read_iceberg",
    "read_jsonl",
    "read_parquet",
    "read_tiledb",
    "read_tiledb_windows",
    "stages",
    "train",
]

# Names load when they are first used, so that no process pays for torch, Ray or TileDB in vain.
_HOMES = {
    "Categories": "stages.fitted.categories",
    "Chunk": "formats.source",
    "Feed": "api.feed",
    "Field": "core.schema",
    "Loader": "loader.loader",
    "Scaler": "stages.fitted.scaler",
    "Sliced": "windows.sliced",
    "SlidingWindow": "windows.sliding",
    "Source": "formats.source",
    "Spec": "stages.base",
    "Stage": "stages.base",
    "Stitcher": "stitching.stitcher",
    "Vocab": "stages.fitted.vocab",
    "from_columns": "api.memory",
    "from_source": "api.memory",
    "mix": "api.mix",
    "read_csv": "api.text",
    "read_delta": "api.tables",
    "read_files": "api.files",
    "read_iceberg": "api.tables",
    "read_jsonl": "api.text",
    "read_parquet": "api.parquet",
    "read_tiledb": "api.tiledb",
    "read_tiledb_windows": "api.windows",
    "stages": "stages",
    "train": "train",
}

if not TYPE_CHECKING:  # or type checkers would accept any name
    __getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__

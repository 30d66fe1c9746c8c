"""Fast, exact, resumable data feeds for distributed PyTorch training.

The public interface is `__all__`, with the `__all__` of `feeds.stages` and of `feeds.train`.
"""

from typing import TYPE_CHECKING

from feeds.core.errors import DataError, FeedError, FeedWarning, RecipeError, StateError
from feeds.core.lazy import lazy_names

if TYPE_CHECKING:
    from feeds import stages, train
    from feeds.core.schema import Field
    from feeds.feed import Feed
    from feeds.loader.loader import Loader
    from feeds.opening.memory import from_columns
    from feeds.opening.mix import mix
    from feeds.opening.parquet import read_parquet
    from feeds.opening.tiledb import read_tiledb
    from feeds.opening.windows import read_tiledb_windows
    from feeds.stages.fitted.categories import Categories
    from feeds.stages.fitted.scaler import Scaler
    from feeds.stages.fitted.vocab import Vocab
    from feeds.stitching.stitcher import Stitcher
    from feeds.windows.sliced import Sliced
    from feeds.windows.sliding import SlidingWindow

__all__ = [
    "Categories",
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
    "StateError",
    "Stitcher",
    "Vocab",
    "from_columns",
    "mix",
    "read_parquet",
    "read_tiledb",
    "read_tiledb_windows",
    "stages",
    "train",
]

# Names load when they are first used, so that no process pays for torch, Ray or TileDB in vain.
_HOMES = {
    "Categories": "stages.fitted.categories",
    "Feed": "feed",
    "Field": "core.schema",
    "Loader": "loader.loader",
    "Scaler": "stages.fitted.scaler",
    "Sliced": "windows.sliced",
    "SlidingWindow": "windows.sliding",
    "Stitcher": "stitching.stitcher",
    "Vocab": "stages.fitted.vocab",
    "from_columns": "opening.memory",
    "mix": "opening.mix",
    "read_parquet": "opening.parquet",
    "read_tiledb": "opening.tiledb",
    "read_tiledb_windows": "opening.windows",
    "stages": "stages",
    "train": "train",
}

if not TYPE_CHECKING:  # or type checkers would accept any name
    __getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__

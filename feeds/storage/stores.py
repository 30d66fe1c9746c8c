"""The store behind each path."""

from collections.abc import Mapping
from typing import Any

from feeds.core.errors import RecipeError
from feeds.storage.base import GS, Store
from feeds.storage.cache import DiskCache
from feeds.storage.local import LocalStore
from feeds.storage.places import is_url, split


class Stores:
    """Finds the store for a path. A store's library is loaded only when a path needs it."""

    def __init__(self, options: Mapping[str, Any] | None, cache: DiskCache | None = None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise RecipeError(f"storage_options must be a dict, not {type(options).__name__}.")
        self._options, self._cache = dict(options or {}), cache
        self._local = LocalStore()
        self._remote: dict[str, Store] = {}

    def __getitem__(self, path: str) -> Store:
        if path.startswith("/") or not is_url(path):
            return self._local
        root = GS if path.startswith(GS) else split(path)[0]
        if root not in self._remote:
            self._remote[root] = self._connect(root)
        return self._remote[root]

    def _connect(self, root: str) -> Store:
        if root == GS:
            from feeds.storage.gcs import GcsStore

            return GcsStore(self._options, self._cache)
        from feeds.storage.fsspec_store import FsspecStore

        return FsspecStore(root, self._options, self._cache)

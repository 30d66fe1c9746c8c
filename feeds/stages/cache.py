"""The place in a recipe at which rows are kept on disk."""

from collections.abc import Iterator
from dataclasses import dataclass

from feeds.columns.rows import Rows
from feeds.core.schema import Schema
from feeds.stages.base import UNTOUCHED, Context, NativeStage, Spec


@dataclass(frozen=True)
class Cache(NativeStage):
    """The planner makes a source of it and of all before it: see planner/caching.py."""

    folder: str
    version: str | int | None

    rows = "same"
    only_drops = True

    def spec(self, schema: Schema) -> Spec:
        return UNTOUCHED

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        raise AssertionError("the planner turns a cache into a source")

    @property
    def description(self) -> str:
        return f"cache(version={self.version!r})"

    def __str__(self) -> str:
        version = "" if self.version is None else f", version={self.version!r}"
        return f"cache({self.folder!r}{version})"

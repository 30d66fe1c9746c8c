"""A feed of columns in memory, or of a source of the user's."""

from feeds.api.feed import Feed
from feeds.formats.custom import CustomSource
from feeds.formats.memory import MemorySource
from feeds.formats.source import ListedSource, Source
from feeds.recipe.recipe import Recipe


def from_columns(data: object) -> Feed:
    """A feed of a dict of arrays or lists, an Arrow table or a DataFrame that fits in memory."""
    return Feed(Recipe(MemorySource(data)))


def from_source(source: Source) -> Feed:
    """A feed of a `feeds.Source` of your own. Its chunks are listed now, and read in the tasks."""
    return Feed(Recipe(source if isinstance(source, ListedSource) else CustomSource(source)))

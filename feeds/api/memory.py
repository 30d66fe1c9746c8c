"""A feed of columns in memory."""

from feeds.api.feed import Feed
from feeds.formats.memory import MemorySource
from feeds.recipe.recipe import Recipe


def from_columns(data: object) -> Feed:
    """A feed of a dict of arrays or lists, an Arrow table or a DataFrame that fits in memory."""
    return Feed(Recipe(MemorySource(data)))

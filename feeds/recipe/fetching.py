"""Where the bytes of `read_files` are fetched, which only a whole recipe can tell."""

from collections.abc import Collection
from dataclasses import replace

from feeds.core.schema import Schema
from feeds.formats.files.source import FilesSource
from feeds.recipe.recipe import Link, Recipe
from feeds.stages.base import NativeStage
from feeds.stages.fetch import Fetch


def fetching(recipe: Recipe, wanted: Collection[str] | None = None) -> Recipe:
    """The recipe to run: its windows are sized by what they hold, and it delivers bytes."""
    if not any(isinstance(source, FilesSource) for source, _ in recipe.sources()):
        return recipe
    if _has_bytes(recipe.schema, wanted):
        recipe = replace(recipe, links=(*recipe.links, Link(Fetch(), recipe.schema)))
    return _sized(recipe)


def leaves_files_unread(recipe: Recipe) -> bool:
    """Whether the rows of `read_files` still have their bytes, and no stage has used them."""
    is_fetched = any(map(_fetches, recipe.stages, recipe.schemas))
    return not is_fetched and _has_bytes(recipe.schema, None)


def _sized(recipe: Recipe) -> Recipe:
    """With chunks as large as their files, if a stage on pools fetches those."""
    recipe = recipe.with_each_part(_sized)
    # With nothing to mix, windows are better small: a pass makes a task and a part of each.
    stages = recipe.pool_stages if recipe.is_shuffled else len(recipe.links)
    early = zip(recipe.stages[:stages], recipe.schemas, strict=False)
    if isinstance(source := recipe.source, FilesSource) and any(_fetches(*pair) for pair in early):
        return replace(recipe, source=source.with_contents())
    return recipe


def _fetches(stage: NativeStage, schema: Schema | None) -> bool:
    if isinstance(stage, Fetch):
        return True
    return stage.is_costly and (schema is None or _has_bytes(schema, stage.spec(schema).reads))


def _has_bytes(schema: Schema | None, names: Collection[str] | None) -> bool:
    """Whether those columns, or any, may hold bytes."""
    return schema is None or any(
        field.dtype == "bytes" for name, field in schema.items() if names is None or name in names
    )

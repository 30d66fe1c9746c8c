"""Where `with_row_ids` goes in a recipe."""

from dataclasses import replace
from functools import reduce

from feeds.core.errors import RecipeError
from feeds.recipe.recipe import Mix, Recipe
from feeds.stages.row_ids import RowIds


def with_row_ids(recipe: Recipe, name: str) -> Recipe:
    stage = RowIds(name)
    if recipe.id_columns:
        raise RecipeError(f"The feed already has row ids, as {min(recipe.id_columns)!r}.")
    for one in recipe.stages:
        if one.rows == "joined" or (one.function and one.rows == "any"):
            raise RecipeError(
                f"with_row_ids: the rows of {one} are not those of the source. Call it earlier, "
                "and pass the column on, as pack(keep=) does."
            )
    if not isinstance(mix := recipe.source, Mix):
        return recipe.then(stage)
    # Only each feed knows its own positions, so the column goes through the mix's stages.
    mix = replace(
        mix,
        parts={key: with_row_ids(part, name) for key, part in mix.parts.items()},
        schema=stage.output_schema(mix.schema) or {},
    )
    links = reduce(Recipe.then, recipe.stages, Recipe(mix)).links
    numbered = replace(recipe, source=mix, links=links)
    if name not in (numbered.schema or ()):
        raise RecipeError(
            f"with_row_ids: the stages after mix may not keep {name!r}. Call it right after mix, "
            "and pass the column on."
        )
    return numbered

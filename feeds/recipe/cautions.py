"""What a recipe will do that its user may not expect."""

from collections.abc import Iterator

from feeds.recipe.recipe import Recipe


def warnings_about(recipe: Recipe) -> Iterator[str]:
    for source, reading in recipe.sources():
        by_position = any(stage.placed and not stage.limits_rows for stage in reading.stages)
        if by_position and (warning := source.order_warning()):
            yield warning

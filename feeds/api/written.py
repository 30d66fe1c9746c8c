"""What two writes must share for one to go on after the other."""

from collections.abc import Iterator

from feeds.core.versions import release
from feeds.recipe.identity import Identity
from feeds.recipe.recipe import Recipe


def deciding_lines(recipe: Recipe) -> list[str]:
    """Whatever decides the values of an epoch, and how they are cut into parts."""
    data = [f"data: {', '.join(entry)}" for entry in Identity(recipe).checked_data]
    return [*_calls(recipe), *data, repr(recipe.default_layout()), f"feeds {release()}"]


def _calls(recipe: Recipe) -> Iterator[str]:
    source = recipe.source
    yield f"source({list(source.schema)}, {source.selection})"
    for name, part in recipe.parts.items():
        yield from (f"{name}: {call}" for call in _calls(part))
    for stage, schema in zip(recipe.stages, recipe.schemas, strict=False):
        reads = None if schema is None else stage.spec(schema).reads
        call = stage.description + (f" on {sorted(reads)}" if reads else "")
        yield call + (f" in calls of {stage.batch_rows}" if stage.batch_rows else "")

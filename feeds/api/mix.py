"""Several feeds as one."""

import numbers
from collections.abc import Mapping

from feeds.api.feed import Feed
from feeds.columns.conforming import mixed_schema
from feeds.core.errors import RecipeError, whole_number
from feeds.core.schema import Field, Schema, field_named, require_unused
from feeds.recipe.actors import first_in_actors
from feeds.recipe.recipe import Mix, Recipe


def mix(
    feeds: Mapping[str, Feed],
    *,
    weights: Mapping[str, float] | None = None,
    by: str | None = None,
    seed: int = 0,
) -> Feed:
    """Interleaves feeds with the same columns, each in its own order, and adds a `source` column.

    Without `weights`, an epoch has every row once. With `{name: weight}`, rows are drawn in that
    proportion until each feed has been through once; the others start their next epochs meanwhile.
    With `by`, the weights count that column's lengths, such as tokens, and not rows. On resuming,
    the weights may differ, and feeds may come and go.
    """
    if (
        not isinstance(feeds, Mapping)
        or not feeds
        or not all(isinstance(name, str) and isinstance(feed, Feed) for name, feed in feeds.items())
    ):
        raise RecipeError("mix takes {name: feed}, with at least one feed.")
    for name, feed in feeds.items():
        if feed._recipe.batching or feed._recipe.epochs != 1:
            raise RecipeError(f"mix: feed {name!r} has batch or repeat. Call those on the mix.")
        if any(stage.pads_to_batch for stage in feed._recipe.stages):
            raise RecipeError(f"mix: feed {name!r} pads to its batch. Call that pad on the mix.")
        if stage := first_in_actors(feed._recipe.stages):
            raise RecipeError(f"mix: feed {name!r} runs {stage} in actors. Call it on the mix.")
    schema = mixed_schema({name: feed.schema for name, feed in feeds.items()})
    require_unused(schema, ["source"], "mix")
    if by is not None:
        _check_by(by, schema, has_weights=weights is not None)
    return Feed(
        Recipe(
            Mix(
                parts={name: feed._recipe for name, feed in feeds.items()},
                weights=None if weights is None else _weights(weights, list(feeds)),
                seed=whole_number("mix's seed", seed, least=0),
                schema=schema | {"source": Field("string")},
                by=by,
            )
        )
    )


def _check_by(by: str, schema: Schema, *, has_weights: bool) -> None:
    if not isinstance(by, str):
        raise RecipeError(f"mix: by takes one column's name, not {by!r}.")
    if not has_weights:
        raise RecipeError("mix: by= says what the weights count. Pass weights too.")
    if not (field := field_named(schema, by, "mix")).shape:
        raise RecipeError(
            f"mix: by={by!r} is {field}, which has no length. Name a column of sequences, such as "
            "the result of tokenize."
        )


def _weights(weights: Mapping[str, float], names: list[str]) -> tuple[float, ...]:
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        raise RecipeError(f"mix: weights needs one entry for each of {names}, not {weights!r}.")
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= weight < float("inf"):
            raise RecipeError(f"mix: the weight of {name!r} must be 0 or more, not {weight!r}.")
    if not any(weights.values()):
        raise RecipeError("mix: some weight must be above 0.")
    return tuple(float(weights[name]) for name in names)

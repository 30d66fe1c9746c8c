"""The calls that choose, order and batch rows: their arguments, and where their stages go."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from feeds.core.errors import RecipeError, one_of, whole_number
from feeds.core.schema import column_names
from feeds.order.dealing import Batching, Tail
from feeds.recipe.recipe import Recipe, check_batch_schema
from feeds.stages.rolling import Rolling
from feeds.stages.shuffle import AFTER_MIX, Shuffle, size_in_bytes
from feeds.stages.take import Take
from feeds.stages.timing import Clock

MAX_WINDOW_BYTES = 256 << 30  # its blocks grow with the square of its size


def rolling(
    recipe: Recipe,
    columns: str | Iterable[str],
    size: int,
    stride: int,
    by: str | Iterable[str] | None,
    horizon: int,
    time: str | None,
    every: Any,
) -> Recipe:
    if _one_column("rolling's time", time) is None and every is not None:
        raise RecipeError("rolling: every= needs time=, the column in which it is the step.")
    return recipe.then(
        Rolling(
            columns=column_names(columns, "rolling"),
            size=whole_number("rolling's size", size),
            stride=whole_number("rolling's stride", stride),
            by=() if by is None else column_names(by, "rolling's by"),
            horizon=whole_number("rolling's horizon", horizon, least=0),
            clock=None if time is None else Clock.of(time, every),
        )
    )


def take(recipe: Recipe, count: int) -> Recipe:
    stages = recipe.stages
    last_placed = recipe.placed_stages
    by_quota = bool(recipe.parts)
    is_random = any(stage.varies_by_epoch for stage in stages[:last_placed])
    is_random = is_random or any(source.varies_by_epoch for source, _ in recipe.sources())
    for stage, schema in zip(stages[last_placed:], recipe.schemas[last_placed:], strict=False):
        is_random = is_random or stage.varies_by_epoch
        by_quota = (
            by_quota or stage.needs_neighbours or (is_random and stage.rows_per_row(schema) is None)
        )
    ordinal = sum(stage.limits_rows for stage in stages)
    return recipe.then(
        Take(count=whole_number("take's n", count), by_quota=by_quota, ordinal=ordinal)
    )


def shuffle(recipe: Recipe, seed: int, window: int | str | None) -> Recipe:
    if isinstance(window, str):
        size_in_bytes(window)
    elif window is not None:
        window = whole_number("shuffle's window", window)
    stage = Shuffle(
        seed=whole_number("shuffle's seed", seed, least=0),
        window=window,
        ordinal=sum(stage.shuffles for stage in recipe.in_order(1).stages),
    )
    shuffled = recipe.then(stage)
    if not all(part.is_shuffled for part in recipe.parts.values()):
        # Rows that a stage has made of one row still lie together, and need a shuffle of their own.
        again = recipe.then(replace(stage, ordinal=AFTER_MIX))
        kept = again if any(one.adds_rows for one in recipe.stages) else recipe
        # Shuffling each feed reaches all over its data, and keeps the turns that they take.
        return kept.with_each_part(lambda p: p if p.is_shuffled else shuffle(p, seed, window))
    if recipe.is_shuffled and window is not None:
        raise RecipeError(
            "Only a feed's first shuffle takes a window; a later one stays within it."
        )
    if window is not None:
        nbytes, rows = recipe.stored_bytes, recipe.stored_rows
        asked = (
            size_in_bytes(window) if isinstance(window, str) else window * nbytes // max(rows, 1)
        )
        if min(asked, nbytes) > MAX_WINDOW_BYTES:
            raise RecipeError(
                f"shuffle(window={window!r}) would hold {min(asked, nbytes) >> 30:,} GiB, and the "
                f'limit is {MAX_WINDOW_BYTES >> 30}. Give a size, such as window="64GiB".'
            )
    return shuffled


def batch(
    recipe: Recipe,
    size: int | None,
    global_size: int | None,
    max_tokens: int | None,
    bucket: str | Iterable[str] | None,
    tail: Tail,
) -> Recipe:
    if recipe.batching:
        raise RecipeError(f"The feed already has {recipe.batching}. Call batch once.")
    given = {"size": size, "global_size": global_size, "max_tokens": max_tokens}
    limits = {
        n: whole_number(f"batch's {n}", value) for n, value in given.items() if value is not None
    }
    one_of("batch's tail", tail, ("keep", "drop", "pad"))
    names = () if bucket is None else column_names(bucket, "batch's bucket")
    if not names:
        if max_tokens is not None:
            raise RecipeError("batch: max_tokens needs bucket=, the column whose length counts.")
        if len(limits) != 1:
            raise RecipeError("batch takes either size (per rank) or global_size (over all ranks).")
    elif global_size is not None or not limits:
        raise RecipeError("batch: bucketed batches take size or max_tokens, and no global_size.")
    batching = Batching(**limits, bucket=names[0] if len(names) == 1 else names or None, tail=tail)
    if recipe.schema is not None:
        check_batch_schema(recipe.schema, batching)
    return replace(recipe, batching=batching)


def repeat(recipe: Recipe, times: int | None, steps: int | None) -> Recipe:
    if recipe.steps or (steps is not None and (times is not None or recipe.epochs != 1)):
        raise RecipeError(
            "repeat(steps=) sets the length of a loop. Give no other repeat or times."
        )
    if steps is not None:
        return replace(recipe, epochs=None, steps=whole_number("repeat's steps", steps))
    times = None if times is None else whole_number("repeat's times", times)
    return replace(recipe, epochs=recipe.epochs and times and recipe.epochs * times)


def _one_column(what: str, name: object) -> str | None:
    if name is not None and not isinstance(name, str):
        raise RecipeError(f"{what} takes one column's name, not {name!r}.")
    return name

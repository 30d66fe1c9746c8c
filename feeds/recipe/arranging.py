"""The calls that choose, order and batch rows: their arguments, and where their stages go."""

import numbers
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

from feeds.core.errors import RecipeError, flag, one_of, whole_number
from feeds.core.schema import column_names
from feeds.order.dealing import Batching, Tail
from feeds.recipe.recipe import Mix, Recipe, check_batch_schema
from feeds.stages.base import NativeStage
from feeds.stages.rolling import Rolling
from feeds.stages.shuffle import Shuffle, size_in_bytes
from feeds.stages.split import GroupSplit, LastRowsSplit, RandomSplit
from feeds.stages.take import Take

MAX_WINDOW_BYTES = 256 << 30  # its blocks grow with the square of its size


def rolling(
    recipe: Recipe,
    columns: str | Iterable[str],
    size: int,
    stride: int,
    by: str | None,
    horizon: int,
) -> Recipe:
    return recipe.then(
        Rolling(
            columns=column_names(columns, "rolling"),
            size=whole_number("rolling's size", size),
            stride=whole_number("rolling's stride", stride),
            by=_one_column("rolling's by", by),
            horizon=whole_number("rolling's horizon", horizon, least=0),
        )
    )


def take(recipe: Recipe, count: int) -> Recipe:
    stages = recipe.stages
    last_placed = recipe.placed_stages
    by_quota = isinstance(recipe.source, Mix)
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
        ordinal=sum(stage.shuffles for stage in recipe.stages),
    )
    shuffled = recipe.then(stage)
    if isinstance(mix := recipe.source, Mix) and not all(p.is_shuffled for p in mix.parts.values()):
        # Shuffling each feed reaches all over its data, and keeps the turns that they take.
        parts = {n: p if p.is_shuffled else shuffle(p, seed, window) for n, p in mix.parts.items()}
        # Rows that a stage has made of one row still lie together, and need a shuffle of their own.
        kept = shuffled if any(stage.adds_rows for stage in recipe.stages) else recipe
        return replace(kept, source=replace(mix, parts=parts))
    if recipe.is_shuffled and window is not None:
        raise RecipeError(
            "Only a feed's first shuffle takes a window; a later one stays within it."
        )
    if not isinstance(source := recipe.source, Mix) and window is not None:
        nbytes, rows = source.manifest.nbytes.sum(), source.manifest.rows.sum()
        asked = (
            size_in_bytes(window)
            if isinstance(window, str)
            else window * int(nbytes) // max(int(rows), 1)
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


def split(
    recipe: Recipe, test_size: float, seed: int, by: str | None, is_random: bool, within: str | None
) -> tuple[Recipe, Recipe]:
    size, is_random = _test_size(test_size), flag("train_test_split's shuffle", is_random)
    seed = whole_number("train_test_split's seed", seed, least=0)
    _one_column("train_test_split's within", within)
    if (within and is_random) or (by and not is_random):
        raise RecipeError(
            "train_test_split: by= holds out random groups, and within= with shuffle=False the "
            "last rows of every group. Give one of these."
        )
    stored_overlap = 0 if isinstance(recipe.source, Mix) else recipe.source.overlap
    sides: list[NativeStage]
    if _one_column("train_test_split's by", by) is not None:
        if isinstance(size, int):
            raise RecipeError("train_test_split: with by=, test_size is a share of the groups.")
        if _leaks_across(recipe, str(by)):
            raise _leak()
        sides = [
            GroupSplit(test_size=size, is_test=t, by=str(by), seed=seed) for t in (False, True)
        ]
        return recipe.then(sides[0]), recipe.then(sides[1])
    if is_random:
        if recipe.shares_cells:
            return _split_source(recipe, size, seed)
        sides = [RandomSplit(test_size=size, is_test=t, seed=seed) for t in (False, True)]
    else:
        gap = _gap(recipe, stored_overlap)
        sides = [
            LastRowsSplit(test_size=size, is_test=t, within=within, gap=gap) for t in (False, True)
        ]
    return _before_shuffle(recipe, sides[0]), _before_shuffle(recipe, sides[1])


def _split_source(recipe: Recipe, size: float, seed: int) -> tuple[Recipe, Recipe]:
    """Only a source knows which of its overlapping rows share cells."""
    is_row_wise = all(stage.rows in ("same", "fewer", "shuffled") for stage in recipe.stages)
    if isinstance(source := recipe.source, Mix) or not is_row_wise:
        raise _leak()
    if (sources := source.split(size, seed)) is None:
        raise _leak()
    train, test = (reduce(Recipe.then, recipe.stages, Recipe(side)) for side in sources)
    ends: dict[str, Any] = {"batching": recipe.batching, "epochs": recipe.epochs}
    return replace(train, **ends), replace(test, **ends)


def _leaks_across(recipe: Recipe, by: str) -> bool:
    """Whether rows with different values of `by` can share stored cells."""
    if any(isinstance(s, Rolling) and s.overlap and s.by != by for s in recipe.stages):
        return True
    if isinstance(source := recipe.source, Mix):
        return by != "source" and any(_leaks_across(part, by) for part in source.parts.values())
    return bool(source.overlap) and by != source.apart_by


def _gap(recipe: Recipe, gap: int) -> int:
    """How many places apart two rows of the recipe can share stored cells."""
    for stage, schema in zip(recipe.stages, recipe.schemas, strict=False):
        growth = 1 if stage.placed else stage.rows_per_row(schema)
        if stage.overlap is None or (gap and growth is None and stage.adds_rows):
            raise RecipeError(f"After {stage}, no position parts train from test. Split before it.")
        span = stage.span if isinstance(stage, Rolling) else 1
        gap = (gap + span) * (growth or 1) - 1 if gap else stage.overlap
    return gap


def _before_shuffle(recipe: Recipe, side: NativeStage) -> Recipe:
    """A split must be the same in every epoch, so it goes by the order before any shuffle."""
    stages, schemas = recipe.stages, recipe.schemas
    first = next((index for index, stage in enumerate(stages) if stage.shuffles), len(stages))
    later = zip(stages[first:], schemas[first:], strict=False)
    if first == len(stages) or recipe.batching or any(s.rows_per_row(c) != 1 for s, c in later):
        return recipe.then(side)
    moved = recipe.before(first).then(side)
    for stage in stages[first:]:
        moved = moved.then(stage)
    return replace(moved, epochs=recipe.epochs)


def _test_size(size: object) -> int | float:
    if isinstance(size, numbers.Integral):
        return whole_number("test_size, as a number of rows,", size)
    if not isinstance(size, numbers.Real) or not 0 < float(size) < 1:
        raise RecipeError(
            f"test_size is a share between 0 and 1, or a number of rows; not {size!r}."
        )
    return float(size)


def _one_column(what: str, name: object) -> str | None:
    if name is not None and not isinstance(name, str):
        raise RecipeError(f"{what} takes one column's name, not {name!r}.")
    return name


def _leak() -> RecipeError:
    return RecipeError(
        "train_test_split: these windows overlap, so a random split would put test values in the "
        "training rows. Pass shuffle=False to hold out the last windows, pass by= the column that "
        "they are grouped by, or split before making windows."
    )

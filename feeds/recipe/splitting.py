"""`train_test_split`: its arguments, and the stages that make two sides which share nothing."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from feeds.core.errors import RecipeError, flag, whole_number
from feeds.core.schema import column_names
from feeds.recipe.recipe import Recipe
from feeds.stages.base import NativeStage
from feeds.stages.rolling import Rolling, WindowSide
from feeds.stages.split import GroupSplit, LastRowsSplit, RandomSplit, ValueSplit
from feeds.stages.timing import Threshold


def split(
    recipe: Recipe,
    test_size: float | None,
    *,
    seed: int,
    by: str | None,
    is_random: bool,
    within: str | Iterable[str] | None,
    at: Mapping[str, Any] | None,
    share_context: bool,
) -> tuple[Recipe, Recipe]:
    is_random = flag("train_test_split's shuffle", is_random)
    share_context = flag("train_test_split's share_context", share_context)
    seed = whole_number("train_test_split's seed", seed, least=0)
    keys = () if within is None else column_names(within, "train_test_split's within")
    if at is not None:
        if test_size is not None or by is not None or keys:
            raise RecipeError(
                "train_test_split: at= cuts every series at one value, and takes no test_size, by "
                "or within."
            )
        return _split_at(recipe, Threshold.of(at), share_context)
    size = _test_size(test_size)
    if (keys and is_random) or (by and not is_random):
        raise RecipeError(
            "train_test_split: by= holds out random groups, and within= with shuffle=False the "
            "last rows of every group. Give one of these."
        )
    if share_context:
        if is_random:
            raise RecipeError("train_test_split: share_context needs shuffle=False, or at=.")
        return _split_windows(recipe, size, keys, share_context=True)
    if by is not None:
        return _split_groups(recipe, size, by, seed)
    sides: list[NativeStage]
    if is_random:
        if recipe.shares_cells:
            return _split_source(recipe, size, seed)
        sides = [RandomSplit(test_size=size, is_test=t, seed=seed) for t in (False, True)]
    else:
        gap = _gap(recipe, recipe.source.overlap)
        sides = [
            LastRowsSplit(test_size=size, is_test=t, within=keys, gap=gap) for t in (False, True)
        ]
    return _before_shuffle(recipe, sides[0]), _before_shuffle(recipe, sides[1])


def _split_groups(recipe: Recipe, size: float, by: str, seed: int) -> tuple[Recipe, Recipe]:
    if not isinstance(by, str):
        raise RecipeError(f"train_test_split's by takes one column's name, not {by!r}.")
    if isinstance(size, int):
        raise RecipeError("train_test_split: with by=, test_size is a share of the groups.")
    if _leaks_across(recipe, by):
        raise _leak()
    train, test = (GroupSplit(test_size=size, is_test=t, by=by, seed=seed) for t in (False, True))
    return recipe.then(train), recipe.then(test)


def _split_at(recipe: Recipe, at: Threshold, share_context: bool) -> tuple[Recipe, Recipe]:
    if share_context or any(isinstance(stage, Rolling) for stage in recipe.stages):
        return _split_windows(recipe, at, (), share_context=share_context)
    if _leaks_across(recipe, at.column) or _has_rolling(recipe):
        raise RecipeError(
            f"train_test_split({at}): windows may lie on both sides of that value. Split each feed "
            "before mix, or before making windows."
        )
    train, test = (_before_shuffle(recipe, ValueSplit(at=at, is_test=t)) for t in (False, True))
    return train, test


def _has_rolling(recipe: Recipe) -> bool:
    parts = recipe.parts.values()
    return any(isinstance(s, Rolling) for s in recipe.stages) or any(map(_has_rolling, parts))


def _split_windows(
    recipe: Recipe, cut: Threshold | float, within: tuple[str, ...], *, share_context: bool
) -> tuple[Recipe, Recipe]:
    """Only `rolling` knows all the rows of a window, so it is what takes sides."""
    stages = recipe.stages
    found = [(index, stage) for index, stage in enumerate(stages) if isinstance(stage, Rolling)]
    if not found or (share_context and not found[0][1].horizon):
        raise RecipeError(
            "train_test_split: share_context must know the inputs from the targets. Call it after "
            "rolling with a horizon, and before mix."
        )
    index, rolling = found[0]
    if recipe.before(index).shares_cells:
        raise RecipeError(f"train_test_split: the rows that {rolling} joins overlap. Split first.")
    if within and set(within) != set(rolling.by):
        raise RecipeError(f"train_test_split: within= must name the by columns of {rolling}.")
    for stage, schema in zip(stages[index + 1 :], recipe.schemas[index + 1 :], strict=False):
        if isinstance(cut, Threshold):
            writes = None if schema is None else stage.spec(schema).writes
            commutes = not (stage.placed or stage.limits_rows or cut.column in (writes or ()))
        else:
            commutes = stage.rows in ("same", "shuffled")
        if not commutes:
            raise RecipeError(
                f"This train_test_split goes by rolling's rows. Call it before {stage}."
            )

    def side(is_test: bool) -> Recipe:
        taken = WindowSide(cut=cut, within=within, share_context=share_context, is_test=is_test)
        later = [replace(rolling, sides=(*rolling.sides, taken)), *stages[index + 1 :]]
        made = reduce(Recipe.then, later, recipe.before(index))
        return replace(made, batching=recipe.batching, epochs=recipe.epochs, steps=recipe.steps)

    return side(False), side(True)


def _split_source(recipe: Recipe, size: float, seed: int) -> tuple[Recipe, Recipe]:
    """Only a source knows which of its overlapping rows share cells."""
    is_row_wise = all(stage.rows in ("same", "fewer", "shuffled") for stage in recipe.stages)
    if not is_row_wise or (sources := recipe.source.split(size, seed)) is None:
        raise _leak()
    train, test = (reduce(Recipe.then, recipe.stages, Recipe(side)) for side in sources)
    ends: dict[str, Any] = {name: getattr(recipe, name) for name in ("batching", "epochs", "steps")}
    return replace(train, **ends), replace(test, **ends)


def _leaks_across(recipe: Recipe, by: str) -> bool:
    """Whether rows with different values of `by` can share stored cells."""
    if any(isinstance(s, Rolling) and s.overlap and by not in s.by for s in recipe.stages):
        return True
    parts = (_leaks_across(part, by) for part in recipe.parts.values())
    return by != recipe.source.apart_by and (bool(recipe.source.overlap) or any(parts))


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
    return replace(moved, epochs=recipe.epochs, steps=recipe.steps)


def _test_size(size: object) -> int | float:
    if isinstance(size, numbers.Integral):
        return whole_number("test_size, as a number of rows,", size)
    if not isinstance(size, numbers.Real) or not 0 < float(size) < 1:
        raise RecipeError(
            f"test_size is a share between 0 and 1, or a number of rows; not {size!r}."
        )
    return float(size)


def _leak() -> RecipeError:
    return RecipeError(
        "train_test_split: these windows overlap, so a random split would put test values in the "
        "training rows. Pass shuffle=False to hold out the last windows, pass by= the column that "
        "they are grouped by, or split before making windows."
    )

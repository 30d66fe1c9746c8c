"""A feed's first epoch, for those that look at it without a loader."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from feeds.columns.conforming import settled
from feeds.columns.rows import Rows
from feeds.columns.scan import Scan
from feeds.core.errors import DataError
from feeds.core.schema import Schema
from feeds.core.tally import Tally
from feeds.order.arrays import Array
from feeds.planner.passes import count_slices, each_part, is_cut_into_parts, only_counting
from feeds.planner.plan import Plan
from feeds.planner.runner import HERE, Runner, with_progress
from feeds.recipe.recipe import Recipe
from feeds.stages.functions import Function
from feeds.tasks.work import Work

T = TypeVar("T")

SAMPLE_ROWS = 16  # enough to show that an axis varies


def scan(recipe: Recipe, run: Runner, wanted: Collection[str] | None = None) -> Scan:
    plan = Plan(recipe, recipe.default_layout(), run, wanted)
    schema = {n: f for n, f in found_schema(recipe).items() if wanted is None or n in wanted}
    return Scan(schema, partial(_part_rows, plan), partial(_mapped, plan))


def found_schema(recipe: Recipe) -> Schema:
    """The schema. Where a function hides it, the stages run here until rows have shown it."""
    if recipe.schema is not None:
        return recipe.schema
    unsaid = [s.function and not (isinstance(s, Function) and s.is_declared) for s in recipe.stages]
    last = max(index for index, hides in enumerate(unsaid) if hides)
    sample = recipe.before(last + 1)
    if not any(stage.limits_rows for stage in sample.stages):
        sample = replace(sample, links=tuple(k for k in sample.links if not k.stage.shuffles))
    plan = Plan(sample, sample.default_layout(is_one_pool=True), HERE, is_whole=True)
    known: Schema = {}
    seen: Schema | None = None
    count = 0
    for rows in (r for (pool,) in plan.windows(0) for r in plan.pool_stages(pool, Tally())):
        known, rows = settled(known, rows)
        seen, count = rows.schema, count + len(rows)
        if known.keys() == seen.keys() and count >= SAMPLE_ROWS:
            break
    if seen is None:
        raise DataError(f"No row comes out of {recipe.stages[last]}, so its columns are unknown.")
    schema: Schema | None = {
        name: replace(known.get(name, field), nesting=field.nesting) for name, field in seen.items()
    }
    for stage in recipe.stages[last + 1 :]:
        schema = stage.output_schema(schema or {})
    return schema or {}


def _part_rows(plan: Plan) -> Array:
    if not _is_cut(plan, plan.work()):
        return plan.rows(0)
    counter = Plan(plan.recipe, plan.layout, plan.run, wanted=())
    counts = _parts(counter, only_counting(counter.work()), count_slices, "counting rows")
    return np.array(list(map(sum, counts)))


def _mapped(plan: Plan, job: Callable[[int, Iterator[Rows]], T], doing: str) -> Iterator[T]:
    return _parts(plan, plan.work(), partial(_on_rows, job), doing)


def _parts(plan: Plan, work: Work, job: Callable[[int, Any], T], doing: str) -> Iterator[T]:
    count = plan.window_count(0)  # any counting pass ends before this one starts
    parts = each_part(work, plan.windows(0), plan.run, plan.needs, job)
    # Few or large windows are cut into parts, whose number is known only once they are read.
    total = None if _is_cut(plan, work) else count
    return (result for _, result in with_progress(parts, total, doing))


def _is_cut(plan: Plan, work: Work) -> bool:
    return not plan.is_made_in_turn and is_cut_into_parts(work, plan.windows(0))


def _on_rows(job: Callable[[int, Iterator[Rows]], T], number: int, slices: Any) -> T:
    return job(number, chain.from_iterable(slices))

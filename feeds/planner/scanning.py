"""A feed's first epoch as one pass, for counting, fitting and writing."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any, TypeVar

from feeds.columns.rows import Rows
from feeds.columns.scan import Scan
from feeds.core.errors import DataError
from feeds.core.schema import Schema
from feeds.core.tally import Tally
from feeds.order.arrays import Array
from feeds.order.pools import Layout
from feeds.planner.program import Program
from feeds.planner.runner import Needs, Runner, default_timeout, run_here, with_progress
from feeds.recipe.recipe import Recipe
from feeds.tasks.task import Pipeline, Pool

T = TypeVar("T")


class RecipeScan(Scan):
    def __init__(
        self, recipe: Recipe, *, local: bool, wanted: Collection[str] | None = None
    ) -> None:
        self._recipe, self._wanted = recipe, wanted
        self._run: Runner = run_here if local else run_on_ray
        self._program = Program(recipe, recipe.default_layout(), self._run, wanted)

    @cached_property
    def schema(self) -> Schema:
        schema = found_schema(self._recipe)
        return {n: f for n, f in schema.items() if self._wanted is None or n in self._wanted}

    def pool_rows(self) -> Array:
        return self._program.pool_rows(0)

    def map(self, job: Callable[[int, Iterator[Rows]], T], doing: str) -> Iterator[T]:
        program = self._program
        work = partial(_run_job, program.pipeline, job)
        count = program.pool_count(0)  # any counting pass ends before this one starts
        results = self._run(work, program.pools(0), Needs(program.needs.resources))
        return with_progress(results, count, doing)


def found_schema(recipe: Recipe) -> Schema:
    """The schema. Where a function hides it, the stages run here until a first row comes out."""
    if recipe.schema is not None:
        return recipe.schema
    later = max(index for index, stage in enumerate(recipe.stages) if stage.function)
    program = Program(sample := recipe.before(later + 1), sample.default_layout(), run_here)
    pieces = (rows for pool in program.pools(0) for rows in program.pipeline(pool, Tally()))
    if (first := next(pieces, None)) is None:
        raise DataError(f"No row comes out of {recipe.stages[later]}, so its columns are unknown.")
    schema: Schema | None = first.schema
    for stage in recipe.stages[later + 1 :]:
        schema = stage.output_schema(schema or {})
    return schema or {}


def rows_without_pass(recipe: Recipe, layout: Layout, epoch: int) -> int | None:
    """The rows in an epoch, if the manifest and earlier passes tell."""

    def refuse(work: Callable[[Any], T], items: Any, needs: Needs) -> Iterator[T]:
        raise _PassNeeded

    try:
        return int(Program(recipe, layout, refuse).pool_rows(epoch).sum())
    except _PassNeeded:
        return None


class _PassNeeded(Exception):
    pass


def run_on_ray(work: Callable[[Any], T], items: Any, needs: Needs) -> Iterator[T]:
    from feeds.runtime.ray.passes import RayRunner

    return RayRunner(default_timeout())(work, items, needs)


def _run_job(pipeline: Pipeline, job: Callable[[int, Iterator[Rows]], T], pool: Pool) -> T:
    return job(pool.number, pipeline(pool, Tally()))

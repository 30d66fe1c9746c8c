"""One epoch of a feed as a plain Ray Dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.extensions import ArrowTensorArray

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.base import Dense
from feeds.columns.rows import Rows
from feeds.core.errors import RecipeError
from feeds.planner.passes import rows_of_window
from feeds.planner.plan import Plan
from feeds.planner.runner import Needs, default_timeout
from feeds.recipe.recipe import Recipe
from feeds.runtime.ray import cluster
from feeds.runtime.ray.actor_pool import run_options
from feeds.runtime.ray.keeping import keep_a_while
from feeds.runtime.ray.packing import pack, unpack
from feeds.runtime.ray.passes import RayRunner
from feeds.tasks.work import Work

TABLE_BYTES = 32 << 20
MAX_WINDOW_BYTES = 8 << 30


def as_dataset(recipe: Recipe, epoch: int) -> ray.data.Dataset:
    cluster.connect()
    plan = Plan(recipe, recipe.default_layout(), RayRunner(default_timeout()))
    if plan.pools > 1 and plan.window_bytes > MAX_WINDOW_BYTES:
        raise RecipeError(
            f"to_ray reads each window in one task, and this feed's take {plan.window_bytes >> 30} "
            f'GiB. Pass shuffle a window of at most "{MAX_WINDOW_BYTES >> 30}GiB", or use '
            "write_parquet."
        )
    windows = ray.data.from_blocks([pack(pools) for pools in plan.windows(epoch)])
    windows.context.execution_options.preserve_order = True
    needs = Needs(recipe.resources)
    if plan.pools > 1:  # so that Ray runs no more of them than fit
        needs = Needs(
            {**needs.resources, "memory": max(needs.resources.get("memory", 0), plan.window_bytes)}
        )
    options = run_options(needs) | {"batch_size": 1 if needs.in_actors else None}
    call: Any = ReadFeed(plan.work())
    if needs.in_actors:
        call, options["fn_constructor_args"] = ReadFeed, (call.work,)
    rows: ray.data.Dataset = windows.map_batches(call, batch_format="pyarrow", **options)
    return rows


@dataclass(frozen=True)
class ReadFeed:
    work: Work

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for piece in rows_of_window(self.work, unpack(block)):
            yield from map(_table, piece.slices_within(TABLE_BYTES))
        keep_a_while()


def _table(rows: Rows) -> pa.Table:
    """With Ray's tensor type for shaped columns, which its batch formats turn into arrays."""
    rows = rows.expand()
    table = rows_to_arrow(rows)
    for index, (name, column) in enumerate(rows.columns.items()):
        if isinstance(column, Dense) and column.field.shape:
            values = column.array()
            values = values.astype("float32") if column.field.dtype == "bfloat16" else values
            table = table.set_column(index, name, ArrowTensorArray.from_numpy(values))
    return table

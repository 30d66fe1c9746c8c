"""One epoch of a feed as a plain Ray Dataset."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.extensions import ArrowTensorArray

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.base import Dense
from feeds.columns.rows import Rows
from feeds.core.errors import RecipeError
from feeds.order.arrays import offsets_of
from feeds.planner.passes import rows_of_window
from feeds.planner.plan import Plan
from feeds.planner.runner import HERE, Needs, default_timeout
from feeds.recipe.recipe import Recipe
from feeds.runtime.ray import cluster
from feeds.runtime.ray.actor_pool import run_options
from feeds.runtime.ray.keeping import keep_a_while
from feeds.runtime.ray.packing import pack, unpack
from feeds.runtime.ray.passes import RayRunner
from feeds.tasks.pools import Pool
from feeds.tasks.rounds import Key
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
    items = _runs_of_mix(plan, epoch) if plan.is_made_in_turn else plan.windows(epoch)
    windows = ray.data.from_blocks([pack(item) for item in items])
    windows.context.execution_options.preserve_order = True
    needs = Needs(recipe.resources)
    if plan.pools > 1:  # so that Ray runs no more of them than fit
        needs = Needs(
            {**needs.resources, "memory": max(needs.resources.get("memory", 0), plan.window_bytes)}
        )
    options = run_options(needs) | {"batch_size": 1 if needs.in_actors else None}
    call: Any = ReadFeed(plan.work(), recipe if plan.is_made_in_turn else None)
    if needs.in_actors:
        call, options["fn_constructor_args"] = ReadFeed, (call.work, call.mix)
    rows: ray.data.Dataset = windows.map_batches(call, batch_format="pyarrow", **options)
    return rows


def _runs_of_mix(plan: Plan, epoch: int) -> Iterator[tuple[Key, int]]:
    """The first window of each task, and how many it has. Only a pass finds where they begin.

    A task reads a whole window of each feed, and so gets about as many rows as those hold.
    """
    finder = Plan(plan.recipe, plan.layout, plan.run, wanted=())
    found = [(pool.window.key, pool.window.stored_rows) for (pool,) in finder.windows(epoch)]
    starts = offsets_of(np.array([rows for _, rows in found]))[:-1] // plan.layout.window_rows
    for _, first, count in zip(*np.unique(starts, True, False, True), strict=True):
        yield found[first][0], int(count)


@dataclass(frozen=True)
class ReadFeed:
    work: Work
    mix: Recipe | None

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        windows: Iterable[list[Pool]] = [item := unpack(block)]
        if self.mix:
            plan = Plan(self.mix, self.work.pool_stages.layout, HERE)
            windows = islice(plan.rest_of_epoch(item[0]), item[1])
        for piece in (rows for pools in windows for rows in rows_of_window(self.work, pools)):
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

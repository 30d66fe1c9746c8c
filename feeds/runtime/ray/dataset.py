"""One epoch of a feed as a plain Ray Dataset."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import ray.data
from ray.data.extensions import ArrowTensorArray

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.base import Dense
from feeds.columns.rows import Rows
from feeds.core.tally import Tally
from feeds.planner.program import Program
from feeds.planner.scanning import run_on_ray
from feeds.recipe.recipe import Recipe
from feeds.runtime.ray import cluster
from feeds.runtime.ray.packing import pack, unpack
from feeds.tasks.task import Pipeline

TABLE_BYTES = 32 << 20


def as_dataset(recipe: Recipe, epoch: int) -> ray.data.Dataset:
    cluster.connect()
    program = Program(recipe, recipe.default_layout(), run_on_ray)
    pools = ray.data.from_blocks([pack(pool) for pool in program.pools(epoch)])
    pools.context.execution_options.preserve_order = True
    rows: ray.data.Dataset = pools.map_batches(
        ReadFeed(program.pipeline),
        batch_size=None,
        batch_format="pyarrow",
        **cluster.capacity(program.needs).task_options(program.needs),
    )
    return rows


@dataclass(frozen=True)
class ReadFeed:
    pipeline: Pipeline

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for piece in self.pipeline(unpack(block), Tally()):
            yield from map(_table, piece.slices_within(TABLE_BYTES))


def _table(rows: Rows) -> pa.Table:
    """With Ray's tensor type for shaped columns, which its batch formats turn into arrays."""
    rows = rows.expand()
    table = rows_to_arrow(rows)
    for index, (name, column) in enumerate(rows.columns.items()):
        if isinstance(column, Dense) and column.field.shape:
            table = table.set_column(index, name, ArrowTensorArray.from_numpy(column.array()))
    return table

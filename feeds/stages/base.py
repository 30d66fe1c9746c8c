"""The contract of a stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.objects import rows_from_user, rows_to_numpy
from feeds.columns.rows import Rows
from feeds.core.schema import Schema
from feeds.core.tally import Tally


@dataclass(frozen=True, kw_only=True)
class Context:
    """Where in the epoch a stage is running."""

    epoch: int
    place: tuple[int, ...]  # differs between any two runs of stages in an epoch; seeds use it
    call_rows: int  # the rows in one call of a user's function
    tally: Tally
    quota: dict[int, int]  # the rows that may still pass each `take`, by its ordinal


class Stage(ABC):
    """A frozen value that says what it does to the schema, and then does it to rows."""

    orders_rows: ClassVar[bool] = False  # chooses, repeats or reorders rows, so states record it
    changes_values: ClassVar[bool] = False  # recorded too, if a later stage goes by the values
    goes_by_values: ClassVar[bool] = False  # which rows come out depends on what they hold
    needs_pool: ClassVar[bool] = False  # its result depends on which rows share a pool
    varies_by_epoch: ClassVar[bool] = False
    calls_user: ClassVar[bool] = False
    adds_rows: ClassVar[bool] = False  # may make several rows of one
    shuffles: ClassVar[bool] = False
    limits_rows: ClassVar[bool] = False  # ends the epoch after `rows_needed` rows

    @abstractmethod
    def output_schema(self, schema: Schema) -> Schema | None:
        """Refuses a bad recipe, early. None if only running the stage can tell."""

    @abstractmethod
    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        """Transforms a pool's rows. The result must not depend on how they are cut into pieces."""

    @abstractmethod
    def __str__(self) -> str:
        """The call that made the stage. States hold this text, so it must never change."""

    def inputs(self, wanted: set[str], schema: Schema) -> set[str]:
        """The columns of `schema` that it takes to make the `wanted` ones. Only those arrive."""
        return set(schema)

    def rows_per_row(self, schema: Schema | None) -> int | None:
        """The rows that each row becomes, or None if that varies."""
        return 1

    @property
    def overlap(self) -> int | None:
        """How many places apart two of its rows can share cells; None if that is unknown."""
        return 0

    @property
    def group_column(self) -> str | None:
        """The column whose runs of equal values it keeps apart, if any."""
        return None

    @property
    def placed(self) -> bool:
        """Whether it needs to know where its rows stand in storage order: see PlacedStage."""
        return False

    @property
    def rows_needed(self) -> int | None:
        """The rows of an epoch after which it wants no more."""
        return None

    @property
    def pads_to_batch(self) -> bool:
        """Whether it leaves a shape for the batch to decide."""
        return False

    @property
    def resources(self) -> dict[str, float]:
        """What to ask of Ray for a task that runs it."""
        return {}


class RowStage(Stage):
    """A stage that treats each row alone, and so also works in anyone's `map_batches`."""

    @abstractmethod
    def apply(self, rows: Rows) -> Rows: ...

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        return map(self.apply, pieces)

    def __call__(self, batch: Any) -> Any:
        """Applies the stage to a dict of arrays or an Arrow table, and returns the same kind."""
        rows = rows_from_user(batch)
        self.output_schema(rows.schema)
        result = self.apply(rows).each(lambda column: column.expand())
        return rows_to_arrow(result) if isinstance(batch, pa.Table) else rows_to_numpy(result)

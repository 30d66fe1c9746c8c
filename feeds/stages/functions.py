"""Stages that call a user's function."""

import functools
import numbers
import traceback
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.objects import rows_from_user, rows_to_numpy
from feeds.columns.rows import RowQueue, Rows
from feeds.core.errors import DataError, FeedError, RecipeError, one_of, whole_number
from feeds.core.schema import Schema, field_named
from feeds.order.seeds import Purpose, bits
from feeds.stages.base import Context, NativeStage, Spec

# These decide how rows are cut into calls, which seeds follow. Saved states rely on them.
FIRST_CALL_ROWS = 128
CALL_BYTES = 8 << 20

_instances: dict[str, Callable[..., Any]] = {}


class UserStage(NativeStage):
    """Calls `fn` on a few megabytes of rows at a time, however much it makes of them."""

    call: ClassVar[str]
    rows = "same"

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        format: str = "numpy",
        num_cpus: float | None = None,
        memory: float | None = None,
    ) -> None:
        if not callable(fn):
            raise RecipeError(f"{self.call} takes a function or a class, not {fn!r}.")
        one_of(f"{self.call}'s format", format, ("numpy", "pyarrow"))
        asked = {"num_cpus": num_cpus, "memory": memory}
        self._resources = {name: value for name, value in asked.items() if value is not None}
        for name, value in self._resources.items():
            if not isinstance(value, numbers.Real) or not 0 < value < float("inf"):
                raise RecipeError(f"{self.call}'s {name} must be above 0, not {value!r}.")
        self._fn = fn
        self._format = format
        self._token = uuid.uuid4().hex

    @property
    def resources(self) -> dict[str, float]:
        return self._resources

    @property
    def function(self) -> Any:
        return self._fn

    def spec(self, schema: Schema) -> Spec:
        for name in schema:
            field_named(schema, name, self.call)
        return Spec()

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        queue = RowQueue(pieces)
        size, number = min(FIRST_CALL_ROWS, context.calls.most_rows), 0
        while (rows := queue.pop(size)) is not None:
            given = rows_to_arrow(rows) if self._format == "pyarrow" else rows_to_numpy(rows)
            result = self._result(rows, self._call(rows, given, context, number), context)
            row_bytes = max(rows.expanded_bytes, result.expanded_bytes) // len(rows)
            fitting = max(CALL_BYTES // max(row_bytes, 1), 1)
            size, number = min(1 << fitting.bit_length() - 1, context.calls.most_rows), number + 1
            yield result

    @abstractmethod
    def _result(self, rows: Rows, returned: Any, context: Context) -> Rows: ...

    def _extra_arguments(self, context: Context, number: int) -> tuple[object, ...]:
        return ()

    def _call(self, rows: Rows, given: object, context: Context, number: int) -> Any:
        try:
            return self._function()(given, *self._extra_arguments(context, number))
        except FeedError as error:
            raise type(error)(f"{self}, on rows{rows.where}: {error}") from None
        except (Exception, SystemExit) as error:
            frames = "".join(traceback.format_tb(error.__traceback__)[1:][-6:])
            raise DataError(
                f"{self} raised {type(error).__name__}: {error}\nIt was given the columns "
                f"{list(rows.columns)}{rows.where}. loader(local=True) runs it in this process.\n"
                f"{frames}".rstrip()
            ) from error

    def _function(self) -> Callable[..., Any]:
        if not isinstance(self._fn, type):
            return self._fn
        if self._token not in _instances:
            _instances[self._token] = self._fn()
        return _instances[self._token]

    def _as_rows(self, rows: Rows, returned: Any) -> Rows:
        try:
            made = rows_from_user(returned, " or ".join(rows.origins[:4]))
        except DataError as error:
            raise DataError(f"{self} gave a bad result for rows{rows.where}: {error}") from None
        return Rows(made.columns, len(made), rows.origins)

    def __str__(self) -> str:
        return f"{self.call}({function_name(self._fn)})"


class Map(UserStage):
    call = "map"

    def _result(self, rows: Rows, returned: Any, context: Context) -> Rows:
        made = self._as_rows(rows, returned)
        if len(made) != len(rows):
            raise DataError(
                f"{self} returned {len(made)} rows for {len(rows)}{rows.where}. To change the "
                "number of rows, use filter or flat_map."
            )
        return made


class RandomMap(Map):
    call = "random_map"

    def __init__(self, fn: Callable[..., Any], *, seed: int, ordinal: int, **options: Any) -> None:
        super().__init__(fn, **options)
        self.seed = self._seed = whole_number("random_map's seed", seed, least=0)
        self._ordinal = ordinal

    def _extra_arguments(self, context: Context, number: int) -> tuple[object, ...]:
        place = (context.epoch, self._ordinal, number, *context.place)
        return (np.random.Generator(bits(self._seed, Purpose.USER, *place)),)

    def __str__(self) -> str:
        return f"random_map({function_name(self._fn)}, seed={self._seed})"


class FlatMap(UserStage):
    call = "flat_map"
    rows = "any"

    def rows_per_row(self, schema: Schema | None) -> None:
        return None

    def _result(self, rows: Rows, returned: Any, context: Context) -> Rows:
        return self._as_rows(rows, returned)


class Filter(UserStage):
    call = "filter"
    rows = "fewer"

    def spec(self, schema: Schema) -> Spec:
        super().spec(schema)
        return Spec(writes={})

    def rows_per_row(self, schema: Schema | None) -> None:
        return None

    def _result(self, rows: Rows, returned: Any, context: Context) -> Rows:
        mask = np.asarray(returned.fill_null(False) if hasattr(returned, "fill_null") else returned)
        if mask.dtype != np.bool_ or mask.shape != (len(rows),):
            raise DataError(
                f"{self} must return one boolean for each of its {len(rows)} rows, but returned "
                f"{mask.dtype} of shape {mask.shape}{rows.where}."
            )
        kept = rows.take(np.flatnonzero(mask))
        context.tally.drop("filter", len(rows) - len(kept))
        return kept


def function_name(fn: object) -> str:
    """Without its module or scope, which differ between a script and an import of it."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))

"""Stages that call a user's function."""

import contextlib
import copy
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, TypedDict

import numpy as np

from feeds.columns.base import Dense
from feeds.columns.conforming import conform, settled, undecided
from feeds.columns.objects import rows_from_user, with_times_of
from feeds.columns.rows import POSITIONS, RowQueue, Rows, peeked
from feeds.columns.text import Text, text_buffers
from feeds.core.declaring import declared_schema
from feeds.core.errors import DataError, FeedError, RecipeError, one_of, whole_number
from feeds.core.schema import Schema, column_names, field_named, with_members
from feeds.core.tally import Tally
from feeds.order.seeds import Purpose, bits
from feeds.stages.base import Calls, Context, NativeStage, Spec, Trial, is_plain
from feeds.stages.calling import FORMATS, Callee, class_arguments, function_name

# These decide how rows are cut into calls, which seeds follow. Saved states rely on them.
CALL_BYTES = 8 << 20
TRIED_ROWS = 2
FEW_ROWS = 16  # fewer are not worth a trial

LARGE_CALL_BYTES = 8 * CALL_BYTES
MAX_HELD_BYTES = 32 << 20  # of results that wait for a column's first value


class FunctionOptions(TypedDict, total=False):
    format: Literal["numpy", "pyarrow", "scipy"]
    columns: str | Iterable[str] | None
    schema: Mapping[str, Any] | None
    batch_size: int | None
    version: str | int | None
    args: Mapping[str, Any] | None
    num_cpus: float | None
    num_gpus: float | None
    memory: float | None
    concurrency: int | None


class Function(NativeStage):
    """Calls `fn` on a few megabytes of rows at a time, however much it makes of them."""

    is_costly = True
    _uncounted: frozenset[str] = frozenset()

    def __init__(
        self,
        call: str,
        fn: Callable[..., Any],
        rows: str,
        seed: int | None = None,
        ordinal: int = 0,
        *,
        format: str = "numpy",
        columns: str | Iterable[str] | None = None,
        schema: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        version: str | int | None = None,
        args: Mapping[str, Any] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        concurrency: int | None = None,
    ) -> None:
        """`ordinal` counts the earlier functions that have a seed."""
        if not callable(fn):
            raise RecipeError(f"{call} takes a function or a class, not {fn!r}.")
        one_of(f"{call}'s format", format, FORMATS)
        self._resources = _resources(call, num_cpus, num_gpus, memory)
        self._concurrency = (
            None if concurrency is None else whole_number(f"{call}'s concurrency", concurrency)
        )
        if schema is not None and rows == "fewer":
            raise RecipeError(f"{call} takes no schema: it returns a boolean for each row.")
        if not isinstance(version, str | int | None):
            raise RecipeError(f"{call}'s version must be text or a whole number, not {version!r}.")
        self.rows, self._call, self._format = rows, call, format
        self._callee = Callee(fn, class_arguments(call, fn, args))
        self.seed = None if seed is None else whole_number(f"{call}'s seed", seed, least=0)
        self._ordinal, self._version = ordinal, version
        self._columns = None if columns is None else column_names(columns, call)
        self._schema = None if schema is None else declared_schema(schema, f"{call}'s schema")
        if batch_size is not None:
            self.batch_rows = whole_number(f"{call}'s batch_size", batch_size)

    @property
    def function(self) -> Callable[..., Any]:
        return self._callee.fn

    @property
    def resources(self) -> dict[str, float]:
        return self._resources

    @property
    def concurrency(self) -> int | None:
        """The most tasks that may run it at once."""
        return self._concurrency

    @property
    def is_declared(self) -> bool:
        """Whether its columns are known without running it."""
        return self._schema is not None or self.rows == "fewer"

    def not_counting(self, columns: frozenset[str]) -> "Function":
        """The same stage, whose calls are cut as if these columns were not there."""
        other = copy.copy(self)
        other._uncounted = columns
        return other

    def spec(self, schema: Schema) -> Spec:
        reads = None if self._columns is None else with_members(schema, self._columns)
        for name in schema if reads is None else reads:
            field_named(schema, name, self._call)
        if self.rows == "fewer":
            return Spec(reads=reads, writes={})
        keeps_others = reads is not None and self.rows == "same"
        return Spec(reads=reads, writes=self._schema, drops=() if keeps_others else list(schema))

    def inputs(self, wanted: set[str] | None, schema: Schema | None) -> set[str] | None:
        """It runs even if nothing uses its result, so that its calls stay the same."""
        if schema is None or (spec := self.spec(schema)).reads is None:
            return None if schema is None else set(schema)
        passed = schema.keys() - set(spec.drops) - set(spec.writes or ())
        return set(spec.reads) | (passed if wanted is None else passed & wanted)

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        trial = context.calls.tried.get(self._callee.token)
        known = trial.known if trial else {}
        held: list[Rows] = []  # until every column has had a value, and so a type
        for rows, made in self._results(pieces, context, trial):
            kept = rows.columns
            known, made = settled(known, made) if self.rows != "fewer" else (known, made)
            guessed = (
                undecided(made) - known.keys() if len(made) and self.rows != "fewer" else set()
            )
            guessed -= {n for n in guessed if n in kept and kept[n].field == made[n].field}
            guessed -= set(self._schema or ())
            context.calls.found[self._callee.token].settle(known, is_sure=not guessed)
            held.append(made)
            if not guessed or sum(rows.nbytes for rows in held) > MAX_HELD_BYTES:
                yield from (conform(rows, known) for rows in held[:-1])
                yield held.pop()
                held.clear()
        yield from (conform(rows, known) for rows in held)

    def _results(
        self, pieces: Iterator[Rows], context: Context, trial: Trial | None
    ) -> Iterator[tuple[Rows, Rows]]:
        """The rows before each call, and after it."""
        calls, number = context.calls, 0
        size = min(trial.fitting if trial else calls.first_rows, calls.most_rows)
        if calls.tries_first and not trial and not self.batch_rows:
            first, pieces = peeked(pieces, FEW_ROWS)
            if sum(map(len, first)) >= FEW_ROWS:
                size = min(size, self._tried(first, context))
            del first
        queue = RowQueue(pieces)
        found = calls.found.setdefault(self._callee.token, Trial())
        while (rows := queue.pop(self.batch_rows or size)) is not None:
            given = rows.without([POSITIONS])
            spec = self.spec(given.schema)
            given = given if spec.reads is None else given.only(spec.reads)
            made = self._result(given, spec, context, number)
            nbytes = max(self._bytes(given), self._bytes(made) if isinstance(made, Rows) else 0)
            if nbytes > LARGE_CALL_BYTES and not self.batch_rows and len(rows) > TRIED_ROWS:
                context.tally.warn(
                    f"large call of {self}",
                    f"{self} made {nbytes >> 20:,} MiB of {len(rows):,} rows in one call, far more "
                    "a row than before. Pass batch_size= to bound its calls.",
                )
            fitting = max(CALL_BYTES // max(nbytes // len(rows), 1), 1)
            found.fitting, found.nbytes = 1 << fitting.bit_length() - 1, found.nbytes + nbytes
            size = min(found.fitting, calls.most_rows)
            number += 1
            yield rows, self._after(rows, made, spec, context)

    def _tried(self, first: list[Rows], context: Context) -> int:
        """The rows that fit in a call. An error is left for the real one."""
        calls = Calls(most_rows=TRIED_ROWS)
        with contextlib.suppress(FeedError, StopIteration):
            next(self._results(iter(first), replace(context, calls=calls, tally=Tally()), None))
            return calls.found[self._callee.token].fitting
        return context.calls.first_rows

    def _bytes(self, rows: Rows) -> int:
        rows = rows.without(self._uncounted)
        return rows.nbytes if self._format == "scipy" else rows.expanded_bytes

    def _result(self, given: Rows, spec: Spec, context: Context, number: int) -> Any:
        """Rows, or for a filter their mask."""

        def extras() -> tuple[object, ...]:
            if self.seed is None:
                return ()
            place = (context.epoch, self._ordinal, number, *context.place, *context.feed)
            return (np.random.Generator(bits(self.seed, Purpose.USER, *place)),)

        returned, saw_numbers = self._callee(str(self), given, self._format, extras)
        if self.rows == "fewer":
            return self._mask(given, returned)
        declared = None if spec.writes is None else dict(spec.writes)
        try:
            origin = " or ".join(given.origins[:4])
            made = rows_from_user(returned, origin, like=given.schema, declared=declared)
            if declared is not None and made.columns.keys() != declared.keys():
                raise DataError(f"it has {list(made.columns)}, and declares {list(declared)}.")
        except DataError as error:
            raise DataError(f"{self} gave a bad result for rows{given.where}: {error}") from None
        if self.rows == "same" and len(made) != len(given):
            raise DataError(
                f"{self} returned {len(made)} rows for {len(given)}{given.where}. To change the "
                "number of rows, use filter or flat_map."
            )
        made = with_times_of(given, made) if saw_numbers and declared is None else made
        return replace(made, origins=given.origins)

    def _mask(self, rows: Rows, returned: Any) -> Any:
        mask = np.asarray(returned.fill_null(False) if hasattr(returned, "fill_null") else returned)
        if mask.dtype != np.bool_ or mask.shape != (len(rows),):
            raise DataError(
                f"{self} must return one boolean for each of its {len(rows)} rows, but returned "
                f"{mask.dtype} of shape {mask.shape}{rows.where}."
            )
        return mask

    def _after(self, rows: Rows, made: Any, spec: Spec, context: Context) -> Rows:
        if self.rows == "fewer":
            kept = rows.take(np.flatnonzero(made))
            context.tally.note(self._callee.token, made)
            context.tally.drop("filter", len(rows) - len(kept))
            return kept
        assert isinstance(made, Rows)
        if self.rows == "any":
            context.tally.note(self._callee.token, _telling_values(made.without(self._uncounted)))
            return made
        gone = set(spec.drops)
        others = {name: column for name, column in rows.columns.items() if name not in gone}
        return replace(
            made, columns=others | made.columns, nesting={**rows.nesting, **made.nesting}
        )

    def __str__(self) -> str:
        seed = "" if self.seed is None else f", seed={self.seed}"
        version = "" if self._version is None else f", version={self._version!r}"
        return f"{self._call}({function_name(self.function)}{seed}{version})"

    @property
    def description(self) -> str:
        """A random function's draws go by its calls."""
        size = self.seed is not None and self.batch_rows
        plain = {name: value for name, value in self._callee.args.items() if is_plain(value)}
        given = f" with {dict(sorted(plain.items()))}" if plain else ""
        return f"{self}{given} by {size}" if size else f"{self}{given}"


def _resources(call: str, cpus: object, gpus: object, memory: object) -> dict[str, float]:
    asked = {"num_cpus": cpus, "num_gpus": None if gpus == 0 else gpus, "memory": memory}
    found = {}
    for name, value in asked.items():
        if value is None:
            continue
        if not isinstance(value, numbers.Real) or not 0 < float(value) < float("inf"):
            raise RecipeError(f"{call}'s {name} must be above 0, not {value!r}.")
        found[name] = int(float(value)) if float(value).is_integer() else float(value)
    if (share := found.get("num_gpus", 0)) > 1 and share % 1:
        raise RecipeError(f"{call}'s num_gpus must be a whole number or below 1, not {gpus!r}.")
    return found


def _telling_values(rows: Rows) -> Any:
    """Something of each row that is the same on any machine, which a float need not be."""
    for column in rows.columns.values():
        if isinstance(column, Text):
            return text_buffers(column.values)[0]
        if (
            isinstance(column, Dense)
            and column.values.dtype.kind in "iu"
            and not column.field.shape
        ):
            return column.values.astype(np.int64)
    return np.ones(len(rows), bool)

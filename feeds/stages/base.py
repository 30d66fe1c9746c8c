"""The contract of a stage."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.objects import rows_from_user, rows_to_numpy
from feeds.columns.rows import Rows
from feeds.core.schema import Field, Schema
from feeds.core.tally import Tally
from feeds.order.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What a stage does to the columns. Whatever it leaves unsaid gets the safe answer.

    `reads` are the columns that it needs: by default, all. `writes` is `{name: Field}` of those
    that it adds or replaces; by default, only running it can tell. `drops` are those that it
    removes. `made_from` can name, for a written column, the few of `reads` that it depends on.
    """

    reads: Collection[str] | None = None
    writes: Mapping[str, Field] | None = None
    drops: Collection[str] = ()
    made_from: Mapping[str, Collection[str]] = field(default_factory=dict)


def in_place(writes: Mapping[str, Field]) -> Spec:
    """The spec of a stage that changes each of these columns by itself."""
    return Spec(reads=list(writes), writes=writes, made_from={name: [name] for name in writes})


UNTOUCHED = Spec(reads=(), writes={})


class Stage(ABC):
    """Says what it does to the rows and to the columns, and then does it. `Feed.apply` takes one.

    `rows` is "same", "fewer" or "any". With a `seed`, each call also gets a numpy generator.
    `str(stage)` goes into saved states, so it should name whatever decides the rows.
    """

    rows: str = "any"
    seed: int | None = None

    def spec(self, schema: Schema) -> Spec:
        """Called when the feed is built, so this is the place to refuse a wrong column."""
        return Spec()

    @abstractmethod
    def __call__(self, columns: Any, /, *rng: Any) -> Any:
        """Gets many rows of the columns that it reads, as a dict of arrays.

        It returns the columns that it writes; a boolean for each row if `rows` is "fewer"; and all
        the new columns if `rows` is "any".
        """

    def __str__(self) -> str:
        """By default, the class with those of its attributes that are plain values."""
        shown = {name: value for name, value in vars(self).items() if is_plain(value)}
        return f"{type(self).__name__}({', '.join(f'{n}={v!r}' for n, v in shown.items())})"


def is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes | int | float | None)


@dataclass
class Trial:
    """What a function's calls have shown."""

    fitting: int = 1  # rows in a call
    nbytes: int = 0  # that they took or made
    known: Schema = field(default_factory=dict)  # the columns that have had a value
    is_sure: bool = True  # whether all have

    def settle(self, known: Schema, *, is_sure: bool) -> None:
        self.known, self.is_sure = known, is_sure


@dataclass(frozen=True, kw_only=True)
class Calls:
    """How rows are cut into calls of users' functions. Saved states rely on it.

    Each call after the first goes by the size of the last one's result.
    """

    most_rows: int
    first_rows: int = 128
    tries_first: bool = False  # on two rows, whose result tells how many fit and is then dropped
    tried: Mapping[str, Trial] = field(default_factory=dict)  # by a probe; keyed by the function
    found: dict[str, Trial] = field(default_factory=dict)  # in this run

    @classmethod
    def of(cls, layout: Layout) -> "Calls":
        return cls(most_rows=layout.call_rows, tries_first=layout.order > 1)


@dataclass(frozen=True, kw_only=True)
class Context:
    """Where in the epoch a stage is running."""

    epoch: int
    place: tuple[int, ...]  # differs between any two runs of stages in an epoch; seeds use it
    feed: tuple[int, ...] = ()  # its place in a mix, so that no two feeds get the same draws
    calls: Calls
    tally: Tally
    quota: dict[int, int]  # the rows that may still pass each `take`, by its ordinal
    rows: int = 0  # that will reach a shuffle, where the manifest tells
    first_rows: int | None = None  # of those, once shuffled, if no others are wanted


class NativeStage(Stage):
    """A stage with the fast path that tasks use: `run`, on columns that are still narrow.

    `apply` gives it to any other stage. `rows` has four more values here:
    "joined": a row is made of several, so it matters which are together.
    "shuffled": the same rows in a new order.
    "first": the epoch ends after `rows_needed` rows.
    "placed": it goes by where rows stand in storage order; see PlacedStage.
    """

    is_costly = False  # worth tasks of its own
    gains_by_threads = False  # it is safe on several, and mostly leaves the GIL
    batch_rows: int | None = None  # in each call, where the user has fixed that
    only_drops = False  # of columns; it changes no value, whatever the schema

    @abstractmethod
    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        """Transforms rows. The result must not depend on how they are cut into pieces."""

    @abstractmethod
    def __str__(self) -> str:
        """The call that made the stage. States hold this text, so it must never change."""

    def __call__(self, columns: Any, /, *rng: Any) -> Any:
        raise TypeError(f"{self} needs the rows around these, and so runs only in a feed.")

    @property
    def description(self) -> str:
        """The call with every argument that decides values. It must never change either."""
        return str(self)

    def output_schema(self, schema: Schema) -> Schema | None:
        """Refuses a bad recipe, early. None if only running the stage can tell."""
        if (spec := self.spec(schema)).writes is None:
            return None
        gone = set(spec.drops)
        return {name: kept for name, kept in schema.items() if name not in gone} | {**spec.writes}

    def inputs(self, wanted: set[str] | None, schema: Schema | None) -> set[str] | None:
        """The columns that it takes to make the `wanted` ones. None stands for all, or unknown."""
        if schema is None:
            return None
        if (spec := self.spec(schema)).writes is None:
            return set(schema)
        if wanted is None:
            wanted = schema.keys() - set(spec.drops) | spec.writes.keys()
        reads = schema if spec.reads is None else spec.reads
        needed = set(self.chosen_by(schema)) | wanted - spec.writes.keys()
        for name in wanted & spec.writes.keys():
            needed.update(spec.made_from.get(name, reads))
        return needed

    def chosen_by(self, schema: Schema) -> Collection[str]:
        """The columns whose values decide which rows come out."""
        if not self.goes_by_values:
            return ()
        return schema if (reads := self.spec(schema).reads) is None else reads

    def rows_per_row(self, schema: Schema | None) -> int | None:
        """The rows that each row becomes, or None if that varies."""
        return 1 if self.rows in ("same", "shuffled") else None

    # What follows from `rows` and `seed`.

    @property
    def orders_rows(self) -> bool:
        return self.rows != "same"

    @property
    def goes_by_values(self) -> bool:
        return self.rows in ("fewer", "any", "joined")

    @property
    def adds_rows(self) -> bool:
        return self.rows in ("any", "joined")

    @property
    def needs_neighbours(self) -> bool:
        return self.rows in ("joined", "shuffled")

    @property
    def shuffles(self) -> bool:
        return self.rows == "shuffled"

    @property
    def placed(self) -> bool:
        return self.rows == "placed"

    @property
    def varies_by_epoch(self) -> bool:
        return self.seed is not None

    @property
    def limits_rows(self) -> bool:
        return self.rows_needed is not None

    # What only one kind of stage has.

    @property
    def rows_needed(self) -> int | None:
        """The rows of an epoch after which it wants no more."""
        return None

    @property
    def overlap(self) -> int | None:
        """How many places apart two of its rows can share cells; None if that is unknown."""
        return 0

    @property
    def group_column(self) -> str | None:
        """The column whose runs of equal values it keeps apart, if any."""
        return None

    @property
    def joined_length(self) -> int:
        """The items in each row that it makes of several."""
        return 0

    @property
    def cuts_in_order(self) -> tuple[tuple[str, ...], int] | None:
        """The columns whose items it only lays end to end, and the length at which it cuts them."""
        return None

    @property
    def pads_to_batch(self) -> bool:
        """Whether it leaves a shape for the batch to decide."""
        return False

    @property
    def function(self) -> Any:
        """The user's code that it calls, if any."""
        return None

    @property
    def resources(self) -> dict[str, float]:
        """What to ask of Ray for a task that runs it."""
        return {}

    @property
    def concurrency(self) -> int | None:
        """The actors that run it, where the user has said."""
        return None


class RowStage(NativeStage):
    """A stage that treats each row alone, and so also works in anyone's `map_batches`."""

    rows = "same"

    @abstractmethod
    def apply(self, rows: Rows) -> Rows: ...

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        return map(self.apply, pieces)

    def __call__(self, batch: Any) -> Any:
        """Applies the stage to a dict of arrays or an Arrow table, and returns the same kind."""
        rows = rows_from_user(batch)
        self.spec(rows.schema)
        result = self.apply(rows).each(lambda column: column.expand())
        return rows_to_arrow(result) if isinstance(batch, pa.Table) else rows_to_numpy(result)

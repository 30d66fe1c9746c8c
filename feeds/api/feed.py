"""The recipe that users hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from feeds.api.outputs import Columns, Outputs
from feeds.core.errors import whole_number
from feeds.recipe import arranging
from feeds.recipe.describe import describe
from feeds.stages.base import NativeStage, RowStage
from feeds.stages.cast import Cast
from feeds.stages.fill_null import FillNull
from feeds.stages.functions import Filter, FlatMap, Map, RandomMap
from feeds.stages.pack import Pack
from feeds.stages.pad import Pad
from feeds.stages.select import Rename, Select
from feeds.stages.shift import Shift
from feeds.stages.slide import Slide
from feeds.stages.stack import Stack
from feeds.stages.tokenize import Tokenize
from feeds.stages.unflatten import Unflatten

if TYPE_CHECKING:
    from feeds.windows.sliding import SlidingWindow

Format = Literal["numpy", "pyarrow"]


class Feed(Outputs):
    """A source and its stages. It is immutable and picklable: every method returns a new feed.

    Make one with `read_parquet`, `read_tiledb`, `read_tiledb_windows`, `from_columns` or `mix`.
    """

    def select(self, columns: Columns) -> "Feed":
        """Keeps these columns. Columns that nothing uses are not read."""
        return self._then(Select(columns))

    def rename(self, mapping: Mapping[str, str]) -> "Feed":
        """Renames columns by `{old: new}`."""
        return self._then(Rename(mapping))

    def cast(self, mapping: Mapping[str, Any]) -> "Feed":
        """Casts by `{column: dtype}`. To a float it rounds; to an integer, no value may change."""
        return self._then(Cast(mapping))

    def fill_null(self, value_or_mapping: Any) -> "Feed":
        """Replaces nulls and NaN by `{column: value}`. One value fills all columns of its kind."""
        return self._then(FillNull(value_or_mapping))

    def stack(self, name: str, columns: Columns, *, dtype: Any = None) -> "Feed":
        """Replaces n columns by one with a last axis of n."""
        return self._then(Stack(name, columns, dtype=dtype))

    def unflatten(self, column: str, shapes: Mapping[str, Sequence[int]] | Sequence[str]) -> "Feed":
        """Replaces a flat row by `{name: shape}`.

        Given only names, it takes the shapes from the array's `shape_1`, `shape_2`, ... metadata.
        """
        return self._then(Unflatten(column, shapes, metadata=self._recipe.source.metadata))

    def map(
        self,
        fn: Callable[..., Any],
        *,
        format: Format = "numpy",
        num_cpus: float | None = None,
        memory: float | None = None,
    ) -> "Feed":
        """`fn` gets many rows as a dict of arrays, and returns all the new columns for them.

        A class is built once per process. `num_cpus` and `memory` go to Ray.
        """
        if isinstance(fn, RowStage):  # a fitted object, or one of feeds.stages
            return self._then(fn)
        return self._then(Map(fn, format=format, num_cpus=num_cpus, memory=memory))

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        format: Format = "numpy",
        num_cpus: float | None = None,
        memory: float | None = None,
    ) -> "Feed":
        """Like `map`, but `fn` returns a boolean for each row: whether to keep it."""
        return self._then(Filter(fn, format=format, num_cpus=num_cpus, memory=memory))

    def flat_map(
        self,
        fn: Callable[..., Any],
        *,
        format: Format = "numpy",
        num_cpus: float | None = None,
        memory: float | None = None,
    ) -> "Feed":
        """Like `map`, but `fn` returns any number of rows."""
        return self._then(FlatMap(fn, format=format, num_cpus=num_cpus, memory=memory))

    def random_map(
        self,
        fn: Callable[..., Any],
        *,
        seed: int = 0,
        format: Format = "numpy",
        num_cpus: float | None = None,
        memory: float | None = None,
    ) -> "Feed":
        """Like `map`, with `fn(columns, rng)`: new numbers each epoch, the same on every rerun."""
        ordinal = sum(isinstance(stage, RandomMap) for stage in self._recipe.stages)
        options = {"format": format, "num_cpus": num_cpus, "memory": memory}
        return self._then(RandomMap(fn, seed=seed, ordinal=ordinal, **options))

    def tokenize(self, column: str, vocab: Any, *, bos: bool = False, eos: bool = False) -> "Feed":
        """Text to ids, in place. `vocab` is a `feeds.Vocab` or a Hugging Face tokenizer."""
        return self._then(Tokenize(column, vocab, bos=bos, eos=eos))

    def pad(
        self,
        columns: Columns,
        length: int | None = None,
        *,
        value: float = 0,
        side: Literal["right", "left"] = "right",
        truncate: Literal["right", "left"] | None = None,
        multiple_of: int = 1,
        max_length: int | None = None,
    ) -> "Feed":
        """Pads the first axis to `length`, or to the batch's longest, and adds `<column>_mask`.

        A row above `length` or `max_length` is an error, unless `truncate` says which end to cut.
        """
        return self._then(
            Pad(
                columns,
                length,
                value=value,
                side=side,
                truncate=truncate,
                multiple_of=multiple_of,
                max_length=max_length,
            )
        )

    def pack(self, column: str, length: int, *, split: bool = True, value: float = 0) -> "Feed":
        """Joins sequences into rows of `length`; `split=False` keeps each whole.

        Gives the column with its `_mask`, `_segment` and `_position`, and no others.
        """
        return self._then(Pack(column, length, split=split, value=value))

    def shift(self, column: str, *, into: tuple[str, str] = ("input", "target")) -> "Feed":
        """Replaces x by `x[:-1]` and `x[1:]`; its `_mask`, `_segment` and `_position` likewise."""
        return self._then(Shift(column, into=into))

    def slide(self, columns: Columns, window: "SlidingWindow") -> "Feed":
        """Cuts each row into the window's pieces, repeats other columns, adds `window_origin`."""
        return self._then(Slide(columns, window))

    def rolling(
        self,
        columns: Columns,
        size: int,
        *,
        stride: int = 1,
        by: str | None = None,
        horizon: int = 0,
    ) -> "Feed":
        """Windows over consecutive rows, across files but never across a change of `by`.

        `horizon` adds the next rows as `<column>_future`. Other columns keep the first row's value.
        """
        return Feed(arranging.rolling(self._recipe, columns, size, stride, by, horizon))

    def take(self, n: int) -> "Feed":
        """The first `n` rows of each epoch."""
        return Feed(arranging.take(self._recipe, n))

    def shuffle(self, *, seed: int = 0, window: int | None = None) -> "Feed":
        """A new order each epoch. A task holds `window` source rows, from all over the data."""
        return Feed(arranging.shuffle(self._recipe, seed, window))

    def batch(
        self,
        size: int | None = None,
        *,
        global_size: int | None = None,
        max_tokens: int | None = None,
        bucket: str | None = None,
        tail: Literal["keep", "drop", "pad"] = "keep",
    ) -> "Feed":
        """`size` rows on each rank, or `global_size` over all of them.

        `bucket` groups rows of similar length; `max_tokens` caps rows × padded length on a rank.
        An incomplete last step is kept, dropped, or padded with copies that `valid` marks.
        """
        return Feed(arranging.batch(self._recipe, size, global_size, max_tokens, bucket, tail))

    def repeat(self, times: int | None = None) -> "Feed":
        """Makes one `for` loop run that many epochs, or for ever."""
        epochs = self._recipe.epochs
        times = None if times is None else whole_number("repeat's times", times)
        return Feed(replace(self._recipe, epochs=epochs and times and epochs * times))

    def train_test_split(
        self,
        test_size: float,
        *,
        seed: int = 0,
        by: str | None = None,
        shuffle: bool = True,
        within: str | None = None,
    ) -> tuple["Feed", "Feed"]:
        """(train, test), which share no row. `test_size` is a share, or a number of rows.

        `by` keeps the rows with one value together. `shuffle=False` holds out the last rows, or
        the last of each run of `within`; windows that would overlap both sides go to neither.
        """
        train, test = arranging.split(self._recipe, test_size, seed, by, shuffle, within)
        return Feed(train), Feed(test)

    def __repr__(self) -> str:
        return describe(self._recipe)

    def _then(self, stage: NativeStage) -> "Feed":
        return Feed(self._recipe.then(stage))

"""The recipe that users hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Unpack

from feeds.columns.scan import Scan
from feeds.core.errors import RecipeError, flag, whole_number
from feeds.core.schema import Schema, column_names, require_columns, with_members
from feeds.order.dealing import Batching
from feeds.planner.plan import Plan
from feeds.planner.runner import HERE, Runner, default_timeout
from feeds.planner.scanning import found_schema, scan
from feeds.recipe import arranging, caching, numbering, splitting
from feeds.recipe.describe import describe
from feeds.recipe.fetching import fetching
from feeds.recipe.recipe import Recipe
from feeds.runtime.options import Options
from feeds.stages.applied import Applied
from feeds.stages.base import NativeStage, RowStage, Stage
from feeds.stages.cast import Cast
from feeds.stages.decoding.audio import DecodeAudio
from feeds.stages.decoding.image import DecodeImage
from feeds.stages.fill_null import FillNull
from feeds.stages.functions import Function, FunctionOptions
from feeds.stages.hash import Hash
from feeds.stages.jagged import Jagged
from feeds.stages.normalize import Normalize
from feeds.stages.pack import Pack
from feeds.stages.pad import Pad
from feeds.stages.resample import resample_after
from feeds.stages.select import Rename, Select
from feeds.stages.shift import Shift
from feeds.stages.slide import Slide
from feeds.stages.stack import Stack
from feeds.stages.tokenize import Tokenize
from feeds.stages.tokenize_chat import TokenizeChat
from feeds.stages.unflatten import Unflatten

if TYPE_CHECKING:
    import ray.data

    from feeds.loader.dataloader import FeedDataLoader
    from feeds.loader.loader import Loader
    from feeds.stages.fitted.categories import Categories
    from feeds.stages.fitted.scaler import Scaler
    from feeds.stages.fitted.vocab import Vocab
    from feeds.windows.sliding import SlidingWindow

Columns = str | Iterable[str]


class Feed:
    """A source and its stages. It is immutable and picklable: every method returns a new feed.

    Make one with `read_parquet`, `read_tiledb`, `read_tiledb_windows`, `from_columns`, `mix` or
    the like. Every pass over its rows runs on Ray Data, or in this process with `local=True`.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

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

    def map(self, fn: Callable[..., Any], **options: Unpack[FunctionOptions]) -> "Feed":
        """`fn` gets many rows as a dict of arrays, and returns all the new columns for them.

        With `columns`, it gets only those, and what it returns is set beside the rest. `schema`
        declares what it returns, `batch_size` fixes the rows in a call, and `version` goes into
        saved states. A class is built once per process. `num_cpus` and `memory` go to Ray.
        """
        if isinstance(fn, RowStage):  # a fitted object, or one of feeds.stages
            return self._then(fn)
        return self._then(Function("map", fn, "same", **options))

    def filter(self, fn: Callable[..., Any], **options: Unpack[FunctionOptions]) -> "Feed":
        """Like `map`, but `fn` returns a boolean for each row: whether to keep it."""
        return self._then(Function("filter", fn, "fewer", **options))

    def flat_map(
        self, fn: Callable[..., Any], *, seed: int | None = None, **options: Unpack[FunctionOptions]
    ) -> "Feed":
        """Like `map`, but `fn` returns any number of rows. With a `seed`, it also gets `rng`."""
        return self._then(Function("flat_map", fn, "any", seed, self._random_functions, **options))

    def random_map(
        self, fn: Callable[..., Any], *, seed: int = 0, **options: Unpack[FunctionOptions]
    ) -> "Feed":
        """Like `map`, with `fn(columns, rng)`: new numbers each epoch, the same on every rerun."""
        seed = whole_number("random_map's seed", seed, least=0)
        return self._then(
            Function("random_map", fn, "same", seed, self._random_functions, **options)
        )

    def apply(self, stage: Stage) -> "Feed":
        """Adds a `feeds.Stage` of your own."""
        if isinstance(stage, NativeStage):
            return self._then(stage)
        return self._then(Applied(stage, self._random_functions))

    def tokenize(self, column: str, vocab: Any, *, bos: bool = False, eos: bool = False) -> "Feed":
        """Text to ids, in place. `vocab` is a `feeds.Vocab` or a Hugging Face tokenizer."""
        return self._then(Tokenize(column, vocab, bos=bos, eos=eos))

    def decode_image(
        self,
        column: str,
        size: int | tuple[int, int] | None = None,
        *,
        crop: Literal["center", "random"] | None = None,
        flip: bool = False,
        mode: Literal["RGB", "L", "RGBA"] = "RGB",
        on_error: Literal["raise", "skip"] = "raise",
        seed: int = 0,
    ) -> "Feed":
        """Bytes, or a Hugging Face image, to upright uint8 (channels, height, width), in place.

        `size` is a side or (height, width), to which the whole image or its `crop` is resized.
        `flip` mirrors half of the images. `on_error="skip"` drops and counts bad files.
        """
        return self._then(
            DecodeImage(column, size, crop=crop, flip=flip, mode=mode, on_error=on_error, seed=seed)
        )

    def decode_audio(
        self,
        column: str,
        *,
        rate: int | None = None,
        mono: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> "Feed":
        """Bytes, or Hugging Face audio, to float32 (samples,) or (channels, samples), in place.

        It resamples to `rate`. Without one, it adds each file's own as `<column>_rate`.
        """
        return self._then(DecodeAudio(column, rate=rate, mono=mono, on_error=on_error))

    def normalize(
        self,
        column: str,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        *,
        dtype: Any = "float32",
    ) -> "Feed":
        """`(x - mean) / std` for each channel, computed on the loader's device.

        uint8 counts from 0 to 1, as in torchvision, unless a mean or a std is above 1.
        """
        return self._then(Normalize(column, mean, std, dtype=dtype))

    def tokenize_chat(self, column: str, tokenizer: Any) -> "Feed":
        """Lists of role and content structs to `input_ids`, by the tokenizer's chat template.

        `labels` has the same ids in the assistant's turns, and -100 elsewhere.
        """
        return self._then(TokenizeChat(column, tokenizer))

    def pad(
        self,
        columns: Columns,
        length: int | Sequence[int | None] | None = None,
        *,
        value: float = 0,
        side: Literal["right", "left"] = "right",
        truncate: Literal["right", "left"] | None = None,
        multiple_of: int = 1,
        max_length: int | Sequence[int | None] | None = None,
        axes: int | Sequence[int] | None = None,
    ) -> "Feed":
        """Pads the first axis to `length`, or to the batch's longest, and adds `<column>_mask`.

        A row above `length` or `max_length` is an error, unless `truncate` says which end to cut.
        With `axes`, it pads those axes of a row, and the mask has those alone.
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
                axes=axes,
            )
        )

    def pack(
        self,
        columns: Columns | None = None,
        length: int | None = None,
        *,
        split: bool = True,
        value: float | Mapping[str, float] = 0,
        too_long: Literal["raise", "truncate", "drop"] = "raise",
        keep: Columns | None = None,
        column: str | None = None,
    ) -> "Feed":
        """Joins sequences into rows of `length`; `split=False` keeps each whole.

        Gives the columns, which are equally long, with the first's `_mask`, `_segment` and
        `_position`, and of `keep` a value for each segment. `column` is `columns` by another name.
        """
        if column is not None and columns is not None:
            raise RecipeError("pack takes columns or column, not both.")
        names = columns if column is None else column
        stage = Pack(names, length, split=split, value=value, too_long=too_long, keep=keep)
        return self._then(stage)

    def jagged(self, name: str, columns: Columns) -> "Feed":
        """Replaces lists of ids by `<name>_values` and `<name>_lengths`, key by key in a batch."""
        return self._then(Jagged(name, columns))

    def hash(self, columns: Columns, buckets: int | Mapping[str, int], *, seed: int = 0) -> "Feed":
        """Numbers or text, in lists too, to ids below `buckets` that no release changes."""
        return self._then(Hash(columns, buckets, seed=seed))

    def resample(self, column: str, rates: Mapping[Any, float], *, seed: int = 0) -> "Feed":
        """Drops or repeats rows by `{value: rate}`, anew each epoch. Other values have rate 1."""
        return self._then(resample_after(self._recipe.stages, column, rates, seed))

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
        by: Columns | None = None,
        horizon: int = 0,
        time: str | None = None,
        every: float | str | timedelta | None = None,
    ) -> "Feed":
        """Windows over consecutive rows, across files but never across a change of `by`.

        `horizon` adds the next rows as `<column>_future`. Other columns keep the first row's value.
        With `time`, rows out of order are an error, and a step other than `every` ends a window.
        """
        return Feed(
            arranging.rolling(self._recipe, columns, size, stride, by, horizon, time, every)
        )

    def with_row_ids(self, name: str = "row_id") -> "Feed":
        """Adds each row's position in its source. It changes no order, and keeps a state valid."""
        return Feed(numbering.with_row_ids(self._recipe, name))

    def cache(self, folder: str | PathLike[str], *, version: str | int | None = None) -> "Feed":
        """Keeps the rows as they are here on each node's disk, for later epochs and runs.

        It goes before `shuffle`. After a function it needs a `version`: change that with the code.
        """
        return Feed(caching.cache(self._recipe, folder, version))

    def take(self, n: int) -> "Feed":
        """The first `n` rows of each epoch."""
        return Feed(arranging.take(self._recipe, n))

    def shuffle(self, *, seed: int = 0, window: int | str | None = None) -> "Feed":
        """A new order each epoch. The `window` of rows that mix comes from all over the data.

        It is a number of stored rows, a size such as "16GiB", or "all".
        """
        return Feed(arranging.shuffle(self._recipe, seed, window))

    def batch(
        self,
        size: int | None = None,
        *,
        global_size: int | None = None,
        max_tokens: int | None = None,
        bucket: Columns | None = None,
        tail: Literal["keep", "drop", "pad"] = "keep",
    ) -> "Feed":
        """`size` rows on each rank, or `global_size` over all of them.

        `bucket` groups rows of similar length; `max_tokens` caps rows × padded length on a rank,
        summed over the columns that `bucket` names.
        An incomplete last step is kept, dropped, or padded with copies that `valid` marks.
        """
        return Feed(arranging.batch(self._recipe, size, global_size, max_tokens, bucket, tail))

    def repeat(self, times: int | None = None, *, steps: int | None = None) -> "Feed":
        """Makes one `for` loop run that many epochs, or for ever.

        With `steps`, it gives exactly that many full batches, which run across the ends of epochs.
        """
        return Feed(arranging.repeat(self._recipe, times, steps))

    def train_test_split(
        self,
        test_size: float | None = None,
        *,
        seed: int = 0,
        by: str | None = None,
        shuffle: bool = True,
        within: Columns | None = None,
        at: Mapping[str, Any] | None = None,
        share_context: bool = False,
    ) -> tuple["Feed", "Feed"]:
        """(train, test), which share no row. `test_size` is a share, or a number of rows.

        `by` keeps the rows with one value together. `shuffle=False` holds out the last rows, or
        the last of each series of `within`; `at={column: value}`, those from that value on. Windows
        on both sides go to neither, but with `share_context` test inputs may reach back.
        """
        train, test = splitting.split(
            self._recipe,
            test_size,
            seed=seed,
            by=by,
            is_random=shuffle,
            within=within,
            at=at,
            share_context=share_context,
        )
        return Feed(train), Feed(test)

    def loader(
        self,
        *,
        device: Any = None,
        as_tuple: Sequence[str] | None = None,
        prefetch: int | None = None,
        expand_late: bool = True,
        local: bool = False,
        distributed: bool = True,
        sparse: bool = False,
        prefetch_bytes: int | None = None,
        pools_ahead: int | None = None,
        timeout: float | None = None,
        group: Any = None,
        restart: bool = False,
    ) -> "Loader":
        """This rank's batches, in Ray Train or a torch.distributed `group`; elsewhere, all batches.

        Every rank must make the call, unless `distributed=False`. `local=True` needs no Ray.
        `prefetch` and `prefetch_bytes` cap the batches that wait on the device, `pools_ahead` the
        pools in the object store, and `timeout` the seconds to wait for a CPU. With `restart`,
        every loop starts its epoch again.
        """
        from feeds.loader.making import make_loader

        options = Options(
            device=device,
            as_tuple=as_tuple,
            prefetch=prefetch,
            prefetch_bytes=prefetch_bytes,
            pools_ahead=pools_ahead,
            expand_late=expand_late,
            sparse=sparse,
            local=local,
            timeout=timeout,
            restart=restart,
        )
        return make_loader(fetching(self._recipe), options, distributed=distributed, group=group)

    def dataloader(self, **loader_options: Any) -> "FeedDataLoader":
        """A torch DataLoader with a state, for torchrun, Lightning, Accelerate and the Trainer.

        It takes this rank's share of the default process group, or of `group`. Each loop is a new
        pass, unless a state was just loaded.
        """
        from feeds.loader.dataloader import make_dataloader

        return make_dataloader(fetching(self._recipe), **loader_options)

    def shards(
        self, n: int, *, ranks_per_node: int | None = None, **loader_options: Any
    ) -> list["Loader"]:
        """`n` picklable loaders that share one read, for any processes on the same Ray cluster.

        If each node gets `ranks_per_node` neighbouring shards, saying so makes for larger blocks.
        """
        from feeds.loader.making import make_shards

        if ranks_per_node is not None:
            ranks_per_node = whole_number("ranks_per_node", ranks_per_node)
        ranks = whole_number("The number of shards", n)
        return make_shards(fetching(self._recipe), Options(**loader_options), ranks, ranks_per_node)

    def peek(self) -> dict[str, Any]:
        """The first batch, or 8 rows if there is no batch size. It runs in this process."""
        from feeds.loader.inline import inline_batches

        recipe = replace(self._recipe, batching=self._recipe.batching or Batching(size=8))
        batch: dict[str, Any] = next(inline_batches(fetching(recipe))).batches[0]
        return batch

    @property
    def schema(self) -> Schema:
        """Each column's `Field`. After a function, it runs a few rows in this process to see."""
        return dict(found_schema(self._recipe))

    def count(self, *, local: bool = False) -> int:
        """The rows in the first epoch. It takes a pass only where the manifest cannot tell."""
        recipe = fetching(self._recipe, ())
        return Plan(recipe, recipe.default_layout(), _runner(local)).total_rows(0)

    def to_ray(self, epoch: int = 0) -> "ray.data.Dataset":
        """The rows of one epoch, in order and not batched, as a plain Ray Dataset."""
        from feeds.runtime.ray.dataset import as_dataset

        return as_dataset(fetching(self._recipe), whole_number("epoch", epoch, least=0))

    def fit_vocab(
        self,
        column: str,
        *,
        tokens: Literal["words", "characters"] | Callable[..., Any] = "words",
        lower: bool = False,
        min_count: int = 1,
        max_size: int | None = None,
        local: bool = False,
    ) -> "Vocab":
        """The tokens of a text column, for `tokenize`. Their ids depend on the data alone."""
        from feeds.stages.fitted.vocab import fit_vocab

        rows = self._scan([column], local, "fit_vocab")
        return fit_vocab(
            rows, column, tokens=tokens, lower=lower, min_count=min_count, max_size=max_size
        )

    def fit_scaler(
        self,
        columns: Columns,
        *,
        by: Columns | None = None,
        axis: int | tuple[()] | None = None,
        local: bool = False,
    ) -> "Scaler":
        """Each column's mean and standard deviation, as a function to pass to `map`.

        They are for each series of `by`, and for each cell of a row or each channel along `axis`.
        """
        from feeds.stages.fitted.moments import fit_scaler

        names = column_names(columns, "fit_scaler")
        keys = () if by is None else column_names(by, "fit_scaler's by")
        rows = self._scan(list(dict.fromkeys([*names, *keys])), local, "fit_scaler")
        return fit_scaler(rows, names, keys, axis)

    def fit_categories(
        self,
        columns: Columns,
        *,
        min_count: int = 1,
        max_size: int | None = None,
        local: bool = False,
    ) -> "Categories":
        """An id for each of the columns' values, as a function to pass to `map`."""
        from feeds.stages.fitted.categories import fit_categories

        names = column_names(columns, "fit_categories")
        rows = self._scan(names, local, "fit_categories")
        return fit_categories(rows, names, min_count=min_count, max_size=max_size)

    def write_parquet(
        self,
        path: str | PathLike[str],
        *,
        overwrite: bool = False,
        resume: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        local: bool = False,
    ) -> None:
        """Writes one epoch's rows to a folder, which `read_parquet` reads whole or not at all.

        `resume` goes on after the parts that an interrupted write of the same recipe finished.
        """
        from feeds.api.written import deciding_lines
        from feeds.formats.parquet.writer import write_parquet

        write_parquet(
            self._scan(None, local),
            path,
            overwrite=overwrite,
            storage_options=storage_options,
            resume=resume,
            recipe=deciding_lines(self._recipe),
        )

    def write_tiledb(
        self,
        uri: str | PathLike[str],
        *,
        overwrite: bool = False,
        config: Mapping[str, Any] | None = None,
        local: bool = False,
    ) -> None:
        """Writes one epoch's rows to TileDB, which `read_tiledb` reads whole or not at all."""
        from feeds.formats.tiledb.writer import write_tiledb

        write_tiledb(self._scan(None, local), uri, overwrite=overwrite, config=config)

    def _scan(self, names: Sequence[str] | None, local: bool, call: str = "") -> Scan:
        """A pass over some columns, or over all."""
        if names:
            names = with_members(schema := self.schema, column_names(names, call))
            require_columns(schema, names, call)
        return scan(fetching(self._recipe, names), _runner(local), names)

    @property
    def _random_functions(self) -> int:
        return sum(bool(s.function) and s.varies_by_epoch for s in self._recipe.stages)

    def __repr__(self) -> str:
        return describe(self._recipe)

    def _then(self, stage: NativeStage) -> "Feed":
        return Feed(self._recipe.then(stage))


def _runner(local: bool) -> Runner:
    if flag("local", local):
        return HERE
    from feeds.runtime.ray.passes import RayRunner

    return RayRunner(default_timeout())

"""A source and its stages, and the rules for what may follow what."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

from feeds.core.errors import RecipeError
from feeds.core.schema import Field, Schema, field_named, fixed_bytes, require_unused
from feeds.formats.source import ListedSource
from feeds.order import layout
from feeds.order.cursor import Place, Standing
from feeds.order.dealing import Batching
from feeds.order.layout import Layout, Sizes
from feeds.order.mixing import first_epoch
from feeds.recipe.actors import check_may_follow
from feeds.stages.base import NativeStage, RowStage
from feeds.stages.cache import Cache
from feeds.stages.functions import Function
from feeds.stages.resources import asked_by
from feeds.stages.row_ids import id_columns
from feeds.stages.shuffle import AFTER_MIX, Shuffle


@dataclass(frozen=True, eq=False)
class Mix:
    """Several recipes in place of a source, with those of its attributes that recipes go by."""

    parts: dict[str, "Recipe"]
    weights: tuple[float, ...] | None
    seed: int
    schema: Schema
    by: str | None = None  # the column whose lengths the weights count

    overlap = 0  # `Recipe.shares_cells` asks the feeds
    apart_by = "source"

    def split(self, test_size: float, seed: int) -> None:
        return None

    @property
    def selection(self) -> str:
        return self.label

    selection_in_version_1 = headline = selection

    def order_warning(self) -> None:
        return None

    def count_hidden_by(self) -> str | None:
        hiders = (part.count_hidden_by() for part in self.parts.values())
        return f"mix(by={self.by!r})" if self.by else next(filter(None, hiders), None)

    def with_each_part(self, change: Callable[["Recipe"], "Recipe"]) -> "Mix":
        return replace(self, parts={name: change(part) for name, part in self.parts.items()})

    @property
    def metadata(self) -> Mapping[str, object]:
        return next(iter(self.parts.values())).source.metadata

    @property
    def varies_by_epoch(self) -> bool:
        return any(part.source.varies_by_epoch for part in self.parts.values())

    @property
    def label(self) -> str:
        by = "" if self.by is None else f", by={self.by!r}"
        return f"mix({list(self.parts)}, weights={self.weights}{by}, seed={self.seed})"

    @property
    def draws(self) -> tuple[float, ...]:
        """The weights, or 1 for each feed."""
        return self.weights or (1.0,) * len(self.parts)

    @cached_property
    def shares(self) -> list[float]:
        """Of the memory for windows. A rare feed gets enough for a fair shuffle."""
        parts = self.parts.values()
        sizes = self.weights or [max(part.stored_bytes, 1) for part in parts]
        return [max(size / sum(sizes), 0.25 / len(sizes)) for size in sizes]

    def start(self, epoch: int) -> Standing:
        first = Place(first_epoch(epoch, goes_round=bool(self.weights)))
        return Standing((first,) * len(self.parts), self.draws, bool(self.weights))


@dataclass(frozen=True, eq=False)
class Link:
    """A stage in its place in a recipe."""

    stage: NativeStage
    schema: Schema | None  # after the stage; None once a user's function hides it
    # What passes have found out about the rows after the stage. Feeds that branch share it.
    surveys: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Recipe:
    source: ListedSource | Mix
    links: tuple[Link, ...] = ()
    batching: Batching | None = None
    epochs: int | None = 1  # in one loop; None for ever, or until `steps`
    steps: int | None = field(default=None, kw_only=True)  # in one loop
    source_surveys: dict[Any, Any] = field(default_factory=dict)

    @property
    def parts(self) -> Mapping[str, "Recipe"]:
        """The feeds of its mix; none for any other source."""
        return self.source.parts

    @property
    def listed(self) -> ListedSource:
        """The source of a recipe that has no parts."""
        assert isinstance(self.source, ListedSource)
        return self.source

    @property
    def stored_rows(self) -> int:
        return sum(int(source.manifest.rows.sum()) for source, _ in self.sources())

    @property
    def stored_bytes(self) -> int:
        return sum(int(source.manifest.nbytes.sum()) for source, _ in self.sources())

    @property
    def row_bytes(self) -> int:
        """Of a stored row, on average."""
        return max(self.stored_bytes // max(self.stored_rows, 1), 1)

    @property
    def stages(self) -> list[NativeStage]:
        return [link.stage for link in self.links]

    @property
    def schemas(self) -> list[Schema | None]:
        """The schema before each stage, and after the last."""
        return [self.source.schema, *(link.schema for link in self.links)]

    @property
    def schema(self) -> Schema | None:
        return self.schemas[-1]

    @property
    def shuffle(self) -> Shuffle | None:
        return next((stage for stage in self.stages if isinstance(stage, Shuffle)), None)

    @property
    def is_shuffled(self) -> bool:
        return self.shuffle is not None or any(part.is_shuffled for part in self.parts.values())

    @property
    def placed_stages(self) -> int:
        """How many stages there are up to the last placed one."""
        return max((index + 1 for index, one in enumerate(self.stages) if one.placed), default=0)

    @property
    def chunk_stages(self) -> int:
        """How many stages run chunk by chunk: those up to the last placed one or cache."""
        caches = (index + 1 for index, one in enumerate(self.stages) if isinstance(one, Cache))
        return max([self.placed_stages, *caches])

    @property
    def resources(self) -> dict[str, float]:
        """Stages share a task, which gets the most that any of them asks for."""
        asked = [asked_by(self.stages), *(part.resources for part in self.parts.values())]
        return {name: max(one.get(name, 0) for one in asked) for name in set().union(*asked)}

    @property
    def id_columns(self) -> frozenset[str]:
        """Those of `with_row_ids`. They count in no size, so that adding them changes no order."""
        return id_columns(self.stages).union(*(part.id_columns for part in self.parts.values()))

    def sources(self) -> list[tuple[ListedSource, "Recipe"]]:
        """Each source, inside any mix too, with the recipe that reads it."""
        inner = [found for part in self.parts.values() for found in part.sources()]
        return inner or [(self.listed, self)]

    def with_each_part(self, change: Callable[["Recipe"], "Recipe"]) -> "Recipe":
        source = self.source.with_each_part(change)
        return self if source is self.source else replace(self, source=source)

    def then(self, stage: NativeStage) -> "Recipe":
        self._check_order(stage)
        if isinstance(stage, Function) and self.id_columns:
            stage = stage.not_counting(self.id_columns)
        schema = None if self.schema is None else stage.output_schema(self.schema)
        return replace(self, links=(*self.links, Link(stage, schema)))

    def in_order(self, order: int) -> "Recipe":
        """Order 1 shuffled a mix's feeds, and not also the rows that stages made of the mix."""
        stages = [link.stage for link in self.links]
        kept = [order > 1 or not isinstance(s, Shuffle) or s.ordinal != AFTER_MIX for s in stages]
        return self if all(kept) else replace(self, links=tuple(compress(self.links, kept)))

    def before(self, index: int) -> "Recipe":
        """The source and its first `index` stages."""
        return Recipe(self.source, self.links[:index], source_surveys=self.source_surveys)

    def count_hidden_by(self) -> str | None:
        """The stage that keeps a loader from knowing the rows in an epoch."""
        hider = self.source.count_hidden_by()
        for stage, schema in zip(self.stages, self.schemas, strict=False):
            if stage.placed:
                hider = None
            elif stage.rows_per_row(schema) is None and not stage.limits_rows:
                hider = str(stage)
        return hider

    @property
    def pool_stages(self) -> int:
        """How many stages run on pools. The others run on slices of the window's merged order.

        Adding a stage that keeps its rows moves no other across, and so changes no order.
        """
        stages, first = self.stages, self.chunk_stages
        taken = next((i for i, s in enumerate(stages) if s.rows == "first"), len(stages))
        shuffled = max((i + 1 for i, s in enumerate(stages[:taken]) if s.shuffles), default=0)
        later = range(max(first, shuffled), len(stages))
        return next((i for i in later if stages[i].is_costly or stages[i].orders_rows), len(stages))

    @property
    def shares_cells(self) -> bool:
        """Whether its rows are windows that overlap."""
        is_stored = bool(self.source.overlap) or any(p.shares_cells for p in self.parts.values())
        return is_stored or any(stage.overlap != 0 for stage in self.stages)

    @property
    def needs_counting(self) -> bool:
        """Whether planning takes a pass over the data, or reads it as a mix does."""
        return bool(self.parts) or any(
            (stage.placed or stage.limits_rows)
            and bool(stage.group_column or self.before(index).count_hidden_by())
            for index, stage in enumerate(self.stages)
        )

    def default_layout(self, *, is_one_pool: bool = False, share: float | None = None) -> Layout:
        """`is_one_pool` is for a quick look at the rows, and `share` for a feed in a mix."""
        ids, known = self.id_columns, [s for s in self.schemas if s is not None]
        widest = max(sum(fixed_bytes(s[name]) for name in s.keys() - ids) for s in known)
        if isinstance(source := self.source, Mix):
            parts = tuple(
                part.default_layout(is_one_pool=is_one_pool, share=own * (share or 1))
                for part, own in zip(source.parts.values(), source.shares, strict=True)
            )
            return layout.mixed_layout(parts, self.stored_rows, widest)
        sizes = Sizes(source.manifest.rows, source.manifest.nbytes, widest, share)
        if (shuffle := self.shuffle) is None:
            return layout.ordered_layout(sizes, is_costly=any(s.is_costly for s in self.stages))
        early = self.links[: self.pool_stages]
        if isinstance(shuffle.window, int):
            window = shuffle.window
        elif shuffle.window_bytes:
            window = sizes.rows_within(shuffle.window_bytes)
        elif is_one_pool or sizes.has_huge_chunk():
            window = min(sizes.one_pool(), sizes.default_window(may_grow=False) if share else 2**62)
        else:
            may_grow = any(link.stage.function and link.stage.rows != "fewer" for link in early)
            window = sizes.default_window(may_grow=may_grow)
        is_costly = any(link.stage.is_costly for link in early[self.placed_stages :])
        is_costly = is_costly or (
            len(sizes.rows) >= layout.PARALLEL_POOLS and any(k.stage.is_costly for k in early)
        )
        return layout.shuffled_layout(
            sizes,
            window,
            is_given=shuffle.window is not None,
            is_one_pool=is_one_pool,
            is_costly=is_costly,
        )

    def _check_order(self, stage: NativeStage) -> None:
        earlier = self.stages
        check_may_follow(earlier, stage)
        if self.batching and (stage.orders_rows or not isinstance(stage, RowStage)):
            raise RecipeError(f"{stage} works on rows, not on batches. Call it before batch.")
        if self.epochs != 1 and stage.limits_rows:
            raise RecipeError(
                f"{stage} counts the rows of one epoch. Call it before repeat, or stop the loop "
                "with itertools.islice."
            )
        padder = next((one for one in earlier if one.pads_to_batch), None)
        if padder and stage.function:
            raise RecipeError(
                f"{stage} cannot follow {padder}, whose width is known only in a batch. Call it "
                "earlier, or give pad a length. Call jagged last."
            )
        taker = next((one for one in earlier if one.limits_rows and not one.placed), None)
        if taker and stage.shuffles and not self.shuffle:
            raise RecipeError(
                f"shuffle would change which rows {taker} keeps, because of the stages before it. "
                "Call shuffle before take."
            )
        if stage.placed:
            self._check_counts_are_fixed(stage)

    def _check_counts_are_fixed(self, stage: NativeStage) -> None:
        if self.parts:
            raise RecipeError(
                f"{stage} needs rows in storage order. Call it on each feed, before mix."
            )
        varying: object = self.source.label if self.source.varies_by_epoch else None
        for one, schema in zip(self.stages, self.schemas, strict=False):
            if one.shuffles or (one.limits_rows and not one.placed):
                raise RecipeError(f"{stage} needs rows in storage order. Call it before {one}.")
            varying = varying or (one if one.varies_by_epoch else None)
            if varying and not one.placed and one.rows_per_row(schema) is None:
                raise RecipeError(
                    f"{stage} needs the same rows in every epoch, but {one} follows {varying}. "
                    "Move the random stage after it."
                )


def check_batch_schema(schema: Schema, batching: Batching) -> None:
    """Refuses columns that `batching` cannot be applied to."""
    if batching.tail == "pad":
        require_unused(schema, ["valid"], 'batch(tail="pad")')
    for name in batching.bucket_columns:
        lengths: Field = field_named(schema, name, "batch")
        if not lengths.shape:
            raise RecipeError(
                f"batch: bucket={name!r} is {lengths}, which has no length. Name a "
                "column of sequences, such as the result of tokenize."
            )

"""A source and its stages, and the rules for what may follow what."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from feeds.core.errors import RecipeError
from feeds.core.schema import Field, Schema, field_named, fixed_bytes, require_unused
from feeds.formats.source import ListedSource
from feeds.order import pools
from feeds.order.dealing import Batching
from feeds.order.pools import Layout
from feeds.stages.base import NativeStage, RowStage
from feeds.stages.shuffle import Shuffle


@dataclass(frozen=True, eq=False)
class Mix:
    """Several recipes in place of a source."""

    parts: dict[str, "Recipe"]
    weights: tuple[float, ...] | None
    seed: int
    schema: Schema

    @property
    def metadata(self) -> Mapping[str, object]:
        return next(iter(self.parts.values())).source.metadata

    @property
    def label(self) -> str:
        return f"mix({list(self.parts)}, weights={self.weights}, seed={self.seed})"


@dataclass(frozen=True, eq=False)
class Step:
    stage: NativeStage
    schema: Schema | None  # after the stage; None once a user's function hides it
    # What passes have found out about the rows after the stage. Feeds that branch share it.
    surveys: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Recipe:
    source: ListedSource | Mix
    steps: tuple[Step, ...] = ()
    batching: Batching | None = None
    epochs: int | None = 1  # in one loop; None for ever
    source_surveys: dict[Any, Any] = field(default_factory=dict)

    @property
    def stages(self) -> list[NativeStage]:
        return [step.stage for step in self.steps]

    @property
    def schemas(self) -> list[Schema | None]:
        """The schema before each stage, and after the last."""
        return [self.source.schema, *(step.schema for step in self.steps)]

    @property
    def schema(self) -> Schema | None:
        return self.schemas[-1]

    @property
    def shuffle(self) -> Shuffle | None:
        return next((stage for stage in self.stages if isinstance(stage, Shuffle)), None)

    @property
    def is_shuffled(self) -> bool:
        parts = self.source.parts.values() if isinstance(self.source, Mix) else ()
        return self.shuffle is not None or any(part.is_shuffled for part in parts)

    @property
    def placed_stages(self) -> int:
        """How many stages run chunk by chunk: those up to the last placed one."""
        return max((index + 1 for index, one in enumerate(self.stages) if one.placed), default=0)

    @property
    def resources(self) -> dict[str, float]:
        """Stages share a task, which gets the most that any of them asks for."""
        asked = [stage.resources for stage in self.stages]
        if isinstance(self.source, Mix):
            asked += (part.resources for part in self.source.parts.values())
        return {name: max(one.get(name, 0) for one in asked) for name in set().union(*asked)}

    def sources(self) -> list[tuple[ListedSource, "Recipe"]]:
        """Each source, inside any mix too, with the recipe that reads it."""
        if isinstance(self.source, Mix):
            return [found for part in self.source.parts.values() for found in part.sources()]
        return [(self.source, self)]

    def then(self, stage: NativeStage) -> "Recipe":
        self._check_order(stage)
        schema = None if self.schema is None else stage.output_schema(self.schema)
        return replace(self, steps=(*self.steps, Step(stage, schema)))

    def before(self, index: int) -> "Recipe":
        """The source and its first `index` stages."""
        return Recipe(self.source, self.steps[:index], source_surveys=self.source_surveys)

    def count_hidden_by(self) -> str | None:
        """The stage that keeps a loader from knowing the rows in an epoch."""
        is_exact = isinstance(self.source, Mix) or self.source.manifest.exact
        hider = None if is_exact else self.source.label
        if isinstance(self.source, Mix):
            hider = next(
                filter(None, (p.count_hidden_by() for p in self.source.parts.values())), None
            )
        for stage, schema in zip(self.stages, self.schemas, strict=False):
            if stage.placed:
                hider = None
            elif stage.rows_per_row(schema) is None and not stage.limits_rows:
                hider = str(stage)
        return hider

    def default_layout(self) -> Layout:
        widest = max(sum(map(fixed_bytes, s.values())) for s in self.schemas if s is not None)
        if isinstance(self.source, Mix):
            parts = tuple(part.default_layout() for part in self.source.parts.values())
            calls = min(pools.call_rows(widest), *(part.call_rows for part in parts))
            return Layout(sum(part.pool_rows for part in parts), 0, calls, parts)
        return pools.default_layout(
            self.source.manifest.rows,
            self.source.manifest.nbytes,
            shuffled=self.shuffle is not None,
            window=self.shuffle.window if self.shuffle else None,
            widest_row=widest,
        )

    def _check_order(self, stage: NativeStage) -> None:
        earlier = self.stages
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
                "earlier, or give pad a length."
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
        if isinstance(self.source, Mix):
            raise RecipeError(
                f"{stage} needs rows in storage order. Call it on each feed, before mix."
            )
        varying = None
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
    if batching.bucket:
        lengths: Field = field_named(schema, batching.bucket, "batch")
        if not lengths.shape:
            raise RecipeError(
                f"batch: bucket={batching.bucket!r} is {lengths}, which has no length. Name a "
                "column of sequences, such as the result of tokenize."
            )

"""A pool's rows as slabs: many batches in one object, cut into a block for each group of ranks."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from feeds.columns.rows import Rows, concat_rows, recut
from feeds.core.errors import DataError, FeedError
from feeds.core.tally import Tally
from feeds.order import buckets
from feeds.order.arrays import Array, offsets_of, ranges
from feeds.order.dealing import Batching, Seating
from feeds.recipe.recipe import Recipe, check_batch_schema
from feeds.tasks.task import Pipeline, Pool

BLOCK_BYTES = 16 << 20  # Ray Data passes about a hundred blocks a second, so they must be large
MAX_SLAB_BYTES = 256 << 20


class Key(NamedTuple):
    epoch: int
    pool: int
    slab: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Header:
    key: Key
    offset: int = 0  # rows of the pool before this slab
    rows: int = 0
    sizes: Array | None = None  # of its batches, under `bucket`
    ends_pool: bool = True
    ends_epoch: bool = False
    tally: Tally = field(default_factory=Tally)
    error: FeedError | None = None  # travels with the rows, so that every rank meets it

    @property
    def units(self) -> int:
        return self.rows if self.sizes is None else len(self.sizes)

    @property
    def next_key(self) -> Key:
        epoch, pool, slab = self.key
        if self.ends_epoch:
            return Key(epoch + 1, 0, 0)
        return Key(epoch, pool + 1, 0) if self.ends_pool else Key(epoch, pool, slab + 1)

    def rows_of_units(self, units: Array) -> Array:
        if self.sizes is None:
            return units
        return ranges(offsets_of(self.sizes)[units], self.sizes[units])


@dataclass(frozen=True, eq=False)
class Block:
    header: Header
    rows: Rows


class _Piece(NamedTuple):
    rows: Rows
    sizes: Array | None


@dataclass(frozen=True, kw_only=True)
class SlabMaker:
    """The function that Ray Data runs on each pool."""

    pipeline: Pipeline
    batching: Batching
    seating: Seating
    expand_late: bool
    bucket_seed: int | None  # None for the same order of batches in every epoch

    @classmethod
    def of(
        cls, recipe: Recipe, pipeline: Pipeline, seating: Seating, expand_late: bool
    ) -> "SlabMaker":
        assert recipe.batching
        seed = recipe.shuffle.seed if recipe.shuffle else 0 if recipe.is_shuffled else None
        return cls(
            pipeline=pipeline,
            batching=recipe.batching,
            seating=seating,
            expand_late=expand_late,
            bucket_seed=seed,
        )

    def __call__(self, pool: Pool) -> Iterator[list[Block]]:
        """At least one slab. An error ends the pool, as a slab without rows."""
        tally, key, offset = Tally(), Key(pool.epoch, pool.number, 0), 0
        try:
            for piece, is_last in self._coalesced(self._pieces(pool, tally)):
                header = Header(
                    key=key,
                    offset=offset,
                    rows=len(piece.rows),
                    sizes=piece.sizes,
                    ends_pool=is_last,
                    ends_epoch=is_last and pool.ends_epoch,
                    tally=tally.drain(),
                )
                yield [Block(header, rows) for rows in self._blocks(header, piece.rows)]
                key, offset = header.next_key, offset + header.rows
        except Exception as error:
            header = Header(key=key, error=as_feed_error(error))
            yield [Block(header, Rows({}, 0))] * self.seating.blocks

    def _pieces(self, pool: Pool, tally: Tally) -> Iterator[_Piece]:
        rows = map(self._checked, self.pipeline(pool, tally))
        if self.batching.bucket:
            size = buckets.stretch_rows(self.pipeline.layout.call_rows, self.batching.size)
            pieces = (self._bucketed(part, pool, n) for n, part in enumerate(recut(rows, size)))
        else:
            pieces = (_Piece(part, None) for part in rows)
        return pieces if self.expand_late else (p for piece in pieces for p in _expanded(piece))

    def _checked(self, rows: Rows) -> Rows:
        check_batch_schema(rows.schema, self.batching)
        rows.check()
        return rows

    def _bucketed(self, rows: Rows, pool: Pool, stretch: int) -> _Piece:
        name, limit = str(self.batching.bucket), self.batching.max_tokens
        lengths = rows[name].lengths()
        if limit is not None and lengths.max() > limit:
            raise DataError(
                f"column {name!r}{rows.where} has a row of length {lengths.max()}, above "
                f"max_tokens={limit}. Raise max_tokens, or shorten such rows with pad or filter."
            )
        epoch = 0 if self.bucket_seed is None else pool.epoch
        order, sizes = buckets.bucketed(
            lengths, self.batching.size, limit, self.bucket_seed or 0, epoch, pool.number, stretch
        )
        return _Piece(rows.take(order), sizes)

    def _coalesced(self, pieces: Iterator[_Piece]) -> Iterator[tuple[_Piece, bool]]:
        target = min(BLOCK_BYTES * self.seating.blocks, MAX_SLAB_BYTES)
        held: list[_Piece] = []
        size = 0
        for piece in pieces:
            nbytes = piece.rows.nbytes
            if held and size + nbytes > target:
                yield _joined(held), False
                held, size = [], 0
            held.append(piece)
            size += nbytes
        no_batches = np.zeros(0, np.int64) if self.batching.bucket else None
        yield _joined(held) if held else _Piece(Rows({}, 0), no_batches), True

    def _blocks(self, header: Header, rows: Rows) -> Iterator[Rows]:
        rows = rows.compact()  # once, or each block would interleave a stack again
        if self.seating.blocks == 1:
            yield rows
            return
        for block in range(self.seating.blocks):
            units = self.seating.units_of_block(header.units, block)
            yield rows.take(header.rows_of_units(units)).compact()


def as_feed_error(error: BaseException) -> FeedError:
    if isinstance(error, FeedError):
        return error
    trace = "".join(traceback.format_exception(error)[-8:]).rstrip()
    return DataError(f"Reading failed with {type(error).__name__}: {error}\n{trace}")


def _joined(pieces: list[_Piece]) -> _Piece:
    sizes = [piece.sizes for piece in pieces if piece.sizes is not None]
    rows = concat_rows([piece.rows for piece in pieces])
    return _Piece(rows, np.concatenate(sizes) if sizes else None)


def _expanded(piece: _Piece) -> Iterator[_Piece]:
    """The piece with plain columns, a block's worth at a time."""
    rows, sizes = piece
    bounds = np.arange(len(rows) + 1) if sizes is None else offsets_of(sizes)
    units = len(bounds) - 1
    step = max(units * BLOCK_BYTES // max(rows.expanded_bytes, 1), 1)
    for start in range(0, units, step):
        stop = min(start + step, units)
        part = rows.take(slice(int(bounds[start]), int(bounds[stop]))).expand()
        yield _Piece(part, None if sizes is None else sizes[start:stop])

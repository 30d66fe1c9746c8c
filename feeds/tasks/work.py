"""What a task does: a pool or some slices in, rounds out."""

import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise

import numpy as np

from feeds.columns.rows import RowQueue, Rows, concat_rows, recut
from feeds.core.errors import DataError, FeedError
from feeds.core.tally import Tally, checksum
from feeds.core.warning import warning_into
from feeds.order import buckets
from feeds.order.dealing import Batching, Seating
from feeds.order.merging import round_bounds
from feeds.recipe.recipe import check_batch_schema
from feeds.tasks.blocks import NO_ROWS, Piece, expanded, rounds_of
from feeds.tasks.pools import Pool, PoolStages
from feeds.tasks.rounds import Cost, Header, Key, Round, merged
from feeds.tasks.slices import Slicer, Slices, SliceStages

ALONE = Seating(1, 1)
RUN_BYTES = 64 << 20  # a step this large is dealt in runs of slices, of which nodes pull few


@dataclass(frozen=True, kw_only=True)
class Work:
    """The function that Ray Data runs. It yields a round at least, and an error as the last."""

    pool_stages: PoolStages
    slice_stages: SliceStages | None
    rounds: int  # in a window of several pools
    block_bytes: int = 0  # in any other round, if not the usual
    batching: Batching | None = None  # None in a pass
    seating: Seating = ALONE
    expand_late: bool = True
    bucket_seed: int | None = None  # None for the same order of batches in every epoch

    def __call__(self, item: Pool | Slices | list[Pool]) -> Iterator[Round]:
        if isinstance(item, Slices):
            return self.of_slices(item)
        return self.of_pool(item) if isinstance(item, Pool) else self._of_window(item)

    def of_pool(self, pool: Pool) -> Iterator[Round]:
        return _until_error(self._pool_rounds(pool), pool.window.key)

    def of_slices(self, slices: Slices) -> Iterator[Round]:
        return _until_error(self._slice_rounds(slices), slices.key)

    def rounds_here(self, pools: list[Pool]) -> Iterator[Round]:
        """A window's rounds, before any slice, with its pools read one after another."""
        return merged_rounds([self.of_pool(pool) for pool in pools])

    def slices_here(self, pools: list[Pool], rows: int) -> Iterator[Slices]:
        assert self.slice_stages
        slicer = Slicer(self.slice_stages, pools[0].window, pools[0].window.key)
        return slicer.cut_all(self.rounds_here(pools), rows)

    def deals_in_runs(self, slices: Slices) -> bool:
        """It must not depend on timing, as ranks that read apart have to agree."""
        stages, batching, seating = self.slice_stages, self.batching, self.seating
        if not stages or not batching or batching.bucket or seating.ranks == 1:
            return False
        if seating.calls_alone and any(s.varies_by_epoch for s in stages.making.stages):
            return True
        row_bytes = slices.probe.row_bytes if slices.probe else 0
        return seating.nodes > 1 and row_bytes * batching.units_per_step(seating.ranks) > RUN_BYTES

    def checked(self, rows: Rows, tally: Tally) -> Rows:
        if self.pool_stages.layout.is_dry:
            return rows.with_columns({})
        if self.batching:
            check_batch_schema(rows.schema, self.batching)
            with warning_into(tally):
                rows.check()
        return rows

    def _of_window(self, pools: list[Pool]) -> Iterator[Round]:
        """All of it in one task, where the stages are known to be cheap."""
        for slices in self.slices_here(pools, pools[0].window.stored_rows + 1):
            for one in self.of_slices(slices):
                is_last = one.header.ends_window or bool(one.header.error)
                yield Round(replace(one.header, is_last=is_last), one.blocks)
                if is_last:
                    return

    def _pool_rounds(self, pool: Pool) -> Iterator[Round]:
        window, tally = pool.window, Tally()
        sections = self.pool_stages.sections(pool, tally)
        first: Iterable[Rows] = next(sections, ())
        check = 0
        if self.pool_stages.layout.order > 1:
            is_whole = any(s.shuffles for s in self.pool_stages.chain.stages) or window.pools > 1
            first = list(first) if is_whole else first
            check = checksum([window.check, *sorted(tally.trail.values())])
        pieces: Iterator[Rows] = chain(iter(first), chain.from_iterable(sections))
        del first
        probe = None
        if self.slice_stages and pool.number == 0:
            probe, pieces = self.slice_stages.probe(window, pieces)
        elif not self.slice_stages:
            pieces = map(partial(self.checked, tally=tally), pieces)
        header = Header(
            key=window.key, next_key=window.next_key, check=check, probe=probe, turns=window.turns
        )
        seating = ALONE if self.slice_stages else self.seating
        if window.pools > 1:
            rows = concat_rows(list(pieces) or [NO_ROWS])
            stripes = seating.stripes(window.pools)
            yield from _cut_to_merge(pool, rows, header, tally, self.rounds, stripes)
        elif self.slice_stages:
            yield from rounds_of((Piece(rows) for rows in pieces), header, tally, seating)
        else:
            final = self._final(pieces, tally, window.epoch, window.number)
            header = self._bucketed_header(header)
            yield from rounds_of(final, header, tally, seating, self.block_bytes)

    def _slice_rounds(self, slices: Slices) -> Iterator[Round]:
        in_runs = self.deals_in_runs(slices)
        seating = Seating(self.seating.ranks, self.seating.ranks) if in_runs else self.seating
        header = Header(
            key=slices.key,
            next_key=slices.next_key,
            check=slices.check,
            turns=slices.window.turns,
            in_runs=in_runs,
        )
        tally, nbytes, seconds = slices.tally, 0, 0.0
        pieces = self._slice_pieces(slices, tally)
        began = time.perf_counter()
        for one in rounds_of(
            pieces, self._bucketed_header(header), tally, seating, self.block_bytes
        ):
            nbytes, seconds = nbytes + one.header.nbytes, seconds + time.perf_counter() - began
            if one.header.is_last and (rows := slices.stop - slices.start) > 0:
                one.header = replace(one.header, cost=Cost(seconds / rows, nbytes / rows))
            yield one
            began = time.perf_counter()

    def _slice_pieces(self, slices: Slices, tally: Tally) -> Iterator[Piece]:
        stages, window = self.slice_stages, slices.window
        assert stages
        is_chosen = any(s.goes_by_values for s in stages.choosing.stages) or bool(
            self.batching and self.batching.bucket
        )
        for start, parts in slices.each():
            tally.trail.clear()
            made: Iterator[Rows] = map(
                partial(self.checked, tally=tally),
                stages.run(parts, stages.context(slices, start, tally)),
            )
            made = _after(made, slices.skip) if start == slices.start else made
            pieces: Iterable[Piece] = self._final(made, tally, window.epoch, window.number, start)
            pieces = iter(list(pieces) if is_chosen else pieces)  # so that the trail is whole
            if (first := next(pieces, None)) is not None:
                check = checksum([slices.check, *sorted(tally.trail.values())])
                mark = (start, slices.size, check) if not stages.is_plain else None
                yield first._replace(mark=mark)
                yield from pieces

    def _final(
        self, rows: Iterator[Rows], tally: Tally, epoch: int, *place: int
    ) -> Iterator[Piece]:
        """The rows as ranks get them."""
        if self.batching and self.batching.bucket:
            size = buckets.stretch_rows(self.pool_stages.layout.call_rows, self.batching.size)
            stretches = enumerate(recut(rows, size))
            pieces = (self._bucketed(part, tally, epoch, *place, n) for n, part in stretches)
        else:
            pieces = (Piece(part) for part in rows)
        return pieces if self.expand_late else chain.from_iterable(map(expanded, pieces))

    def _bucketed_header(self, header: Header) -> Header:
        is_bucketed = self.batching and self.batching.bucket
        return replace(header, sizes=np.zeros(0, np.int64)) if is_bucketed else header

    def _bucketed(self, rows: Rows, tally: Tally, epoch: int, *place: int) -> Piece:
        assert self.batching
        names, limit = self.batching.bucket_columns, self.batching.max_tokens
        lengths = np.stack([rows[name].lengths() for name in names])
        if limit is not None and (longest := lengths.sum(axis=0).max()) > limit:
            subject = " with ".join(map(repr, names))
            raise DataError(
                f"column {subject}{rows.where} has a row of length {longest}, above "
                f"max_tokens={limit}. Raise max_tokens, or shorten such rows with pad or filter."
            )
        tally.note("bucket", lengths.astype(np.int64, copy=False))
        epoch = 0 if self.bucket_seed is None else epoch
        order, sizes = buckets.bucketed(
            lengths, self.batching.size, limit, self.bucket_seed or 0, epoch, *place
        )
        return Piece(rows.take(order), sizes)


def merged_rounds(pools: list[Iterator[Round]]) -> Iterator[Round]:
    """A window's rounds, from those of each of its pools."""
    while True:
        yield (one := merged([next(rounds) for rounds in pools]))
        if one.header.is_last:
            return
        del one


def as_feed_error(error: BaseException) -> FeedError:
    if isinstance(error, FeedError):
        return error
    trace = "".join(traceback.format_exception(error)[-8:]).rstrip()
    return DataError(f"Reading failed with {type(error).__name__}: {error}\n{trace}")


def _until_error(rounds: Iterator[Round], key: Key) -> Iterator[Round]:
    try:
        for one in rounds:
            key = one.header.next_key
            yield one
    except Exception as error:
        failure = as_feed_error(error).with_traceback(None)  # whose frames hold rows
    else:
        return
    yield Round(Header(key=key, next_key=key, error=failure), [NO_ROWS])


def _after(pieces: Iterator[Rows], skipped: int) -> Iterator[Rows]:
    queue = RowQueue(pieces)
    deque(queue.parts(skipped), maxlen=0)
    return queue.parts(2**62)


def _cut_to_merge(
    pool: Pool, rows: Rows, header: Header, tally: Tally, rounds: int, stripes: int
) -> Iterator[Round]:
    if pool.is_opening:
        count, bounds, header = pool.rows, [0, len(rows)], replace(header, next_key=header.key)
    else:
        count, bounds = (
            len(rows),
            [pool.opening_rows, *round_bounds(len(rows), rounds)[1:].tolist()],
        )
        if pool.opening:  # which has counted them
            tally.dropped.clear()
    for number, (start, stop) in enumerate(pairwise(bounds), 2):
        blocks = [rows.take(slice(start + n, stop, stripes)).compact() for n in range(stripes)]
        own = replace(
            header,
            next_key=header.next_key if number == len(bounds) else header.key,
            is_last=number == len(bounds),
            pools=np.array([[count, start, stop]]),
            blocks=stripes,
            nbytes=sum(block.nbytes for block in blocks),
            expanded_bytes=sum(block.expanded_bytes for block in blocks),
            tally=tally.drain(),
        )
        yield Round(own, blocks)

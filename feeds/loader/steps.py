"""Shares to steps: where batches end, and what becomes of an epoch's tail."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from feeds.columns.base import Dense
from feeds.columns.rows import Rows, SchemaCheck, concat_rows
from feeds.core.errors import DataError
from feeds.core.tally import Tally
from feeds.loader.shares import Share
from feeds.order import dealing
from feeds.order.arrays import Array, offsets_of
from feeds.order.cursor import Cursor
from feeds.runtime.server import Delivery
from feeds.tasks.rounds import Header

GROUPS_MERGED_AT_ONCE = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class Steps:
    """Some consecutive steps of one rank. There are none if only a dropped tail was left."""

    rows: Rows
    sizes: list[int]  # this rank's rows in each step
    global_rows: list[int]
    cursor: Callable[[int], Cursor]  # after a step; worked out only if it is asked for
    ends_epoch: bool = False  # under `repeat(steps=)`, in any of its steps
    tally: Tally = field(default_factory=Tally)

    def without_rows(self) -> "Steps":
        """The rows are views of a block, which they keep in the object store."""
        return replace(self, rows=Rows({}, 0))

    def groups(self, size: int) -> Iterator["Steps"]:
        if len(self.sizes) <= size:
            yield self
            return
        bounds = offsets_of(np.array(self.sizes)).tolist()
        for first in range(0, len(self.sizes), size):
            stop = min(first + size, len(self.sizes))
            yield Steps(
                rows=self.rows.take(slice(bounds[first], bounds[stop])),
                sizes=self.sizes[first:stop],
                global_rows=self.global_rows[first:stop],
                cursor=partial(_cursor_among, self.cursor, range(first, stop)),
                ends_epoch=self.ends_epoch and stop == len(self.sizes),
                tally=self.tally.drain(),
            )


def steps(
    shares: Iterator[Share], cursor: Cursor, delivery: Delivery, rank: int, done: int | None = None
) -> Iterator[Steps]:
    """`done` steps came before the cursor. Without it, the steps of any feed end with epochs."""
    check = SchemaCheck()
    if done is not None and delivery.recipe.steps:
        yield from _Run(cursor, delivery, rank, check, done).cut(shares)
    while True:
        yield from _Epoch(cursor, delivery, rank, check).cut(shares)
        cursor = Cursor(cursor.epoch + 1)


def first_unit(delivery: Delivery, done: int) -> int | None:
    """That after `done` steps, where units count from the start of a run and not of an epoch."""
    batching = delivery.recipe.batching
    assert batching
    if not delivery.recipe.steps:
        return None
    return 0 if batching.bucket else done * batching.units_per_step(delivery.seating.ranks)


class _Epoch:
    def __init__(self, start: Cursor, delivery: Delivery, rank: int, check: SchemaCheck) -> None:
        self._check = check
        assert delivery.recipe.batching
        self._start, self._batching, self._options = (
            start,
            delivery.recipe.batching,
            delivery.options,
        )
        self._rank, self._ranks, self._label = (
            rank,
            delivery.seating.ranks,
            delivery.recipe.source.label,
        )
        self._tail = self._batching.tail
        self._step = self._batching.units_per_step(self._ranks)
        self._done = 0 if self._batching.bucket else start.row  # in units
        self._held: list[Share] = []
        self._tally = Tally()

    def cut(self, shares: Iterator[Share]) -> Iterator[Steps]:
        held_back = dealing.units_held_back(self._step, self._ranks, self._tail)
        for share in shares:
            self._tally.add(share.header.tally)
            if share.header.rows:
                self._held.append(share)
            yield from self._full_steps((share.end_unit - self._done - held_back) // self._step)
            if share.header.ends_epoch:
                yield from self._last_steps(share.end_unit)
                return

    def _full_steps(self, count: int) -> Iterator[Steps]:
        """Steps that rows are known to follow."""
        while count > 0:
            first = self._held[0]
            # A step that spans rounds goes alone, as it takes a copy to join its parts.
            inside = max((first.end_unit - self._done) // self._step, 1)
            group = self._steps_within(first, first.header.expanded_bytes, 1)
            taken = min(count, inside, self._steps_at_once(first, group))
            yield from self._steps(self._done + self._step * np.arange(taken + 1)).groups(group)
            count -= taken

    def _steps_at_once(self, share: Share, group: int) -> int:
        """Merging costs some time for each pool and column, so several groups share that."""
        if share.header.pools is None:
            return group
        narrow = self._steps_within(share, share.header.nbytes, GROUPS_MERGED_AT_ONCE)
        return group * min(max(narrow // group, 1), GROUPS_MERGED_AT_ONCE)

    def _steps_within(self, share: Share, round_bytes: int, groups: int) -> int:
        """Those that take a group's bytes, and are no more than so many groups have."""
        step_bytes = round_bytes * self._step // share.header.units // self._ranks
        most = groups * self._options.group_steps
        return max(min(self._options.group_bytes // max(step_bytes, 1), most), 1)

    def _steps(self, bounds: Array) -> Steps:
        """The steps between these units."""
        touched = [share for share in self._held if share.first_unit < bounds[-1]]
        in_runs = all(share.header.in_runs for share in touched)
        parts, own, everyone = [], np.zeros_like(bounds[1:]), np.zeros_like(bounds)
        for share in touched:
            rows, counts = share.own(bounds, in_runs=in_runs)
            parts += [] if rows is None else [rows]
            own += counts
            everyone += share.rows_before(bounds)
        cursors = self._cursors(self._held[0].first_row + everyone[1:])
        self._done = int(bounds[-1])
        self._held = [share for share in self._held if share.end_unit > self._done]
        return self._made(concat_rows(parts), own, np.diff(everyone), cursors)

    def _cursors(self, rows: Array) -> Callable[[int], Cursor]:
        """Those at these rows of the first held round's epoch, which may count past its end."""
        return partial(_cursor_at, [(share.first_row, share.header) for share in self._held], rows)

    def _made(
        self,
        rows: Rows,
        sizes: Array,
        everyone: Array,
        cursor: Callable[[int], Cursor],
        valid: Array | None = None,
    ) -> Steps:
        if len(rows):
            self._check(rows)
        if self._tail == "pad":
            marks = Dense(np.ones(len(rows), bool) if valid is None else valid)
            rows = rows.with_columns(rows.columns | {"valid": marks})
        return Steps(
            rows=rows,
            sizes=sizes.tolist(),
            global_rows=everyone.tolist(),
            cursor=cursor,
            tally=self._tally.drain(),
        )

    def _last_steps(self, end: int) -> Iterator[Steps]:
        """At most one full step is left, and less than another."""
        if not self._held and not self._start.row:
            raise self._no_rows()
        full, rest = divmod(end - self._done, self._step)
        if self._tail == "drop" or not self._held:  # a mix's last feeds may have left it
            last = [self._without_rest(end, full, rest)]
        elif self._tail == "pad" and rest:
            last = [self._padded(end)]
        elif self._batching.bucket and rest:
            last = self._split_batches(full)
        elif end - self._done >= self._ranks:
            last = [self._steps(np.array([self._done, end]))]
        else:
            raise self._too_few(end - self._done)
        yield from last[:-1]
        next_epoch = Cursor(self._start.epoch + 1)
        yield replace(last[-1], cursor=lambda _: next_epoch, ends_epoch=True)

    def _without_rest(self, end: int, full: int, rest: int) -> Steps:
        bounds = np.array([end - rest, end])
        dropped = sum(int(np.diff(share.rows_before(bounds))[0]) for share in self._held)
        if not full and not self._start.row:
            raise DataError(
                f'The feed has {dropped} rows, too few for one step, and tail="drop" leaves them '
                'out. Use a smaller batch, or tail="keep" or "pad".'
            )
        self._tally.drop("tail", dropped)
        if full:
            return self._steps(np.array([self._done, end - rest]))
        nothing = np.zeros(0, np.int64)
        return self._made(Rows({}, 0), nothing, nothing, self._cursors(nothing))

    def _padded(self, end: int) -> Steps:
        """The step's own units, repeated: the same copies at any world size."""
        rank, ranks, real = self._rank, self._ranks, end - self._done
        rows = self._rest()
        slots = np.arange((rank - self._done) % ranks, self._step, ranks)
        if self._batching.bucket:
            start, stop = offsets_of(np.array(self._rest_sizes()))[rank % real :][:2]
            picks, valid = np.arange(start, stop), np.full(stop - start, rank < real)
        else:
            picks, valid = slots % real, slots < real
        sizes, everyone = np.array([len(picks)]), np.array([len(rows)])
        return self._made(rows.take(picks), sizes, everyone, self._cursors(sizes[:0]), valid)

    def _split_batches(self, full: int) -> list[Steps]:
        rank, ranks, sizes = self._rank, self._ranks, self._rest_sizes()
        may_grow = self._batching.max_tokens is None
        before, rest = sizes[: full * ranks], sizes[full * ranks :]
        if (plan := dealing.last_bucket_steps(before, rest, ranks, may_grow=may_grow)) is None:
            raise self._too_few(sum(rest))
        rows, made = self._rest(), []
        first_row = self._held[-1].first_row + self._held[-1].header.rows - len(rows)
        bounds = offsets_of(np.array(plan).ravel())
        for start, stop in pairwise(range(0, len(bounds), ranks)):
            own = rows.take(slice(int(bounds[start + rank]), int(bounds[start + rank + 1])))
            everyone = np.diff(bounds[[start, stop]])
            cursors = self._cursors(first_row + bounds[[stop]])
            made.append(self._made(own, np.array([len(own)]), everyone, cursors))
        return made

    def _rest(self) -> Rows:
        """The rows of all ranks that no step has had."""
        done = np.array([self._done])
        return concat_rows([s.all_rows(int(s.rows_before(done)[0])) for s in self._held])

    def _rest_sizes(self) -> list[int]:
        return [
            size
            for share in self._held
            if share.header.sizes is not None
            for size in share.header.sizes[max(self._done - share.first_unit, 0) :].tolist()
        ]

    def _no_rows(self) -> DataError:
        return DataError(
            f"The feed has no rows: {self._label} is empty, or its stages keep none"
            f"{f' (left out: {dict(self._tally.dropped)})' if self._tally.dropped else ''}."
        )

    def _too_few(self, rows: int) -> DataError:
        return DataError(
            f"Only {rows} rows are left of the epoch, too few to give each of "
            f'{self._ranks} ranks a batch. Use batch(..., tail="pad"), or fewer ranks.'
        )


class _Run(_Epoch):
    """The steps of `repeat(steps=)`. They run across the ends of epochs, and so have no tail."""

    def __init__(
        self, start: Cursor, delivery: Delivery, rank: int, check: SchemaCheck, done: int
    ) -> None:
        super().__init__(start, delivery, rank, check)
        self._done = first_unit(delivery, done) or 0
        self._taken, self._length = done, delivery.recipe.steps or 1

    def cut(self, shares: Iterator[Share]) -> Iterator[Steps]:
        for share in shares:
            self._tally.add(share.header.tally)
            if share.header.rows:
                self._held.append(share)
            elif share.header.ends_epoch and not share.first_row:
                raise self._no_rows()
            # A step's cursor is that of the row which follows it.
            yield from self._full_steps((share.end_unit - self._done - 1) // self._step)

    def _steps_at_once(self, share: Share, group: int) -> int:
        return min(super()._steps_at_once(share, group), self._length - self._taken % self._length)

    def _steps(self, bounds: Array) -> Steps:
        epoch = self._held[0].header.key.epoch
        some = super()._steps(bounds)
        self._taken += len(some.sizes)
        return replace(some, ends_epoch=self._held[0].header.key.epoch != epoch)


def _cursor_at(rounds: list[tuple[int, Header]], rows: Array, step: int) -> Cursor:
    inside, number = int(rows[step]) - rounds[0][0], 0
    while number + 1 < len(rounds) and inside >= rounds[number][1].rows:
        inside, number = inside - rounds[number][1].rows, number + 1
    first_row, header = rounds[number]
    return header.cursor(inside, first_row + inside)


def _cursor_among(cursor: Callable[[int], Cursor], own: range, step: int) -> Cursor:
    return cursor(own[step])

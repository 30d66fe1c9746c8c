"""One feed of a mix as an endless line of rows, from which the mix draws. See `order/mixing.py`."""

import bisect
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from feeds.core.errors import DataError, changed_order_error
from feeds.order import mixing
from feeds.order.arrays import Array, offsets_of
from feeds.order.cursor import Place
from feeds.planner.portioning import Portioner
from feeds.tasks.portions import Portion, Run
from feeds.tasks.rounds import Round

FINE = 1 << 16  # places on the line for each stored row, where the line goes by those
FEW_ROWS = 2048  # whose moments take less time than a search


class Line(NamedTuple):
    """How long a feed's rows are on its line: 1 each, unless one of the first two is given."""

    by_items: bool
    stored: Array | None  # the stored rows before each window; its rows share their length
    rows: int | None  # in the feed's first lap, if that is known


@dataclass(eq=False)
class _Held:
    portion: Portion
    round: Round
    line: Line
    lap: int
    row: int  # of the lap before it
    base: int  # of its edges
    used: int = 0

    @cached_property
    def _offsets(self) -> Array:
        return offsets_of(np.zeros(0, int) if (own := self.portion.lengths) is None else own)

    def edges(self, rows: Array) -> Array:
        """Where these of its rows begin on the line."""
        portion, stored = self.portion, self.line.stored
        edges: Array
        if stored is None:
            edges = self.base + (self._offsets[rows] if self.line.by_items else rows)
        else:
            start = portion.key.start
            inside = start + rows * ((portion.stop - start) / max(portion.rows, 1))
            share = inside / max(portion.of_window, 1)
            before, after = stored[portion.key.window : portion.key.window + 2].tolist()
            edges = before * FINE + (share * ((after - before) * FINE)).astype(np.int64)
        return edges

    def edge(self, row: int) -> int:
        if self.line.stored is None and not self.line.by_items:
            return self.base + row
        return int(self.edges(np.array([row]))[0])


@dataclass
class Drawn:
    """What a window takes of one feed."""

    items: int = 0  # of its first row that were delivered before
    moments: list[Array] = field(default_factory=list)
    lengths: list[Array] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    checks: set[int] = field(default_factory=set)


class Stream:
    """Call `has_head` until it is true, then `set_speed`, and then anything."""

    def __init__(
        self,
        name: str,
        portioner: Portioner,
        place: Place,
        line: Line,
        salt: int,
        *,
        goes_round: bool,
    ) -> None:
        self._name, self._portioner, self._line, self._salt = name, portioner, line, salt
        self._goes_round = goes_round
        self._resumed = place if place.check else None  # until its row has been found
        self._epoch, self._drawn = place.epoch - place.lap, place.drawn  # that of the first lap
        self._skip, self._items = place.skip, place.items
        self._held: deque[_Held] = deque()
        self._last: _Held | None = None  # that has rows
        self._lap, self._row, self._edge = place.lap, place.row, 0  # after all that has arrived
        self._lap_began = None if place.row else 0  # at this edge
        self._first_lap_end: int | None = None
        self._stored = 0.0  # rows behind all that has arrived
        self._origin = 0  # the edge from which `drawn` counts
        self.speed = Fraction(1)
        self.tally = portioner.tally

    def request(
        self, moment: float, most_bytes: int, *, is_early: bool = False, in_lap: bool = False
    ) -> None:
        """Starts the jobs for the rows until then, as those so far let it guess."""
        stored, line = self._stored, self._line
        length = FINE if line.stored is not None else max(self._edge, 1) / max(stored, 1)
        missing = (self._origin + moment * float(self.speed) + self._skip - self._edge) / length
        rows = min(missing if stored else 0, most_bytes / self._portioner.row_bytes)
        last_epoch = self._epoch + self._lap if in_lap else math.inf
        self._portioner.request(rows if is_early else max(rows, 1), last_epoch, is_early=is_early)

    def request_following(self) -> None:
        """Starts the window after that of its next row, within this lap."""
        self._portioner.request_following(self._epoch + self._lap)

    def has_head(self) -> bool:
        """Whether its next row has arrived, or it has none."""
        has_head = self._receive(lambda: self._has_ended or any(map(_rows_left, self._held)))
        self._pass_spent()
        return has_head

    def set_speed(self, share: Fraction | None) -> None:
        """Without a share, it is to reach its end when the epoch does."""
        if self._held:
            head, line = self._held[0], self._line
            self._origin = head.edge(head.used) - self._drawn
            if share is None:
                whole = line.stored is not None and int(line.stored[-1]) * FINE
                end = whole or head.base - head.row + (line.rows or 0)
                share = Fraction(max(end - self._origin, 1), mixing.EVEN_EPOCH)
        self.speed = share or self.speed

    @property
    def first_lap_end(self) -> Fraction | None:
        """The moment at which it has been through once, if that is known; 0 if long past."""
        if not self._held or (head := self._held[0]).lap:
            place = self.place
            return place.drawn / self.speed if (place.lap, place.row) == (1, 0) else Fraction()
        end = self._first_lap_end
        if self._line.rows is not None:
            end = head.base - head.row + self._line.rows
        return None if end is None else (end - self._origin) / self.speed

    def tells_of_end(self, moment: float) -> bool:
        """Whether it is known if it will have been through by then."""
        return self._receive(lambda: self.first_lap_end is not None or self._is_past(moment))

    def has_past(self, moment: float) -> bool:
        """Whether the rows before that moment have arrived, and one more."""
        return self._receive(lambda: self._has_ended or self._is_past(moment))

    def has_all(self, end: Fraction, *, is_cut: bool) -> bool:
        """Whether the rows of an epoch that ends then have arrived."""
        edge = self._origin + (math.floor if is_cut else math.ceil)(end * self.speed)
        return self._receive(lambda: self._has_ended or (self._lap > 0 and self._edge >= edge))

    @property
    def bytes_a_moment(self) -> float:
        """At its next row. It goes by the manifest and the probe, and so by no task's timing."""
        if not self._held:
            return 0.0
        head, portion = self._held[0], self._held[0].portion
        stored = portion.stored_rows / portion.of_window  # for each row of the window
        nbytes = max(
            self._portioner.stored_row_bytes * stored, portion.row_bytes, mixing.MIN_ROW_BYTES
        )
        if self._line.stored is not None:
            return nbytes / max(stored, 1e-9) / FINE * float(self.speed)
        length = max(head.edge(portion.rows) - head.edge(0), 1)
        return nbytes * ((portion.stop - portion.key.start) / length) * float(self.speed)

    @property
    def place(self) -> Place:
        if not self._held:
            return Place(self._epoch + 1, lap=1, skip=self._skip)
        head = self._held[0]
        key = head.portion.key
        start, used = (key.start, head.used) if key.slice_rows else (key.start + head.used, 0)
        return Place(
            *(key.epoch, key.window, used, head.row + head.used, start, key.slice_rows),
            check=head.portion.check,
            lap=head.lap,
            drawn=head.edge(head.used) - self._origin,
            items=self._items,
            inner=key.standing,
        )

    def draw(self, until: float, cut: Fraction | None, *, is_last: bool) -> Drawn:
        """The rows before that moment. With `cut`, only those that have wholly passed by then."""
        drawn = Drawn()
        most = None if cut is None else self._origin + math.floor(cut * self.speed)
        while self._held:
            head, portion = self._held[0], self._held[0].portion
            moments = self._moments(head, until, most, takes_all=is_last and not head.lap)
            if count := len(moments):
                drawn.items, self._items = drawn.items + self._items, 0
                self._add(drawn, head, moments)
                self.tally.add(portion.tally.drain())
            head.used += count
            if head.used < portion.rows:
                break
            self._pass_spent()
        return drawn

    def _moments(self, head: _Held, until: float, most: int | None, *, takes_all: bool) -> Array:
        speed, stop = float(self.speed), head.portion.rows
        if not takes_all and stop - head.used > FEW_ROWS:
            beyond = self._origin + until * speed + 1
            stop = bisect.bisect_right(range(stop), beyond, head.used, key=head.edge)
        edges = head.edges(np.arange(head.used, stop + 1))
        moments = mixing.moments(edges - self._origin, speed, self._salt)
        count = len(moments) if takes_all else int(np.searchsorted(moments, until))
        if most is not None:
            count = min(count, int(np.searchsorted(edges[1:], most, "right")))
        return moments[:count]

    def _add(self, drawn: Drawn, head: _Held, moments: Array) -> None:
        portion, stop = head.portion, head.used + len(moments)
        drawn.moments.append(moments)
        drawn.checks.add(portion.check)
        if portion.lengths is not None:
            drawn.lengths.append(portion.lengths[head.used : stop])
        run = Run(head.round, portion.first + head.used, portion.first + stop)
        if drawn.runs and drawn.runs[-1].round is run.round:
            run = run._replace(start=drawn.runs.pop().start)
        drawn.runs.append(run)

    @property
    def _has_ended(self) -> bool:
        return bool(self._lap and not self._goes_round)

    def _is_past(self, moment: float) -> bool:
        """Whether the last row that has arrived begins after that moment."""
        if not (last := self._last):
            return False
        return (last.edge(last.portion.rows - 1) - self._origin) / float(self.speed) >= moment

    def _pass_spent(self) -> None:
        while self._held and not _rows_left(self._held[0]):
            self.tally.add(self._held.popleft().portion.tally)

    def _receive(self, is_enough: Callable[[], bool]) -> bool:
        """Takes no more than is needed, so that an error comes at the same row in every run."""
        while not is_enough():
            if not (arrival := self._portioner.next_arrived()):
                return False
            self._hold(*arrival)
        return True

    def _hold(self, portion: Portion, one: Round) -> None:
        if portion.error:
            raise portion.error
        held = _Held(portion, one, self._line, self._lap, self._row, self._edge)
        if place := self._resumed:
            held.used = place.used + place.start - portion.key.start
            if held.used >= portion.rows and not (portion.key.slice_rows or portion.ends_window):
                return
            if not 0 <= held.used < portion.rows or portion.check != place.check:
                raise changed_order_error(
                    f"was saved when feed {self._name!r} chose or ordered its rows differently"
                )
            self._resumed, held.row = None, place.row - held.used
        self._stored += portion.stored
        skipped = min(self._skip, portion.rows - held.used)
        held.used, self._skip = held.used + skipped, self._skip - skipped
        self._held.append(held)
        self._last = held if portion.rows else self._last
        self._row, self._edge = held.row + portion.rows, held.edge(portion.rows)
        if portion.ends_epoch:
            self._end_lap()

    def _end_lap(self) -> None:
        if self._goes_round and self._edge == self._lap_began:
            what = "only empty rows" if self._row else "no rows"
            raise DataError(f"mix: feed {self._name!r} has {what}, so it cannot be given a weight.")
        if not self._lap:
            self._first_lap_end = self._edge
        self._lap, self._row, self._lap_began = self._lap + 1, 0, self._edge


def _rows_left(held: _Held) -> int:
    return held.portion.rows - held.used

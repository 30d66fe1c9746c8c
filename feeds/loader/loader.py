"""The cursor that a training loop holds."""

import atexit
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from operator import length_hint
from typing import Any, NoReturn, Self

from feeds.columns.memory import Spares, spares
from feeds.core.errors import FeedError, StateError, flag, whole_number
from feeds.loader import frameworks, ranks
from feeds.loader.batches import BatchMaker
from feeds.loader.conveyor import Conveyor
from feeds.loader.cutting import Cutting, Position
from feeds.loader.devices import Host, parse_device, target_for
from feeds.loader.meter import Meter
from feeds.loader.skipping import after_steps
from feeds.loader.steps import Steps
from feeds.order.cursor import Cursor
from feeds.order.dealing import steps_in_epoch
from feeds.planner.plan import rows_without_pass
from feeds.recipe import state as states
from feeds.runtime.server import Delivery, Server


class _Running:
    """What must be released when a loader goes. It holds no reference to the loader."""

    def __init__(self, server: Server, target: Host) -> None:
        self.server, self._target = server, target
        self.conveyor: Conveyor | None = None
        self._spares: Spares | None = spares()

    def pause(self) -> None:
        conveyor, self.conveyor = self.conveyor, None
        if conveyor:
            conveyor.stop()

    def close(self) -> None:
        self.pause()
        self._target.release()
        self._spares = None
        self.server.close()


_still_running: "weakref.WeakSet[_Running]" = weakref.WeakSet()


def _stop_all() -> None:
    for running in list(_still_running):
        running.pause()
        running.server.close_at_exit()


class _Loop:
    """With `restart`, a loop within another starts the epoch again, and the outer one goes on."""

    parked_at: Position | None = None


class Loader:
    """One rank's batches. `Feed.loader` and `Feed.shards` make it.

    It is a cursor: a loop runs from it to the end of the epoch, and the next loop continues.
    """

    def __init__(self, delivery: Delivery, rank: int, serve: Callable[[], Server]) -> None:
        self._delivery, self._rank, self._serve = delivery, rank, serve
        self._options = options = delivery.options
        self._is_lenient = False  # about the state that was loaded last
        self._identity = states.Identity(delivery.recipe)
        self._layout = delivery.recipe.default_layout()
        self._cursor = Cursor()
        self._length = delivery.recipe.steps  # of a loop, under `repeat(steps=)`
        self._done = 0  # steps, where there is such a length
        self._moves = 0
        self._is_spent = False  # the state that was loaded is from the end of `repeat`
        self._latest_loop = _Loop()
        self._global_rows = 0
        # The group in use. A step only moves its iterator; `_settle` works out what that means.
        self._steps: Steps | None = None
        self._batches: Iterator[Any] = iter(())
        self._settled = 0
        self._reached: tuple[Steps, int] | None = None  # a step that `_cursor` has yet to pass
        self._running: _Running | None = None
        self._make: BatchMaker | None = None
        tags = {"rank": str(rank), "source": delivery.recipe.source.label[:120]}
        self._meter = Meter(None if options.local else tags)

    def __iter__(self) -> Iterator[Any]:
        ranks.refuse_dataloader_worker(self._rank, self._delivery.seating.ranks)
        frameworks.refuse_second_sharding(self._delivery.seating.ranks)
        loop = _Loop()
        if self._options.restart:
            self._restart(loop)
        elif self._is_spent:
            self._is_spent = False
            return
        end = self._end_of_loop()
        while True:
            steps = self._steps if self._steps and length_hint(self._batches) else self._fetch()
            moves = self._moves
            yield from self._batches
            if loop.parked_at is not None:
                self._take_over(loop)
                self._move(*loop.parked_at)
                loop.parked_at, moves = None, self._moves
            if not self._length and steps.ends_epoch and steps.cursor(0).epoch >= end:
                break
            if moves != self._moves:
                end = self._end_of_loop()
            elif (self._length or self._steps is not steps) and self._progress() >= end:
                break  # `skip`, or a loop within this one, may also have taken the last batch
        self._is_spent = False

    def __getitem__(self, index: object) -> NoReturn:
        raise frameworks.not_a_dataset()

    def __len__(self) -> int:
        """The steps in an epoch, or those of `repeat(steps=)`."""
        if self._length:
            return self._length
        recipe, count = self._delivery.recipe, self._delivery.seating.ranks
        assert recipe.batching
        if hider := str(recipe.batching) if recipe.batching.bucket else recipe.count_hidden_by():
            raise TypeError(
                f"This loader has no len(): {hider} hides the number of steps. feed.count() gives "
                "the rows, in one pass."
            )
        rows = rows_without_pass(recipe, self._layout, self.epoch)
        if rows is None:
            rows = self._open().server.rows(self._layout, self.epoch)
        step = recipe.batching.units_per_step(count)
        return steps_in_epoch(rows, step, count, recipe.batching.tail)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position().epoch

    @property
    def global_rows(self) -> int:
        """The rows of the last step over all ranks, without the copies of `tail="pad"`."""
        self._settle()
        return self._global_rows

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of `epoch`, unless that is the current one."""
        self._is_spent = False
        if (epoch := whole_number("epoch", epoch, least=0)) != self.epoch:
            self._move(Cursor(epoch))

    def reset(self) -> None:
        """Moves back to the start of the current epoch."""
        self._is_spent = False
        self._move(Cursor(self.epoch))

    def skip(self, steps: int) -> None:
        """Moves on as if that many steps were taken, without making their batches.

        Every rank must make the call. A loop ends if its last step is skipped.
        """
        if not (steps := whole_number("skip's steps", steps, least=0)):
            return
        end = self._end_of_loop()
        self._pause()
        self._cursor = after_steps(self._cutting(), self._place(), steps)
        self._done += steps if self._length else 0
        self._is_spent = self._delivery.recipe.epochs != 1 and self._progress() >= end

    def state_dict(self) -> dict[str, Any]:
        """The position, as JSON. It is equal on all ranks after the same step."""
        state = states.to_state(
            self._delivery.recipe, self._identity, self._layout, self._position()
        )
        return state | {"steps": self._done} if self._length else state

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Continues with the row after `state`, at any world size.

        With `strict=False`, a state from other data or another recipe starts its epoch again.
        """
        strict = flag("strict", strict)
        cursor, layout, difference = states.from_state(state, self._delivery.recipe, self._identity)
        if type(done := state.get("steps", 0)) is not int or not 0 <= done < 2**40:
            raise StateError(f"The loader's state is damaged ({done!r} steps). Use an earlier one.")
        if difference and strict:
            raise StateError(
                f"The state is from {difference} Pass strict=False to start its epoch again."
            )
        if difference:
            cursor, layout = Cursor(cursor.epoch), self._delivery.recipe.default_layout()
        self._is_lenient = not strict
        if layout != self._layout:
            self._pause()
            self._layout = layout
        self._move(cursor, done if self._length else 0)
        self._is_spent = self._delivery.recipe.epochs != 1 and self._has_ended()

    def stats(self) -> dict[str, Any]:
        """Figures since the loader was made.

        `rows`, `steps` and `wait_seconds` are this rank's. `bytes_read` and `dropped`, a count per
        reason, are those of the read that all ranks share.
        """
        self._settle()
        return self._meter.stats()

    def close(self) -> None:
        """Ends the background work and frees the cluster. A later loop starts it again."""
        self._pause()
        if self._running:
            self._running = None
            self._meter.publish()
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.state_dict(), self._is_spent
        return Loader, (self._delivery, self._rank, self._serve), state

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        self.load_state_dict(state[0])
        self._is_spent = state[1]

    def __repr__(self) -> str:
        epoch, row = self.epoch, self._position().row
        count = self._delivery.seating.ranks
        return f"<feeds.Loader: rank {self._rank} of {count}, epoch {epoch}, row {row:,}>"

    def _progress(self) -> int:
        """In what a loop's length counts: steps or epochs."""
        self._settle()
        return self._done if self._length else self.epoch

    def _loops_done(self) -> int:
        length = self._length or self._delivery.recipe.epochs
        return self._progress() // length if length else 0

    def _end_of_loop(self) -> float:
        """The progress at which a loop from here ends."""
        return (self._loops_done() + 1) * (self._length or self._delivery.recipe.epochs or math.inf)

    def _has_ended(self) -> bool:
        """Whether the cursor stands where a loop ends."""
        epochs, cursor = self._delivery.recipe.epochs, self._position()
        if self._length:
            return bool(self._done and not self._done % self._length)
        return bool(epochs and cursor.epoch and not cursor.epoch % epochs and not cursor.row)

    def _restart(self, loop: _Loop) -> None:
        self._take_over(loop)
        if self._length:
            self._start_loop(0)
        else:
            self._move(Cursor(self.epoch - self.epoch % (self._delivery.recipe.epochs or 1)))

    def _start_loop(self, number: int) -> None:
        """Moves to where that loop begins, if each runs to its end."""
        if not self._length:
            self._move(Cursor(number * (self._delivery.recipe.epochs or 1)))
        else:
            if self._progress() > number * self._length:
                self._move(Cursor(), 0)
            self.skip(number * self._length - self._done)
        self._is_spent = False

    def _take_over(self, loop: _Loop) -> None:
        self._latest_loop.parked_at = self._place()
        self._latest_loop = loop

    def _open(self) -> _Running:
        if self._running is None:
            device = parse_device(self._options.device or "cpu")
            options = self._options
            target = target_for(device, options.reused_bytes)
            self._make = BatchMaker(target, options.as_tuple, options.sparse)
            self._running = _Running(self._serve(), target)
            self._finalizer = weakref.finalize(self, self._running.close)
            _still_running.add(self._running)
            # Hooks run last in, first out, and threads must stop before Ray's hook ends Ray.
            atexit.unregister(_stop_all)
            atexit.register(_stop_all)
        return self._running

    def _cutting(self) -> Cutting:
        return Cutting(self._open().server, self._delivery, self._rank, self._layout)

    def _place(self) -> Position:
        return Position(self._position(), self._done)

    def _position(self) -> Cursor:
        self._settle()
        if reached := self._reached:
            steps, step = reached
            self._cursor, self._reached = steps.cursor(step), None
        return self._cursor

    def _settle(self) -> None:
        """Notes the last batch that was taken. A loop does so for each group, so it is brief."""
        if (steps := self._steps) is None:
            return
        before, taken = self._settled, len(steps.sizes) - length_hint(self._batches)
        if taken > before:
            self._settled, self._reached = taken, (steps, taken - 1)
            self._global_rows = steps.global_rows[taken - 1]
            self._done += taken - before if self._length else 0
            self._meter.steps += taken - before
            self._meter.rows += sum(steps.sizes[before:taken])

    def _move(self, cursor: Cursor, done: int | None = None) -> None:
        if cursor != self._position() or done not in (None, self._done):
            self._pause()
            self._cursor, self._done = cursor, self._done if done is None else done
            self._moves += 1

    def _pause(self) -> None:
        self._position()
        self._steps = None
        deque(self._batches, maxlen=0)  # a loop that is under way must not get these
        if self._running:
            self._running.pause()

    def _fetch(self) -> Steps:
        began = time.perf_counter()
        self._settle()
        running = self._open()
        assert self._make
        if running.conveyor is None:
            running.conveyor = Conveyor(self._cutting(), self._make, self._place())
        try:
            ready = running.conveyor.next()
            self._make.target.hand_over(ready.tensors, ready.events)
        except FeedError as error:
            # Only reading can tell that a function has changed since the state was saved.
            if isinstance(error, StateError) and self._is_lenient:
                self._is_lenient = False
                self.reset()
                return self._fetch()
            self.close()  # the cursor stands, so another loop tries the same rows again
            raise error.with_traceback(None) from error.__cause__
        except BaseException:
            running.pause()
            raise
        steps = ready.steps
        self._steps, self._batches, self._settled = steps, iter(ready.batches), 0
        if not steps.sizes:  # only a dropped tail was left
            self._reached = (steps, 0)
        self._meter.received(steps.tally, time.perf_counter() - began)
        return steps

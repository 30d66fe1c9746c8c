"""The slices of a loader without Ray: in turn, on threads, or left to the rank that gets a row."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from feeds.columns.base import Index
from feeds.columns.rows import Rows, concat_rows
from feeds.core.tally import Tally
from feeds.core.warning import warn
from feeds.order.dealing import Seating
from feeds.runtime.server import Stopped
from feeds.tasks.rounds import Round
from feeds.tasks.slices import Slicer, Slices
from feeds.tasks.work import Work

TASK_SECONDS = 0.05  # of slices in one round
DECODERS = min(os.cpu_count() or 1, 4)  # threads; each needs the GIL for part of every row


class SliceRunner:
    def __init__(self, work: Work, stop: threading.Event, reads_ahead: bool) -> None:
        self._work, self._stop = work, stop
        is_threaded = reads_ahead and _only_decodes(work) and not _can_defer(work)
        self._threads = ThreadPoolExecutor(DECODERS, "feeds-decode") if is_threaded else None
        self._seconds_a_row = TASK_SECONDS

    def of_window(self, slicer: Slicer, rounds: Iterator[Round]) -> Iterator[Round]:
        work = self._work
        started: deque[Future[list[Round]]] = deque()
        while not slicer.is_done:
            if not (slices := slicer.cut(int(TASK_SECONDS / self._seconds_a_row))):
                slicer.add(next(rounds))
            elif _can_defer(work) and not slices.skip:
                yield from _deferred(work, slices)
            elif not self._threads:
                yield from self._timed(slices)
            else:
                started.append(self._threads.submit(list, self._timed(slices)))
                if len(started) > DECODERS:
                    yield from started.popleft().result()
        while started:
            yield from started.popleft().result()

    def _timed(self, slices: Slices) -> Iterator[Round]:
        if self._stop.is_set():
            raise Stopped
        for one in self._work.of_slices(slices):
            if cost := one.header.cost:
                self._seconds_a_row = max(cost.seconds, 1e-9)
            yield one


def _only_decodes(work: Work) -> bool:
    """A user's function need not be safe on two threads, and tokenizers have their own."""
    if not (stages := work.slice_stages):
        return False
    costly = [s for s in stages.choosing.stages + stages.making.stages if s.is_costly or s.function]
    return bool(costly) and all(stage.gains_by_threads for stage in costly)


def _can_defer(work: Work) -> bool:
    stages, seating = work.slice_stages, work.seating
    if not stages or stages.only_chooses or not seating.calls_alone or seating.ranks == 1:
        return False
    is_bucketed = bool(work.batching and work.batching.bucket)
    return not is_bucketed and any(stage.is_costly for stage in stages.making.stages)


def _deferred(work: Work, slices: Slices) -> Iterator[Round]:
    """A slice's rounds before its row-for-row stages, which then run on the rank's rows alone."""
    stages = work.slice_stages
    assert stages
    ranks = work.seating.ranks
    early = replace(
        work,
        slice_stages=replace(stages, only_chooses=True),
        batching=None,
        seating=Seating(ranks, ranks),
        expand_late=True,
    )
    rounds = list(early.of_slices(slices))
    if len(rounds) > 1 and any(stage.varies_by_epoch for stage in stages.making.stages):
        yield from work.of_slices(slices)  # draws go by calls, which would span these rounds
        return
    row_bytes = slices.probe.row_bytes if slices.probe else 0
    for one in rounds:
        header = replace(
            one.header,
            in_runs=work.deals_in_runs(slices),
            expanded_bytes=max(one.header.expanded_bytes, row_bytes * one.header.rows),
        )
        yield _Unfinished(header, one.blocks, work=work, slices=slices)


@dataclass(eq=False, kw_only=True)
class _Unfinished(Round):
    work: Work
    slices: Slices
    _whole: list[Rows] = field(default_factory=list)

    def take(self, block: int, index: Index) -> Rows:
        stages = self.work.slice_stages
        assert stages
        if not any(stage.varies_by_epoch for stage in stages.making.stages):
            return self._finished(super().take(block, index))
        # Draws go by calls, so those must be the same on every rank.
        self._whole[:] = self._whole or [self._finished(super().take(block, slice(None)))]
        return self._whole[0].take(index)

    def _finished(self, rows: Rows) -> Rows:
        stages, tally = self.work.slice_stages, Tally()
        assert stages
        made = stages.making.run(
            iter([rows]), stages.context(self.slices, self.slices.start, tally)
        )
        finished = self.work.checked(concat_rows(list(made)), tally)
        for topic, message in tally.warnings.items():
            warn(message, topic)
        return finished

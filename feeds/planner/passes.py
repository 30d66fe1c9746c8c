"""A job on all the rows of an epoch, a part at a time, without any loader."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, groupby, islice
from typing import Any, TypeVar

import numpy as np

from feeds.columns.rows import Rows
from feeds.core.tally import Tally
from feeds.core.warning import warn, warning_into
from feeds.order.arrays import Array
from feeds.planner.runner import Needs, Runner
from feeds.tasks.pools import Pool
from feeds.tasks.rounds import Round
from feeds.tasks.slices import Slicer, Slices
from feeds.tasks.work import Work

T = TypeVar("T")
# Gets a part's number and its rows, slice by slice. Without slices, all its rows count as one.
Job = Callable[[int, Iterator[Iterator[Rows]]], T]

PARALLEL_PARTS = 16
MIN_SPREAD_ROWS = 1024  # in a window; the slices of a smaller one are not worth tasks


def each_part(
    work: Work, windows: Iterable[list[Pool]], run: Runner, needs: Needs, job: Job[T]
) -> Iterator[tuple[int, T]]:
    """Each part's window and result, in order. The parts are the same for any choice of columns.

    A part is a window if one task can do that well. Otherwise the window's pools are read first,
    and its rounds or slices are parts.
    """
    if work.slice_stages and work.slice_stages.in_actors:  # one run, as each builds the model anew
        cut = (p for w in windows for p in _parts(work, w, run.rounds(work, w, needs)))
        in_actors = Needs(work.slice_stages.resources)
        yield from _warned(run(partial(_run_part, work, job), enumerate(cut), in_actors))
        return
    numbers = count()
    for is_spread, some in groupby(windows, partial(_is_spread, work)):
        if not is_spread:
            items = ((next(numbers), pools) for pools in some)
            yield from _run_on_pools(work, job, items, run, needs)
            continue
        for pools in some:
            parts = _parts(work, pools, run.rounds(work, pools, needs))
            # Ray keeps track of the references to blocks in a task's function, and not in its item.
            places = [(next(numbers), index) for index in range(len(parts))]
            call = partial(_run_listed, work, job, parts)
            try:
                yield from _warned(run(call, places, Needs(needs.resources)))
            finally:
                parts.clear()  # Ray Data holds `call` in a cycle, until some later collection


def counts_by_slice(
    work: Work, windows: Iterable[list[Pool]], run: Runner, needs: Needs
) -> Iterator[Array]:
    """For each window, the rows that come of each slice; or of each pool, if there are none."""
    if work.slice_stages:
        found = each_part(only_counting(work), windows, run, needs, count_slices)
    else:
        items = ((0, [pool]) for pools in windows for pool in pools)
        found = _run_on_pools(work, count_slices, items, run, needs)
    for _, parts in groupby(found, lambda part: part[0]):
        yield np.array([rows for _, counts in parts for rows in counts], np.int64)


def only_counting(work: Work) -> Work:
    """The same slices, without the stages that give a row for each row."""
    stages = work.slice_stages
    return replace(work, slice_stages=stages and replace(stages, only_chooses=True))


def is_cut_into_parts(work: Work, windows: Iterable[list[Pool]]) -> bool:
    """Whether any window is more than one part. Later windows are like the first few."""
    return work.pool_stages.layout.pools > 1 or any(
        _is_spread(work, pools) for pools in islice(windows, PARALLEL_PARTS)
    )


def count_slices(number: int, slices: Iterator[Iterator[Rows]]) -> list[int]:
    return [sum(map(len, pieces)) for pieces in slices]


def rows_of_window(work: Work, pools: list[Pool]) -> Iterator[Rows]:
    """In order, made in this process."""
    if len(pools) > 1 and not work.slice_stages:
        rounds = map(_raising, work.rounds_here(pools))
        return (one.between(0, one.header.rows) for one in rounds if one.header.rows)
    return chain.from_iterable(_slices_of(work, pools, Tally()))


def _run_on_pools(
    work: Work, job: Job[T], items: Iterator[tuple[int, list[Pool]]], run: Runner, needs: Needs
) -> Iterator[tuple[int, T]]:
    for holds_blocks, some in groupby(items, lambda item: bool(item[1][0].window.turns)):
        if not holds_blocks:
            yield from _warned(run(partial(_run_part, work, job), some, needs))
            continue
        yield from _warned(_in_waves(partial(_run_part, work, job), some, run, needs))


def _in_waves(
    call: Callable[[Any], T], items: Iterator[Any], run: Runner, needs: Needs
) -> Iterator[T]:
    """For items that hold blocks. Waves grow, so that stopping early saves time."""
    size = 1
    while wave := [partial(_without_blocks, call, item) for item in islice(items, size)]:
        size = max(min(2 * size, 2 * run.slots(needs)), 1)
        yield from (result for result, _ in run.with_blocks(wave, needs))


def _without_blocks(call: Callable[[Any], T], item: Any) -> tuple[T, list[Rows]]:
    return call(item), []


def _is_spread(work: Work, pools: list[Pool]) -> bool:
    window, stages = pools[0].window, work.slice_stages
    is_costly = stages and any(s.is_costly for s in stages.choosing.stages + stages.making.stages)
    is_few = window.of_epoch < PARALLEL_PARTS // 2 and window.stored_rows >= MIN_SPREAD_ROWS
    return window.pools > 1 or bool(is_costly and is_few and not window.turns)


def _parts(work: Work, pools: list[Pool], rounds: Iterator[Round]) -> list[Any]:
    window = pools[0].window
    rows = min(
        window.stored_rows // PARALLEL_PARTS, work.pool_stages.layout.window_rows // window.pools
    )
    if work.slice_stages:
        rows = rows if _is_spread(work, pools) else 2**62
        return list(Slicer(work.slice_stages, window, window.key).cut_all(rounds, rows))
    rows = window.stored_rows // window.pools + 1
    return [
        (one, start, min(start + rows, one.header.rows))
        for one in map(_raising, rounds)
        for start in range(0, max(one.header.rows, 1), rows)
    ]


def _raising(one: Round) -> Round:
    if one.header.error:
        raise one.header.error
    return one


def _slices_of(work: Work, part: Any, tally: Tally) -> Iterator[Iterator[Rows]]:
    if isinstance(part, tuple):
        one, start, stop = part
        tally.add(one.header.tally)
        yield iter([one.between(start, stop)] if stop > start else [])
    elif not (stages := work.slice_stages):
        yield work.pool_stages(part[0], tally)
    else:
        for some in [part] if isinstance(part, Slices) else work.slices_here(part, 0):
            tally.add(some.tally)
            for start, pieces in some.each():
                yield stages.run(pieces, stages.context(some, start, tally))


def _run_part(work: Work, job: Job[T], item: tuple[int, Any]) -> tuple[int, T, dict[str, str]]:
    (number, part), tally = item, Tally()
    if isinstance(part, tuple):
        window = part[0].header.key.window
    else:
        window = (part if isinstance(part, Slices) else part[0]).window.number
    with warning_into(tally):
        return window, job(number, _slices_of(work, part, tally)), tally.warnings


def _run_listed(
    work: Work, job: Job[T], parts: list[Any], item: tuple[int, int]
) -> tuple[int, T, dict[str, str]]:
    return _run_part(work, job, (item[0], parts[item[1]]))


def _warned(results: Iterator[tuple[int, T, dict[str, str]]]) -> Iterator[tuple[int, T]]:
    seen: set[str] = set()
    for window, result, warnings in results:
        for topic in warnings.keys() - seen:
            warn(warnings[topic], topic)
        seen |= warnings.keys()
        yield window, result

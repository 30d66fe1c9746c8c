"""`feeds profile`: the tasks and the loader in turn, on one thread, with a clock on each."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from feeds.api.feed import Feed
from feeds.cli import terminal
from feeds.cli.terminal import Report
from feeds.core.tally import Tally
from feeds.loader.direct import Direct
from feeds.runtime.server import Slab
from feeds.tasks.slabs import Key

DEFAULT_BATCH = 256
SLABS = "making slabs"
BATCHES = "making batches"
# Ray's own work, and the copy through the object store, are not measured here.
HEADROOM = 1.5


@dataclass
class _Clocked:
    """The source of slabs, with what it has made and how long that took."""

    next_slab: Callable[[Key], Slab]
    rows: int = 0
    seconds: float = 0
    tally: Tally = field(default_factory=Tally)

    def __call__(self, key: Key) -> Slab:
        began = time.perf_counter()
        slab = self.next_slab(key)
        self.seconds += time.perf_counter() - began
        self.rows += slab(0).header.rows
        self.tally.add(slab(0).header.tally)
        return slab


def profile(feed: Feed, seconds: float, step_time: float | None, ranks: int) -> Report:
    recipe = (feed if feed._recipe.batching else feed.batch(DEFAULT_BATCH))._recipe
    assert recipe.batching
    direct = Direct(recipe)
    direct.slabs()(Key(0, 0, 0))  # imports, counting passes and building classes are not timed
    tasks = _Clocked(direct.slabs())
    began, rows, batches = time.perf_counter(), 0, 0
    for ready in direct.batches(tasks):
        batches += len(ready.batches)
        rows += sum(ready.steps.sizes)
        if ready.steps.ends_epoch or time.perf_counter() - began > seconds:
            break
    in_loader = (time.perf_counter() - began - tasks.seconds) / rows  # seconds a row
    per_row = {name: spent / tasks.rows for name, spent in tasks.tally.seconds.items()}
    per_row[SLABS] = max(tasks.seconds / tasks.rows - sum(per_row.values()), 0)
    in_tasks = sum(per_row.values())
    parts = {name: spent / (in_tasks + in_loader) for name, spent in per_row.items()}
    parts[BATCHES] = in_loader / (in_tasks + in_loader)
    report: Report = {
        "rows": rows,
        "rows_per_second": 1 / (in_tasks + in_loader),
        "task_rows_per_second": 1 / in_tasks,
        "loader_rows_per_second": 1 / in_loader,
        "bytes_read": tasks.tally.bytes_read,
        "bytes_per_row": tasks.tally.bytes_read / tasks.rows,
        "shares": parts,
        "bottleneck": _bottleneck(parts),
    }
    if step_time:
        step_rows = recipe.batching.global_size or (recipe.batching.size or rows / batches) * ranks
        report["step_time"], report["ranks"] = step_time, ranks
        report["cpus_needed"] = math.ceil(HEADROOM * in_tasks * step_rows / step_time)
        report["loader_keeps_up"] = in_loader * step_rows / ranks < step_time
    return report


def show(report: Report) -> None:
    terminal.say(f"{report['rows_per_second']:,.0f} rows a second on one CPU", "bold")
    terminal.say(
        f"Tasks make {report['task_rows_per_second']:,.0f} a CPU, and one rank's loader "
        f"{report['loader_rows_per_second']:,.0f}. Read {terminal.size(report['bytes_read'])}, "
        f"{terminal.size(report['bytes_per_row'])} a row."
    )
    terminal.say()
    terminal.print_table(["time", "in"], ((f"{s:4.0%}", n) for n, s in report["shares"].items()))
    terminal.say()
    terminal.say(report["bottleneck"])
    if "cpus_needed" in report:
        terminal.say(
            f"Steps of {report['step_time']:g} s on {report['ranks']} rank(s) need about "
            f"{report['cpus_needed']} data CPU(s), with {HEADROOM - 1:.0%} added for Ray."
        )
        if not report["loader_keeps_up"]:
            terminal.say("On a CPU, making one batch takes longer than such a step.", "yellow")


def _bottleneck(parts: dict[str, float]) -> str:
    slowest = max(parts, key=parts.__getitem__)
    remedy = {
        "read": "select fewer columns, use cache= for a bucket, or add data CPUs",
        BATCHES: "each rank does that itself, and on its GPU if it has one",
    }.get(slowest, "it runs in the tasks, so more data CPUs help")
    return f"The bottleneck is {slowest}, with {parts[slowest]:.0%} of the time: {remedy}."

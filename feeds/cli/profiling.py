"""`feeds profile`: the tasks and the loader in turn, on one thread, with a clock on each."""

import math
import time
from dataclasses import dataclass, field

from feeds.api.feed import Feed
from feeds.cli import terminal
from feeds.cli.terminal import Report
from feeds.core.tally import Tally
from feeds.loader.inline import Reading, inline_batches
from feeds.planner.plan import Plan
from feeds.planner.runner import HERE
from feeds.tasks.rounds import Key, Round

DEFAULT_BATCH = 256
BLOCKS = "making blocks"
BATCHES = "making batches"
# Ray's own work, and the copy through the object store, are not measured here.
HEADROOM = 1.5
FEW_TASKS = 8


@dataclass
class _Clock:
    """What the tasks have made, and how long that took."""

    rows: float = 0
    seconds: float = 0
    tally: Tally = field(default_factory=Tally)

    def watching(self, reading: Reading) -> Reading:
        def next_round(key: Key) -> Round:
            began = time.perf_counter()
            one = reading(key)
            self.seconds += time.perf_counter() - began
            self.rows += one.header.rows
            self.tally.add(one.header.tally)
            return one

        return next_round


def profile(feed: Feed, seconds: float, step_time: float | None, ranks: int) -> Report:
    recipe = (feed if feed._recipe.batching else feed.batch(DEFAULT_BATCH))._recipe
    assert recipe.batching
    plan = Plan(recipe, recipe.default_layout(), HERE)
    # A window of one pool costs a row as much as any other, and is read within the time.
    next(inline_batches(recipe, is_one_pool=True))  # imports, passes and building are not timed
    tasks = _Clock()
    began, rows, batches = time.perf_counter(), 0, 0
    for ready in inline_batches(recipe, tasks.watching, is_one_pool=True):
        batches += len(ready.batches)
        rows += sum(ready.steps.sizes)
        if ready.steps.ends_epoch or time.perf_counter() - began > seconds:
            break
    in_loader = (time.perf_counter() - began - tasks.seconds) / rows  # seconds a row
    per_row = {name: spent / tasks.rows for name, spent in tasks.tally.seconds.items()}
    per_row[BLOCKS] = max(tasks.seconds / tasks.rows - sum(per_row.values()), 0)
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
        "bottleneck": _bottleneck(parts, plan),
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


def _bottleneck(parts: dict[str, float], plan: Plan) -> str:
    slowest = max(parts, key=parts.__getitem__)
    if slowest == BATCHES:
        remedy = "each rank does that itself, and on its GPU if it has one"
    elif (most := _most_cpus(slowest, plan)) is not None:
        remedy = (
            f"an epoch has only {most} task(s) for that, so more CPUs than that would not help it. "
            + (
                "Store the data in smaller chunks"
                if slowest in ("read", BLOCKS)
                else "Call it after shuffle, rolling and splits, or use smaller chunks"
            )
        )
    elif slowest == "read":
        remedy = "select fewer columns, use cache= for a bucket, or add data CPUs"
    else:
        remedy = "it runs in the tasks, so more data CPUs help"
    return f"The bottleneck is {slowest}, with {parts[slowest]:.0%} of the time: {remedy}."


def _most_cpus(part: str, plan: Plan) -> int | None:
    """How many tasks can share an epoch of that work, where they are few."""
    if part in map(str, plan.recipe.stages[plan.border :]):
        return None
    pools = plan.window_count(0) * plan.pools
    return pools if pools < FEW_TASKS else None

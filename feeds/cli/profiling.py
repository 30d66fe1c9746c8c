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
from feeds.recipe.fetching import fetching
from feeds.stages.base import NativeStage
from feeds.stages.functions import Function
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

    plan: Plan
    rows: int = 0
    seconds: float = 0
    tally: Tally = field(default_factory=Tally)
    window: Tally = field(default_factory=Tally)  # the part of it that is of the last window
    reached: Key = Key(0, 0)  # noqa: RUF009

    def watching(self, reading: Reading) -> Reading:
        def next_round(key: Key) -> Round:
            began = time.perf_counter()
            header = (one := reading(key)).header
            self.seconds += (spent := time.perf_counter() - began)
            self.rows, self.reached = self.rows + header.rows, header.next_key
            own = Tally()
            own.add(header.tally)
            # What is left of a window's first round is mostly the trial of the functions.
            if key.start or key.offset or not any(s.function for s in self._sliced):
                own.seconds[BLOCKS] = max(spent - sum(own.seconds.values()), 0)
            self.tally.add(own)
            self.window.add(own)
            self.window = Tally() if header.ends_window else self.window
            return one

        return next_round

    def per_row(self) -> tuple[dict[str, float], float]:
        """Seconds by part, and bytes. A pool is read before its slices, so only a share counts."""
        later, unused = {BLOCKS, *map(str, self._sliced)}, 0.0
        if self.reached.start:
            unused = 1 - min(self.reached.start / _window_rows(self.plan)[self.reached.window], 1)
        seconds = {
            name: spent - (0 if name in later else unused * self.window.seconds[name])
            for name, spent in ({BLOCKS: 0.0} | self.tally.seconds).items()
        }
        nbytes = self.tally.bytes_read - unused * self.window.bytes_read
        return {name: spent / self.rows for name, spent in seconds.items()}, nbytes / self.rows

    @property
    def _sliced(self) -> list[NativeStage]:
        return self.plan.recipe.stages[self.plan.border :]


def profile(feed: Feed, seconds: float, step_time: float | None, ranks: int) -> Report:
    recipe = (feed if feed._recipe.batching else feed.batch(DEFAULT_BATCH))._recipe
    recipe = fetching(recipe)
    assert recipe.batching
    plan = Plan(recipe, recipe.default_layout(), HERE)
    # A window of one pool costs a row as much as any other, and is read within the time.
    next(inline_batches(recipe, is_one_pool=True))  # imports, passes and building are not timed
    tasks = _Clock(Plan(recipe, recipe.default_layout(is_one_pool=True), HERE))
    began, rows, batches = time.perf_counter(), 0, 0
    for ready in inline_batches(recipe, tasks.watching, is_one_pool=True):
        batches += len(ready.batches)
        rows += sum(ready.steps.sizes)
        if ready.steps.ends_epoch or time.perf_counter() - began > seconds:
            break
    in_loader = (time.perf_counter() - began - tasks.seconds) / rows  # seconds a row
    per_row, row_bytes = tasks.per_row()
    in_tasks = sum(per_row.values())
    parts = {name: spent / (in_tasks + in_loader) for name, spent in per_row.items()}
    parts[BATCHES] = in_loader / (in_tasks + in_loader)
    report: Report = {
        "rows": rows,
        "rows_per_second": 1 / (in_tasks + in_loader),
        "task_rows_per_second": 1 / in_tasks,
        "loader_rows_per_second": 1 / in_loader,
        "bytes_read": tasks.tally.bytes_read,
        "bytes_per_row": row_bytes,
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
    elif limit := _limit(slowest, plan):
        remedy = (
            f"only {limit[0]} task(s) at once can do that, so more CPUs than that would not help. "
            f"{limit[1]}"
        )
    elif slowest == "read":
        remedy = "select fewer columns, use cache= for a bucket, or add data CPUs"
    else:
        remedy = "it runs in the tasks, so more data CPUs help"
    return f"The bottleneck is {slowest}, with {parts[slowest]:.0%} of the time: {remedy}."


def _limit(part: str, plan: Plan) -> tuple[int, str] | None:
    """How many tasks can share an epoch of that work, where they are few; and how to get more."""
    stages, sliced = plan.recipe.stages, plan.work().slice_stages
    index = next((i for i, stage in enumerate(stages) if str(stage) == part), None)
    is_on_slices = index is not None and index >= plan.border
    together = stages[plan.border :] if is_on_slices else stages[: plan.border]
    limits = [
        (stage.concurrency, f"Raise the concurrency of {stage}")
        for stage in together
        if isinstance(stage, Function) and stage.concurrency
    ]
    if is_on_slices and sliced:
        tasks = sum(-(-rows // sliced.rows) for rows in _window_rows(plan))
        remedy = "Give it a smaller batch_size" if sliced.multiple > 1 else "The feed has few rows"
    else:
        tasks = (plan.window_count(0) or FEW_TASKS) * plan.pools
        remedy = (
            "Store the data in smaller chunks"
            if index is None
            else "Call it after shuffle, rolling and splits, or use smaller chunks"
        )
    return min([*limits, (tasks, remedy)] if tasks < FEW_TASKS else limits, default=None)


def _window_rows(plan: Plan) -> list[int]:
    """The rows that each window's pools give; their stored rows where only a pass could tell."""
    if plan.is_made_in_turn:
        return [plan.recipe.stored_rows]
    if (rows := Plan(plan.recipe.before(plan.border), plan.layout, HERE).known_rows(0)) is None:
        return [pools[0].window.stored_rows for pools in plan.windows(0)]
    return list(map(int, rows))

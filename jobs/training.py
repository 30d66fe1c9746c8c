"""What the jobs' train functions share: a worker's start, the exact loss, and the metrics."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import ray.train
import ray.train.collective
import ray.train.torch
import torch
import torch.distributed as dist

import feeds
from progress import Progress

SIMULATED_LABEL = "feeds/simulated"
ASKING_S = 1.0  # between questions about preemption; a spot machine gives about 30 s of notice

Scores = Mapping[str, torch.Tensor]  # not reduced: a value for each row, token or pixel


def start_worker(seed: int) -> torch.device:
    """Seeds this worker and returns its device. Dropout differs by rank; DDP copies the weights."""
    for logger in (logging.getLogger(), logging.getLogger("ray.train")):
        for handler in logger.handlers:
            handler.addFilter(_is_news)
    torch.manual_seed(seed + ray.train.get_context().get_world_rank())
    is_simulated = SIMULATED_LABEL in ray.get_runtime_context().get_node_labels()
    return torch.device("cpu") if is_simulated else ray.train.torch.get_device()


def is_bad_input(error: BaseException | None) -> bool:
    return isinstance(error, feeds.FeedError) and not error.retryable


def share_of_mean(
    losses: torch.Tensor, global_count: float | torch.Tensor, ranks: int
) -> torch.Tensor:
    """What a rank differentiates, so that the gradient is that of the mean over all ranks.

    DDP averages the ranks' gradients. With `losses.mean()`, a row on a rank that has fewer rows
    would count for more, and the result would depend on the number of ranks.
    """
    return losses.sum() * ranks / global_count


def global_count(losses: torch.Tensor) -> torch.Tensor:
    """The losses on all ranks, where a row has several. Otherwise that is `loader.global_rows`."""
    count = torch.tensor(losses.numel(), device=losses.device)
    dist.all_reduce(count)
    return count.clamp(min=1)


class Monitor:
    """Counts and times the steps, averages their scores, and shows progress. Every rank has one.

    Its state is the sums of the epoch so far.
    """

    def __init__(self, loader: feeds.Loader, epochs: int, progress: Progress) -> None:
        self._loader, self._epochs = loader, epochs
        self._progress = progress if dist.get_rank() == 0 else None
        self._metrics: dict[str, Any] = {"step": 0, "epoch_step": 0}
        self._means, self._pace = _Means(), _Pace(loader)
        self._preemption = _Preemption()
        self._title = ""
        self._steps_in_epoch: int | None = None

    @property
    def steps(self) -> int:
        return int(self._metrics["step"])

    def resume(self, metrics: Mapping[str, Any] | None) -> None:
        """Takes what `feeds.train.restore` returned."""
        self._metrics |= metrics or {}
        if self._loader.epoch >= self._epochs:
            self._say("This run has finished. Give it more --epochs, or start another with --name.")
        elif self.steps:
            self._say(f"Resuming after step {self.steps:,} on {dist.get_world_size()} worker(s)")

    def start_epoch(self) -> None:
        self._title = f"Epoch {self._loader.epoch + 1} of {self._epochs}"
        try:
            self._steps_in_epoch = len(self._loader) if self._progress else None
        except TypeError:  # a filter or a bucket hides it
            self._steps_in_epoch = None
        self._show(now=True)
        self._pace.resume()

    def step(self, scores: Scores) -> None:
        self._means.add(scores)
        self._pace.stepped()
        self._metrics["step"] += 1
        self._metrics["epoch_step"] += 1
        self._show(now=False)

    def is_checkpoint_due(self, every: int) -> bool:
        """Every so many steps, and when a worker's node is about to go. Every rank calls it."""
        if is_warned := self._preemption.is_new():
            self._say(f"A node is being preempted. Saving a checkpoint after step {self.steps:,}")
        return is_warned or self.steps % every == 0

    def end_epoch(self, validation: Iterable[Scores]) -> None:
        self._show(now=True)
        means = _Means()
        for scores in validation:
            means.add(scores)
        self._metrics |= self._means.gather("train_") | means.gather("valid_")
        self._metrics |= {"epoch": self._loader.epoch, "epoch_step": 0}
        self._means = _Means()
        trained, validated = _listed(self._metrics, "train_"), _listed(self._metrics, "valid_")
        self._say(f"Epoch {self._loader.epoch}: {trained}; validation {validated}")

    @contextlib.contextmanager
    def paused(self) -> Iterator[dict[str, Any]]:
        """Gives the metrics so far, and stops the clock for a checkpoint. Every rank calls it."""
        self._metrics |= self._means.gather("train_") | self._pace.metrics()
        yield self._metrics | {"workers": dist.get_world_size()}
        self._pace.resume()

    def state_dict(self) -> dict[str, list[float]]:
        return self._means.everyones

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self._means.everyones = state

    def _show(self, *, now: bool) -> None:
        if self._progress:
            step = self._metrics["epoch_step"]
            self._progress.show(self._title, step, self._steps_in_epoch, now=now)

    def _say(self, text: str) -> None:
        if self._progress:
            self._progress.say(text)


def summary(metrics: Mapping[str, Any]) -> str:
    return (
        f"Validation after epoch {metrics['epoch']}: {_listed(metrics, 'valid_')}\n"
        f"{metrics['rows_per_second']:,.0f} rows a second on {metrics['workers']} worker(s), with "
        f"{metrics['wait_share']:.1%} of the time spent waiting for data "
        f"(after {metrics['first_batch_seconds']:.1f} s for the first batch)"
    )


class _Preemption:
    """Asking Ray Train is a barrier, so all ranks ask after the same steps: about once a second."""

    def __init__(self) -> None:
        self._nodes: set[str] = set()
        self._steps_apart = self._steps_left = 1
        self._asked_at = time.monotonic()

    def is_new(self) -> bool:
        self._steps_left -= 1
        if self._steps_left:
            return False
        notice = ray.train.get_preemption_info()
        fitting = int(self._steps_apart * ASKING_S / (time.monotonic() - self._asked_at))
        own = max(min(fitting, 2 * self._steps_apart), 1)
        self._steps_apart = self._steps_left = ray.train.collective.broadcast_from_rank_zero(own)
        self._asked_at = time.monotonic()
        new = set(notice.preempted_node_ids if notice else ()) - self._nodes
        self._nodes |= new
        return bool(new)


class _Means:
    """Running means over all ranks. Sums stay on the device until they are asked for."""

    def __init__(self) -> None:
        self._mine: dict[str, tuple[Any, int]] = {}
        self.everyones: dict[str, list[float]] = {}

    def add(self, scores: Mapping[str, torch.Tensor]) -> None:
        for name, values in scores.items():
            total, count = self._mine.get(name, (0.0, 0))
            total = total + values.detach().sum(dtype=torch.float64)
            self._mine[name] = total, count + values.numel()

    def gather(self, prefix: str) -> dict[str, float]:
        """The means so far. Every rank calls it."""
        for name, (total, count) in sorted(self._mine.items()):
            pair = torch.stack([total, total.new_tensor(count)])
            dist.all_reduce(pair)
            before = self.everyones.get(name, [0.0, 0.0])
            self.everyones[name] = (pair.cpu() + torch.tensor(before, dtype=pair.dtype)).tolist()
        self._mine.clear()
        return {prefix + name: total / max(n, 1) for name, (total, n) in self.everyones.items()}


class _Pace:
    """Times the steps. The wait for the first batch is apart, as it includes the start of Ray."""

    def __init__(self, loader: feeds.Loader) -> None:
        self._loader = loader
        self._first_wait: float | None = None
        self._rows, self._seconds, self._mark = 0, 0.0, time.perf_counter()

    def resume(self) -> None:
        self._mark = time.perf_counter()

    def stepped(self) -> None:
        if self._first_wait is None:
            self._first_wait = self._loader.stats()["wait_seconds"]
        now = time.perf_counter()
        self._rows += self._loader.global_rows
        self._seconds, self._mark = self._seconds + now - self._mark, now

    def metrics(self) -> dict[str, Any]:
        stats, first = self._loader.stats(), self._first_wait or 0.0
        seconds = max(self._seconds - first, 1e-9)
        return {
            "rows_per_second": self._rows / seconds,
            "wait_share": min((stats["wait_seconds"] - first) / seconds, 1.0),
            "first_batch_seconds": first,
            "feed_rows": self._rows,
            "feed_bytes_read": stats["bytes_read"],
            "feed_wait_seconds": stats["wait_seconds"],
            "feed_dropped_rows": sum(stats["dropped"].values()),
        }


def _is_news(record: logging.LogRecord) -> bool:
    """Ray would repeat every rank's metrics, and an error that the job prints once."""
    return "Reporting training result" not in str(record.msg) and not is_bad_input(sys.exception())


def _listed(metrics: Mapping[str, Any], prefix: str) -> str:
    names = [name.removeprefix(prefix) for name in metrics if name.startswith(prefix)]
    names.sort(key=lambda name: name != "loss")
    return ", ".join(f"{name} {metrics[prefix + name]:.4f}" for name in names)

"""The loop that every Ray Train worker runs: steps, checkpoints and validation."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

import feeds
from progress import Progress

BAD_INPUT = (feeds.RecipeError, feeds.DataError, feeds.StateError)

Score = Callable[[Any, Any], Mapping[str, torch.Tensor]]


@dataclass(frozen=True, kw_only=True)
class Plan:
    train: feeds.Feed
    valid: feeds.Feed
    model: Callable[[], torch.nn.Module]
    score: Score
    optimizer: Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer]
    loss_per_row: bool
    loader_options: Mapping[str, Any]
    epochs: int
    seed: int
    checkpoint_every: int
    has_simulated_gpus: bool


def train(plan: Plan, progress: Progress) -> None:
    for handler in logging.getLogger().handlers:  # Ray would repeat every rank's metrics
        handler.addFilter(lambda record: "Reporting training result" not in str(record.msg))
    device = torch.device("cpu") if plan.has_simulated_gpus else ray.train.torch.get_device()
    options = {"device": device, **plan.loader_options}
    try:
        with plan.train.loader(**options) as loader, plan.valid.loader(**options) as valid_loader:
            _Worker(plan, progress, device, loader, valid_loader).run()
    except BAD_INPUT:
        logging.disable(logging.ERROR)  # the job prints it once, and Ray would for every rank
        raise


def share_of_mean(
    losses: torch.Tensor, global_count: float | torch.Tensor, ranks: int
) -> torch.Tensor:
    """What a rank differentiates, so that the gradient is that of the mean over all ranks.

    DDP averages the ranks' gradients. With `losses.mean()`, a row on a rank that has fewer rows
    would count for more, and the result would depend on the number of ranks.
    """
    return losses.sum() * ranks / global_count


def summary(metrics: Mapping[str, Any]) -> str:
    return (
        f"Validation after epoch {metrics['epoch']}: {_listed(metrics, 'valid_')}\n"
        f"{metrics['rows_per_second']:,.0f} rows a second on {metrics['workers']} worker(s), with "
        f"{metrics['wait_share']:.1%} of the time spent waiting for data "
        f"(after {metrics['first_batch_seconds']:.1f} s for the first batch)"
    )


class Means:
    """Running means over all ranks. Sums stay on the device until they are asked for."""

    def __init__(self) -> None:
        self._mine: dict[str, tuple[Any, int]] = {}
        self._everyones: dict[str, list[float]] = {}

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
            before = self._everyones.get(name, [0.0, 0.0])
            self._everyones[name] = (pair.cpu() + torch.tensor(before, dtype=pair.dtype)).tolist()
        self._mine.clear()
        return {prefix + name: total / max(n, 1) for name, (total, n) in self._everyones.items()}

    def state_dict(self) -> dict[str, list[float]]:
        return self._everyones

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self._everyones = state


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


class _Worker:
    def __init__(
        self,
        plan: Plan,
        progress: Progress,
        device: torch.device,
        loader: feeds.Loader,
        valid_loader: feeds.Loader,
    ) -> None:
        context = ray.train.get_context()
        self._rank, self._ranks = context.get_world_rank(), context.get_world_size()
        self._plan, self._loader, self._valid_loader = plan, loader, valid_loader
        self._progress = progress
        torch.manual_seed(plan.seed)
        self._bare_model = plan.model()
        self._model = ray.train.torch.prepare_model(self._bare_model, device)
        self._optimizer = plan.optimizer(self._model.parameters())
        torch.manual_seed(plan.seed + 1 + self._rank)  # so that ranks differ in their dropout
        self._means = Means()
        self._things: dict[str, Any] = {
            "model": self._model,
            "optimizer": self._optimizer,
            "loader": loader,
            "means": self._means,
        }
        self._metrics = feeds.train.restore(**self._things) or {"step": 0, "epoch_step": 0}
        self._pace = _Pace(loader)

    def run(self) -> None:
        if self._loader.epoch >= self._plan.epochs:
            self._say("This run has finished. Give it more --epochs, or start another with --name.")
        elif step := self._metrics["step"]:
            self._say(f"Resuming after step {step:,} on {self._ranks} worker(s)")
        while (epoch := self._loader.epoch) < self._plan.epochs:
            self._train_epoch(epoch)
            self._metrics |= self._means.gather("train_") | self._validate()
            self._metrics |= {"epoch": epoch + 1, "epoch_step": 0}
            self._means.load_state_dict({})
            self._checkpoint()
            trained, validated = _listed(self._metrics, "train_"), _listed(self._metrics, "valid_")
            self._say(f"Epoch {epoch + 1}: {trained}; validation {validated}")

    def _train_epoch(self, epoch: int) -> None:
        self._model.train()
        show = self._progress_bar(epoch)
        show(now=True)
        self._pace.resume()
        for batch in self._loader:
            self._step(batch)
            self._pace.stepped()
            self._metrics["step"] += 1
            self._metrics["epoch_step"] += 1
            if self._loader.epoch != epoch:
                break  # its checkpoint comes after validation
            show(now=False)
            if self._metrics["step"] % self._plan.checkpoint_every == 0:
                self._checkpoint()
                self._pace.resume()
        show(now=True)

    def _step(self, batch: Any) -> None:
        scores = self._plan.score(self._model, batch)
        losses = scores["loss"]
        count: float | torch.Tensor = self._loader.global_rows
        if not self._plan.loss_per_row:
            count = torch.tensor(losses.numel(), device=losses.device)
            dist.all_reduce(count)
            count = count.clamp(min=1)
        self._optimizer.zero_grad()
        share_of_mean(losses, count, self._ranks).backward()
        self._optimizer.step()
        self._means.add(scores)

    def _validate(self) -> dict[str, float]:
        self._model.eval()
        means = Means()
        with torch.no_grad():
            for batch in self._valid_loader:
                means.add(self._plan.score(self._bare_model, batch))
        return means.gather("valid_")

    def _checkpoint(self) -> None:
        self._metrics |= self._means.gather("train_") | self._pace.metrics()
        feeds.train.checkpoint(self._metrics | {"workers": self._ranks}, **self._things)

    def _progress_bar(self, epoch: int) -> Callable[..., None]:
        if self._rank:
            return lambda now: None
        try:
            steps = len(self._loader)
        except TypeError:  # a filter or a bucket hides it
            steps = None
        title = f"Epoch {epoch + 1} of {self._plan.epochs}"
        return lambda now: self._progress.show(title, self._metrics["epoch_step"], steps, now=now)

    def _say(self, text: str) -> None:
        if self._rank == 0:
            self._progress.say(text)


def _listed(metrics: Mapping[str, Any], prefix: str) -> str:
    names = [name.removeprefix(prefix) for name in metrics if name.startswith(prefix)]
    names.sort(key=lambda name: name != "loss")
    return ", ".join(f"{name} {metrics[prefix + name]:.4f}" for name in names)

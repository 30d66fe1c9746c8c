"""What the jobs share outside their workers: flags, the way onto a cluster, Ray Train's configs.

`fit` trains a model of your own with the loop that classify.py shows.
"""

import argparse
import contextlib
import hashlib
import json
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import pyarrow.fs
import ray
import ray.train
import ray.train.torch
import torch
from ray import cloudpickle
from ray.train.torch import TorchConfig
from ray.train.v2.api.config import (
    CheckpointConfig,
    FailureConfig,
    LoggingConfig,
    RunConfig,
    ScalingConfig,
)
from ray.train.v2.torch.torch_trainer import TorchTrainer

import feeds
import progress
import training

ROLE_LABEL = "feeds/role"

# A run goes on from its checkpoint when these change. Any other flag makes it another run.
_FLAGS_OF_ONE_RUN = {"workers", "gpu", "storage", "epochs", "checkpoint_every", "max_failures"}

_BUGS = (AssertionError, AttributeError, LookupError, NameError, TypeError)

# A worker cannot import these files where the job's folder is not the root of what Ray ships.
for _module in (sys.modules[__name__], progress, training):
    cloudpickle.register_pickle_by_value(_module)


def parser(
    description: str | None, *, epochs: int = 3, batch_size: int = 512, learning_rate: float = 1e-3
) -> argparse.ArgumentParser:
    """The flags of every training job, with this job's defaults."""
    flags = argparse.ArgumentParser(description=description)
    add = flags.add_argument_group("training").add_argument
    add("--workers", type=worker_range, default="1", metavar="N|MIN:MAX", help="train workers (1)")
    add("--gpu", action=argparse.BooleanOptionalAction, help="a GPU each (if the cluster has any)")
    add("--storage", type=location, help="a folder or gs:// URI that every node can write (runs)")
    add("--name", type=_run_name, help="the run to start or resume (made from the other flags)")
    add("--epochs", type=positive, default=epochs, help="passes over the data (%(default)s)")
    add("--batch-size", type=positive, default=batch_size, help="over all workers (%(default)s)")
    add("--learning-rate", type=_rate, default=learning_rate, help="(%(default)s)")
    add("--seed", type=_natural, default=0, help="for the weights and the shuffle (%(default)s)")
    add("--checkpoint-every", type=positive, default=1000, metavar="STEPS", help="(%(default)s)")
    add("--max-failures", type=_natural, default=10, help="restarts to allow (%(default)s)")
    return flags


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def worker_range(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    sizes = positive(least), positive(most if colon else least)
    if sizes[0] > sizes[1]:
        raise argparse.ArgumentTypeError(f"{text!r} has its minimum above its maximum")
    return sizes


def location(text: str) -> str:
    """A URI, or an absolute path: workers run in another folder."""
    is_uri = re.match(r"[\w+.-]+:/", text)
    return text.rstrip("/") if is_uri else os.path.abspath(os.path.expanduser(text))


def run(main: Callable[[], object]) -> None:
    """Runs a job. A FeedError ends it with its message, as it says all that a traceback would."""
    try:
        main()
    except feeds.FeedError as error:
        sys.exit(f"{type(error).__name__}: {error}")


def connect() -> None:
    """Joins the cluster in RAY_ADDRESS, which `ray job submit` sets, or else starts a local Ray."""
    if ray.is_initialized():
        return
    if _is_on_own_ray():
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            runtime_env={"worker_process_setup_hook": _do_without_dashboard},
        )
    else:
        ray.init(logging_level=logging.WARNING)


def storage(args: argparse.Namespace) -> str:
    """Where checkpoints and generated data go."""
    if args.storage:
        return str(args.storage)
    connect()
    if len(nodes := _labels()) > 1 or ROLE_LABEL in nodes[0]:
        raise feeds.RecipeError(
            "On a cluster, give --storage: a gs:// URI, or a folder that every node mounts."
        )
    # A submitted job runs in a folder that Ray deletes afterwards.
    return location("~/ray_results" if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else "runs")


def generated(args: argparse.Namespace, name: str, write: Callable[[str], object]) -> str:
    """The place of made-up data, which `write(place)` fills unless an earlier run finished that."""
    place = f"{storage(args)}/data/{name}"
    filesystem, done = fsspec.core.url_to_fs(f"{place}.done")
    if not filesystem.exists(done):
        print(f"No data was given, so some is generated in {place}", flush=True)
        if "://" not in place:
            Path(place).parent.mkdir(parents=True, exist_ok=True)
        if filesystem.exists(unfinished := done.removesuffix(".done")):
            filesystem.rm(unfinished, recursive=True)
        write(place)
        filesystem.pipe(done, b"done\n")
    return place


@contextlib.contextmanager
def progress_shown() -> Iterator[progress.Progress]:
    """Goes around `TorchTrainer.fit`: shows what rank 0 sends, and raises bad input as itself."""
    connect()
    with progress.shown() as shown:
        try:
            yield shown
        except ray.train.ControllerError as error:
            if isinstance(error.controller_failure, feeds.FeedError):
                raise error.controller_failure from None
            raise


def fit(
    args: argparse.Namespace,
    train: feeds.Feed,
    valid: feeds.Feed,
    *,
    model: Callable[[], torch.nn.Module],
    score: Callable[[Any, Any], training.Scores],
    optimizer: Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer] | None = None,
    loss_per_row: bool = True,
    **loader_options: Any,
) -> Any:
    """Trains or resumes any model, prints a summary, and returns Ray Train's `Result`.

    `model()` builds the model. `score(model, batch)` returns `{"loss": ..., "accuracy": ...}`:
    tensors that are not reduced, with a value for each row. Each metric is their mean over all
    ranks. If the loss has a value for each token or pixel instead, pass `loss_per_row=False`.
    """
    make_optimizer = optimizer or (lambda weights: torch.optim.AdamW(weights, args.learning_rate))

    def train_loop() -> None:
        context, device = ray.train.get_context(), training.start_worker(args.seed)
        options = {"device": device, **loader_options}
        loader, valid_loader = train.loader(**options), valid.loader(**options)
        torch.manual_seed(args.seed)
        wrapped = ray.train.torch.prepare_model(bare := model(), device)
        stepper = make_optimizer(wrapped.parameters())
        torch.manual_seed(args.seed + 1 + context.get_world_rank())
        monitor = training.Monitor(loader, args.epochs, shown)
        things = {"model": wrapped, "optimizer": stepper, "loader": loader, "means": monitor}
        monitor.resume(feeds.train.restore(**things))

        def checkpoint() -> None:
            with monitor.paused() as metrics:
                feeds.train.checkpoint(metrics, **things)

        while (epoch := loader.epoch) < args.epochs:
            wrapped.train()
            monitor.start_epoch()
            for batch in loader:
                losses = (scores := score(wrapped, batch))["loss"]
                count = loader.global_rows if loss_per_row else training.global_count(losses)
                stepper.zero_grad()
                training.share_of_mean(losses, count, context.get_world_size()).backward()
                stepper.step()
                monitor.step(scores)
                if loader.epoch != epoch:
                    break  # a feed with `repeat` would run on
                if monitor.is_checkpoint_due(args.checkpoint_every):
                    checkpoint()
            wrapped.eval()
            with torch.no_grad():
                monitor.end_epoch(score(bare, batch) for batch in valid_loader)
            checkpoint()

    with progress_shown() as shown:
        result: Any = TorchTrainer(
            train_loop,
            torch_config=torch_config(),
            scaling_config=scaling_config(args),
            run_config=run_config(args, shown),
        ).fit()
    print(training.summary(result.metrics), flush=True)
    return result


def run_name(args: argparse.Namespace) -> str:
    if args.name:
        return str(args.name)
    flags = {name: value for name, value in vars(args).items() if name not in _FLAGS_OF_ONE_RUN}
    digest = hashlib.sha256(json.dumps(flags, sort_keys=True, default=str).encode())
    return f"{Path(sys.argv[0]).stem}-{digest.hexdigest()[:8]}"


def worker_resources(workers: int, cpus: float) -> dict[str, float]:
    """A CPU for each worker; less where the cluster's `cpus` would leave none to read data."""
    if not 1 <= cpus < workers + 1:
        return {"CPU": 1}
    share = math.floor(1000 * (cpus - 1) / workers) / 1000
    return {"CPU": share} if share else {"CPU": 0, "memory": 2**20}  # Ray needs some request


def torch_config() -> TorchConfig:
    """Ray Train's default, but for scripts/local-cluster, whose GPUs are only numbers."""
    return TorchConfig(backend="gloo" if _is_simulated() else None)


def scaling_config(args: argparse.Namespace) -> ScalingConfig:
    """From --workers and --gpu."""
    least, most = args.workers
    resources = ray.cluster_resources()
    gpus = resources.get("GPU", 0)
    use_gpu = gpus > 0 if args.gpu is None else args.gpu
    if use_gpu and gpus < least:
        shortage = f"The job needs {least} GPU(s), and there are {gpus:g}."
        if _is_on_own_ray():
            raise feeds.RecipeError(f"{shortage} Use fewer --workers, or --no-gpu.")
        print(f"{shortage} It waits for the autoscaler to add them.", flush=True)
    has_data_nodes = any(ROLE_LABEL in labels for labels in _labels())
    cpus = math.inf if has_data_nodes else resources.get("CPU", 0)
    return ScalingConfig(
        num_workers=least if least == most else (least, most),
        use_gpu=use_gpu,
        resources_per_worker=worker_resources(most, cpus) | ({"GPU": 1} if use_gpu else {}),
        elastic_resize_monitor_interval_s=5 if _is_simulated() else 60,
    )


def run_config(args: argparse.Namespace, shown: progress.Progress) -> RunConfig:
    """From --storage, --name and --max-failures."""
    place, name = storage(args), run_name(args)
    print(f"Checkpoints go to {place}/{name}", flush=True)
    filesystem = None
    if place.startswith(("gs://", "gcs://")):
        # gcsfs, so that checkpoints use the credentials and the endpoint that the data does.
        gcs, place = fsspec.core.url_to_fs(place, use_listings_cache=False)
        filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(gcs))
    return RunConfig(
        name=name,
        storage_path=place,
        storage_filesystem=filesystem,
        checkpoint_config=CheckpointConfig(num_to_keep=2),
        failure_config=FailureConfig(max_failures=args.max_failures),
        logging_config=LoggingConfig(log_level="WARNING"),
        callbacks=[_Failures(shown)],
    )


class _Failures(ray.train.UserCallback):
    """Says why the workers stopped, and ends the run if starting them again cannot help."""

    def __init__(self, shown: progress.Progress) -> None:
        self._shown = shown

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            if training.is_bad_input(error):
                logging.disable(logging.ERROR)  # `run` prints it, without Ray's traceback
            if training.is_bad_input(error) or isinstance(error, _BUGS):
                raise error
        for rank, error in worker_exceptions.items():
            reason = str(error).strip().partition("\n")[0]
            self._shown.say(f"Worker {rank} failed. {type(error).__name__}: {reason}")


def _do_without_dashboard() -> None:
    """Ray Train would warn every second that it cannot reach one."""
    cleaner = "ray.train.v2._internal.execution.controller.placement_group_cleaner"
    for name in (cleaner, "ray._private.services"):
        logging.getLogger(name).setLevel(logging.ERROR)


def _is_on_own_ray() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


def _is_simulated() -> bool:
    return any(training.SIMULATED_LABEL in labels for labels in _labels())


def _labels() -> list[dict[str, str]]:
    return [node.get("Labels", {}) for node in ray.nodes() if node["Alive"]]


def _natural(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _run_name(text: str) -> str:
    if text in ("", ".", "..", "data") or "/" in text:
        raise argparse.ArgumentTypeError(f"{text!r} cannot name the run's folder")
    return text

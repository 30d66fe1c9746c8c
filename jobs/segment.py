"""Segments a raster that is too large for a model, or for memory.

Trains a small convolutional net on windows of a dense TileDB array, predicts over all of it on
several workers, stitches the predictions into another array, and draws both side by side.
"""

import argparse
from collections.abc import Mapping
from functools import partial
from typing import Any

import fsspec
import numpy as np
import ray
import ray.train.torch
import tiledb
import torch
from matplotlib.figure import Figure
from ray.train.v2.torch.torch_trainer import TorchTrainer
from torch import nn

import common
import feeds
import training

TILE = 256
DISC_SPACING = 64
PICTURE_SIDE = 1024


class Net(nn.Module):
    """From (batch, height, width[, channels]) to a logit for each pixel."""

    def __init__(self, channels: int, width: int = 12) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm2d(channels, momentum=None),  # so that pixels may have any scale
            nn.Conv2d(channels, width, 3, padding=1),
            nn.Tanh(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.Tanh(),
            nn.Conv2d(width, 1, 3, padding=4, dilation=4),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        pixels = image.float().nan_to_num().reshape(*image.shape[:3], -1).movedim(-1, 1)
        logits: torch.Tensor = self.layers(pixels)
        return logits[:, 0]


def score(model: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    logits, is_object = model(batch["image"]), batch["mask"] > 0
    losses = nn.functional.binary_cross_entropy_with_logits(
        logits, is_object.float(), reduction="none"
    )
    hits = ((logits > 0) == is_object).float()
    return {"loss": losses.mean((1, 2)), "accuracy": hits.mean((1, 2))}


def train_loop(config: dict[str, Any]) -> None:
    """Runs on every worker, and again from the latest checkpoint after a failure."""
    args, ranks = config["args"], ray.train.get_context().get_world_size()
    device = training.start_worker(args.seed)
    loader = config["train"].loader(device=device)
    valid_loader = config["valid"].loader(device=device)
    model = ray.train.torch.prepare_model(Net(config["channels"]), device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    monitor = training.Monitor(loader, args.epochs, config["progress"])
    things = {
        "model": model,
        "optimizer": optimizer,
        "loader": loader,
        "means": monitor,
    }
    monitor.resume(feeds.train.restore(**things))

    for epoch in range(loader.epoch, args.epochs):
        model.train()
        monitor.start_epoch()
        for batch in loader:
            scores = score(model, batch)
            optimizer.zero_grad()
            training.share_of_mean(scores["loss"], loader.global_rows, ranks).backward()
            optimizer.step()
            monitor.step(scores)
            # An epoch's last step waits for its validation.
            if monitor.steps % args.checkpoint_every == 0 and loader.epoch == epoch:
                with monitor.paused() as metrics:
                    feeds.train.checkpoint(metrics, **things)
        model.eval()
        with torch.no_grad():
            monitor.end_epoch(score(model, batch) for batch in valid_loader)
        with monitor.paused() as metrics:
            feeds.train.checkpoint(metrics, **things)


def predict(model: nn.Module, loader: feeds.Loader, stitcher: feeds.Stitcher, device: str) -> None:
    """If Ray has to run this again, the pieces that come twice count once."""
    model.to(device).eval()
    with loader, torch.inference_mode():
        for batch in loader:
            stitcher.add(model(batch["image"]).sigmoid(), batch["window_origin"])


def predict_raster(args: argparse.Namespace, data: str, model: nn.Module, out: str) -> str:
    window = feeds.SlidingWindow((args.window, args.window), args.window // 2 or 1, edge="mirror")
    feed = feeds.read_tiledb_windows(data, window, columns=args.image).rename({args.image: "image"})
    stitcher = feeds.Stitcher(window, shape_of(data), blend="gaussian", out=out, overwrite=True)
    workers, resources = args.workers[0], ray.cluster_resources()
    use_gpu = bool(resources.get("GPU")) if args.gpu is None else args.gpu
    device = "cuda" if use_gpu else "cpu"
    cpus = common.worker_resources(workers, resources.get("CPU", 0))["CPU"]
    task: Any = ray.remote(num_cpus=cpus, num_gpus=int(use_gpu), max_retries=args.max_failures)
    # Each call of add is one write, so batches are larger than in training.
    shards = feed.batch(4 * args.batch_size, tail="pad").shards(workers, device=device)
    ray.get([task(predict).remote(model, loader, stitcher, device) for loader in shards])
    return str(stitcher.result())


def shape_of(uri: str) -> list[int]:
    with tiledb.open(uri) as array:
        return [int(last - first) + 1 for first, last in array.nonempty_domain()]


def corner_of(uri: str, column: str) -> np.ndarray:
    window = feeds.SlidingWindow([min(side, PICTURE_SIDE) for side in shape_of(uri)])
    batch = feeds.read_tiledb_windows(uri, window, columns=column).take(1).peek()
    return np.asarray(batch[column].float().reshape(*window.size, -1).mean(2))


def draw(image: np.ndarray, prediction: np.ndarray, path: str) -> None:
    figure = Figure(figsize=(12, 6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    left.imshow(image, cmap="gray")
    left.set_title("Input")
    figure.colorbar(right.imshow(prediction, vmin=0, vmax=1), shrink=0.8)
    right.set_title("Predicted probability, stitched")
    with fsspec.open(path, "wb") as file:
        figure.savefig(file, format="png", dpi=110)


def write_discs(side: int, uri: str) -> None:
    """Faint discs under noise: no threshold finds them, but a look at a pixel's neighbours does."""
    random, cells = np.random.default_rng(0), side // DISC_SPACING + 1
    radii = random.uniform(6, 22, (cells, cells)) * (random.random((cells, cells)) < 0.8)
    centres = random.uniform(radii, DISC_SPACING - radii, (2, cells, cells))
    axes = [tiledb.Dim(name, (0, side - 1), min(TILE, side), dtype="int64") for name in "yx"]
    attributes = [tiledb.Attr(name, dtype="uint8") for name in ("image", "mask")]
    tiledb.Array.create(uri, tiledb.ArraySchema(tiledb.Domain(*axes), attributes))
    with tiledb.open(uri, "w") as array:
        for top in range(0, side, TILE):
            y, x = np.ogrid[top : min(top + TILE, side), :side]
            cell = (y // DISC_SPACING, x // DISC_SPACING)
            down, across = y % DISC_SPACING - centres[0][cell], x % DISC_SPACING - centres[1][cell]
            mask = np.hypot(down, across) < radii[cell]
            image = np.clip(random.normal(105 + 45 * mask, 35), 0, 255)
            array[top : top + len(y)] = {"image": image.astype("u1"), "mask": mask.astype("u1")}


def main() -> None:
    parser = common.parser(__doc__, epochs=2, batch_size=16, learning_rate=0.01)
    add = parser.add_argument
    add("--data", type=common.location, help="a dense 2-D TileDB array (made-up discs)")
    add("--image", default="image", help="the attribute with the pixels (%(default)s)")
    add("--mask", default="mask", help="the attribute that is above 0 on objects (%(default)s)")
    add("--side", type=common.positive, default=4000, help="of the made-up raster (%(default)s)")
    add("--window", type=common.positive, default=64, help="a window's side (%(default)s)")
    parser.set_defaults(workers="2")
    args = parser.parse_args()
    common.connect()
    data = args.data or common.generated(
        args, f"discs-{args.side}", partial(write_discs, args.side)
    )

    # Training windows do not overlap, so a random split shares no pixel.
    window = feeds.SlidingWindow((args.window, args.window))
    windows = feeds.read_tiledb_windows(data, window, columns=[args.image, args.mask])
    windows = windows.rename({args.image: "image", args.mask: "mask"}).select(["image", "mask"])
    train, valid = windows.train_test_split(0.1, seed=args.seed)
    channels = (*windows.schema["image"].shape, 1)[2] or 1
    config = {
        "args": args,
        "train": train.shuffle(seed=args.seed).batch(global_size=args.batch_size),
        "valid": valid.batch(global_size=args.batch_size),
        "channels": channels,
    }
    with common.progress_shown() as progress:
        result: Any = TorchTrainer(
            train_loop,
            train_loop_config=config | {"progress": progress},
            torch_config=common.torch_config(),
            scaling_config=common.scaling_config(args),
            run_config=common.run_config(args, progress),
        ).fit()
    print(training.summary(result.metrics), flush=True)

    model = Net(channels)
    feeds.train.load(result.checkpoint, model=model)
    folder = f"{common.storage(args)}/{common.run_name(args)}"
    prediction = predict_raster(args, data, model, f"{folder}/prediction")
    draw(corner_of(data, args.image), corner_of(prediction, "data"), f"{folder}/prediction.png")
    print(f"The prediction is in {prediction}, and a picture of it in {folder}/prediction.png")


if __name__ == "__main__":
    common.run(main)

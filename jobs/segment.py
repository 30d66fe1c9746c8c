"""Segments a raster that is too large for a model, or for memory.

Trains a small convolutional net on random crops of a dense TileDB array and its mask, and tests it
on blocks that no crop touches. Then predicts over all of it on several workers, stitches the
predictions into another array, and draws them beside the input.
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
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from ray.train.v2.torch.torch_trainer import TorchTrainer
from torch import nn

import common
import feeds
import stopping
import training
from progress import Progress

TILE = 256
DISC_SPACING = 64
PICTURE_SIDE = 1024


class Net(nn.Module):
    """From (batch, height, width[, channels]) to logits: (batch, classes, height, width)."""

    def __init__(self, channels: int, classes: int, width: int = 12) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm2d(channels, momentum=None),  # so that pixels may have any scale
            nn.Conv2d(channels, width, 3, padding=1),
            nn.Tanh(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.Tanh(),
            nn.Conv2d(width, classes, 3, padding=4, dilation=4),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        pixels = image.float().nan_to_num().reshape(*image.shape[:3], -1).movedim(-1, 1)
        logits: torch.Tensor = self.layers(pixels)
        return logits


def score(model: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    logits = model(batch["image"])
    classes = batch["mask"].long().clamp(0, logits.shape[1] - 1)
    losses = nn.functional.cross_entropy(logits, classes, reduction="none")
    hits = (logits.argmax(1) == classes).float()
    return {"loss": losses.mean((1, 2)), "accuracy": hits.mean((1, 2))}


def train_loop(config: dict[str, Any]) -> None:
    """Runs on every worker, and again from the latest checkpoint after a failure."""
    args, ranks = config["args"], ray.train.get_context().get_world_size()
    device = training.start_worker(args.seed)
    loader = config["train"].loader(device=device)
    valid_loader = config["valid"].loader(device=device)
    model = ray.train.torch.prepare_model(Net(*config["sizes"]), device)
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
            if loader.epoch == epoch and monitor.is_checkpoint_due(args.checkpoint_every):
                with monitor.paused() as metrics:
                    feeds.train.checkpoint(metrics, **things)
        model.eval()
        with torch.no_grad():
            monitor.end_epoch(score(model, batch) for batch in valid_loader)
        with monitor.paused() as metrics:
            feeds.train.checkpoint(metrics, **things)


def predict(
    model: nn.Module,
    loader: feeds.Loader,
    stitcher: feeds.Stitcher,
    device: str,
    shown: Progress | None,
) -> None:
    """If Ray has to run this again, the pieces that come twice count once."""
    model.to(device).eval()
    with loader, torch.inference_mode():
        steps = len(loader)
        for step, batch in enumerate(loader, 1):
            stitcher.add(model(batch["image"]).softmax(1), batch["window_origin"])
            if shown:
                shown.show("Predicting", step, steps, now=step in (1, steps))


def predict_raster(args: argparse.Namespace, model: nn.Module, step: int, out: str) -> str:
    """Predicts only the windows that an interrupted run with the same weights has not."""
    files, mark = fsspec.url_to_fs(f"{out}.step")
    is_same = files.exists(mark) and files.cat(mark) == str(step).encode()
    if not is_same and files.exists(f"{out}.pieces"):
        files.rm(f"{out}.pieces", recursive=True)
    files.pipe(mark, str(step).encode())
    window = window_for(args.data, args.window, args.window // 2 or 1, edge="mirror")
    stitcher = feeds.Stitcher(
        window, like=args.data, channels=args.classes, blend="gaussian", out=out, overwrite=True
    )
    if len(missing := stitcher.missing()):
        print(f"{len(missing):,} windows to predict", flush=True)
        feed = feeds.read_tiledb_windows(args.data, window, columns=args.image, origins=missing)
        # Each call of add is one write, so batches are larger than in training.
        feed = feed.rename({args.image: "image"}).batch(4 * args.batch_size, tail="pad")
        workers, resources = args.workers[0], ray.cluster_resources()
        use_gpu = bool(resources.get("GPU")) if args.gpu is None else args.gpu
        device = "cuda" if use_gpu else "cpu"
        cpus = common.worker_resources(workers, resources.get("CPU", 0))["CPU"]
        task: Any = ray.remote(num_cpus=cpus, num_gpus=int(use_gpu), max_retries=args.max_failures)
        with common.progress_shown() as shown:
            shards = enumerate(feed.shards(workers, device=device))
            remote = task(predict).remote
            ray.get(
                [remote(model, one, stitcher, device, None if n else shown) for n, one in shards]
            )
    print("Blending the windows", flush=True)
    result = str(stitcher.result())
    files.rm(mark)
    return result


def opened(uri: str) -> Any:
    if tiledb.object_type(uri) != "array":
        raise feeds.DataError(f"{uri} is not a TileDB array. Give the folder that holds __schema.")
    return tiledb.open(uri)


def shape_of(uri: str) -> list[int]:
    with opened(uri) as array:
        return [int(last - first) + 1 for first, last in array.nonempty_domain() or ()]


def window_for(uri: str, side: int, stride: int, **options: Any) -> feeds.SlidingWindow:
    """Square, and whole along a third dimension of channels."""
    return feeds.SlidingWindow((side, side, -1)[: max(len(shape_of(uri)), 2)], stride, **options)


def crops_of(args: argparse.Namespace) -> feeds.Feed:
    """New ones in each epoch, with the columns image and mask."""
    uri, names = args.data, {args.image: "image", args.mask: "mask"}
    if args.mask_data:
        uri = {"image": args.data, "mask": args.mask_data}
        attributes = {"image": args.image, "mask": args.mask}
        names = {column_of(name, uri[name], own): name for name, own in attributes.items()}
    window = window_for(args.data, args.window, args.window)
    crops = feeds.read_tiledb_windows(uri, window, columns=names, origins="random", seed=args.seed)
    return crops.rename(names).select(["image", "mask"])


def column_of(name: str, uri: str, attribute: str) -> str:
    """What a join calls the attribute."""
    with opened(uri) as array:
        return name if array.nattr == 1 else f"{name}.{attribute}"


def corner_of(uri: str, column: str, size: list[int]) -> torch.Tensor:
    window = feeds.SlidingWindow(size)
    feed = feeds.read_tiledb_windows(uri, window, columns=column, origins=[[0] * len(size)])
    corner: torch.Tensor = feed.batch(1).peek()[column][0]
    return corner.float()


def draw(args: argparse.Namespace, prediction: str, path: str) -> None:
    height, width, *rest = shape_of(args.data)
    size = [min(height, PICTURE_SIDE), min(width, PICTURE_SIDE)]
    image = corner_of(args.data, args.image, [*size, *rest]).reshape(*size, -1).mean(2)
    classes = corner_of(prediction, "data", [args.classes, *size]).argmax(0)
    figure = Figure(figsize=(12, 6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    left.imshow(image.numpy(), cmap="gray")
    left.set_title("Input")
    colours = colormaps["viridis"].resampled(args.classes)
    limits: dict[str, Any] = {"vmin": -0.5, "vmax": args.classes - 0.5}
    drawn = right.imshow(classes.numpy(), cmap=colours, interpolation="nearest", **limits)
    figure.colorbar(drawn, shrink=0.8, ticks=MaxNLocator(integer=True))
    right.set_title("The likeliest class, stitched")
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


def parse_args() -> argparse.Namespace:
    parser = common.parser(__doc__, epochs=2, batch_size=16, learning_rate=0.01)
    add = parser.add_argument
    add("--data", type=common.location, help="a dense TileDB array, HW or HWC (made-up discs)")
    add("--mask-data", type=common.location, help="the array with the mask (that of --data)")
    add("--image", default="image", help="the attribute with the pixels (%(default)s)")
    add("--mask", default="mask", help="the attribute with each pixel's class (%(default)s)")
    add("--classes", type=common.positive, default=2, help="higher ones count as the last (2)")
    add("--test-size", type=float, default=0.1, help="the share to hold out (%(default)s)")
    add("--side", type=common.positive, default=4000, help="of the made-up raster (%(default)s)")
    add("--window", type=common.positive, default=64, help="a window's side (%(default)s)")
    parser.set_defaults(workers="2")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    common.connect()
    args.name = common.run_name(args)  # before the flags are filled in
    write = partial(write_discs, args.side)
    args.data = args.data or common.generated(args, f"discs-{args.side}", write)
    crops = crops_of(args)
    if not 0 < (tested := round(crops.count() * args.test_size)) < crops.count():
        raise feeds.DataError(
            f"--test-size {args.test_size} leaves {tested} of {crops.count():,} crops to test on. "
            "Change it, or use a smaller --window."
        )
    train, valid = crops.train_test_split(tested, seed=args.seed)
    print(f"{train.count():,} crops to train on, and {tested:,} to test on", flush=True)
    channels = (*crops.schema["image"].shape, 1)[2] or 1
    config = {
        "args": args,
        "train": train.shuffle(seed=args.seed).batch(global_size=args.batch_size),
        "valid": valid.batch(global_size=args.batch_size),
        "sizes": (channels, args.classes),
    }
    with stopping.resumable("from the latest checkpoint"), common.progress_shown() as progress:
        result: Any = TorchTrainer(
            train_loop,
            train_loop_config=config | {"progress": progress},
            torch_config=common.torch_config(),
            scaling_config=common.scaling_config(args),
            run_config=common.run_config(args, progress),
        ).fit()
    print(training.summary(result.metrics), flush=True)

    model = Net(channels, args.classes)
    step = feeds.train.load(result.checkpoint, model=model)["step"]
    folder = f"{common.storage(args)}/{args.name}"
    with stopping.resumable("with the windows that are left"):
        prediction = predict_raster(args, model, step, f"{folder}/prediction")
    draw(args, prediction, f"{folder}/prediction.png")
    print(f"The prediction is in {prediction}, and a picture of it in {folder}/prediction.png")


if __name__ == "__main__":
    common.run(main)

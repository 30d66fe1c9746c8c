"""Trains a small model on document pages from TileDB: tokens, two sets of boxes and an image.

The array has either an attribute for each feature, or one flat row with the shapes in its metadata.
The model predicts hidden tokens from the rest of the page. With no --data, it writes pages first.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import ray.train.torch
import torch
from ray.train.v2.torch.torch_trainer import TorchTrainer
from torch import nn

import common
import feeds
import training

FEATURES = ["input_ids", "attention_mask", "raw_box", "box", "image"]
TOKENS, BOXES, IMAGE = 512, 10, (3, 3, 224)
TOPICS = 8
VOCAB = 1024  # larger ids share an embedding
HIDE_EVERY = 8
WIDTH = 64

Arrays = dict[str, np.ndarray]
Batch = dict[str, torch.Tensor]


class BoxEncoder(nn.Module):
    """The mean over a page's real boxes."""

    def __init__(self, box_size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(box_size), nn.Linear(box_size, WIDTH), nn.ReLU())

    def forward(self, boxes: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return masked_mean(self.layers(boxes.float()), mask)


class Model(nn.Module):
    def __init__(self, schema: dict[str, feeds.Field]) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.boxes = nn.ModuleDict(
            {name: BoxEncoder(schema[name].shape[-1] or 0) for name in ("raw_box", "box")}
        )
        self.image = nn.Sequential(
            nn.Flatten(), nn.Unflatten(1, (1, -1)), nn.AdaptiveAvgPool1d(WIDTH), nn.Flatten()
        )
        self.head = nn.Sequential(nn.Linear(4 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, VOCAB))

    def forward(self, batch: Batch, ids: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
        image = nn.functional.layer_norm(self.image(batch["image"].float()), (WIDTH,))
        parts = [masked_mean(self.tokens(ids), shown), image]
        parts += [encode(batch[name], batch[f"{name}_mask"]) for name, encode in self.boxes.items()]
        logits: torch.Tensor = self.head(torch.cat(parts, dim=1))
        return logits


def masked_mean(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (values * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)


def score(model: nn.Module, batch: Batch) -> Batch:
    """A loss for each hidden token."""
    ids, real = batch["input_ids"].flatten(1) % VOCAB, batch["attention_mask"].flatten(1) != 0
    hidden = real & (torch.arange(ids.shape[1], device=ids.device) % HIDE_EVERY == 0)
    log_chances = model(batch, ids, real & ~hidden).log_softmax(dim=1)
    return {"loss": -log_chances.gather(1, ids)[hidden]}


def train_loop(config: dict[str, Any]) -> None:
    """Runs on every worker, and again from the latest checkpoint after a failure."""
    args, ranks = config["args"], ray.train.get_context().get_world_size()
    device = training.start_worker(args.seed)
    loader = config["train"].loader(device=device)
    valid_loader = config["valid"].loader(device=device)
    model = ray.train.torch.prepare_model(Model(config["schema"]), device)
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
            hidden = training.global_count(scores["loss"])
            training.share_of_mean(scores["loss"], hidden, ranks).backward()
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


def made_up_pages(rows: Arrays, rng: np.random.Generator) -> dict[str, object]:
    """Each page has a topic, which shows in its words, its boxes and its image."""
    count = len(rows["page"])
    topic = rng.integers(TOPICS, size=count)
    mask = np.arange(TOKENS) < rng.integers(64, TOKENS + 1, size=(count, 1))
    words = topic[:, None] * (VOCAB // TOPICS) + rng.integers(32, size=(count, TOKENS))
    boxes = rng.normal(size=(count, BOXES, 10)) + 2 * np.eye(10)[topic][:, None]
    image = rng.integers(128, size=(count, *IMAGE))
    image += 100 * (np.arange(IMAGE[-1]) * TOPICS // IMAGE[-1] == topic[:, None, None, None])
    kept = rng.integers(1, BOXES + 1, size=count)
    return {
        "input_ids": (words * mask).astype(np.int32),
        "attention_mask": mask,
        "raw_box": (100 * boxes).astype(np.int16),
        "box": [page[:n] for page, n in zip(boxes.astype(np.float32), kept, strict=True)],
        "image": image.astype(np.uint8),
    }


def write_pages(count: int, uri: str) -> None:
    common.connect()
    feeds.from_columns({"page": np.arange(count)}).random_map(made_up_pages).write_tiledb(uri)


def read_pages(uri: str) -> feeds.Feed:
    pages = feeds.read_tiledb(uri)
    shaped = [name for name, field in pages.schema.items() if field.shape]
    if len(shaped) == 1:
        pages = pages.unflatten(shaped[0], FEATURES)
    return pages.select(FEATURES).cast({"input_ids": "int64"}).pad(["raw_box", "box"])


def parse_args() -> argparse.Namespace:
    flags = common.parser(__doc__, epochs=3, batch_size=64, learning_rate=5e-3)
    flags.add_argument("--data", type=common.location, help="a TileDB array: a path or gs:// URI")
    flags.add_argument("--rows", type=common.positive, default=8000, help="to write (%(default)s)")
    return flags.parse_args()


def main() -> None:
    args = parse_args()
    uri = args.data or common.generated(args, f"pages-{args.rows}", partial(write_pages, args.rows))
    pages = read_pages(uri)
    train, valid = pages.train_test_split(0.1, seed=args.seed)
    config = {
        "args": args,
        "train": train.shuffle(seed=args.seed).batch(global_size=args.batch_size),
        "valid": valid.batch(global_size=4 * args.batch_size),
        "schema": pages.schema,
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


if __name__ == "__main__":
    common.run(main)

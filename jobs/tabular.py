"""Predicts a class from numeric and categorical Parquet columns, with embeddings and an MLP.

With no --data, it generates a click log.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray.train.torch
import torch
from ray.train.v2.torch.torch_trainer import TorchTrainer
from torch import nn

import common
import feeds
import training

MAX_CLASSES = 1000
MAX_CATEGORIES = 100_000  # of one column; rarer values share an embedding
FIT_ROWS = 1_000_000  # the sample that the scaling and the categories come from
EMBEDDING_SIZE = 8
CLICK_FILES = 4


class Model(nn.Module):
    def __init__(self, numeric: int, categories: Sequence[int], log_prior: torch.Tensor) -> None:
        super().__init__()
        # One table for all columns, each with its own range of rows: one lookup for a batch.
        self.embedding = nn.Embedding(sum(categories), EMBEDDING_SIZE) if categories else None
        self.offsets = nn.Buffer(torch.tensor([0, *categories]).cumsum(0)[:-1])
        self.log_prior = nn.Buffer(log_prior)
        if self.embedding:
            nn.init.normal_(self.embedding.weight, std=0.1)
        self.layers = nn.Sequential(
            nn.Linear(numeric + len(categories) * EMBEDDING_SIZE, 128),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, len(log_prior)),
        )

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        features = [batch["numeric"].nan_to_num(0, 0, 0)] if "numeric" in batch else []
        if self.embedding:
            features.append(self.embedding(batch["categorical"] + self.offsets).flatten(1))
        logits: torch.Tensor = self.layers(torch.cat(features, dim=1))
        return logits + self.log_prior


def score(
    log_prior: torch.Tensor, model: nn.Module, batch: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    logits, label = model(batch), batch["label"]
    scores = {
        "loss": nn.functional.cross_entropy(logits, label, reduction="none"),
        "accuracy": logits.argmax(dim=1) == label,
    }
    if not model.training:  # what always predicting the classes' shares would lose
        scores["constant_loss"] = -log_prior.to(label.device)[label]
    return scores


def train_loop(config: dict[str, Any]) -> None:
    """Runs on every worker, and again from the latest checkpoint after a failure."""
    args, ranks = config["args"], ray.train.get_context().get_world_size()
    device = training.start_worker(args.seed)
    loader = config["train"].loader(device=device)
    valid_loader = config["valid"].loader(device=device)
    bare = Model(config["numeric"], config["categories"], config["prior"])
    model = ray.train.torch.prepare_model(bare, device)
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
            scores = score(config["prior"], model, batch)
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
            monitor.end_epoch(score(config["prior"], model, batch) for batch in valid_loader)
        with monitor.paused() as metrics:
            feeds.train.checkpoint(metrics, **things)


def write_clicks(rows: int, place: str) -> None:
    """13 numbers and 6 categories. A click depends on some of each, and on chance."""
    rng = np.random.default_rng(0)
    sizes = [3, 10, 30, 100, 300, 1000]
    weights, effects = rng.normal(size=13) / 3, [rng.normal(size=size) / 2 for size in sizes]
    filesystem, folder = fsspec.core.url_to_fs(place)
    if "://" not in place:
        filesystem.makedirs(folder, exist_ok=True)
    for part in range(CLICK_FILES):
        count = len(range(part, rows, CLICK_FILES))
        numbers = rng.normal(size=(13, count)).astype(np.float32)
        ids = [rng.integers(size, size=count, dtype=np.int32) for size in sizes]
        logit = weights @ numbers + numbers[0] * numbers[1] - 1
        logit += sum(effect[chosen] for effect, chosen in zip(effects, ids, strict=True))
        columns = {
            **{f"n{index}": values for index, values in enumerate(numbers)},
            **{f"c{index}": values for index, values in enumerate(ids)},
            "label": (rng.logistic(size=count) < logit).astype(np.int8),
        }
        with filesystem.open(f"{folder}/part-{part}.parquet", "wb") as file:
            pq.write_table(pa.table(columns), file, row_group_size=10_000)


def feature_columns(args: argparse.Namespace, data: feeds.Feed) -> tuple[list[str], list[str]]:
    """(numeric, categorical). Unless the flags name some, floats are one and the rest the other."""
    numeric, categorical = args.numeric, args.categorical
    if not numeric and not categorical:
        fields = {n: f for n, f in data.schema.items() if n != args.label and not f.shape}
        numeric = [name for name, field in fields.items() if field.dtype.startswith("float")]
        categorical = [name for name in fields if name not in numeric]
    if not numeric and not categorical:
        raise feeds.RecipeError(f"The data has no column to predict {args.label!r} from.")
    named = [*numeric, *categorical, args.label]
    if twice := [name for name in named if named.count(name) > 1]:
        raise feeds.RecipeError(
            f"Column {twice[0]!r} is named twice among --numeric, --categorical and --label."
        )
    return numeric, categorical


def parse_args() -> argparse.Namespace:
    flags = common.parser(__doc__, epochs=3, batch_size=512, learning_rate=2e-3)
    add = flags.add_argument
    add("--data", type=common.location, help="Parquet files: a folder, a glob or a gs:// URI")
    add("--valid", type=common.location, help="the same for validation (a tenth of --data)")
    add("--numeric", nargs="+", default=[], metavar="COLUMN", help="standardised (all floats)")
    add("--categorical", nargs="+", default=[], metavar="COLUMN", help="embedded (all others)")
    add("--label", default="label", metavar="COLUMN", help="the class to predict (%(default)s)")
    add("--rows", type=common.positive, default=200_000, help="to generate (%(default)s)")
    return flags.parse_args()


def main() -> None:
    args = parse_args()
    place = args.data or common.generated(
        args, f"clicks-{args.rows}", partial(write_clicks, args.rows)
    )
    data = feeds.read_parquet(place)
    numeric, categorical = feature_columns(args, data)
    used = [*numeric, *categorical, args.label]
    if args.valid:
        train, valid = data.select(used), feeds.read_parquet(args.valid).select(used)
    else:
        train, valid = data.select(used).train_test_split(0.1, seed=args.seed)

    # A sample is small enough to read here, before any data node has started.
    sample = train.shuffle(seed=args.seed).take(FIT_ROWS)
    classes = sample.fit_categories(args.label, max_size=MAX_CLASSES + 2, local=True)
    if (class_ids := classes.sizes[args.label]) > MAX_CLASSES + 1:
        raise feeds.DataError(
            f"Column {args.label!r} has over {MAX_CLASSES} values. Give a --label that is a class."
        )
    labels = sample.select(args.label).map(classes).batch(65_536).loader(local=True)
    counts = torch.cat([batch[args.label] for batch in labels]).bincount(minlength=class_ids)
    log_prior = ((counts + 0.01) / (counts + 0.01).sum()).log()  # id 0 is any unseen class
    scaler = sample.fit_scaler(numeric, local=True) if numeric else None
    categories = None
    if categorical:
        categories = sample.fit_categories(categorical, max_size=MAX_CATEGORIES, local=True)

    def prepared(feed: feeds.Feed) -> feeds.Feed:
        feed = feed.map(classes)
        feed = feed.map(scaler) if scaler else feed
        feed = feed.map(categories) if categories else feed
        # A prefix, as the data may have columns of its own called "numeric" or "label".
        feed = feed.rename({name: f"in.{name}" for name in used} | {args.label: "label"})
        if numeric:
            feed = feed.stack("numeric", [f"in.{name}" for name in numeric], dtype="float32")
        if categorical:
            feed = feed.stack("categorical", [f"in.{name}" for name in categorical], dtype="int64")
        return feed

    sizes = [categories.sizes[name] for name in categorical] if categories else []
    config = {
        "args": args,
        "train": prepared(train).shuffle(seed=args.seed).batch(global_size=args.batch_size),
        "valid": prepared(valid).batch(global_size=8 * args.batch_size),
        "numeric": len(numeric),
        "categories": sizes,
        "prior": log_prior,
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

"""Classifies sentences: a vocabulary, a 70/30 split, and batches that all have one shape.

Without --data it makes up sentences of 1 to 9 words, each with a label of three numbers.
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

MOODS = ["good fine great lovely", "bad poor awful dull", "odd strange curious weird"]
FILLERS = "the a this film book meal was seemed very quite rather and but"


class BagOfWords(nn.Module):
    def __init__(self, tokens: int, classes: int, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, width, padding_idx=feeds.Vocab.pad_id)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        words = self.embedding(ids) * mask[..., None]  # (B, length, width)
        return self.head(words.sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


def score(model: nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    logits = model(batch["text"], batch["text_mask"])
    return {
        "loss": nn.functional.cross_entropy(logits, batch["label"], reduction="none"),
        "accuracy": logits.argmax(1) == batch["label"].argmax(1),
    }


def train_loop(config: dict[str, Any]) -> None:
    """Runs on every worker, and again from the latest checkpoint after a failure."""
    args, ranks = config["args"], ray.train.get_context().get_world_size()
    device = training.start_worker(args.seed)
    loader = config["train"].loader(device=device)
    valid_loader = config["valid"].loader(device=device)
    model = ray.train.torch.prepare_model(BagOfWords(config["tokens"], config["classes"]), device)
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


def write_sentences(place: str, rows: int = 4000) -> None:
    rng = np.random.default_rng(0)
    moods, texts = rng.integers(len(MOODS), size=rows), []
    for mood in moods:
        words = [rng.choice(MOODS[mood].split()), *rng.choice(FILLERS.split(), rng.integers(9))]
        texts.append(" ".join(rng.permutation(words)).capitalize())
    labels = np.eye(len(MOODS), dtype=np.float32)[moods]
    feeds.from_columns({"text": texts, "label": labels}).write_parquet(place, local=True)


def label_of_class(classes: int, columns: dict[str, Any]) -> dict[str, Any]:
    """Place 0 stands for a null, or a class that the training side lacks."""
    return columns | {"label": columns["label"][:, None] == np.arange(classes)}


def label_of_list(classes: int, columns: dict[str, Any]) -> dict[str, Any]:
    if others := {len(label) for label in columns["label"]} - {classes}:
        raise feeds.DataError(f"Some labels have {classes} numbers, and others {min(others)}.")
    return columns | {"label": np.stack(columns["label"])}


def with_wide_labels(train: feeds.Feed, test: feeds.Feed) -> tuple[list[feeds.Feed], int]:
    """Both feeds with a label of shape (classes,), whether it is stored so or as a class."""
    if train.schema["label"].shape:
        classes = len(train.select("label").peek()["label"][0])
        return [side.map(partial(label_of_list, classes)) for side in (train, test)], classes
    categories = train.fit_categories("label")
    classes = categories.sizes["label"]
    widen = partial(label_of_class, classes)
    return [side.map(categories).map(widen) for side in (train, test)], classes


def parse_args() -> argparse.Namespace:
    parser = common.parser(__doc__, epochs=3, batch_size=50, learning_rate=1e-2)
    add = parser.add_argument
    add("--data", type=common.location, help="Parquet files: a path, a glob or a gs:// URI")
    add("--text", default="text", help="the column of sentences (%(default)s)")
    add("--label", default="label", help="a class, or a number for each class (%(default)s)")
    add("--length", type=common.positive, default=9, help="words kept of a text (%(default)s)")
    add("--vocab-size", type=common.positive, default=50_000, help="at most (%(default)s)")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    common.connect()
    data = args.data or common.generated(args, "sentences", write_sentences)
    sentences = feeds.read_parquet(data, columns=[args.text, args.label])
    sentences = sentences.rename({args.text: "text", args.label: "label"})
    train, test = sentences.train_test_split(0.3, seed=args.seed)
    vocab = train.fit_vocab("text", lower=True, max_size=args.vocab_size)
    vocab.save(f"{common.storage(args)}/{common.run_name(args)}/vocab.json")
    (train, test), classes = with_wide_labels(train, test)

    def batches(side: feeds.Feed) -> feeds.Feed:
        return (
            side.tokenize("text", vocab)
            .pad("text", args.length, truncate="right")
            .cast({"label": "float32"})
            .batch(global_size=args.batch_size)
        )

    first = batches(test).peek()
    print(vocab)
    print(f"{vocab.decode(first['text'][0])!r} is {first['text'][0].tolist()}")
    print("A batch:", {name: tuple(values.shape) for name, values in first.items()}, flush=True)
    config = {
        "args": args,
        "train": batches(train.shuffle(seed=args.seed)),
        "valid": batches(test),
        "tokens": len(vocab),
        "classes": classes,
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

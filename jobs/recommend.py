"""Trains a click model whose features are ids, one or a list a row, pooled by EmbeddingBag.

Rows without a click are thinned out for training, and the model's odds are corrected for that.
Without --data it makes up impressions, of which about 5% were clicked.
"""

import argparse
import math
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import nn

import common
import feeds

COLUMNS = ("ids_values", "ids_lengths", "label")


class ClickModel(nn.Module):
    def __init__(self, keys: int, buckets: int, width: int = 16) -> None:
        super().__init__()
        self.keys, self.buckets = keys, buckets
        self.tables = nn.EmbeddingBag(keys * buckets, width, mode="sum")  # one after another
        nn.init.normal_(self.tables.weight, std=0.01)
        self.head = nn.Sequential(nn.Linear(keys * width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """`lengths` is (keys × B,): those of all rows for the first key, then for the second."""
        firsts = torch.arange(self.keys, device=values.device) * self.buckets
        of_keys = lengths.view(self.keys, -1).sum(1)
        ids = values + firsts.repeat_interleave(of_keys, output_size=len(values))
        pooled = self.tables(ids, lengths.cumsum(0) - lengths)  # (keys × B, width)
        logits: torch.Tensor = self.head(torch.cat(pooled.chunk(self.keys), dim=1))
        return logits[:, 0]


def score(
    negatives: float, model: nn.Module, batch: tuple[torch.Tensor, ...]
) -> dict[str, torch.Tensor]:
    values, lengths, clicked = batch
    # Thinning has multiplied the odds of a click, but only in training.
    logits = model(values, lengths) + (0 if model.training else math.log(negatives))
    loss = nn.functional.binary_cross_entropy_with_logits(logits, clicked, reduction="none")
    return {"loss": loss, "predicted_rate": logits.sigmoid(), "click_rate": clicked}


def write_impressions(place: str, rows: int = 100_000) -> None:
    rng = np.random.default_rng(0)
    items = rng.integers(0, 300, rows)
    columns, logits = {"item": pa.array(items)}, rng.normal(size=300)[items] - 4.2
    for name, kinds, most in (("history", 300, 12), ("tags", 40, 4)):
        lengths = rng.integers(0, most + 1, rows)
        ids, owners = rng.integers(0, kinds, lengths.sum()), np.repeat(np.arange(rows), lengths)
        logits += np.bincount(owners, rng.normal(size=kinds)[ids], rows) * 1.5 / math.sqrt(most)
        values = np.char.add("tag-", ids.astype(str)) if name == "tags" else ids
        columns[name] = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values)
    clicked = rng.random(rows) < 1 / (1 + np.exp(-logits))
    feeds.from_columns({**columns, "clicked": clicked}).write_parquet(place, local=True)


def parse_args() -> argparse.Namespace:
    parser = common.parser(__doc__, epochs=2, batch_size=256, learning_rate=5e-3)
    add = parser.add_argument
    add("--data", type=common.location, nargs="+", help="Parquet: files, folders or globs")
    add("--label", default="clicked", help="the column of 0 and 1 (%(default)s)")
    add("--features", nargs="+", help="columns of numbers or text, or lists (all the others)")
    add("--buckets", type=common.positive, default=4096, help="ids of a feature (%(default)s)")
    add("--negatives", type=float, default=0.25, help="the share to train on (%(default)s)")
    args = parser.parse_args()
    if not 0 < args.negatives <= 1:
        parser.error("--negatives must be above 0, and at most 1")
    return args


def main() -> None:
    args = parse_args()
    common.connect()
    rows = feeds.read_parquet(args.data or common.generated(args, "impressions", write_impressions))
    named = args.features or [name for name in rows.schema if name != args.label]
    features = list(rows.select(named).schema)  # a struct counts as its fields
    train, valid = rows.select([*features, args.label]).train_test_split(0.1, seed=args.seed)
    train = train.resample(args.label, {0: args.negatives}, seed=args.seed).shuffle(seed=args.seed)
    train, valid = (
        side.hash(features, args.buckets)
        .jagged("ids", features)
        .cast({args.label: "float32"})
        .rename({args.label: "label"})
        .batch(global_size=args.batch_size)
        for side in (train, valid)
    )
    model = partial(ClickModel, len(features), args.buckets)
    common.fit(
        args, train, valid, model=model, score=partial(score, args.negatives), as_tuple=COLUMNS
    )


if __name__ == "__main__":
    common.run(main)

"""Tells the types of single cells from their gene counts.

Reads a sparse TileDB matrix beside a table about its cells, in TileDB or Parquet, as a SOMA
experiment holds them. Trains on some cells, predicts the others, and draws which types it confuses.
"""

import argparse
from collections.abc import Mapping
from functools import partial
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tiledb
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import common
import feeds
import stopping

GENES = 2000
TYPES = ("B cell", "T cell", "NK cell", "monocyte", "dendritic cell", "platelet")
TISSUES = ("blood", "lung", "spleen")
WRITE_CELLS = 2048
DRAWN_TYPES = 30


class Net(nn.Module):
    """From counts to a logit for each type, whatever the depth to which a cell was sequenced."""

    def __init__(self, genes: int, types: int, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(genes, width), nn.ReLU(), nn.Linear(width, types))

    def forward(self, counts: torch.Tensor) -> torch.Tensor:
        counts = counts.float()
        shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
        logits: torch.Tensor = self.layers(torch.log1p(shares * counts.shape[1]))
        return logits


def score(model: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    logits = model(batch["counts"])
    return {
        "loss": nn.functional.cross_entropy(logits, batch["label"], reduction="none"),
        "accuracy": (logits.argmax(1) == batch["label"]).float(),
    }


def open_cells(args: argparse.Namespace) -> feeds.Feed:
    """With the columns cell, counts and label. Cells that --where leaves out are not read."""
    uris = {"x": args.counts, "obs": args.obs}
    schema = feeds.read_tiledb(uris).schema
    cell, counts, *others = schema
    if not schema[counts].sparse or len(schema[counts].shape) != 1:
        raise feeds.RecipeError(f"--counts must be a sparse matrix, but a row is {schema[counts]}.")

    def column(name: str) -> str:
        return "obs" if others == ["obs"] else f"obs.{name}"

    tests = [pc.field(column(name)).cast(pa.string()) == value for name, value in args.where]
    condition = pc.field(column(args.label)).is_valid()
    for test in tests:
        condition &= test
    names = {cell: "cell", counts: "counts", column(args.label): "label"}
    return feeds.read_tiledb(uris, columns=names, filter=condition).rename(names)


def predict(model: nn.Module, test: feeds.Feed, count: int) -> dict[str, Any]:
    """Each test cell's id, its label and the model's."""
    found = []
    bar = tqdm(desc="Predicting", total=count, unit=" cells")
    with bar, test.batch(1024).loader() as loader, torch.inference_mode():
        for batch in loader:
            found.append([batch["cell"], batch["label"], model(batch["counts"]).argmax(1)])
            bar.update(len(batch["cell"]))
    columns = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
    return dict(zip(("cell", "label", "predicted"), columns, strict=True))


def draw(labels: np.ndarray, predicted: np.ndarray, names: list[Any], path: str) -> None:
    counts = np.zeros((len(names), len(names)), np.int64)
    np.add.at(counts, (labels, predicted), 1)
    shown = np.union1d(labels, predicted)[:DRAWN_TYPES]  # the most frequent have the first ids
    shares = (counts / counts.sum(1, keepdims=True).clip(min=1))[np.ix_(shown, shown)]
    figure = Figure(figsize=(8, 7), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="Share of the type's cells", shrink=0.8)
    for (y, x), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
        colour = "white" if shares[y, x] > 0.5 else "black"
        axes.text(x, y, f"{count or ''}", color=colour, ha="center", va="center", size=8)
    ticks = [str(names[at]) if at else "(not in training)" for at in shown]
    axes.set_xticks(range(len(shown)), ticks, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(shown)), ticks, parse_math=False)
    right = (labels == predicted).mean()
    axes.set(
        xlabel="Predicted", ylabel="Label", title=f"{len(labels):,} test cells, {right:.0%} right"
    )
    with fsspec.open(path, "wb") as file:
        figure.savefig(file, format="png", dpi=110)


def write_cells(count: int, place: str) -> None:
    """Each type has a few genes of its own turned up. Cells lie tissue by tissue."""
    random = np.random.default_rng(0)
    rates = random.gamma(0.3, 0.2, GENES) * np.where(
        random.random((len(TYPES), GENES)) < 0.03, 4, 1
    )
    types = random.choice(len(TYPES), count, p=[0.2, 0.35, 0.15, 0.2, 0.06, 0.04])
    cell = tiledb.Dim("cell", (0, count - 1), min(WRITE_CELLS, count), dtype="int64")
    gene = tiledb.Dim("gene", (0, GENES - 1), GENES, dtype="int64")
    values = tiledb.Attr("count", "float32", filters=[tiledb.ZstdFilter()])
    fsspec.url_to_fs(place)[0].makedirs(place, exist_ok=True)
    schema = tiledb.ArraySchema(tiledb.Domain(cell, gene), [values], sparse=True)
    tiledb.Array.create(f"{place}/counts", schema)
    with tiledb.open(f"{place}/counts", "w") as array:
        for first in range(0, count, WRITE_CELLS):
            means = rates[types[first : first + WRITE_CELLS]]
            counts = random.poisson(means * random.uniform(0.5, 2, (len(means), 1)))
            cells, genes = counts.nonzero()
            array[first + cells, genes] = counts[cells, genes].astype("float32")
    ids = np.arange(count)
    tissues = np.take(TISSUES, ids * len(TISSUES) // count)
    table = pa.table({"cell": ids, "cell_type": np.take(TYPES, types), "tissue": tissues})
    with fsspec.open(f"{place}/obs.parquet", "wb") as file:
        pq.write_table(table, file)


def equality(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"{text!r} is not COLUMN=VALUE")
    return name, value


def parse_args() -> argparse.Namespace:
    parser = common.parser(__doc__, epochs=2, batch_size=128)
    add = parser.add_argument
    add("--counts", type=common.location, help="a sparse TileDB array, cells × genes (made up)")
    add("--obs", type=common.location, help="a TileDB array or .parquet file with a row a cell")
    add("--label", default="cell_type", help="the column of --obs to predict (%(default)s)")
    add("--where", type=equality, nargs="+", default=[], metavar="COLUMN=VALUE", help="(all cells)")
    add("--test-size", type=float, default=0.2, help="the share to hold out (%(default)s)")
    add("--cells", type=common.positive, default=30_000, help="to make up (%(default)s)")
    args = parser.parse_args()
    if bool(args.counts) != bool(args.obs):
        parser.error("--counts and --obs go together")
    return args


def main() -> None:
    args = parse_args()
    common.connect()
    args.name = common.run_name(args)  # before the flags are filled in
    if not args.counts:
        place = common.generated(args, f"cells-{args.cells}", partial(write_cells, args.cells))
        args.counts, args.obs = f"{place}/counts", f"{place}/obs.parquet"
    cells = open_cells(args)
    if not (count := cells.count()):
        raise feeds.DataError(f"No cell of {args.obs} has a label and fits --where.")
    if not 0 < (tested := round(count * args.test_size)) < count:
        raise feeds.DataError(
            f"--test-size {args.test_size} leaves {tested} of {count:,} cells to test on. Change "
            "it, so that both sides have some."
        )
    print(f"{count - tested:,} cells to train on, and {tested:,} to test on", flush=True)
    train, test = cells.train_test_split(tested, seed=args.seed)
    types = train.fit_categories("label")
    train, test, names = train.map(types), test.map(types), types.values["label"]
    net = partial(Net, cells.schema["counts"].shape[0] or 0, len(names))
    with stopping.resumable("from the latest checkpoint"):
        batches = train.shuffle(seed=args.seed).batch(global_size=args.batch_size)
        valid = test.batch(global_size=args.batch_size)
        result = common.fit(args, batches, valid, model=net, score=score)

    with stopping.resumable("with the prediction"):
        feeds.train.load(result.checkpoint, model=(model := net()))
        found = predict(model.eval(), test, tested)
    folder = f"{common.storage(args)}/{args.name}"
    draw(found["label"], found["predicted"], names, f"{folder}/confusion.png")
    table = {"cell": found["cell"], "predicted": pa.array(names).take(found["predicted"])}
    with fsspec.open(f"{folder}/predictions.parquet", "wb") as file:
        pq.write_table(pa.table(table), file)
    print(f"The predictions are in {folder}/predictions.parquet, and a picture in confusion.png")


if __name__ == "__main__":
    common.run(main)

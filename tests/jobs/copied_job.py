"""A job as users copied it from the first release: every flag and call of `common`, and no loop."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "jobs"))
import common
import feeds


def write_line(rows, place):
    x = np.linspace(-1, 1, rows, dtype=np.float32)
    feeds.from_columns({"x": x, "y": 3 * x + 1}).write_parquet(place, local=True)


def score(model, batch):
    x, y = batch
    return {"loss": (model(x[:, None])[:, 0] - y) ** 2}


def main():
    flags = common.parser(__doc__, epochs=3, batch_size=512, learning_rate=2e-3)
    flags.add_argument("--data", type=common.location)
    flags.add_argument("--rows", type=common.positive, default=400)
    args = flags.parse_args()
    common.connect()
    place = args.data or common.generated(args, "line", partial(write_line, args.rows))
    train, valid = feeds.read_parquet(place).train_test_split(0.1, seed=args.seed)
    result = common.fit(
        args,
        train.shuffle(seed=args.seed).batch(global_size=args.batch_size),
        valid.batch(global_size=args.batch_size),
        model=partial(torch.nn.Linear, 1, 1),
        score=score,
        optimizer=partial(torch.optim.SGD, lr=args.learning_rate),
        loss_per_row=False,
        as_tuple=("x", "y"),
    )
    feeds.train.load(result.checkpoint, model=(model := torch.nn.Linear(1, 1)))
    print(f"y = {model.weight.item():.1f} x + {model.bias.item():.1f}")
    print(f"It is in {common.storage(args)}/{common.run_name(args)}")


common.run(main)

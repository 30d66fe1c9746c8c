"""A job of one epoch of 600 steps, which are slow for as long as STORAGE/slow exists."""

import sys
import time
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "jobs"))
import common
import feeds

args = common.parser(__doc__, epochs=1).parse_args()
folder = Path(args.storage)


def score(model, batch):
    if (folder / "slow").exists():
        (folder / "training").touch()
        time.sleep(0.2)
    return {"loss": model(batch["x"])[:, 0] ** 2, "id": batch["id"]}


rows = feeds.from_columns({"id": np.arange(1200), "x": np.ones((1200, 1), np.float32)})
train, valid = (feed.batch(global_size=2) for feed in (rows.shuffle(), rows.take(2)))
common.fit(args, train, valid, model=lambda: torch.nn.Linear(1, 1), score=score, local=True)

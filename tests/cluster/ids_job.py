"""Trains in the jobs' own loop, and keeps each step's ids in the model, so in its checkpoints.

Files in --control steer it: it waits before the step in `limit`, and reads wait while `hold` is
there. It answers in `rank-N`, `held` and `read-on-ROLE`.
"""

import json
import os
import time
from pathlib import Path

import ray
import torch
import torch.distributed as dist

import common
import feeds

ROWS = 24_000

flags = common.parser(__doc__, epochs=1, batch_size=101, learning_rate=0.01)
flags.add_argument("--data")
flags.add_argument("--control", type=Path)
args = flags.parse_args()
control = args.control


def tell(name, **facts):
    labels = ray.get_runtime_context().get_node_labels()
    facts |= {"pid": os.getpid(), "role": labels["feeds/role"]}
    (draft := control / f"draft-{os.getpid()}").write_text(json.dumps(facts))
    draft.rename(control / name.format(**facts))


def slow_read(columns):
    tell("read-on-{role}")
    while (control / "hold").exists():
        tell("held")
        time.sleep(0.1)
    time.sleep(0.2)
    return columns


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        for name in ("times_seen", "step_of_id", "ranks_of_step"):
            self.register_buffer(name, torch.zeros(ROWS, dtype=torch.int64))


def score(model, batch):
    if model.training:
        record = getattr(model, "module", model)
        step = int(record.ranks_of_step.count_nonzero())
        tell(f"rank-{dist.get_rank()}", step=step, ranks=dist.get_world_size())
        while step >= json.loads((control / "limit").read_text()):
            time.sleep(0.1)
        dist.all_reduce(seen := batch["id"].bincount(minlength=ROWS))
        record.times_seen += seen
        record.step_of_id[seen > 0] = step
        record.ranks_of_step[step] = dist.get_world_size()
    x = (batch["id"] % 7).float()
    return {"loss": (model(x[:, None])[:, 0] - batch["id"] % 5 - x) ** 2}


rows = feeds.read_parquet(args.data)
# A function before the shuffle makes a window of this size seven pools.
shuffled = rows.map(lambda columns: columns).shuffle(seed=0, window=2000)
assert shuffled._recipe.default_layout().pools == 7
train = shuffled.map(slow_read).batch(global_size=args.batch_size)
valid = rows.take(1000).batch(global_size=500)
# Little is read ahead, so that what is killed is still needed.
common.fit(args, train, valid, model=Model, score=score, prefetch=2, pools_ahead=3)

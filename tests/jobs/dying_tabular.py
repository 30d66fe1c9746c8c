"""The tabular job, whose second worker is killed once, before step DIE_AT_STEP."""

import itertools
import os
import signal
import sys
from pathlib import Path

import ray.train
from ray import cloudpickle

sys.path.insert(0, str(Path(__file__).parents[2] / "jobs"))
import common
import tabular

cloudpickle.register_pickle_by_value(tabular)
score, steps = tabular.score, itertools.count(1)
die_at, died = int(os.environ["DIE_AT_STEP"]), Path(os.environ["DIED_FILE"])


def score_or_die(*arguments):
    if (
        next(steps) == die_at
        and ray.train.get_context().get_world_rank() == 1
        and not died.exists()
    ):
        ray.train.get_all_reported_checkpoints()  # returns once Ray Train has recorded them
        died.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return score(*arguments)


tabular.score = score_or_die
common.run(tabular.main)

"""For torchrun: every trainer on two ranks. Each rank writes what it saw to FOLDER/rank-N.json."""

import json
import os
import sys
import warnings
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DataLoader

import feeds
from tests.trainers import runs

STOP = runs.STEPS + 2
folder, found = Path(sys.argv[1]), {}


def error_of(action):
    try:
        action()
    except feeds.RecipeError as error:
        return str(error)


def warnings_of(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return [str(one.message) for one in caught if one.category is feeds.FeedWarning]


def sharded_twice(dispatch_batches):
    from accelerate.data_loader import prepare_data_loader

    plain = DataLoader(train.dataloader(local=True).dataset)
    prepared = prepare_data_loader(plain, put_on_device=True, dispatch_batches=dispatch_batches)
    if not dispatch_batches or dist.get_rank() == 0:  # the others would wait for its batches
        list(prepared)


def one_model_without_a_group():
    from lightning.pytorch.strategies import DDPStrategy

    class OneReplica(DDPStrategy):
        @property
        def distributed_sampler_kwargs(self):  # as ModelParallelStrategy's, with one pair
            return {"num_replicas": 1, "rank": 0}

    trainer = runs.lightning_trainer(strategy=OneReplica(), limit_val_batches=0)
    trainer.fit(runs.lightning_module(runs.Seen()), train.dataloader(local=True))


# Lightning is first, so that it starts the process group after the dataloaders are made.
for run in (runs.lightning, runs.script, runs.accelerate, runs.hugging_face):
    for has_length in (True, False):
        (place := folder / (name := f"{run.__name__}-{has_length}")).mkdir(exist_ok=True)
        both = runs.feeds_of(has_length=has_length)
        whole = run(*both, place, local=True)
        dist.barrier()
        found[name] = [asdict(whole), asdict(run(*both, place, STOP, local=True))]

train, _ = runs.feeds_of(has_length=True)
by_rank = runs.rows(runs.TRAIN_IDS).shuffle(seed=dist.get_rank()).batch(4)
found["sharded twice"] = [error_of(partial(sharded_twice, deals)) for deals in (False, True)]
found["one model"] = error_of(one_model_without_a_group)
found["two seeds"] = error_of(lambda: list(by_rank.dataloader(local=True)))
found["no group"] = warnings_of(lambda: train.loader(local=True))
found["not distributed"] = warnings_of(lambda: train.loader(local=True, distributed=False))
(folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()

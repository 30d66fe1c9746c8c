"""Four ranks as two tensor-parallel pairs: 0 with 1, and 2 with 3. For torchrun, or Ray Train."""

import json
import sys
from pathlib import Path

import ray
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.trainers import runs


def dealers():
    named = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in named if actor["namespace"] == "feeds"}


def steps_of(loader):
    return [runs.ids_of(batch) for batch in loader]


def in_pairs(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    group, rank = mesh.get_group("dp"), dist.get_rank()
    train, _ = runs.feeds_of(has_length=False)
    found = {"local": steps_of(train.dataloader(group=group, local=True))}

    before = dealers()
    dist.barrier()
    with train.loader(group=group) as loader:
        found["on Ray"] = steps_of(loader)
        dist.barrier()
        found["dealers"] = len(dealers() - before)
        dist.barrier()
        if rank % 2:
            loader.close()
        dist.barrier()
        if not rank % 2:
            found["dealers after twins left"] = len(dealers() - before)
            found["second epoch"] = steps_of(loader)
        dist.barrier()

    # As the first and the last stage of a pipeline, which take other columns of the same rows.
    column = "labels" if rank % 2 else "input_ids"
    staged = runs.rows(runs.TRAIN_IDS).map(lambda c: c | {"labels": -c["input_ids"]}).batch(4)
    with staged.loader(group=group, as_tuple=[column]) as loader:
        found["stages"] = [batch[0][:, 0].tolist() for batch in loader]
        dist.barrier()
    Path(folder, f"rank-{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    ray.init()
    in_pairs(sys.argv[1])
    dist.barrier()
    dist.destroy_process_group()

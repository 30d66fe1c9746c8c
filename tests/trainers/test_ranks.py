"""The real trainers on several gloo ranks. Starting those is the cost, so each start does much."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import ray
import torch
import torch.distributed as dist

import feeds
from feeds.loader.ranks import agreed
from tests.trainers import pairs, runs
from tests.trainers.runs import EPOCHS, STEPS, TRAIN_IDS, VALID_IDS, feeds_of, plain_steps

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
STOP = STEPS + 2


def found_in(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("rank-*.json"))]


def torchrun(script, ranks, folder, **env):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    ended = subprocess.run(
        [sys.executable, *launch, f"--nproc-per-node={ranks}", HERE / script, folder],
        env=os.environ | {"PYTHONPATH": str(HERE.parents[1])} | env,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    return found_in(folder)


def ray_train(function, ranks, folder, **run_config):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        function,
        scaling_config=ScalingConfig(num_workers=ranks, resources_per_worker={"CPU": 0.25}),
        run_config=RunConfig(storage_path=str(folder), **run_config),
    ).fit()
    return found_in(folder)


def together(*ranks):
    """Each step's rows over the ranks."""
    return [sorted(row for batch in step for row in batch) for step in zip(*ranks, strict=True)]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return torchrun("two_ranks.py", 2, tmp_path_factory.mktemp("two"))


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize("trainer", ["script", "lightning", "accelerate", "hugging_face"])
def test_two_ranks_see_each_row_once_an_epoch_and_resume_exactly(two_ranks, trainer, has_length):
    wholes, rests = zip(*(rank[f"{trainer}-{has_length}"] for rank in two_ranks), strict=True)
    steps = together(*(whole["steps"] for whole in wholes))
    assert steps == together(plain_steps(feeds_of(has_length=has_length)[0]))
    for first in range(0, EPOCHS * STEPS, STEPS):
        assert sorted(row for step in steps[first : first + STEPS] for row in step) == TRAIN_IDS
    validations = [whole["validations"][:EPOCHS] for whole in wholes]
    # The Trainer gathers its predictions.
    validated = together(*validations[: 1 if trainer == "hugging_face" else 2])
    assert validated == [VALID_IDS] * EPOCHS
    for whole, rest in zip(wholes, rests, strict=True):
        assert rest["steps"] == whole["steps"][STOP:]
        assert rest["weights"] == whole["weights"] == wholes[0]["weights"]


def test_a_loader_that_accelerate_divides_again_is_refused(two_ranks):
    for error in [*two_ranks[0]["sharded twice"], two_ranks[1]["sharded twice"][0]]:
        assert "Give feed.dataloader() itself" in error


def test_ranks_that_hold_one_model_between_them_must_name_a_group(two_ranks):
    for rank in two_ranks:
        assert "Pass the data-parallel group" in rank["one model"]


def test_a_rank_on_another_ray_than_the_first_is_warned(ray_cluster):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        agreed("ray", "the first rank's session")
        with pytest.warns(feeds.FeedWarning, match="not on one Ray cluster"):
            feeds_of(has_length=True)[0].loader(group=dist.group.WORLD).close()
    finally:
        dist.destroy_process_group()


def test_a_dataloader_goes_to_a_spawned_process_as_under_ddp_spawn():
    loader = runs.rows(TRAIN_IDS).batch(8).dataloader(local=True)
    child = torch.multiprocessing.get_context("spawn").Process(target=list, args=(loader,))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_ranks_that_shuffle_differently_are_refused(two_ranks):
    (error,) = filter(None, (rank["two seeds"] for rank in two_ranks))
    assert "with the same seed" in error


def test_a_loader_without_a_group_warns_unless_it_is_not_distributed(two_ranks):
    for rank in two_ranks:
        assert ["one of 2" in text for text in rank["no group"]] == [True]
        assert rank["not distributed"] == []


@pytest.mark.parametrize("launcher", ["torchrun", "Ray Train"])
def test_a_pair_gets_equal_batches_and_the_pairs_the_global_one(ray_cluster, launcher, tmp_path):
    if launcher == "torchrun":
        found = torchrun("pairs.py", 4, tmp_path, RAY_ADDRESS=ray.get_runtime_context().gcs_address)
    else:
        found = ray_train(lambda: pairs.in_pairs(tmp_path), 4, tmp_path)
    plain = together(plain_steps(feeds_of(has_length=False)[0]))
    for way in ("local", "on Ray"):
        a, twin_of_a, b, twin_of_b = (rank[way] for rank in found)
        assert (a, b) == (twin_of_a, twin_of_b)
        assert together(a, b) == plain[:STEPS]
    assert [rank["dealers"] for rank in found] == [1] * 4
    assert [rank["dealers after twins left"] for rank in found[::2]] == [1, 1]
    assert together(*(rank["second epoch"] for rank in found[::2])) == plain[STEPS : 2 * STEPS]
    assert [[-row for row in step] for step in found[1]["stages"]] == found[0]["stages"]


def test_ray_trains_lightning_and_transformers_integrations(ray_cluster, tmp_path):
    train, valid = feeds_of(has_length=False)

    def both():
        from ray.train import lightning
        from ray.train.huggingface import transformers

        with train.dataloader() as loader:
            module = runs.lightning_module(first := runs.Seen())
            trainer = runs.lightning_trainer(
                devices="auto",
                strategy=lightning.RayDDPStrategy(),
                plugins=[lightning.RayLightningEnvironment()],
            )
            lightning.prepare_trainer(trainer).fit(module, loader, valid.dataloader(local=True))

            second, folder = runs.Seen(), tmp_path / "trainer"
            trainer = runs.hugging_face_trainer(
                loader, valid.dataloader(local=True), folder, second, save_steps=STOP
            )
            trainer.add_callback(transformers.RayTrainReportCallback())
            transformers.prepare_trainer(trainer).train()
            trainer.pop_callback(transformers.RayTrainReportCallback)
            trainer.train(f"{folder}/checkpoint-{STOP}")
        rank = ray.train.get_context().get_world_rank()
        (tmp_path / f"rank-{rank}.json").write_text(json.dumps([asdict(first), asdict(second)]))

    in_lightning, in_transformers = zip(*ray_train(both, 2, tmp_path), strict=True)
    plain = together(plain_steps(train))
    assert together(*(rank["steps"] for rank in in_lightning)) == plain
    assert together(*(rank["validations"] for rank in in_lightning)) == [VALID_IDS] * EPOCHS
    assert together(*(rank["steps"] for rank in in_transformers)) == plain + plain[STOP:]


def test_a_tune_trial_trains(ray_cluster, tmp_path):
    from ray import tune

    train, _ = feeds_of(has_length=True)

    def trial(config):
        optimizer = torch.optim.SGD((model := runs.linear()).parameters(), config["rate"])
        losses, rows = [], []
        with train.loader() as loader:
            for batch in (batch for _ in range(EPOCHS) for batch in loader):
                optimizer.zero_grad()
                (loss := runs.loss_of(model, batch)).backward()
                optimizer.step()
                losses.append(loss.item())
                rows += runs.ids_of(batch)
        tune.report({"gain": sum(losses[:STEPS]) - sum(losses[-STEPS:]), "rows": sorted(rows)})

    run_config = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    (result,) = tune.Tuner(trial, param_space={"rate": 0.02}, run_config=run_config).fit()
    assert result.metrics["rows"] == sorted(TRAIN_IDS * EPOCHS)
    assert result.metrics["gain"] > 0

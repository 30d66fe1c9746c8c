"""One small training under each trainer, as its users write it, on any number of ranks.

Each takes the two feeds, a folder, and the step whose checkpoint to resume from. It saves a
checkpoint after every step, and returns what this rank saw.
"""

import os
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import feeds

EPOCHS, STEPS = 3, 5  # an epoch's last step is short, and odd
TRAIN_IDS, VALID_IDS = list(range(1, 38)), list(range(40, 63))


def rows(ids):
    ids = np.array(ids)
    return feeds.from_columns({"input_ids": np.stack([ids, ids % 5, ids % 3], axis=1)})


def with_labels(columns):
    return columns | {"labels": columns["input_ids"]}


def feeds_of(*, has_length):
    train, valid = rows(TRAIN_IDS), rows(VALID_IDS)
    if not has_length:
        train, valid = rows([*TRAIN_IDS, 0]), rows([0, *VALID_IDS])
        train, valid = (side.filter(lambda c: c["input_ids"][:, 0] > 0) for side in (train, valid))
    train = train.shuffle(seed=0).map(with_labels).batch(global_size=8)
    return train, valid.map(with_labels).batch(global_size=6)


@dataclass
class Seen:
    steps: list = field(default_factory=list)
    validations: list = field(default_factory=list)
    weights: list = field(default_factory=list)

    def stepped(self, batch):
        self.steps.append(ids_of(batch))

    def ended(self, model):
        self.weights = [weights.sum().item() for weights in model.parameters()]
        return self


def ids_of(batch):
    return batch["input_ids"][:, 0].tolist()


def linear():
    torch.manual_seed(0)
    return nn.Linear(2, 1)


def loss_of(model, batch):
    values = batch["input_ids"].float()
    return ((model(values[:, 1:]) - values[:, :1] / 10) ** 2).mean()


def script(train, valid, folder, resume=None, **options):
    seen, model, step = Seen(), linear(), 0
    train, valid = train.dataloader(**options), valid.dataloader(**options)
    if resume:
        saved = torch.load(f"{folder}/{(step := resume)}.pt")
        model.load_state_dict(saved["model"])
        train.load_state_dict(saved["data"])
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(train.epoch, EPOCHS):
        train.sampler.set_epoch(epoch)
        for batch in train:
            optimizer.zero_grad()
            loss_of(wrapped, batch).backward()
            optimizer.step()
            seen.stepped(batch)
            step += 1
            if not resume and os.environ.get("RANK", "0") == "0":
                saved = {"model": model.state_dict(), "data": train.state_dict()}
                torch.save(saved, f"{folder}/{step}.pt")
        seen.validations.append([row for batch in valid for row in ids_of(batch)])
    return seen.ended(model)


def lightning_module(seen):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = linear()

        def training_step(self, batch):
            seen.stepped(batch)
            return loss_of(self.model, batch)

        def on_validation_start(self):
            if not self.trainer.sanity_checking:
                seen.validations.append([])

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                seen.validations[-1] += ids_of(batch)

        def predict_step(self, batch):
            return ids_of(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.5)

    return Module()


def lightning_trainer(**settings):
    import lightning

    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", "max_epochs": EPOCHS}
    usual["enable_checkpointing"] = "callbacks" in settings
    return lightning.Trainer(accelerator="cpu", **quiet, **usual | settings)


def lightning(train, valid, folder, resume=None, **options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    every = {"save_top_k": -1, "auto_insert_metric_name": False}
    savers = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, **every),
        ModelCheckpoint(folder, "epoch-{step}", **every),
    ]
    module = lightning_module(seen := Seen())
    lightning_trainer(**({} if resume else {"callbacks": savers})).fit(
        module,
        train.dataloader(**options),
        valid.dataloader(**options),
        ckpt_path=resume and f"{folder}/{resume}.ckpt",
    )
    return seen.ended(module)


def accelerate(train, valid, folder, resume=None, **options):
    from accelerate import Accelerator

    accelerator, seen, model, step = Accelerator(cpu=True), Seen(), linear(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    model, optimizer, train, valid = accelerator.prepare(
        model, optimizer, train.dataloader(**options), valid.dataloader(**options)
    )
    if resume:
        accelerator.load_state(f"{folder}/{resume}")
    for _ in range(train.epoch, EPOCHS):
        for batch in train:
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            seen.stepped(batch)
            if not resume:
                accelerator.save_state(f"{folder}/{(step := step + 1)}")
        seen.validations.append([row for batch in valid for row in ids_of(batch)])
    return seen.ended(model)


def hugging_face_trainer(train, valid, folder, seen, **settings):
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.train_dataset

        def get_eval_dataloader(self, eval_dataset=None):
            return eval_dataset or self.eval_dataset

        def training_step(self, model, inputs, *more):
            seen.stepped(inputs)
            return super().training_step(model, inputs, *more)

    def gathered(predictions):
        seen.validations.append(predictions.label_ids[:, 0].tolist())
        return {}

    torch.manual_seed(0)
    size = {"vocab_size": 64, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**size, bos_token_id=0, eos_token_id=0, use_cache=False)
    usual = {"max_steps": EPOCHS * STEPS, "save_steps": 1, "eval_strategy": "epoch"}
    quiet = {"disable_tqdm": True, "report_to": "none", "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, learning_rate=0.01, **quiet, **usual | settings
    )
    model = transformers.GPT2LMHeadModel(config)
    return Trainer(model, arguments, None, train, valid, compute_metrics=gathered)


def hugging_face(train, valid, folder, resume=None, **options):
    loaders = train.dataloader(**options), valid.dataloader(**options)
    saving = {"save_strategy": "no"} if resume else {}
    trainer = hugging_face_trainer(*loaders, folder, seen := Seen(), **saving)
    trainer.train(resume and f"{folder}/checkpoint-{resume}")
    return seen.ended(trainer.model)


def plain_steps(feed):
    """The global batches that every trainer must see."""
    with feed.loader(local=True, distributed=False) as loader:
        return [ids_of(batch) for _ in range(EPOCHS) for batch in loader]

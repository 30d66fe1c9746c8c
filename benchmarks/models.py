"""A real model for each workload, with random weights, and its training step."""

import itertools
from collections.abc import Callable

import torch
from torch import nn

from benchmarks import photos
from benchmarks import workloads as w

Batch = dict[str, torch.Tensor]
Loss = Callable[[Batch], torch.Tensor]
VOCABULARY = 50_304


def tabular() -> tuple[nn.Module, Loss]:
    """DLRM, with one table for all categories."""
    count, width, rows = len(w.CATEGORICAL), 64, 20_000
    table = nn.Embedding(count * rows, width)
    bottom = _perceptron(len(w.NUMERIC), 512, 256, width)
    top = _perceptron(width + (count + 1) ** 2, 1024, 512, 256, 1)

    def loss(batch: Batch) -> torch.Tensor:
        codes, dense = batch["categorical"], bottom(batch["numeric"])
        codes = codes % rows + torch.arange(0, count * rows, rows, device=codes.device)
        features = torch.cat([dense[:, None], table(codes)], 1)
        logits = top(torch.cat([dense, (features @ features.mT).flatten(1)], 1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].float())

    return nn.ModuleList([table, bottom, top]), loss


def text() -> tuple[nn.Module, Loss]:
    """GPT-2, of 124 million weights."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY))

    def loss(batch: Batch) -> torch.Tensor:
        tokens = batch["tokens"].long()
        labels = tokens.masked_fill(~batch["tokens_mask"], -100)
        found: torch.Tensor = model(tokens, labels=labels, use_cache=False).loss
        return found

    return model, loss


def series() -> tuple[nn.Module, Loss]:
    """A two-layer LSTM that predicts each window's last step."""
    body, head = nn.LSTM(len(w.CHANNELS), 128, 2, batch_first=True), nn.Linear(128, len(w.CHANNELS))

    def loss(batch: Batch) -> torch.Tensor:
        steps = batch["x"]
        return nn.functional.mse_loss(head(body(steps[:, :-1])[0][:, -1]), steps[:, -1])

    return nn.ModuleList([body, head]), loss


def images() -> tuple[nn.Module, Loss]:
    """ResNet-50."""
    from transformers import ResNetConfig, ResNetForImageClassification

    labels = {number: str(number) for number in range(photos.LABELS)}
    model = ResNetForImageClassification(ResNetConfig(id2label=labels))
    model.to(memory_format=torch.channels_last)

    def loss(batch: Batch) -> torch.Tensor:
        pixels = (batch["image"] / 255).contiguous(memory_format=torch.channels_last)
        return nn.functional.cross_entropy(model(pixels).logits, batch["label"])

    return model, loss


MODELS = {"tabular": tabular, "text": text, "series": series, "images": images}


def training_step(workload: str, device: str) -> Callable[[Batch], None]:
    """Forward, backward and AdamW, in mixed precision on a GPU. It does not wait for the device."""
    model, loss = MODELS[workload]()
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True)

    def step(batch: Batch) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            found = loss(batch)
        found.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _perceptron(*widths: int) -> nn.Module:
    layers = [
        layer
        for into, out in itertools.pairwise(widths)
        for layer in (nn.Linear(into, out), nn.ReLU())
    ]
    return nn.Sequential(*layers[:-1])

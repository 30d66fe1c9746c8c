"""Metrics as Ray Train keeps them: JSON, with no tensors."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feeds.core.errors import FeedWarning, RecipeError


def reportable(metrics: Mapping[str, Any]) -> dict[str, Any]:
    try:
        reported: dict[str, Any] = json.loads(json.dumps(_plain({**metrics}, "metrics")))
    except (TypeError, ValueError, RecursionError) as error:
        raise RecipeError(f"The metrics must be a dict of numbers and text: {error}.") from None
    return reported


def _plain(metric: Any, where: str) -> Any:
    if isinstance(metric, torch.Tensor | np.ndarray | np.generic):
        return metric.tolist()
    if isinstance(metric, Mapping):
        _check_keys(metric, where)
        return {key: _plain(value, f"{where}[{key!r}]") for key, value in metric.items()}
    if isinstance(metric, list | tuple):
        return [_plain(value, f"{where}[...]") for value in metric]
    return metric


def _check_keys(metrics: Mapping[Any, Any], where: str) -> None:
    if all(isinstance(key, str) for key in metrics):
        return
    if len(json.loads(json.dumps(dict.fromkeys(metrics)))) < len(metrics):
        raise ValueError(f"two keys of {where} are the same as text")
    warnings.warn(
        f"The keys of {where} are stored as text, and come back as text. Use str(key).",
        FeedWarning,
        stacklevel=1,
    )

"""Arrays as tensors and back. torch and numpy share no bfloat16, so it crosses as its bits."""

from typing import Any

import numpy as np

from feeds.core.schema import dtype_of, is_bfloat16
from feeds.order.arrays import Array


def as_tensor(values: Array) -> Any:
    """`torch.from_numpy`, for every dtype."""
    import torch  # only a loader comes here

    if not is_bfloat16(values.dtype):
        return torch.from_numpy(values)
    return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)


def as_array(tensor: Any) -> Array:
    """`tensor.numpy()`, for every dtype and device. A tensor on the CPU shares its memory."""
    import torch  # only a process that already holds a tensor comes here

    is_bits = tensor.dtype == torch.bfloat16
    values: Array = (tensor.detach().view(torch.int16) if is_bits else tensor).numpy(force=True)
    return values.view(dtype_of("bfloat16")) if is_bits else values


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "numpy")

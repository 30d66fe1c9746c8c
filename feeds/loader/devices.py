"""Arrays to tensors, in this process's memory or on an accelerator."""

import contextlib
import weakref
from collections.abc import Iterator

import numpy as np
import torch

from feeds.columns.base import Column
from feeds.columns.memory import keep_freed_memory
from feeds.columns.tensors import as_array, as_tensor
from feeds.core.errors import RecipeError
from feeds.order.arrays import Array
from feeds.runtime.options import REUSED_BYTES


class Host:
    """Expands columns with numpy, straight into the memory that the batch keeps."""

    threads = 2  # that make batches; one core cannot write memory as fast as windows expand

    def tensor(self, column: Column) -> torch.Tensor:
        tensor: torch.Tensor = as_tensor(column.array(copy=True))
        return tensor

    @contextlib.contextmanager
    def making(self) -> Iterator[list[torch.cuda.Event]]:
        """Wraps the making of some batches. The list then holds what their user must await."""
        yield []

    def hand_over(self, tensors: list[torch.Tensor], events: list[torch.cuda.Event]) -> None:
        """Called on the thread that will use the tensors, before it does."""

    def release(self) -> None:
        """Frees what it keeps between batches."""


class Accelerator(Host):
    """Uploads columns in their narrow form, and expands them on the device."""

    threads = 1

    def __init__(self, device: torch.device, reused_bytes: int = REUSED_BYTES) -> None:
        self._device, self._reused_bytes = device, reused_bytes
        self._reused: dict[int, torch.Tensor] = {}

    def tensor(self, column: Column) -> torch.Tensor:
        tensor: torch.Tensor = column.on_device(self)
        return tensor

    def release(self) -> None:
        self._reused.clear()

    def can_reuse(self, values: Array) -> bool:
        if id(values) in self._reused:
            return True
        kept = sum(tensor.nbytes for tensor in self._reused.copy().values())
        return kept + values.nbytes <= self._reused_bytes

    def upload(self, values: Array) -> torch.Tensor:
        staged = self._staging(values)
        np.copyto(as_array(staged), values)
        return staged.to(self._device, non_blocking=staged.is_pinned())

    def upload_bits(self, values: Array, *, reuse: bool = False) -> torch.Tensor:
        if reuse and id(values) in self._reused:
            return self._reused[id(values)]
        is_unsigned = values.dtype.kind == "u" and values.itemsize > 1
        tensor = self.upload(values.view(f"i{values.itemsize}") if is_unsigned else values)
        if reuse:
            self._reused[id(values)] = tensor  # for as long as the block that holds the array
            weakref.finalize(values, self._reused.pop, id(values), None)
        return tensor

    def view(self, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
        return tensor.view(getattr(torch, dtype))

    def arange(self, stop: int) -> torch.Tensor:
        return torch.arange(stop, device=self._device)

    def _staging(self, values: Array) -> torch.Tensor:
        return torch.empty(values.shape, dtype=getattr(torch, values.dtype.name))


class Cuda(Accelerator):
    """Copies through pinned memory on a side stream, so that copies overlap the training step."""

    def __init__(self, device: torch.device, reused_bytes: int) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index), reused_bytes)
        self._stream = torch.cuda.Stream(self._device)

    @contextlib.contextmanager
    def making(self) -> Iterator[list[torch.cuda.Event]]:
        events: list[torch.cuda.Event] = []
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield events
            events.append(self._stream.record_event())

    def hand_over(self, tensors: list[torch.Tensor], events: list[torch.cuda.Event]) -> None:
        stream = torch.cuda.current_stream(self._device)
        for event in events:
            stream.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(stream)  # or the side stream could reuse memory that is still read

    def _staging(self, values: Array) -> torch.Tensor:
        # torch keeps pinned buffers for reuse, and frees one only when its copy has finished.
        return torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=True)


def parse_device(device: object) -> torch.device:
    try:
        return torch.device(device)  # type: ignore[call-overload, no-any-return]
    except (RuntimeError, TypeError) as error:
        raise RecipeError(f"loader: {device!r} is not a torch device: {error}") from None


def target_for(device: torch.device, reused_bytes: int) -> Host:
    if device.type == "cpu":
        keep_freed_memory()
        return Host()
    if device.type != "cuda":
        return Accelerator(device, reused_bytes)
    if not torch.cuda.is_available():
        raise RecipeError(f"loader: device is {str(device)!r}, but torch finds no GPU here.")
    return Cuda(device, reused_bytes)

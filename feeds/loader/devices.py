"""Arrays to tensors, in this process's memory or on an accelerator."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch

from feeds.columns.base import Column, as_bits
from feeds.columns.memory import keep_freed_memory
from feeds.columns.tensors import as_array, as_tensor
from feeds.core.errors import FeedError, RecipeError
from feeds.order.arrays import Array
from feeds.runtime.options import REUSED_BYTES

THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class Host:
    """Expands columns with numpy, straight into the memory that the batch keeps."""

    # That make batches. One core cannot write memory as fast as windows expand, and a thread often
    # waits while another finds the rows of a merge.
    threads = 3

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
        self._reused: dict[int, torch.Tensor] = {}  # by the id of its array
        self._needed: dict[int, int] = {}  # bytes that batches have taken of each array

    def tensor(self, column: Column) -> torch.Tensor:
        tensor: torch.Tensor = column.on_device(self)
        return tensor

    def release(self) -> None:
        self._reused.clear()

    def should_keep(self, values: Array, needed_bytes: int) -> bool:
        """Only once its parts have cost as much, since most of it may be for other ranks."""
        if (key := id(values)) in self._reused:
            return True
        if key not in self._needed:
            weakref.finalize(values, self._needed.pop, key)
        self._needed[key] = self._needed.get(key, 0) + needed_bytes
        kept = sum(tensor.nbytes for tensor in self._reused.copy().values())
        return values.nbytes < self._needed[key] and kept + values.nbytes <= self._reused_bytes

    def spans(self, cells: torch.Tensor, size: int, starts: Array) -> torch.Tensor:
        # An index of every cell would be larger than the result.
        shape = (max(len(cells) - size + 1, 0), size, *cells.shape[1:])
        every = cells.as_strided(shape, (cells.stride(0), *cells.stride()))
        return every[self.upload(starts)].contiguous()

    def upload(self, values: Array) -> torch.Tensor:
        staged = self._staging(values)
        np.copyto(as_array(staged), values)
        return staged.to(self._device, non_blocking=staged.is_pinned())

    def upload_bits(self, values: Array, *, reuse: bool = False) -> torch.Tensor:
        if reuse and id(values) in self._reused:
            return self._reused[id(values)]
        tensor = self.upload(as_bits(values))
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
        # torch hands out the same 32 streams of each priority in turn, and captures graphs on one
        # of the default priority, which would then record our copies.
        self._stream = torch.cuda.Stream(self._device, priority=-1)

    @contextlib.contextmanager
    def making(self) -> Iterator[list[torch.cuda.Event]]:
        events: list[torch.cuda.Event] = []
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if torch.version.cuda:  # and not ROCm
                _ignore_captures_of_other_threads()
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


def _ignore_captures_of_other_threads() -> None:
    """By default, a thread that allocates or polls an event breaks any `torch.cuda.graph` capture.

    torch's allocators do both, and it has no Python call for this setting of the calling thread.
    """
    if code := _driver().cuThreadExchangeStreamCaptureMode(
        ctypes.pointer(ctypes.c_int(THREAD_LOCAL))
    ):
        raise FeedError(f"CUDA error {code} in setting the loader's stream capture mode.")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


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

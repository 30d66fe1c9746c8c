"""What a loader holds on its device: on CUDA, or on the CPU with a count of every tensor."""

import contextlib
import time
import weakref
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from feeds.loader import loader as loaders
from feeds.loader.devices import Accelerator, Cuda


@dataclass
class Usage:
    peak: int = 0  # intermediate results included
    uploaded: int = 0
    delivered: int = 0
    batch: int = 0  # the largest
    alive: dict[int, int] = field(default_factory=dict)

    @property
    def held(self) -> int:
        return sum(self.alive.copy().values())

    def note(self, tensor: torch.Tensor) -> None:
        if id(storage := tensor.untyped_storage()) not in self.alive:
            self.alive[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.alive.pop, id(storage))
            self.peak = max(self.peak, self.held)


def usage_of(loader: loaders.Loader) -> Usage:
    """Of one loop and `close()`, with a consumer that lets the prefetch fill now and then."""
    usage = Usage()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
            if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
                usage.note(result)
            return result

    class Watched(Accelerator):
        @contextlib.contextmanager
        def making(self):  # type: ignore[no-untyped-def]
            with Noting(), super().making() as events:  # type: ignore[no-untyped-call]
                yield events

        def upload(self, values):  # type: ignore[no-untyped-def]
            usage.uploaded += values.nbytes
            return super().upload(values)

    with mock.patch.object(loaders, "target_for", Watched), loader:
        _consume(loader, usage)
    return usage


def usage_on_cuda(loader: loaders.Loader) -> Usage:
    """The same for a loader with `device="cuda"`, as torch's allocator counts."""
    usage, before = Usage(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()

    def upload(target, values):  # type: ignore[no-untyped-def]
        usage.uploaded += values.nbytes
        return Accelerator.upload(target, values)

    with mock.patch.object(Cuda, "upload", upload), loader:
        _consume(loader, usage)
    usage.peak = torch.cuda.max_memory_allocated() - before
    usage.alive[0] = torch.cuda.memory_allocated() - before
    return usage


def _consume(loader: loaders.Loader, usage: Usage) -> None:
    for step, batch in enumerate(loader, 1):
        nbytes = sum(tensor.nbytes for tensor in batch.values())
        usage.batch, usage.delivered = max(usage.batch, nbytes), usage.delivered + nbytes
        uploaded = -1
        while step in (1, 4, 64, 1024) and uploaded != (uploaded := usage.uploaded):
            time.sleep(0.05)

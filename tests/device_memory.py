"""The route that a GPU takes, on the CPU, with a count of every tensor that it makes."""

import contextlib
import time
import weakref
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from feeds.loader import loader as loaders
from feeds.loader.devices import Accelerator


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
        for step, batch in enumerate(loader, 1):
            nbytes = sum(tensor.nbytes for tensor in batch.values())
            usage.batch, usage.delivered = max(usage.batch, nbytes), usage.delivered + nbytes
            uploaded = -1
            while step in (1, 4, 64, 1024) and uploaded != (uploaded := usage.uploaded):
                time.sleep(0.05)
        del batch
    return usage

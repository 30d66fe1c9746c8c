"""One contender on one workload, in a fresh process that compare.py starts and watches.

The clock starts with NumPy, pyarrow and torch imported, and neither Ray nor any product.
"""

import json
import os
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import checks
from benchmarks.contenders import BY_WORKLOAD, RAY_START
from benchmarks.peers import Arrays, Epoch

Stream = Iterator[dict[str, torch.Tensor] | None]  # None stands between epochs


@dataclass(frozen=True)
class Trial:
    workload: str
    name: str
    path: str
    cores: int
    device: str
    store_bytes: int
    warm: float
    seconds: float

    def run(self, tell: Callable[..., None]) -> None:
        """`tell` gets each phase as it begins, and the figures so far."""
        began = time.perf_counter()
        if self.name == RAY_START:
            self._start_ray().data.range(1).map_batches(lambda batch: batch).take_all()
            return tell(phase="done", first=time.perf_counter() - began)
        contender, path = BY_WORKLOAD[self.workload][self.name], Path(self.path)
        if contender.on_ray:
            self._start_ray()
        make = pkgutil.resolve_name(f"benchmarks.{contender.function}")
        stream = _endless(make(self.workload, path, self.cores, self.device, **contender.options))
        first = next(stream)
        tell(phase="warming", first=time.perf_counter() - began)
        assert first
        samples = [_arrays(first)]
        # Ray is still starting workers after the first batch.
        ids, is_whole = self._warm_up(stream, self.warm * (2 if contender.on_ray else 1))
        tell(phase="timing")
        rows, seconds = self._time(stream)
        tell(phase="checking", rows=rows, seconds=seconds)
        samples.append(_arrays(next(b for b in stream if b and len(b["id"]) == len(first["id"]))))
        source, ids = checks.Source(self.workload, path), [samples[0]["id"], *ids]
        for batch in samples:
            source.check_batch(batch)
        source.check_ids(np.concatenate(ids), contender, is_whole)
        mix = np.mean([source.mix(some) for some in ids[:: len(ids) // 200 + 1]])
        tell(phase="done", mix=float(mix), is_whole=is_whole)

    @property
    def _overrun(self) -> float:
        """How far past its time an epoch is cut off. Images come in bursts, so theirs never is."""
        return 100 if self.workload == "images" else 1.5

    def _warm_up(self, stream: Stream, seconds: float) -> tuple[list[np.ndarray], bool]:
        """Returns the ids of the first epoch's batches, and whether it came to its end."""
        ids, is_whole, began = [], False, time.perf_counter()
        for batch in stream:
            is_whole = is_whole or batch is None
            if batch and not is_whole:
                ids.append(batch["id"].cpu().numpy().copy())
            if time.perf_counter() - began > seconds * (self._overrun if batch else 1):
                break
        return ids, is_whole

    def _time(self, stream: Stream) -> tuple[int, float]:
        rows, began, cut_off = 0, time.perf_counter(), self.seconds * self._overrun
        for batch in stream:
            rows += len(batch["id"]) if batch else 0
            if time.perf_counter() - began > (cut_off if batch else self.seconds):
                break
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return rows, time.perf_counter() - began

    def _start_ray(self) -> Any:
        import ray

        ray.init(
            address="local",
            num_cpus=self.cores,
            object_store_memory=self.store_bytes,
            include_dashboard=False,
            log_to_driver=False,
        )
        return ray


def _endless(epoch: Epoch) -> Stream:
    while True:
        yield from epoch()
        yield None


def _arrays(batch: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.cpu().numpy().copy() for name, tensor in batch.items()}


def _tell(**figures: Any) -> None:
    os.write(int(sys.argv[2]), json.dumps(figures).encode() + b"\n")


if __name__ == "__main__":
    Trial(**json.loads(sys.argv[1])).run(_tell)

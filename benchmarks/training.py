"""A real model's step, fed by feeds and by DataLoaders with workers and pinned memory.

    step ms  with the loader, over --seconds of steps that follow the first batch
    waited   the share of that time within the loader's `next`, while the device may still be busy
    lost     the share that goes when the model gets one batch that already lies on the device

Every round starts a new loop, so that the loader's reading runs beside the timed steps.
"""

import argparse
import gc
import itertools
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import compare, measure, models
from benchmarks.contenders import BY_WORKLOAD
from benchmarks.models import Batch
from benchmarks.peers import Epoch

NAMES = ["feeds", "feeds_local", "torch_usual", "torch_tuned", "torch_opencv"]
WARM_STEPS = 5


def timed(
    step: Callable[[Batch], None], batches: Iterator[Batch], args: argparse.Namespace
) -> tuple[float, float]:
    """The seconds of a step, and the share of them in `next`."""
    for batch in itertools.islice(batches, WARM_STEPS):
        step(batch)
    device = torch.get_device_module(args.device)
    device.synchronize()
    steps, waited, began = 0, 0.0, time.perf_counter()
    while (asked := time.perf_counter()) - began < args.seconds:
        batch = next(batches)
        waited += time.perf_counter() - asked
        step(batch)
        steps += 1
    device.synchronize()
    seconds = time.perf_counter() - began
    return seconds / steps, waited / seconds


def batches_of(name: str, workload: str, path: Path, device: str) -> Iterator[Batch]:
    """Whole batches without end, since one of a new shape makes cuDNN plan again."""
    contender = BY_WORKLOAD[workload][name]
    make = pkgutil.resolve_name(f"benchmarks.{contender.function}")
    epoch: Epoch = make(workload, path, measure.CORES, device, **contender.options)
    size = 0
    while True:
        for batch in epoch():
            if len(batch["id"]) == (size := size or len(batch["id"])):
                yield batch


def race(workload: str, args: argparse.Namespace) -> None:
    path, step = compare.write(args, workload), models.training_step(workload, args.device)
    names = [name for name in args.only if name in BY_WORKLOAD[workload]]
    resident = next(batches_of("feeds_local", workload, path, args.device))
    figures: dict[str, list[tuple[float, float]]] = {name: [] for name in ["no loader", *names]}
    for _, name in itertools.product(range(args.rounds), figures):
        gc.collect()  # ends the loader before
        measure.settle(2)
        is_fed = name in names
        batches = batches_of(name, workload, path, args.device) if is_fed else None
        figures[name].append(timed(step, batches or itertools.repeat(resident), args))
        del batches
    print(f"\n{workload:16}{'step ms':>26}{'waited':>9}{'lost':>8}")
    alone = statistics.median(seconds for seconds, _ in figures["no loader"])
    for name, rounds in figures.items():
        seconds, waited = zip(*rounds, strict=True)
        print(
            f"{name:16}{measure.spread([1e3 * s for s in seconds], '.2f'):>26}"
            f"{statistics.median(waited):9.2%}{1 - alone / statistics.median(seconds):8.1%}",
            flush=True,
        )


def main() -> None:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = list(models.MODELS)
    flags.add_argument("--workloads", nargs="+", choices=known, default=known)
    flags.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    flags.add_argument("--data", type=Path, default=measure.DATA, help="keeps the data sets")
    flags.add_argument("--scale", type=int, default=1)
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--seconds", type=float, default=3)
    flags.add_argument("--device", default="cuda")
    args = flags.parse_args()
    with measure.local_ray(4 << 30):
        for workload in args.workloads:
            race(workload, args)


if __name__ == "__main__":
    main()

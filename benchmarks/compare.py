"""feeds beside every peer and the decode floor, in one run: rate, first batch and memory."""

import json
import statistics
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch

from benchmarks import measure, memory, peers, product, workloads

CONTESTANTS = {"feeds": product.epochs, **peers.PEERS}
FLOOR = "decode_floor"


@dataclass
class Result:
    rates: list[float] = field(default_factory=list)
    first_batch_seconds: list[float] = field(default_factory=list)
    peak_mib: list[float] = field(default_factory=list)


def warm_up(epoch: peers.Epoch) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """Returns the form of a batch. The epoch is whole, as Ray ends an abandoned one's workers."""
    batches = epoch()
    first = next(batches)
    for _ in batches:
        pass
    return {name: (value.dtype, tuple(value.shape)) for name, value in first.items()}


def timed_epoch(epoch: peers.Epoch) -> tuple[np.ndarray, float, float]:
    """The ids of a whole epoch, the seconds to its first batch, and those to its last."""
    began = time.perf_counter()
    batches = epoch()
    ids = [next(batches)["id"].clone()]
    first = time.perf_counter() - began
    ids += (batch["id"].clone() for batch in batches)  # a view would keep the batch's memory
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return torch.cat(ids).cpu().numpy(), first, seconds


def check_ids(name: str, workload: str, ids: np.ndarray, expected: int, files: int) -> None:
    # The peers lose the windows that span two files.
    lost = (files - 1) * (workloads.SERIES_WINDOW - 1) * (workload == "series" and name != "feeds")
    if len(ids) != expected - lost or np.bincount(ids).max() != 1 or ids.max() >= expected:
        raise SystemExit(f"{name} gave the wrong ids on {workload}.")


def race(
    workload: str, path: Path, names: list[str], rounds: int, device: str
) -> dict[str, Result]:
    epochs = {name: CONTESTANTS[name](workload, path, measure.CORES, device) for name in names}
    forms = {name: warm_up(epoch) for name, epoch in epochs.items()}
    if any(form != forms[names[0]] for form in forms.values()):
        raise SystemExit(f"The batches differ on {workload}: {forms}")
    expected, files = product.rows(workload, path).count(), len(peers.parts(workload, path))
    results = {name: Result() for name in [*names, FLOOR]}
    for number in range(rounds):
        for name in list(results)[:: -1 if number % 2 else 1]:
            measure.settle()
            if name == FLOOR:
                results[name].rates.append(peers.decode_floor(workload, path, measure.CORES))
                continue
            ids, first, seconds = timed_epoch(epochs[name])
            check_ids(name, workload, ids, expected, files)
            results[name].rates.append(len(ids) / seconds)
            results[name].first_batch_seconds.append(first)
    return results


def report(workload: str, results: dict[str, Result]) -> None:
    ours = statistics.median(results["feeds"].rates)
    stores = " and ".join(str(size >> 30) for size in memory.STORE_SIZES)
    print(
        f"\n{workload:14}{'rows a second: median (range)':44}{'feeds is':>9}  "
        f"{'first batch, s':22}peak MiB, with a store of {stores} GiB"
    )
    for name, result in results.items():
        ratio = ours / statistics.median(result.rates)
        first = result.first_batch_seconds and measure.spread(result.first_batch_seconds, ".2f")
        peaks = " and ".join(f"{peak:,.0f}" for peak in result.peak_mib)
        rates = measure.spread(result.rates)
        print(f"{name:14}{rates:44}{ratio:8.2f}x  {first or '':22}{peaks}", flush=True)


def draw(figures: dict[str, dict[str, Result]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.6 * -(-len(figures) // 2)), layout="constrained")
    for index, (workload, results) in enumerate(figures.items(), start=1):
        axes = figure.add_subplot(-(-len(figures) // 2), 2, index)
        rates = {name: np.array(r.rates) / 1000 for name, r in results.items() if name != FLOOR}
        middle = np.array([np.median(values) for values in rates.values()])
        ends = np.array([[values.min(), values.max()] for values in rates.values()]).T
        colours = ["#1f6fb2" if name == "feeds" else "#b5b5b5" for name in rates]
        axes.barh(list(rates), middle, xerr=abs(ends - middle), color=colours)
        axes.invert_yaxis()
        axes.set(title=workload, xlabel="thousand rows a second")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=90)


def main() -> None:
    flags = measure.parser(__doc__)
    flags.add_argument("--peers", nargs="*", choices=list(peers.PEERS), default=list(peers.PEERS))
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags.add_argument("--memory-seconds", type=float, default=8, help="0 skips the peaks")
    args = flags.parse_args()
    figures = {}
    for workload in args.workloads:
        path = workloads.write(args.data, workload, args.scale)
        names = ["feeds", *args.peers]
        with measure.local_ray():
            figures[workload] = race(workload, path, names, args.rounds, args.device)
        for name in names if args.memory_seconds else ():
            figures[workload][name].peak_mib = memory.peaks_of(
                CONTESTANTS[name], workload, path, "torch" not in name, args.memory_seconds
            )
        report(workload, figures[workload])
    plain = {w: {name: asdict(r) for name, r in results.items()} for w, results in figures.items()}
    (args.data / "compare.json").write_text(json.dumps(plain, indent=1))
    draw(figures, args.data / "compare.png")
    print(f"\n{measure.CORES} cores, {args.device}. The chart is {args.data / 'compare.png'}.")


if __name__ == "__main__":
    main()

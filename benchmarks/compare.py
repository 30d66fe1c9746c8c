"""feeds beside other products and our own peers, each in a fresh process, and the ratios.

Epochs run back to back, as in training. Whole epochs warm up until --warm seconds have passed
(twice that on Ray), and are then timed until --seconds have. An epoch is cut off at 1.5 times that.

    CPU µs   for a row, over all of the contender's processes, Ray's included
    cores    CPU seconds a second; below the machine's count, it idled or was crowded out
    first s  from before the product's import, and ray.init, to the first batch
    MiB      the peak of anonymous and shared PSS while warming up; mapped files do not count
    mix      files that a batch draws on; for images, labels
    checked  two batches have the source's names, dtypes, shapes and values, and no id came twice;
             with "all ids", a whole epoch had every one
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import measure, photos, watching, workloads
from benchmarks.contenders import BY_WORKLOAD, RAY_START

Rounds = dict[str, list[dict[str, Any]]]  # by contender
OFFLINE = {  # no telemetry, version checks, hub calls or progress bars
    "DO_NOT_TRACK": "1",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


def write(args: argparse.Namespace, workload: str) -> Path:
    if workload == "images":
        return photos.write(args.data, photos.ROWS * args.scale) / "parquet"
    return workloads.write(args.data, workload, args.scale)


def conversion(form: str, workload: str, path: Path) -> dict[str, float]:
    """Makes the copy unless it is there, and returns what it cost."""
    if not (record := Path(f"{path}.{form}.json")).exists():
        arguments = [form, workload, str(path), str(measure.CORES)]
        with Path(f"{path}.{form}.log").open("w") as log:
            command = [sys.executable, "-m", "benchmarks.conversions", *arguments]
            subprocess.run(command, stdout=log, check=True)
        os.sync()  # or the disk is still busy with it in a trial
    cost: dict[str, float] = json.loads(record.read_text())
    return cost


def race(args: argparse.Namespace, workload: str) -> Rounds:
    path, known = write(args, workload), BY_WORKLOAD[workload]
    names = [name for name in [*known, RAY_START] if name in (args.only or [name])]
    forms = {name: form for name in names if name in known and (form := known[name].form)}
    costs = {name: conversion(form, workload, path) for name, form in forms.items()}
    trial = {"workload": workload, "path": str(path), "cores": measure.CORES, "device": args.device}
    trial |= {"store_bytes": args.store_mib << 20, "warm": args.warm, "seconds": args.seconds}
    print(
        f"\n{workload:16}{'rows/s':>11}{'CPU µs':>9}{'cores':>6}{'first s':>8}{'MiB':>6}{'mix':>6}"
    )
    rounds: Rounds = {name: [] for name in names}
    for number in range(args.rounds):
        for name in names[:: -1 if number % 2 else 1]:
            measure.settle(args.settle)
            log, limit = args.data / f"{workload}-{name}.log", 120 + 3 * (args.warm + args.seconds)
            rounds[name].append(found := watching.run(trial | {"name": name}, log, limit))
            print(f"{name:16}{line(found, costs.get(name))}", flush=True)
    return rounds


def line(found: dict[str, Any], cost: dict[str, float] | None) -> str:
    if "error" in found:
        return f"FAILED: {found['error']}"
    if "rows" not in found:
        return f"{found['first']:34.1f}"
    rows, seconds, cpu = found["rows"], found["seconds"], found["cpu_seconds"]
    return (
        f"{rows / seconds:11,.0f}{1e6 * cpu / rows:9.2f}{cpu / seconds:6.2f}{found['first']:8.1f}"
        f"{found['mib']:6.0f}{found['mix']:6.1f}  checked{', all ids' * found['is_whole']}"
    ) + (f"; its copy took {cost['seconds']:.0f} s, {cost['bytes'] / 1e6:,.0f} MB" if cost else "")


def medians(rounds: Rounds, figure: str) -> dict[str, float]:
    """Of `rate` or `first`, for the contenders that have it."""
    values = {
        name: [
            one["rows"] / one["seconds"] if figure == "rate" else one[figure]
            for one in found
            if ("rows" if figure == "rate" else figure) in one
        ]
        for name, found in rounds.items()
    }
    return {name: statistics.median(some) for name, some in values.items() if some}


def print_bars(workload: str, rounds: Rounds) -> None:
    """The ratios for which both sides ran."""
    rates, firsts, known = medians(rounds, "rate"), medians(rounds, "first"), BY_WORKLOAD[workload]
    others = {name: known[name] for name in rates if known[name].kind != "feeds"}
    in_place = [name for name, one in others.items() if one.kind == "product" and not one.form]
    mapped = [name for name, one in others.items() if one.form == "hf"]
    on_rows = workload in ("tabular", "text")
    ratios = [
        ("feeds", in_place, "the fastest product in place", on_rows and (0.8, 1.5)),
        ("feeds_local", in_place, "the fastest product in place", on_rows and (1, 2)),
        ("feeds_cached", mapped, "Hugging Face's mapped copy", on_rows and (0.8, 1.2)),
        ("feeds", [n for n in others if n == "ray_usual"], "Ray Data", on_rows and (10, 10)),
    ]
    if not on_rows:
        ratios.append(("feeds", list(others), "the fastest peer", workload == "series" and (1, 2)))
        ratios.append(("feeds_local", list(others), "the fastest peer", False))
    for ours, theirs, words, bar in ratios:
        if ours in rates and theirs:
            best = max(theirs, key=rates.__getitem__)
            wanted = f"  (at least {bar[0]}, target {bar[1]})" if bar else ""
            print(f"  {ours} against {words} ({best}): {rates[ours] / rates[best]:.2f}{wanted}")
    if {"feeds", RAY_START} <= set(firsts):
        ratio = firsts["feeds"] / firsts[RAY_START]
        print(f"  From import to the first batch, against {RAY_START}: {ratio:.2f}", end="")
        print("  (at most 1.5, target 1.1)")


def draw(figures: dict[str, Rounds], file: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(rounds) + 3 for rounds in figures.values()]
    figure = Figure(figsize=(7, 0.22 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(figures), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (workload, rounds) in zip(panels, figures.items(), strict=True):
        rates = dict(sorted(medians(rounds, "rate").items(), key=lambda pair: pair[1]))
        colours = ["#1f6fb2" if name.startswith("feeds") else "#b5b5b5" for name in rates]
        axes.barh(list(rates), [rate / 1000 for rate in rates.values()], color=colours)
        axes.set(title=workload, xlabel="thousand rows a second")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=90)


def parse_args() -> argparse.Namespace:
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = sorted({RAY_START}.union(*BY_WORKLOAD.values()))
    flags.add_argument("--workloads", nargs="+", choices=BY_WORKLOAD, default=list(BY_WORKLOAD))
    flags.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    flags.add_argument("--data", type=Path, default=measure.DATA, help="keeps data and copies")
    flags.add_argument("--scale", type=int, default=1, help="1 suits two cores")
    flags.add_argument("--rounds", type=int, default=1, help="in alternating order")
    flags.add_argument("--warm", type=float, default=4)
    flags.add_argument("--seconds", type=float, default=6)
    flags.add_argument("--settle", type=float, default=3, help="seconds to wait for idle cores")
    flags.add_argument("--store-mib", type=int, default=4096, help="Ray's object store")
    flags.add_argument("--device", default="cpu")
    args = flags.parse_args()
    args.data = args.data.resolve()
    return args


def main() -> None:
    args = parse_args()
    os.environ.update(OFFLINE, HF_HOME=str(args.data / "hf-home"))
    os.environ["LITDATA_CACHE_DIR"] = str(args.data / "litdata-cache")
    measure.export_root()
    figures = {}
    for workload in args.workloads:
        figures[workload] = race(args, workload)
        print_bars(workload, figures[workload])
    (args.data / "compare.json").write_text(json.dumps(figures, indent=1))
    draw(figures, args.data / "compare.png")
    print(f"\n{measure.CORES} cores, {args.device}. The chart is {args.data / 'compare.png'}.")
    trials = (one for rounds in figures.values() for found in rounds.values() for one in found)
    sys.exit(any("error" in one for one in trials))


if __name__ == "__main__":
    main()

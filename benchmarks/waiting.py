"""How long a trainer waits: for its first batch, and then with a step twice the feed's own time."""

import time
from itertools import islice
from pathlib import Path

import feeds
from benchmarks import measure, product, workloads
from tests.gcs_emulator import emulator

EPOCHS = 2
DELAY_S = 10.0
DELAYED_SHARE = 0.01


def first_batch_seconds(loader: feeds.Loader) -> float:
    began = time.perf_counter()
    next(iter(loader))
    return time.perf_counter() - began


def seconds_per_batch(loader: feeds.Loader) -> float:
    measure.settle()
    began = time.perf_counter()
    steps = sum(1 for _ in product.unread_epoch(loader))
    return (time.perf_counter() - began) / steps


def share_waited(loader: feeds.Loader, step_seconds: float) -> float:
    """After the first batch. The step sleeps, as a host does while its GPU works."""
    next(iter(product.unread_epoch(loader)))
    began, stepping, owed = time.perf_counter(), 0.0, 0.0
    for _ in range(EPOCHS):
        for _ in loader:
            owed += step_seconds
            if owed > 0:  # a sleep lasts longer than asked, so later ones make up for it
                before = time.perf_counter()
                time.sleep(owed)
                slept = time.perf_counter() - before
                stepping, owed = stepping + slept, max(owed - slept, -step_seconds)
    return 1 - stepping / (time.perf_counter() - began)


def first_batches(feed: feeds.Feed, rounds: int) -> feeds.Loader:
    began = time.perf_counter()
    loader = feed.loader()
    next(iter(loader))
    cold = time.perf_counter() - began
    for _ in islice(loader, len(loader) // 2):
        pass
    state, warm, resumed = loader.state_dict(), [], []
    for _ in range(rounds):
        measure.settle()
        warm.append(first_batch_seconds(product.unread_epoch(loader)))
        measure.settle()
        loader.load_state_dict(state)
        resumed.append(first_batch_seconds(loader))
    print(
        f"  first batch, s: cold {cold:.2f}, warm {measure.spread(warm, '.2f')}, "
        f"after a resume {measure.spread(resumed, '.2f')}"
    )
    return loader


def main() -> None:
    flags = measure.parser(__doc__)
    flags.add_argument("--gcs", action="store_true", help="read Parquet from the GCS emulator")
    args = flags.parse_args()
    for workload in args.workloads:
        path = workloads.write(args.data, workload, args.scale)
        if args.gcs and workload == "pages":
            continue
        print(workload)
        with measure.local_ray():
            if args.gcs:
                with_stalls(workload, path)
                continue
            with first_batches(product.feed(workload, path), args.rounds) as loader:
                step = 2 * seconds_per_batch(loader)
                print(
                    f"  waited {share_waited(loader, step):.2%} with steps of {step * 1e3:.2f} ms"
                )


def with_stalls(workload: str, path: Path) -> None:
    with emulator() as gcs:
        feed = product.feed(workload, gcs.upload(path), storage_options=gcs.options)
        with feed.loader() as loader:
            seconds_per_batch(loader)
            step = 2 * seconds_per_batch(loader)
            print(f"  waited {share_waited(loader, step):.2%} with steps of {step * 1e3:.2f} ms")
            with gcs.faults(delay=DELAY_S, delay_share=DELAYED_SHARE):
                share = share_waited(loader, step)
            print(f"  waited {share:.2%} with {DELAYED_SHARE:.0%} of requests {DELAY_S:g} s late")


if __name__ == "__main__":
    main()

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


def waited(loader: feeds.Loader, step_seconds: float) -> str:
    """After the first batch. The step sleeps, as a host does while its GPU works.

    Sleeps that end late, for want of the GIL or of a core, show only in the second figure.
    """
    next(iter(product.unread_epoch(loader)))
    steps, waiting, owed = loader.stats()["steps"], 0.0, 0.0
    began = asked = time.perf_counter()
    for _ in range(EPOCHS):
        for _ in loader:
            given = time.perf_counter()
            waiting += given - asked
            owed += step_seconds
            if owed > 0:  # a sleep lasts longer than asked, so the next one makes up for it
                time.sleep(owed)
            owed = max(owed - (time.perf_counter() - given), -step_seconds)
            asked = time.perf_counter()
    seconds, steps = time.perf_counter() - began, loader.stats()["steps"] - steps
    return (
        f"waited {waiting / seconds:.2%} with steps of {step_seconds * 1e3:.2f} ms; the epochs "
        f"took {seconds / (steps * step_seconds):.2f} times their steps"
    )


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
                with_stalls(workload, path, args.rounds)
                continue
            with first_batches(product.feed(workload, path), args.rounds) as loader:
                for _ in range(args.rounds):
                    print(f"  {waited(loader, 2 * seconds_per_batch(loader))}", flush=True)


def with_stalls(workload: str, path: Path, rounds: int) -> None:
    with emulator() as gcs:
        feed = product.feed(workload, gcs.upload(path), storage_options=gcs.options)
        with feed.loader() as loader:
            seconds_per_batch(loader)
            step = 2 * seconds_per_batch(loader)
            print(f"  {waited(loader, step)}")
            print(f"  With {DELAYED_SHARE:.0%} of requests {DELAY_S:g} s late:")
            with gcs.faults(delay=DELAY_S, delay_share=DELAYED_SHARE):
                for _ in range(rounds):
                    print(f"  {waited(loader, step)}", flush=True)


if __name__ == "__main__":
    main()

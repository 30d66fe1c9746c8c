"""The four workloads beside an earlier commit, in turns: rate, first batch and peak memory.

Each round times two things: an epoch that starts with nothing read ahead, as a run's first does,
and the epochs that follow it back to back, as in training and in `compare`.
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import measure, workloads

# It runs in either tree, so it uses only what both have.
CONTESTANT = """
import sys, time
from pathlib import Path
from benchmarks import measure, product

with measure.local_ray(4 << 30):
    loader = None
    for line in sys.stdin:
        workload, _, path = line.strip().partition(" ")
        if path:
            loader and loader.close()
            loader = product.feed(workload, Path(path)).loader()
            with measure.PeakMemory() as spilled_earlier:
                pass
            with measure.PeakMemory() as used:
                for _ in range(2):
                    sum(1 for _ in loader)
            answer = [(used.nbytes - spilled_earlier.nbytes) / 2**20]
        else:
            began, batches = time.perf_counter(), iter(product.unread_epoch(loader))
            rows, first = len(next(batches)["id"]), time.perf_counter() - began
            rows += sum(len(batch["id"]) for batch in batches)
            answer = [rows / (time.perf_counter() - began), first]
            sum(1 for _ in loader)  # so that as much is read ahead at the start as at the end
            began = time.perf_counter()
            rows = sum(len(batch["id"]) for _ in range(2) for batch in loader)
            answer.append(rows / (time.perf_counter() - began))
        print("answer", *answer, flush=True)
    loader.close()
"""


class Contestant:
    def __init__(self, tree: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", CONTESTANT],
            cwd=tree,
            env=os.environ | {"PYTHONPATH": str(tree)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, line: str) -> list[float]:
        measure.settle()
        assert self._process.stdout
        print(line, file=self._process.stdin, flush=True)
        answer = next(said for said in self._process.stdout if said.startswith("answer"))
        return [float(word) for word in answer.split()[1:]]

    def close(self) -> None:
        self._process.communicate()


def main() -> None:
    flags = measure.parser(__doc__)
    flags.add_argument("--commit", default="03d67d3")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(
            ["git", "archive", args.commit], cwd=measure.ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        compileall.compile_dir(Path(earlier) / "feeds", quiet=1)  # as scripts/setup does here
        both = [Contestant(measure.ROOT), Contestant(Path(earlier))]
        for workload in args.workloads:
            path = workloads.write(args.data, workload, args.scale)
            peaks = [one.ask(f"{workload} {path}")[0] for one in both]
            found: list[list[list[float]]] = [[], []]
            for number in range(args.rounds):
                for index in (0, 1)[:: -1 if number % 2 else 1]:
                    found[index].append(both[index].ask(workload))
            rates, firsts = ([[one[n] for one in runs] for runs in found] for n in (0, 1))
            ours, theirs = map(statistics.median, rates)
            first, their_first = map(statistics.median, firsts)
            print(
                f"{workload}, a first epoch: {ours / theirs:.2f} times. Rows a second "
                f"{measure.spread(rates[0])} against {measure.spread(rates[1])}; first batch "
                f"{first:.2f} s against {their_first:.2f}; peak {peaks[0]:,.0f} MiB against "
                f"{peaks[1]:,.0f}",
                flush=True,
            )
            later = [[one[2] for one in runs] for runs in found]
            ours, theirs = map(statistics.median, later)
            print(
                f"  Later epochs: {ours / theirs:.2f} times. Rows a second "
                f"{measure.spread(later[0])} against {measure.spread(later[1])}",
                flush=True,
            )
        for one in both:
            one.close()


if __name__ == "__main__":
    main()

"""How tests/samples/state-v2.json was made. Once it is released, it is never made again.

Usage: python -m tests.releases.record_states
"""

import json
from itertools import islice

from tests.releases.recipes import RANKS, SAMPLES, digests_after, recipes

STATES = SAMPLES.parent / "state-v2.json"
NAMES = [
    "parquet",
    "parquet default window",
    "filter",
    "filter after shuffle",
    "flat_map",
    "calls",
    "random_map",
    "random_map bulky",
    "random filter",
    "take after both",
    "split by",
    "pack, then shuffle",
    "pack whole",
    "rolling",
    "slide after shuffle",
    "tiledb sparse",
    "tail pad",
    "max_tokens",
    "mix",
    "mix shuffled",
    "mix of packed",
    "mix, then pack",
]


def states_of(feed):
    """Within the second epoch; and, if it is shuffled, in windows of three pools too."""
    with feed.loader(local=True) as loader:
        start = loader.state_dict()
        window_rows, _, *others = start["layout"]
        pooled = [[window_rows, 3, *others]] if feed._recipe.shuffle else []
        for layout in [start["layout"], *pooled]:
            loader.load_state_dict(start | {"layout": layout})
            steps = sum(1 for _ in loader)
            list(islice(loader, steps * 3 // 5))
            yield loader.state_dict()


def main():
    lines, made = [], recipes()
    for name in NAMES:
        found = [
            {"state": s, "digests": [digests_after(made[name], s, n, local=True) for n in RANKS]}
            for s in states_of(made[name])
        ]
        lines.append(f"{json.dumps(name)}: {json.dumps(found)}")
    STATES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()

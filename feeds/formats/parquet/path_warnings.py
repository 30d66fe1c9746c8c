"""Ways in which the paths may leave out, repeat or reorder files against the user's wish."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise

from feeds.formats.parquet import marker, patterns
from feeds.storage.places import joined
from feeds.storage.stores import Stores


def underscored(root: str, pattern: Sequence[str], listed: Iterable[str]) -> Iterator[str]:
    """The Parquet files that would match but for a leading underscore."""
    for name in listed:
        *folders, last = name.split("/")
        is_candidate = (
            last[0] == "_" and patterns.is_hidden(last) and patterns.is_named_parquet(last)
        )
        if is_candidate and patterns.matches(pattern, [*folders, f"-{last}"]):
            yield joined(root, name)


def left_out(underscored: set[str]) -> list[str]:
    return [
        f"Left out {path}, and any other file whose name begins with an underscore, as Spark does. "
        "To read them, add a path that ends in **/_*.parquet."
        for path in sorted(underscored)[:1]
    ]


def stray_parts(by_hand: Iterable[str], stores: Stores) -> list[str]:
    """A warning for parts of `write_parquet` that their folder's marker does not count."""
    marker_in = cache(
        lambda folder: marker.read_marker(stores[folder], joined(folder, marker.NAME))
    )
    for path in sorted(by_hand):
        folder, _, name = path.rpartition("/")
        if marker.PART.fullmatch(name) and (found := marker_in(folder)) and found.hides(name):
            return [
                f"{path} is left over from a write that was interrupted, repeated or replaced, so "
                f"rows may be missing or come twice. Pass the folder {folder}, not its files."
            ]
    return []


def linked_twice(real: dict[str, str]) -> list[str]:
    first: dict[str, str] = {}
    for path, target in real.items():
        if first.setdefault(target, path) != path:
            return [
                f"{first[target]} and {path} are one file, through a link, so its rows are read "
                "twice. Name paths that leave one out, or pass sort_paths=False if that is meant."
            ]
    return []


def reordered(asked: list[str]) -> str:
    path, times = Counter(asked).most_common(1)[0]
    if times > 1:
        how = f"reads {path} once, although the paths name it {times} times"
    else:
        key = patterns.natural_order
        first, second = next(pair for pair in pairwise(asked) if key(pair[0]) > key(pair[1]))
        how = f"sorts its paths, so it reads {second} before {first}"
    return f"read_parquet {how}. Pass sort_paths=False to keep the list's order and its repeats."

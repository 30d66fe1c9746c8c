"""How a reader knows an array that a Stitcher has begun to write, but not finished."""

from collections.abc import Iterable

from feeds.core.errors import DataError

BEGUN_KEY = "feeds.stitching"  # in the metadata before the first cell is written
DESCRIPTION_KEY = "feeds.stitch."  # starts the key that is added after the last cell


def is_half_stitched(metadata_keys: Iterable[str]) -> bool:
    keys = list(metadata_keys)
    return BEGUN_KEY in keys and not any(key.startswith(DESCRIPTION_KEY) for key in keys)


def refuse_half_stitched(uri: str, metadata_keys: Iterable[str]) -> None:
    if is_half_stitched(metadata_keys):
        raise DataError(
            f"{uri} is incomplete: a Stitcher's result() was interrupted, or is still running. "
            "Wait for it, or call result() again."
        )

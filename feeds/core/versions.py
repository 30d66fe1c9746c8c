"""This release's version, and the one check of a stored format's."""

from functools import cache

from feeds.core.errors import FeedError


def readable_version(found: object, newest: int, subject: str, error: type[FeedError]) -> int:
    """`found`, if this release reads that version. It reads every one up to `newest`."""
    if type(found) is not int or found < 1:
        raise error(f"{subject} is damaged: {found!r:.40} is not a format version.")
    if found > newest:
        raise error(
            f"{subject} has format version {found!r:.40}, and this release reads version {newest}. "
            "Upgrade feeds."
        )
    return found


@cache
def release() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("ray-feeds")
    except PackageNotFoundError:  # a folder that Ray sent to the cluster
        return "from source"

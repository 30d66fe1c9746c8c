"""What feeds raises and warns with."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any, ClassVar


class FeedError(Exception):
    """The base of every error that feeds raises on purpose. As itself, it is about the cluster.

    `retryable` says whether running the same program again can help.
    """

    retryable: ClassVar[bool] = True  # by class, so that pickling and rewording keep it


class RecipeError(FeedError):
    """A call is wrong, whatever the rows hold."""

    retryable = False


class DataError(FeedError):
    """The data cannot be read, or does not fit the recipe."""

    retryable = False


class StorageError(DataError):
    """A disk, a bucket or the way to it is failing for now. Nothing is wrong with the data."""

    retryable = True


class StateError(FeedError):
    """A saved state or fitted object is damaged, or belongs to another feed."""

    retryable = False


def changed_order_error(finding: str) -> StateError:
    return StateError(
        f"The state {finding}, so a function's code or the data has changed. Going on would repeat "
        "some rows and lose others. To start the epoch again, call reset(), or load the state with "
        "strict=False."
    )


class FeedWarning(UserWarning):
    """The feed works, but not as well as it could."""


def nearest_names(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the names most like `name`, or else the first few."""
    known = list(names)
    folded = difflib.get_close_matches(name.casefold(), [n.casefold() for n in known], n=3)
    close = [n for match in dict.fromkeys(folded) for n in known if n.casefold() == match]
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    more = f" and {len(known) - 12} more" if len(known) > 12 else ""
    return f"There are: {', '.join(map(repr, known[:12])) or 'none'}{more}."


def whole_number(what: str, value: Any, *, least: int = 1) -> int:
    """`value` as an int, or a RecipeError that names the argument. 1e6 is whole."""
    is_whole = isinstance(value, numbers.Integral) or (
        isinstance(value, numbers.Real) and float(value).is_integer()
    )
    if isinstance(value, bool) or not is_whole or int(value) < least:
        raise RecipeError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def flag(what: str, value: Any) -> bool:
    """`value` as a bool, or a RecipeError: Python would take the text "false" for true."""
    plain = value.item() if getattr(value, "shape", None) == () else value  # numpy's and torch's
    if plain is not None and not (isinstance(plain, numbers.Real) and plain in (0, 1)):
        raise RecipeError(f"{what} must be True or False, not {value!r}.")
    return bool(plain)


def one_of(what: str, value: object, choices: Iterable[object]) -> None:
    """Raises a RecipeError unless `value` is among `choices`."""
    allowed = tuple(choices)
    if value not in allowed:
        raise RecipeError(f"{what} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def missing_extra(user: str, package: str, extra: str) -> RecipeError:
    return RecipeError(
        f"{user} needs the package {package}. Install it on every node with: pip install "
        f"'ray-feeds[{extra}]'"
    )

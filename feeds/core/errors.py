"""What feeds raises and warns with."""

import difflib
import numbers
from collections.abc import Iterable


class FeedError(Exception):
    """The base of every error that feeds raises on purpose."""


class RecipeError(FeedError):
    """A call is wrong, whatever the rows hold."""


class DataError(FeedError):
    """The data cannot be read, or does not fit the recipe."""


class StateError(FeedError):
    """A saved state or fitted object is damaged, or belongs to another feed."""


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


def whole_number(what: str, value: object, *, least: int = 1) -> int:
    """`value` as an int, or a RecipeError that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise RecipeError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def one_of(what: str, value: object, choices: Iterable[object]) -> None:
    """Raises a RecipeError unless `value` is among `choices`."""
    allowed = tuple(choices)
    if value not in allowed:
        raise RecipeError(f"{what} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")

"""One call of a user's function: what it is given, and what becomes of its errors."""

import functools
import inspect
import traceback
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.objects import rows_to_numpy
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, FeedError, RecipeError
from feeds.core.warning import warn

FORMATS = ("numpy", "pyarrow", "scipy")

_in_this_process: "weakref.WeakValueDictionary[str, Callee]" = weakref.WeakValueDictionary()
_unpickled: "weakref.WeakSet[Callee]" = weakref.WeakSet()


class Callee:
    """A function, or a class that is built once in a process, for as long as a feed holds it."""

    def __init__(
        self, fn: Callable[..., Any], args: dict[str, Any], token: str | None = None
    ) -> None:
        self.fn, self.args = fn, args
        self.token = token or uuid.uuid4().hex
        self._built: Callable[..., Any] | None = None
        _in_this_process[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _same_callee, (self.fn, self.args, self.token)

    def __call__(
        self, label: str, rows: Rows, format: str, extras: Callable[[], tuple[object, ...]]
    ) -> tuple[Any, bool]:
        """What it returned, and whether it saw times as plain numbers."""
        if format != "pyarrow":
            given = rows_to_numpy(rows, sparse=format == "scipy")
            return self._call(label, rows, given, extras), True
        try:
            return self._call(label, rows, rows_to_arrow(rows, "typed"), extras), False
        except DataError as error:
            if not (typed := [name for name, field in rows.schema.items() if field.logical]):
                raise
            try:  # the first release gave numbers, and functions were written for those
                returned = self._call(label, rows, rows_to_arrow(rows), extras)
            except DataError:
                raise error from error.__cause__
        warn(
            f"{label} fails on the times or decimals in {typed}, so it gets them as plain numbers, "
            f'in a second call. To say so, add .cast({{"{typed[0]}": "int64"}}) before it.'
        )
        return returned, True

    def _call(
        self, label: str, rows: Rows, given: object, extras: Callable[[], tuple[object, ...]]
    ) -> Any:
        try:
            if self._built is None:
                self._built = self.fn(**self.args) if isinstance(self.fn, type) else self.fn
            return self._built(given, *extras())
        except FeedError as error:
            raise type(error)(f"{label}, on rows{rows.where}: {error}") from None
        except (Exception, SystemExit) as error:
            frames = "".join(traceback.format_tb(error.__traceback__)[1:][-6:])
            raise DataError(
                f"{label} raised {type(error).__name__}: {error}\nIt was given the columns "
                f"{list(rows.columns)}{rows.where}. loader(local=True) runs it in this process.\n"
                f"{frames}".rstrip()
            ) from error


def class_arguments(call: str, fn: Callable[..., Any], args: object) -> dict[str, Any]:
    """The keyword arguments that `fn` will be built with, checked without building it."""
    if args is None:
        return {}
    if not isinstance(args, Mapping) or not all(isinstance(name, str) for name in args):
        raise RecipeError(f"{call}'s args must be {{name: value}}, not {args!r:.80}.")
    if not isinstance(fn, type):
        raise RecipeError(
            f"{call}'s args are for building a class, and {function_name(fn)} is none. To give a "
            "function arguments, wrap it in functools.partial."
        )
    try:
        inspect.signature(fn).bind(**args)
    except TypeError as error:
        raise RecipeError(f"{call}'s args do not fit {fn.__name__}: {error}.") from None
    except ValueError:  # a compiled class need not have a signature
        pass
    return dict(args)


def just_unpickled() -> list[Callee]:
    """The classes that have come with a task. Whoever holds them keeps their instances."""
    found = list(_unpickled)
    _unpickled.clear()
    return found


def _same_callee(fn: Callable[..., Any], args: dict[str, Any], token: str) -> Callee:
    if not isinstance(fn, type):
        return Callee(fn, args, token)
    _unpickled.add(callee := _in_this_process.get(token) or Callee(fn, args, token))
    return callee


def function_name(fn: object) -> str:
    """Without its module or scope, which differ between a script and an import of it."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))

"""A cached property that threads share.

Python 3.11's own has one lock for all instances, and later ones let each thread do the work.
"""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class once(Generic[T]):
    def __init__(self, find: Callable[[Any], T]) -> None:
        self._find, self._name = find, find.__name__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        own, lock = vars(instance), f"_lock_of_{self._name}"
        try:
            with own.setdefault(lock, threading.Lock()):
                if self._name not in own:
                    own[self._name] = self._find(instance)
        finally:
            own.pop(lock, None)  # or the instance could not be pickled
        found: T = own[self._name]
        return found

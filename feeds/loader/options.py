"""A loader's options, checked once."""

import numbers
from dataclasses import dataclass
from typing import Any

from feeds.core.errors import RecipeError, whole_number
from feeds.core.schema import column_names


@dataclass(frozen=True, kw_only=True)
class Options:
    device: Any = None
    as_tuple: Any = None
    prefetch: int | None = None
    prefetch_bytes: int | None = None
    pools_ahead: int | None = None
    expand_late: bool = True
    sparse: bool = False
    local: bool = False
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.as_tuple is not None:
            object.__setattr__(self, "as_tuple", column_names(self.as_tuple, "as_tuple"))
        for name in ("prefetch", "prefetch_bytes", "pools_ahead"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, least=0 if name == "prefetch" else 1)
        timeout: object = self.timeout
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
            raise RecipeError(f"timeout must be a number of seconds above 0, not {timeout!r}.")

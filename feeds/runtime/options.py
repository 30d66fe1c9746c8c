"""A loader's options, checked once."""

import numbers
from dataclasses import dataclass
from typing import Any

from feeds.core.errors import RecipeError, flag, whole_number
from feeds.core.schema import column_names

PREFETCH_BYTES = 128 << 20
PREFETCH_BATCHES = 1024
REUSED_BYTES = 512 << 20
GROUPS_AHEAD = 8  # batches are made in groups, this much smaller than a given prefetch
GROUP_BATCHES = 256  # by default; each group makes threads hand the GIL over many times
GROUP_BYTES = 30 << 20  # handing one over costs as much as copying 2 MB; glibc unmaps larger ones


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
    restart: bool = False
    timeout: float | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {}
        if self.as_tuple is not None:
            checked["as_tuple"] = column_names(self.as_tuple, "as_tuple")
        for name in ("prefetch", "prefetch_bytes", "pools_ahead"):
            if (value := getattr(self, name)) is not None:
                checked[name] = whole_number(name, value, least=0 if name == "prefetch" else 1)
        for name in ("expand_late", "sparse", "local", "restart"):
            checked[name] = flag(name, getattr(self, name))
        timeout: object = self.timeout
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
            raise RecipeError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        vars(self).update(checked)

    @property
    def most_batches(self) -> int:
        """That may wait, finished."""
        return PREFETCH_BATCHES if self.prefetch is None else max(self.prefetch, 1)

    @property
    def most_bytes(self) -> int:
        """Of the batches that wait."""
        return self.prefetch_bytes or (2**62 if self.prefetch else PREFETCH_BYTES)

    @property
    def group_steps(self) -> int:
        return GROUP_BATCHES if self.prefetch is None else max(self.prefetch // GROUPS_AHEAD, 1)

    @property
    def group_bytes(self) -> int:
        """Of the batches that are made together, unless one batch is larger."""
        cap = self.prefetch_bytes
        return min(cap // GROUPS_AHEAD, GROUP_BYTES) if cap else GROUP_BYTES

    @property
    def reused_bytes(self) -> int:
        """Of the cells that stay on the device, for the windows that are cut from them."""
        return self.prefetch_bytes // 2 if self.prefetch_bytes else REUSED_BYTES

    @property
    def prefetched_bytes(self) -> int:
        """Of the batches that wait, and of the group in the making."""
        return (self.prefetch_bytes or PREFETCH_BYTES) + self.group_bytes
